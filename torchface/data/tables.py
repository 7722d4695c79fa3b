"""Read and write CSV tables, in the dialects that users and spreadsheets produce."""

import io
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from torchface.data.names import clean_name
from torchface.errors import InputError
from torchface.files import write_atomically

MAX_TABLE_BYTES = 2**28
MAX_ROWS = 5_000_000
MAX_COLUMNS = 1000
MAX_TITLE_LINES = 50
CHUNK_ROWS = 100_000
FORMULA_START = r"(?=\s*[=+\-@]|[\t\r])"
SEPARATORS = ",;\t|"


def check_file_size(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is over {MAX_TABLE_BYTES:,} bytes, the limit")


def read_text(path: Path) -> str:
    check_file_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as 'CSV UTF-8'") from None


def normalize_column_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().strip("\"'").strip().lower())


def read_table(path: Path, required: Sequence[str], only_required: bool = False) -> pd.DataFrame:
    """Read every cell as stripped text, indexed by the row number that a spreadsheet shows.

    The header is the first line that names the `required` columns. It determines the separator.
    """
    text = read_text(path)
    if text.count("\n") > MAX_ROWS:
        raise InputError(f"{path} has over {MAX_ROWS:,} rows, the limit")
    header_index, separator = _find_header(path, text, required)
    body = io.BytesIO(text.split("\n", header_index)[-1].encode())
    del text
    column_count = 1 + max(line.count(separator.encode()) for line in body)
    if column_count > MAX_COLUMNS:
        raise InputError(f"{path} has over {MAX_COLUMNS:,} columns, the limit")
    body.seek(0)
    names, tables = None, []
    try:
        for chunk in pd.read_csv(
            body, sep=separator, names=range(column_count), dtype=str, na_filter=False,
            skip_blank_lines=False, skipinitialspace=True, chunksize=CHUNK_ROWS,
        ):  # fmt: skip
            cells = chunk.apply(lambda column: column.str.strip())
            cells.index += header_index + 1
            if names is None:
                names, cells = cells.iloc[0].map(normalize_column_name), cells.iloc[1:]
            cells = _name_columns(path, cells[(cells != "").any(axis=1)], names, separator)
            tables.append(cells[list(required)] if only_required else cells)
    except pd.errors.ParserError as error:
        raise InputError(f"{path}: a quotation mark is not closed ({str(error).strip()})") from None
    if (table := pd.concat(tables)).empty:
        raise InputError(f"{path} has no rows below its header")
    return table


def _name_columns(
    path: Path, cells: pd.DataFrame, names: pd.Series, separator: str
) -> pd.DataFrame:
    """Return the columns that have a name in the header, under that name."""
    names = names[names != ""]
    if len(long_rows := cells.index[(cells.iloc[:, names.index[-1] + 1 :] != "").any(axis=1)]):
        raise InputError(
            f"{path}, row {long_rows[0]}: more cells than the header has names; "
            f"a value that contains {separator!r} needs quotation marks"
        )
    if names.duplicated().any():
        raise InputError(f"{path}: two columns are named {names[names.duplicated()].iloc[0]}")
    return cells[names.index].set_axis(names.tolist(), axis=1)


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[int, str]:
    """Return the header's line index and its separator."""
    lines = text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]
    for (index, line), separator in product(enumerate(lines), SEPARATORS):
        if set(required) <= set(map(normalize_column_name, line.split(separator, MAX_COLUMNS))):
            return index, separator
    raise InputError(
        f"{path}: found no header with the columns {', '.join(required)}, "
        "separated by commas, semicolons, tabs or bars"
    )


def parse_numbers(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the cells as floats, with NaN for blanks, and an error for each invalid number.

    The decimal mark is inferred from the whole table, since `1,234` alone is ambiguous.
    """
    try:
        return cells.where(cells != "", "nan").astype(float), []
    except ValueError:
        text = (
            cells.stack()
            .str.normalize("NFKC")
            .replace({"−": "-", r"(?<=\d)[\s'’](?=\d{3})": ""}, regex=True)
        )
    has_comma, has_point = (text.str.contains(mark, regex=False) for mark in ",.")
    may_be_grouped = text.str.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
    # Apart from the decimal mark, marks are valid only between thousands: 2,0.8 is two numbers.
    if (~may_be_grouped & text.str.contains(r",[^.]*$")).any():  # the decimal mark is a comma
        is_ambiguous = may_be_grouped & has_point
        is_valid = ~(has_comma & has_point) | text.str.fullmatch(r"[+-]?\d{1,3}(\.\d{3})+,\d*")
        normalized = text.where(~has_comma, text.str.replace(".", "").str.replace(",", "."))
    else:
        is_ambiguous = may_be_grouped & has_comma
        is_valid = ~has_comma | text.str.fullmatch(r"[+-]?\d{1,3}(,\d{3})+(\.\d*)?")
        normalized = text.str.replace(",", "")
    values = pd.to_numeric(normalized.where(is_valid, ""), errors="coerce").astype(float)
    is_invalid = values.isna() & ~text.str.lower().isin(["", "nan"])
    errors = [
        f"row {row}: {column} is {cells.at[row, column]!r}, "
        + (
            "which is ambiguous; use a decimal point and no thousands separator"
            if is_ambiguous[row, column]
            else "not a number"
        )
        for row, column in text.index[is_ambiguous | is_invalid]
    ]
    return values.unstack().loc[cells.index, cells.columns], errors


def find_column(table: pd.DataFrame, name: str, key: str) -> str:
    """Return the column that the config key `key` refers to as `name`."""
    if (column := name if name in table else normalize_column_name(name)) not in table:
        raise InputError(f"{key}: there is no column {name!r}, only {', '.join(table.columns)}")
    return column


def match_rows(table: pd.DataFrame, name: str, values: Sequence[str], key: str) -> np.ndarray:
    """Return a mask of the rows with one of `values` in a column. Each value must occur."""
    column, values = table[find_column(table, name, key)], list(map(clean_name, values))
    column = column.map(clean_name) if pd.api.types.is_string_dtype(column) else column
    if absent := sorted(set(values) - set(column)):
        examples = ", ".join(map(str, column.unique()[:12]))
        raise InputError(f"{key}: no image has the {name} {absent[0]!r}; some have {examples}")
    return column.isin(values).to_numpy()


def unescape_formulas(cells: pd.Series) -> pd.Series:
    """Remove the apostrophes that `write_table` adds."""
    return cells.str.replace(f"^'{FORMULA_START}", "", regex=True)


def write_table(table: pd.DataFrame, path: Path, missing: str = "") -> None:
    """Save as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    escaped = table.copy()
    for column in table.columns:
        if not pd.api.types.is_numeric_dtype(table[column]):
            text = table[column].astype("string")
            escaped[column] = text.str.replace(f"^{FORMULA_START}", "'", regex=True)
    with write_atomically(path) as temporary_path:
        escaped.to_csv(temporary_path, index=False, na_rep=missing, lineterminator="\n")
