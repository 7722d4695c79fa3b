"""Read the embeddings and the scores that other tools computed."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchface.data.faces import FaceBatch, Faces
from torchface.data.names import clean_name, find_spelling_errors
from torchface.data.protocols import Fold
from torchface.data.tables import (
    MAX_TITLE_LINES,
    normalize_column_name,
    parse_numbers,
    read_table,
    read_text,
    unescape_formulas,
)
from torchface.errors import InputError, format_exception, raise_input_errors

UNMATCHED = -1

SUBJECT_COLUMNS = ["bio_ref_subject_id", "probe_subject_id"]
SCORE_NAME = r"(\w+_)?(scores?|similarity|distance)"
COMMENT = r"(^|\s)(%|#(?!N/A|[A-Z/0]+[!?])).*"  # but not a spreadsheet's #DIV/0!
INTEGER = r"[+-]?\d+\.?"
NUMBER = r"(?i)[+\-−]?([\d.,]*\d[\d.,]*(e[+-]?\d+)?|nan|inf(inity)?)"
NUMBER_WITH_COMMA = (
    r"[+-]?(\d+(,\d+)?([eE][+-]?\d+)?|[1-9]\d{0,2}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+,\d+)"
)
UNQUOTED_COMMA = r',(?=[^"]*(?:"[^"]*"[^"]*)*$)'
QUOTE_OR_DIGIT_GROUP_SPACE = '"|(?<=[0-9])[\u00a0\u202f](?=[0-9]{3})'
NUMERIC_LABEL = r"[+-]?[01]([.,]0*([eE]\+00)?)?"
MATED_LABEL = r"(?i)\+?1([.,]0*(e\+00)?)?|true|yes|same|genuine|mated|match|target"
CLASS_LABEL = (
    MATED_LABEL + r"|(0|-1)([.,]0*(e\+00)?)?|false|no|different|impost[oe]r|non.?(mat\w+|target)"
)
MIN_ID_LINES = 8  # in fewer lines, the integer parts of scores can ascend by chance


class PathIndex:
    """Numbers the distinct paths of a data set, and finds them in other spellings.

    A path matches an image if it has further leading directories, as an absolute path has. It may
    also lack leading directories or the file extension, if only one image then remains.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self.indices, names = pd.factorize(np.array([_list_tails(path)[0] for path in paths]))
        self.names: list[str] = names.tolist()
        self._by_name = {name: index for index, name in enumerate(self.names)}
        self._by_tail: dict[str, int] = {}
        for index, name in enumerate(self.names):
            for tail in {*_list_tails(name), *_list_tails(posixpath.splitext(name)[0])}:
                self._by_tail[tail] = UNMATCHED if tail in self._by_tail else index

    def find_paths(self, paths: Iterable[str]) -> np.ndarray:
        """Return each path's index in `names`, or `UNMATCHED`."""
        codes, spellings = pd.factorize(pd.Series(paths, dtype=object))
        return np.array([self._find_path(path) for path in spellings], int)[codes]

    def _find_path(self, path: str) -> int:
        tails = _list_tails(path)
        if tails[0] in self._by_tail and tails[0] not in self._by_name:
            return self._by_tail[tails[0]]
        return next((self._by_name[tail] for tail in tails if tail in self._by_name), UNMATCHED)


def _list_tails(path: str) -> list[str]:
    """Return the normalised path, and then the same without 1, 2, … leading directories."""
    path = posixpath.normpath(clean_name(path).replace("\\", "/"))
    parts = re.sub(r"^(\.\./|/)+", "", path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def read_embeddings(path: Path, faces: Faces, required_rows: np.ndarray) -> FaceBatch:
    """Return an `.npz` file's embedding of each face, as `(N, 1, 1, D)` float32 images.

    The file must cover the `required_rows` of the faces, and may list further images.
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            paths, embeddings = archive["paths"], archive["embeddings"]
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can raise nearly any exception
        raise InputError(
            f"{path}: expected the arrays of np.savez(file, paths=np.array(paths, dtype=str), "
            f"embeddings=embeddings), without pickled objects ({format_exception(error)})"
        ) from None
    has_types = paths.dtype.kind in "US" and embeddings.dtype.kind in "fiu"
    if not (has_types and embeddings.size and embeddings.ndim == 2) or (
        paths.shape != embeddings.shape[:1]
    ):
        raise InputError(
            f"{path}: expected N strings as paths and (N, D) numbers as embeddings, got the shapes "
            f"{paths.shape} and {embeddings.shape}, of {paths.dtype} and {embeddings.dtype}"
        )
    if paths.dtype.kind == "S":
        paths = np.char.decode(paths, "utf-8", "surrogateescape")
    with np.errstate(over="ignore"):
        embeddings = embeddings.astype(np.float32, copy=False)
    index = PathIndex(faces.table["path"])
    matches = pd.Series(index.find_paths(paths))
    is_repeated = pd.Series(paths).duplicated() | (matches.duplicated() & (matches != UNMATCHED))
    for mask, message in (
        (~np.isfinite(embeddings).all(1), "has a NaN or infinite value"),
        (is_repeated, "names the same image as an earlier row"),
    ):
        for row in np.flatnonzero(mask)[:1]:
            raise InputError(f"{path}: row {row} ({paths[row]}) {message}")
    file_rows = np.full(len(index.names) + 1, UNMATCHED)  # the last collects the further images
    file_rows[matches] = np.arange(len(paths))
    file_rows = file_rows[index.indices]
    if len(missing := required_rows[file_rows[required_rows] == UNMATCHED]):
        raise InputError(
            f"{path} has no row for {faces.table['path'].iat[missing[0]]}, the first of "
            f"{len(missing)} missing image(s). Its paths are like {paths[0]}"
        )
    return FaceBatch(torch.from_numpy(embeddings[file_rows])[:, None, None])


def read_trial_scores(paths: Sequence[Path], faces: Faces, folds: Sequence[Fold]) -> list[Tensor]:
    """Return each fold's `(probes, subjects)` or `(pairs, 1)` scores, from bob's CSV files.

    Together the files must hold each trial of the folds once. They may hold no other trial, except
    of the images that loading excludes. Scores stay in float64, since rounding could create ties.
    """
    has_pairs = folds[0].reference_indices is not None
    key_columns = ["probe_key", "bio_ref_key"] if has_pairs else ["probe_key"]
    table = pd.concat({path: _read_score_table(path, key_columns) for path in paths})
    images = pd.concat([faces.table, faces.failures])
    index, subjects = PathIndex(images["path"]), pd.Index(sorted(set(images["subject"])))
    reference_names = index.names if has_pairs else subjects

    def encode_trials(probes: np.ndarray, references: np.ndarray) -> np.ndarray:
        """One integer for each trial, which is negative if a part is unknown."""
        if has_pairs:  # in either order
            probes, references = np.minimum(probes, references), np.maximum(probes, references)
        is_known = (probes != UNMATCHED) & (references != UNMATCHED)
        return np.where(is_known, probes * len(reference_names) + references, UNMATCHED)

    probes = index.find_paths(table["probe_key"])
    references = subjects.get_indexer(table["bio_ref_subject_id"])
    if has_pairs:
        references = index.find_paths(table["bio_ref_key"])
    trials, fold_trials = pd.Series(encode_trials(probes, references)), []
    for fold in folds:
        fold_references = subjects.get_indexer(pd.Index(fold.subjects))[None]
        if fold.reference_indices is not None:
            fold_references = index.indices[fold.reference_indices, None]
        fold_probes = index.indices[np.concatenate(list(fold.tests.values())), None]
        fold_trials.append(encode_trials(fold_probes, fold_references))

    is_expected = trials.isin(np.concatenate(fold_trials, axis=None)).to_numpy()
    excluded = [faces.failures["path"], *faces.duplicates]
    excluded += [] if has_pairs else [t["path"] for t in folds[0].acquisition_failures.values()]
    excluded_images = index.find_paths([path for group in excluded for path in group])
    is_excluded = np.isin(probes, excluded_images)
    if has_pairs:
        is_excluded |= np.isin(references, excluded_images)
    probe_subjects = images["subject"].groupby(index.indices).first().to_numpy()[probes]
    for mask, message in (
        (probes == UNMATCHED, "probe_key names no image of the data"),
        (table["probe_subject_id"] != probe_subjects, "probe_subject_id differs from the data's"),
        (~is_expected & ~is_excluded, "the protocol has no such trial"),
        (is_expected & trials.duplicated(), "the trial is repeated"),
        (is_expected & ~np.isfinite(table["score"]), "the score is not a finite number"),
    ):
        for position in np.flatnonzero(mask)[:1]:
            (path, row), cells = table.index[position], table.iloc[position]
            raise InputError(f"{path}, row {row} ({', '.join(map(str, cells))}): {message}")
    scores, tables = pd.Series(table["score"].to_numpy(), trials)[is_expected], []
    for expected in fold_trials:
        values = scores.reindex(expected.ravel())
        if len(missing := values.index[values.isna()]):
            probe, reference = divmod(missing[0], len(reference_names))
            raise InputError(
                f"{', '.join(map(str, paths))}: no score for {index.names[probe]} against "
                f"{reference_names[reference]}, the first of {len(missing)} missing trial(s)"
            )
        tables.append(torch.tensor(values.to_numpy().reshape(expected.shape)))
    return tables


def _read_score_table(path: Path, key_columns: list[str]) -> pd.DataFrame:
    cells = read_table(path, [*SUBJECT_COLUMNS, *key_columns, "score"], only_required=True)
    table = cells.apply(unescape_formulas)
    for column in SUBJECT_COLUMNS:
        table[column] = table[column].map({name: clean_name(name) for name in set(table[column])})
    table[["score"]], errors = parse_numbers(table[["score"]])
    if errors:
        raise InputError(f"{path}, {errors[0]}")
    return table


def read_bob_scores(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each trial's score, whether it is mated, and the index of its probe's subject."""
    table = read_table(path, (*SUBJECT_COLUMNS, "score"), only_required=True)
    codes, spellings = pd.factorize(pd.concat([table[column] for column in SUBJECT_COLUMNS]))
    names = pd.Index([clean_name(name) for name in spellings])
    blank_rows = table.index[(table[SUBJECT_COLUMNS] == "").any(axis=1)]
    errors = [f"row {row}: a subject is empty" for row in blank_rows]
    raise_input_errors(path, errors + find_spelling_errors(names))
    reference_ids, probe_ids = pd.factorize(names, sort=True)[0][codes].reshape(2, -1)
    subject_indices = np.unique(probe_ids, return_inverse=True)[1]
    return _parse_scores(path, table["score"]), reference_ids == probe_ids, subject_indices


def read_score_list(path: Path) -> np.ndarray:
    """Read a list with one score per line. A line may also have names, an index or a label."""
    # pandas gives an unnamed series the header ",0".
    raw_lines = pd.Series(re.sub(r"\A,0\n", ",score\n", read_text(path)).split("\n"), dtype=str)
    raw_lines.index += 1
    lines = raw_lines.str.replace(COMMENT, "", regex=True).str.strip()
    if lines.head(MAX_TITLE_LINES).str.contains(SUBJECT_COLUMNS[0]).any():
        raise InputError(
            f"{path} is in bob's CSV format, which has both mated and non-mated scores: "
            "give it as the only file"
        )
    lines = lines[lines.str.strip(",;") != ""]
    if len(lines) > 1 and lines.iloc[0] == "0" and not lines[1:].str.fullmatch(INTEGER).any():
        raise InputError(
            f"{path}: its first line, 0, may be pandas' header; remove it or write 0.0"
        )
    try:
        return lines.astype(float).to_numpy()
    except ValueError:
        lines = _drop_titles(lines)
    # Every line may be a label or an index beside an empty cell.
    if lines.str.fullmatch(r"-?\d+\s*[,;]|[,;]\s*-?\d+").all():
        raise InputError(
            f"{path} holds no scores. If its integers are scores, remove the empty column"
            if len(lines)
            else f"{path} holds no scores"
        )
    header = "".join(raw_lines.loc[: lines.index[0] - 1].loc[lambda above: above != ""].tail(1))
    cells = _split_cells(path, lines, header.strip().lstrip("#% ").rstrip(",;"))
    if (is_short := cells.isna().any(axis=1)).any():
        line = is_short.idxmax() if 2 * is_short.sum() < len(cells) else is_short.idxmin()
        raise InputError(f"{path}, line {line}: the lines differ in their number of values")
    score_column = _find_score_column(path, cells)
    if _has_both_classes(cells.drop(columns=score_column)):
        raise InputError(
            f"{path} has the labels of both mated and non-mated scores: give each class in its "
            "own file"
        )
    return _parse_scores(path, cells[score_column])


def _drop_titles(lines: pd.Series) -> pd.Series:
    """Drop the leading lines that have words, but neither a number nor a failure marker."""
    head = lines.head(MAX_TITLE_LINES)
    tokens = head.str.split(r'[\s,;|"]+', regex=True).explode()
    has_number = tokens.str.fullmatch(NUMBER).groupby(level=0).any()
    is_title = head.str.contains("[A-Za-z]{2}") & ~head.str.contains("(?i)^#|fail|error|null|none")
    is_title |= (head == '""') & is_title.iloc[0]  # a spreadsheet's empty row under a title
    return lines.iloc[(is_title & ~has_number).cummin().sum() :]


def _split_cells(path: Path, lines: pd.Series, header: str) -> pd.DataFrame:
    """Split the lines into cells, named by `header` if it has one name for each column.

    A comma is a separator if the header or the quotation marks show that it is one. Otherwise it
    is part of a number if that is possible in every line.
    """
    names = [normalize_column_name(name) for name in re.split(r"[,;|\t]", header)]
    names_score = any(re.fullmatch(SCORE_NAME, name) for name in names)
    is_csv_header = "," in header and (names_score or ", " not in header)
    if lines.str.contains('",|,"').any() or (
        is_csv_header and lines.iloc[0].count(",") >= len(names) - 1
    ):
        lines = lines.str.replace(UNQUOTED_COMMA, ";", regex=True)
    lines = lines.str.replace(QUOTE_OR_DIGIT_GROUP_SPACE, "", regex=True)
    if not names_score or len(names) == 1:  # otherwise an empty cell may be a failure to acquire
        lines = lines.str.strip(",;")
    cells = lines.str.split(r"\s*[;|]\s*|,?\s+", regex=True, expand=True)
    tokens = cells.stack().dropna()
    if not tokens[tokens.str.contains(r"\d,|,\d")].str.fullmatch(NUMBER_WITH_COMMA).all():
        cells = lines.str.split(r"\s*[,;|]\s*|\s+", regex=True, expand=True)
    elif (
        cells.shape[1] == 1 and not (names_score and len(names) == 1) and _may_be_two_columns(lines)
    ):
        raise InputError(
            f"{path}, line {lines.index[0]}: {lines.iloc[0]} may be one number, or a score and a "
            "label or index. Add a header that says which, such as 'score' or 'label,score'"
        )
    cells = cells.loc[:, (cells.columns < len(names)) | (cells.fillna("") != "").any()]
    return (
        cells.set_axis(names, axis=1) if cells.shape[1] == len(names) == len(set(names)) else cells
    )


def _may_be_two_columns(lines: pd.Series) -> bool:
    """Whether numbers such as `1,61` have a label, an index or an ID on one side of the comma."""
    sides = lines[lines.str.lower() != "nan"].str.partition(",")
    left = pd.to_numeric(sides[0], errors="coerce")
    if (sides[1] == "").any() or left.isna().any():
        return False
    is_label = set(left) <= {-1, 1} or (set(sides[2]) == {"1"} and len(left) > 1)
    is_index = len(left) > 2 and left.is_unique and left.max() - left.min() == len(left) - 1
    # Sorted scores have ascending integer parts too, but their fractions ascend within those.
    is_sorted = pd.to_numeric(sides[0] + "." + sides[2], errors="coerce").is_monotonic_increasing
    is_id = left.is_monotonic_increasing and (
        (left.is_unique and len(left) > 2) or (len(left) >= MIN_ID_LINES and not is_sorted)
    )
    return bool(left.any()) and (is_label or is_index or is_id)


def _find_score_column(path: Path, cells: pd.DataFrame) -> int | str:
    """Return the column that is named as a score, or else the only one that can be the score."""
    candidates = [column for column in cells if re.fullmatch(SCORE_NAME, str(column))]
    if len(candidates) != 1:
        candidates = [c for c in cells if cells[c].str.fullmatch(NUMBER).mean() > 0.5]
        if len(candidates) > 1:
            fractional = [c for c in candidates if not cells[c].str.fullmatch(INTEGER).all()]
            # Of more than two columns of integers, two may be one score with a decimal comma.
            candidates = fractional or (candidates if cells.shape[1] == 2 else [])
        if cells.shape[1] > 1 and len(cells) > 1:
            candidates = [column for column in candidates if not _is_label_or_index(cells[column])]
    if len(candidates) != 1:
        raise InputError(
            f"{path}, line {cells.index[0]}: it is unclear which of its {cells.shape[1]} values is "
            "the score. Give one score per line, or add a header with a column named score"
        )
    return candidates[0]


def _is_label_or_index(column: pd.Series) -> bool:
    is_integer = column.str.fullmatch(INTEGER)
    return bool(
        column.str.fullmatch(NUMERIC_LABEL).all()
        or (is_integer.all() and (column.astype(float).diff().iloc[1:] > 0).all())
        or (is_integer.iloc[0] and not is_integer.iloc[1:].any())  # the number in a title
    )


def _has_both_classes(cells: pd.DataFrame) -> bool:
    """Whether the cells beside the scores mark some trials as mated and the others as non-mated."""
    # bob's older format has the columns claimed ID, real ID, probe and score.
    if cells.shape[1] == 3 and (cells.iloc[:, 0] == cells.iloc[:, 1]).nunique() == 2:
        return True
    return any(
        column.str.fullmatch(MATED_LABEL).nunique() == 2 and column.str.fullmatch(CLASS_LABEL).all()
        for _, column in cells.items()
    )


def _parse_scores(path: Path, cells: pd.Series) -> np.ndarray:
    values, errors = parse_numbers(cells.to_frame("score"))
    raise_input_errors(path, errors[:20])
    return values["score"].to_numpy()
