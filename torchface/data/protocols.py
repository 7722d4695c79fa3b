"""Split a data set into gallery images and probes, or into the pairs of a list or of LFW."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchface.config import Data, Split
from torchface.data.faces import Faces
from torchface.data.manifest import BACKGROUND, GALLERY, PROBE, clean_paths
from torchface.data.names import clean_name, find_spelling_errors, get_name_key
from torchface.data.tables import find_column, match_rows, read_table, read_text
from torchface.errors import InputError, raise_input_errors

DEFAULT_GALLERY_SIZE = 4
OPEN_SET_FOLD_COUNT = 3
UNUSED = ""  # the role of a row that is neither fitted nor tested
PAIR_LABELS = {
    "1": True, "true": True, "yes": True, "same": True,
    "0": False, "false": False, "no": False, "different": False,
}  # fmt: skip

type ImageKey = tuple[str, str]  # a subject and an image number


@dataclass
class Fold:
    """One fit and its tests. Rows are positions in the faces' table.

    Attributes:
        gallery: All rows that are fitted, including the background.
        subjects: The enrolled subjects, sorted.
        tests: The probe rows of each test.
        non_enrolled_group: With `protocol=strangers`, the index of the group of subjects that is
            not enrolled. Only its probes give non-mated scores.
        reference_indices: For pairs, the row that each probe is compared with.
        acquisition_failures: By test, the probes or pairs that failures to acquire exclude.
    """

    split: int
    gallery: np.ndarray
    subjects: list[str]
    tests: dict[str, np.ndarray]
    non_enrolled_group: int | None = None
    reference_indices: np.ndarray | None = None
    acquisition_failures: dict[str, pd.DataFrame] = field(default_factory=dict)


def is_random(table: pd.DataFrame, split: Split) -> bool:
    """Whether the gallery is drawn at random, and not marked by a column."""
    return split.gallery_size is not None or not (split.column or "condition" in table)


def assign_roles(table: pd.DataFrame, split: Split, seed: int | list[int] = 0) -> np.ndarray:
    """Return each row's role: `GALLERY`, `BACKGROUND`, `UNUSED` or the name of a test."""
    subjects, rng = table["subject"].to_numpy(), np.random.default_rng(seed)
    if split.column and split.gallery:
        roles = table[find_column(table, split.column, "split.column")].to_numpy(object, copy=True)
        roles[(roles == GALLERY) | bool(split.tests)] = UNUSED
        for test, values in split.tests.items():
            roles[match_rows(table, split.column, values, "split.tests")] = test
        is_gallery = match_rows(table, split.column, split.gallery, "split.gallery")
        if split.tests and roles[is_gallery].any():
            raise InputError("split.gallery and split.tests have a value in common")
        roles[is_gallery] = GALLERY
    elif is_random(table, split):
        roles, order = np.full(len(table), PROBE, object), rng.permutation(len(table))
        ranks = pd.Series(order).groupby(subjects[order]).cumcount().to_numpy()
        roles[order[ranks < (split.gallery_size or DEFAULT_GALLERY_SIZE)]] = GALLERY
    else:
        roles = table["condition"].to_numpy(object, copy=True)
    if "condition" in table:
        roles[table["condition"] == BACKGROUND] = BACKGROUND
    if split.background:
        roles[match_rows(table, "subject", split.background, "split.background")] = BACKGROUND
    if split.people:
        candidates = np.unique(subjects[roles == GALLERY])
        if split.people > len(candidates):
            raise InputError(
                f"split.people is {split.people}, but only {len(candidates)} subjects have a "
                "gallery image"
            )
        is_drawn = table["subject"].isin(rng.choice(candidates, split.people, replace=False))
        roles[~is_drawn & (roles != BACKGROUND)] = UNUSED
    return roles


def _group_probes(roles: np.ndarray) -> dict[str, np.ndarray]:
    """Return the rows of each test, sorted by name."""
    names = sorted(set(roles) - {GALLERY, BACKGROUND, UNUSED})
    return {name: np.flatnonzero(roles == name) for name in names}


def find_split_errors(table: pd.DataFrame, split: Split) -> list[str]:
    """Return the errors of the split that can be found without reading the images."""
    if table.empty:
        return []
    roles, subjects = assign_roles(table, split), table["subject"]
    if GALLERY not in roles:
        examples = ", ".join(sorted(set(roles))[:12])
        return [f"no image has the condition 'gallery', only {examples}; see the split keys"]
    is_enrolled = subjects.isin(set(subjects[roles == GALLERY]))
    is_probe = (subjects != "") & ~np.isin(roles, [UNUSED, BACKGROUND])
    masks = {
        "has no gallery image": is_probe & ~is_enrolled,
        "is enrolled and background": is_enrolled & (roles == BACKGROUND),
    }
    return [
        f"{row}: {subject} {message}"
        for message, mask in masks.items()
        for row, subject in subjects[mask].drop_duplicates().items()
    ]


def find_first_copies(faces: Faces) -> np.ndarray:
    """Return the row of each image's first occurrence."""
    return np.flatnonzero(~pd.Series(faces.image_ids).duplicated())


def _drop_duplicates(faces: Faces, roles: np.ndarray) -> np.ndarray:
    """Return `roles`, with `UNUSED` for each later duplicate of an image in the same role."""
    is_repeated = pd.DataFrame({"image": faces.image_ids, "role": roles}).duplicated()
    return np.where(is_repeated, UNUSED, roles).astype(object)


def make_fold(faces: Faces, split: Split, seed: int, split_index: int = 0) -> Fold:
    table, roles = faces.table, np.full(len(faces), UNUSED, object)
    # A random split could put the duplicates of an image on both sides.
    rows = find_first_copies(faces) if is_random(table, split) else np.arange(len(faces))
    roles[rows] = assign_roles(table.iloc[rows], split, [seed, split_index])
    roles = _drop_duplicates(faces, roles)
    subjects = sorted(set(table["subject"][roles == GALLERY]))
    is_fitted = np.isin(roles, [GALLERY, BACKGROUND])
    if (subject_count := table["subject"][is_fitted].nunique()) < 2:
        raise InputError(
            f"{faces.source}: the gallery needs at least 2 subjects, and has {subject_count}"
        )
    is_probe = ~is_fitted & (roles != UNUSED) & table["subject"].isin(subjects).to_numpy()
    _reject_leaks(faces, is_probe & np.isin(faces.image_ids, faces.image_ids[is_fitted]))
    return Fold(
        split_index,
        np.flatnonzero(is_fitted),
        subjects,
        _group_probes(np.where(is_probe, roles, UNUSED)),
        acquisition_failures=_find_excluded_probes(faces, split, subjects),
    )


def find_gallery_rows(table: pd.DataFrame, split: Split, seed: int) -> np.ndarray:
    """Return the rows that the first fold fits, if no image is a duplicate or fails to acquire."""
    return np.flatnonzero(np.isin(assign_roles(table, split, [seed, 0]), [GALLERY, BACKGROUND]))


def _find_excluded_probes(
    faces: Faces, split: Split, enrolled: list[str] | None = None
) -> dict[str, pd.DataFrame]:
    """By test, return the probes that failed to acquire, or whose subject is not `enrolled`."""
    if faces.failures.empty:
        return {}
    table = pd.concat([faces.table, faces.failures])
    roles = assign_roles(table, split.model_copy(update={"people": None}))
    if is_random(table, split):  # the gallery is drawn from the acquired images
        roles[roles == GALLERY] = PROBE
    is_excluded = np.arange(len(table)) >= len(faces)
    if enrolled is not None:
        is_enrolled = table["subject"].isin(enrolled).to_numpy()
        # With `split.people`, the subjects that were not drawn take no part in the test.
        is_excluded = is_excluded & is_enrolled if split.people else is_excluded | ~is_enrolled
    tests = _group_probes(np.where(is_excluded, roles, UNUSED))
    return {name: table.iloc[rows] for name, rows in tests.items()}


def _reject_leaks(faces: Faces, is_leaked: np.ndarray) -> None:
    rows = faces.table.index[is_leaked]
    raise_input_errors(faces.source, [f"{row}: this probe is in the gallery too" for row in rows])


def make_model_fold(
    faces: Faces, split: Split, tests: list[str] | None, subjects: list[str], known: np.ndarray
) -> Fold:
    """Return the tests of a saved model of `subjects`. `known` marks its gallery's images."""
    raise_input_errors("the model and the data", find_spelling_errors([*subjects, *faces.labels]))
    roles = assign_roles(faces.table, split)
    if is_random(faces.table, split):  # every image that it was not trained on is a probe
        roles[roles != BACKGROUND] = PROBE
        roles[known] = GALLERY
    roles = _drop_duplicates(faces, roles)
    selected = _select_tests(_group_probes(roles), tests)
    _reject_leaks(faces, known & np.isin(roles, list(selected)))
    failures = _find_excluded_probes(faces, split)
    return Fold(0, np.empty(0, int), subjects, selected, acquisition_failures=failures)


def _select_tests(tests: dict[str, np.ndarray], names: list[str] | None) -> dict[str, np.ndarray]:
    if not tests:
        raise InputError(
            "no image is left to probe with: each subject needs more images than the gallery takes "
            f"(split.gallery_size, {DEFAULT_GALLERY_SIZE} by default)"
        )
    if unknown := [name for name in names or () if name not in tests]:
        raise InputError(f"tests: there is no test {unknown[0]!r}, only {', '.join(tests)}")
    return {name: tests[name] for name in names or tests}


def make_folds(
    faces: Faces, split: Split, seed: int, tests: list[str] | None, is_open_set: bool
) -> list[Fold]:
    """Return a fold for each repeat, or with `is_open_set` one for each non-enrolled group."""
    if split.repeats > 1 and not (is_random(faces.table, split) or split.people):
        raise InputError("split.repeats needs a random split: give split.gallery_size too")
    folds, min_subjects = [], OPEN_SET_FOLD_COUNT if is_open_set else 2
    for split_index in range(split.repeats):
        fold = make_fold(faces, split, seed, split_index)
        fold.tests = _select_tests(fold.tests, tests)
        if len(fold.subjects) < min_subjects:
            raise InputError(
                f"{faces.source}: this protocol needs {min_subjects} enrolled subjects, and there "
                f"are {len(fold.subjects)}"
            )
        if is_open_set:
            folds += [_exclude_group(faces, fold, group) for group in range(OPEN_SET_FOLD_COUNT)]
        else:
            folds.append(fold)
    return folds


def _exclude_group(faces: Faces, fold: Fold, group: int) -> Fold:
    """Return `fold` with one group of its subjects removed from the gallery."""
    excluded = set(fold.subjects[group::OPEN_SET_FOLD_COUNT])
    return replace(
        fold,
        gallery=fold.gallery[~faces.table["subject"].iloc[fold.gallery].isin(excluded)],
        subjects=[subject for subject in fold.subjects if subject not in excluded],
        non_enrolled_group=group,
    )


def _read_pairs(path: Path) -> pd.DataFrame:
    pairs = read_table(path, ("path1", "path2", "same"), only_required=True)
    return pairs.assign(**{c: clean_paths(pairs[c]).map(clean_name) for c in ("path1", "path2")})


def find_unpaired_rows(table: pd.DataFrame, path: Path) -> np.ndarray:
    """Return the rows of the subjects that are in no pair of the file at `path`."""
    pairs = _read_pairs(path)
    is_paired = table["path"].map(clean_name).isin([*pairs["path1"], *pairs["path2"]])
    return np.flatnonzero(~table["subject"].isin(table["subject"][is_paired]))


def make_pair_fold(faces: Faces, path: Path) -> Fold:
    """Return the pairs of a CSV with `path1,path2,same`. The gallery is the unpaired subjects."""
    pairs, subjects = _read_pairs(path), faces.table["subject"]
    row_by_path = {clean_name(name): row for row, name in enumerate(faces.table["path"])}
    failed_paths = set(map(clean_name, faces.failures["path"]))
    has_failure = pairs[["path1", "path2"]].isin(failed_paths).any(axis=1)
    errors, rows = [], []
    for line, *paths, same in pairs[~has_failure].itertuples():
        if absent := [name for name in paths if name not in row_by_path]:
            errors.append(f"row {line}: {absent[0]} is not among the images of data.path")
            continue
        rows.append(pair := [row_by_path[name] for name in paths])
        first, second = (subjects.iat[row] for row in pair)
        if PAIR_LABELS.get(re.sub(r"([.,]0*)?(e\+00)?$", "", get_name_key(same))) != (
            first == second
        ):
            errors.append(
                f"row {line}: same is {same!r} (1 or 0), but the images show {first} and {second}"
            )
        elif faces.image_ids[pair[0]] == faces.image_ids[pair[1]]:
            errors.append(f"row {line}: both are the same image")
    raise_input_errors(path, errors)
    indices = np.array(rows, int).reshape(-1, 2)
    probes, references = indices[~pd.DataFrame(np.sort(faces.image_ids[indices])).duplicated()].T
    table = pd.concat([faces.table, faces.failures])
    gallery = np.intersect1d(find_unpaired_rows(table, path), find_first_copies(faces))
    if len(gallery) < 2:
        raise InputError(f"{path}: PCA is fitted on the subjects in no pair, and there are none")
    metadata = table.assign(path1=table["path"].map(clean_name)).drop_duplicates("path1")
    return Fold(
        0,
        gallery,
        [],
        {"pairs": np.ascontiguousarray(probes)},
        reference_indices=np.ascontiguousarray(references),
        acquisition_failures={"pairs": pairs[has_failure].merge(metadata, on="path1")},
    )


def make_lfw_folds(faces: Faces, data: Data, is_development: bool) -> list[Fold]:
    """Return View 2's folds, each trained on all other folds' subjects, or View 1's one fold."""
    assert data.path
    subjects = faces.table["subject"]
    keys = zip(subjects, faces.table["image"], strict=True)
    row_by_key = {key: row for row, key in enumerate(keys)}
    suffix = "DevTest" if is_development else ""
    fold_subjects = _read_lfw_subjects(_find_lfw_list(data.path, f"people{suffix}.txt"))
    all_subjects = set.union(*fold_subjects)
    if is_development:
        all_subjects.update(*_read_lfw_subjects(_find_lfw_list(data.path, "peopleDevTrain.txt")))
    fold_pairs = _read_lfw_pairs(path := _find_lfw_list(data.path, f"pairs{suffix}.txt"))
    if len(fold_pairs) != len(fold_subjects):
        raise InputError(
            f"{path} has {len(fold_pairs)} folds, and people{suffix}.txt has {len(fold_subjects)}"
        )
    errors = [
        f"{name}_{int(number):04} "
        + ("is missing or a failure to acquire" if name in names else "is of another fold")
        for names, pairs in zip(fold_subjects, fold_pairs, strict=True)
        for name, number in dict.fromkeys(key for pair in pairs for key in pair)
        if (name, number) not in row_by_key or name not in names
    ]
    raise_input_errors(path, errors[:20])

    folds = []
    for index, (names, pairs) in enumerate(zip(fold_subjects, fold_pairs, strict=True)):
        probes, references = np.array([[row_by_key[key] for key in pair] for pair in pairs]).T
        # LFW files a few images under two names, so another fold may have a test image.
        is_tested = np.isin(faces.image_ids, faces.image_ids[subjects.isin(names)])
        gallery = np.flatnonzero(subjects.isin(all_subjects) & ~is_tested)
        folds.append(Fold(index, gallery, [], {"pairs": probes}, reference_indices=references))
    return folds


def _find_lfw_list(root: Path, name: str) -> Path:
    if not (paths := [path for path in (root / name, root.parent / name) if path.is_file()]):
        raise InputError(f"LFW's {name} is neither in {root} nor beside it")
    return paths[0]


def _read_fields(path: Path) -> list[list[str]]:
    return [fields for line in read_text(path).splitlines() if (fields := line.split())]


def _read_lfw_subjects(path: Path) -> list[set[str]]:
    """Return each fold's subjects. A line with only a count starts a fold."""
    folds: list[set[str]] = [set()]
    for fields in _read_fields(path):
        if len(fields) == 1:
            folds.append(set())
        else:
            folds[-1].add(fields[0])
    folds = [fold for fold in folds if fold]
    if not folds or sum(map(len, folds)) != len(set.union(*folds)):
        raise InputError(f"{path} must list each subject in one fold")
    return folds


def _read_lfw_pairs(path: Path) -> list[list[tuple[ImageKey, ImageKey]]]:
    """Return each fold's pairs.

    The first line has the number of folds, unless that is 1, and the number of mated pairs per
    fold, which is also that of non-mated pairs.
    """
    try:
        header, *lines = _read_fields(path)
        fold_count, mated_count = map(int, ["1", *header][-2:])
        pairs = [
            ((name, str(int(number))), (other_name, str(int(other_number))))
            for name, number, other_name, other_number in (
                line if len(line) == 4 else [*line[:2], line[0], *line[2:]] for line in lines
            )
        ]
    except ValueError:
        raise InputError(f"{path}: expected counts, then 'name n n' or 'name n name n'") from None
    fold_size = 2 * mated_count
    if not pairs or len(pairs) != fold_count * fold_size:
        raise InputError(
            f"{path} has {len(pairs):,} pairs, but its first line says {fold_count * fold_size:,}"
        )
    return [pairs[start : start + fold_size] for start in range(0, len(pairs), fold_size)]
