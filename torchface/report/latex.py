"""LaTeX tables. They need only booktabs, and compile with pdflatex in any font encoding."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from torchface.report.output_directory import write_text
from torchface.report.terminal import MAIN_COLUMNS, format_cell, format_table
from torchface.studies.results import Tables

TABLE_NAMES = (
    "summary", "best_points", "comparisons", "operating_points", "groups", "splits", "peaks",
    "best", "results", "differences", "tuning",
)  # fmt: skip
MAX_INLINE_INTERVALS = 2  # with more tests, intervals get their own row to keep the table narrow
MAX_HEADING_WIDTH = 14  # characters
RATE_HEADINGS = {"eer": "EER (%)", "hter": "HTER (%)", "accuracy": "accuracy (%)"}
SIGNIFICANCE_LEVEL = 0.05
MARKS_COMMENT = (
    "% Bold: the lowest EER of a test (in a sweep, at each point). Underlined: not significantly\n"
    f"% worse than that (paired test over subjects, Holm-corrected p >= {SIGNIFICANCE_LEVEL}).\n"
)
NUMBER_PATTERN = re.compile(r"(–|-?(inf|[\d.]+(e[+-]\d+)?))?( (to|±) \S+| ?\([\d.e–-]+\))?")

GREEK = {
    symbol: unicodedata.name(symbol).split()[-1].lower() for symbol in "αβγδεζηθικμνξπρστυφχψω"
}
GREEK |= {"λ": "lambda", "ς": "varsigma"}  # which Unicode names otherwise
GREEK |= {symbol: GREEK[symbol.lower()].title() for symbol in "ΓΔΘΛΞΠΣΥΦΨΩ"}
MATH_SYMBOLS = GREEK | {
    "×": "times", "±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "·": "cdot", "∞": "infty",
    "→": "rightarrow", "$": "mathdollar",
}  # fmt: skip
SYMBOLS = {
    **{symbol: f"\\{symbol}" for symbol in "&%#_{}"},
    # At the start of a row, [ and * would be read as part of the \\ before it.
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},
    **{symbol: f"$\\{name}$" for symbol, name in MATH_SYMBOLS.items()},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": "$<$", ">": "$>$", "|": "$|$", '"': r"\texttt{\char34}", "`": "{`}",
    "–": "--", "—": "---", "−": "$-$", "′": "$'$", "°": r"$^\circ$", "²": "$^2$", "³": "$^3$",
    "‘": "{`}", "’": "{'}", "“": "``", "”": "''", "ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}",
    "œ": r"\oe{}", "Œ": r"\OE{}", "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}",
    "ı": r"\i{}",
}  # fmt: skip
# LaTeX's command for each of Unicode's combining accents.
ACCENTS = dict(zip(
    "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
    "`'^~=u.\"rHvdc",
    strict=True,
))  # fmt: skip


def escape_text(text: str) -> str:
    r"""Escape `text` for LaTeX. A character without a glyph in pdflatex becomes its code point.

    Example:
        >>> print(escape_text("σ_1 & Zoë 脸"))
        $\sigma$\_1 \& Zo\"{e} {[}U+8138{]}
    """
    # Two consecutive hyphens would form a dash.
    segments = re.split(r"(?<=-)(?=-)", unicodedata.normalize("NFC", text))
    return "{}".join("".join(map(_escape_character, segment)) for segment in segments)


def _escape_character(character: str) -> str:
    if character in SYMBOLS:
        return SYMBOLS[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    decomposed = unicodedata.normalize("NFKD", character)
    base, marks = decomposed[0], decomposed[1:]
    if marks and not base.isspace() and all(mark in ACCENTS for mark in marks):
        if len(marks) == 1 and base.isascii():
            return f"\\{ACCENTS[marks[0]]}{{{base}}}"
        return _escape_character(base)  # TeX's accents do not stack, or apply to math symbols
    if decomposed != character and (decomposed.isascii() or not marks):  # a ligature, or µ
        return "".join(map(_escape_character, decomposed))
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _format_heading(text: str, alignment: str) -> str:
    """Wrap a long heading, which would otherwise widen a column of short numbers."""
    lines = [""]
    for word in re.split(r"(?<=[ +.-])", text):
        if lines[-1] and len(lines[-1] + word) > MAX_HEADING_WIDTH:
            lines.append("")
        lines[-1] += word
    body = r" \\ ".join(escape_text(line.strip()) for line in lines)
    if len(lines) == 1:
        return body
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{body}\end{{tabular}}"


def format_tabular(
    cells: pd.DataFrame,
    group_heading: str = "",
    group_size: int = 0,
    marks: Mapping[tuple[int, int], str] | None = None,
) -> str:
    """Format a table of text as a `tabular`, with its numeric columns aligned right.

    `group_heading` spans the last `group_size` columns. `marks` maps a row and a column index to
    the command that is applied to the first word of that cell.
    """
    columns, alignments = [], ""
    for heading, column in cells.items():
        is_numeric = all(NUMBER_PATTERN.fullmatch(text) for text in column)
        texts = [re.sub(r"(?<!\S)-", "−", text) for text in column] if is_numeric else column
        alignments += "r" if is_numeric else "l"
        columns.append([_format_heading(heading, alignments[-1]), *map(escape_text, texts)])
    for (row_index, column_index), command in (marks or {}).items():
        word, space, rest = columns[column_index][1 + row_index].partition(" ")
        columns[column_index][1 + row_index] = f"\\{command}{{{word}}}{space}{rest}"
    header, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}",
        r"\toprule",
    ]
    if group_heading:
        offset = len(columns) - group_size
        lines += [
            "& " * offset
            + rf"\multicolumn{{{group_size}}}{{c}}{{{escape_text(group_heading)}}} \\",
            rf"\cmidrule(l){{{offset + 1}-{len(columns)}}}",
        ]
    return "\n".join([*lines, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _choose_marks(summary: pd.DataFrame, differences: pd.DataFrame) -> dict[Any, str]:
    """Map the index of each lowest EER, and of those not significantly worse, to a command.

    A test is marked only if all its other rows have a p-value against the best one. Otherwise a
    row without a mark would read as significantly worse.
    """

    def get_key(row: Any, run: str = "run", method: str = "method") -> tuple[Any, ...]:
        return row.get("point"), row["test"], row.get(run), row[method]

    p_values = {
        frozenset([get_key(row), get_key(row, "other_run", "other")]): row["p_holm"]
        for row in differences.to_dict("records")
    }
    marks: dict[Any, str] = {}
    for _, rows in summary.dropna(subset="eer").groupby([*summary.filter(["point", "test"])]):
        best = rows.loc[rows["eer"].idxmin()]
        others = {
            index: p_values.get(frozenset([get_key(row), get_key(best)]), math.nan)
            for index, row in rows.drop(best.name).iterrows()
        }
        if others and all(map(pd.notna, others.values())):
            marks |= {index: "underline" for index, p in others.items() if p >= SIGNIFICANCE_LEVEL}
            marks |= dict.fromkeys(rows.index[rows["eer"] - best["eer"] < 1e-12], "textbf")
    return marks


def format_rates_by_test(
    summary: pd.DataFrame, rate: str, key_columns: Sequence[str], marks: Mapping[Any, str]
) -> str:
    """Format the usual table of a paper: a row for each method, and a column for each test."""
    summary = summary.dropna(subset=rate)
    names = format_table(summary[[*key_columns, "method"]], key_columns)
    separator = " " if summary["test"].nunique() <= MAX_INLINE_INTERVALS else "\n"
    # By the method's name cells and the line of its entry, the text for each test.
    rows: dict[tuple[tuple[str, ...], int], dict[str, str]] = {}
    marked_cells = {}
    for name, (index, row) in zip(map(tuple, names.to_numpy()), summary.iterrows(), strict=True):
        text = format_cell(rate, row[rate])
        if pd.notna(row.get(f"{rate}_se")):
            text += f" ± {format_cell(rate, row[f'{rate}_se'])}"
        if pd.notna(row.get(f"{rate}_low")):
            low, high = (format_cell(rate, row[f"{rate}_{bound}"]) for bound in ("low", "high"))
            text += f"{separator}({low}–{high})"
        for line_index, line in enumerate(text.splitlines()):
            rows.setdefault((name, line_index), {})[row["test"]] = line
        if index in marks:
            marked_cells[list(rows).index((name, 0)), row["test"]] = marks[index]
    labels = pd.DataFrame(
        [["" if line_index else cell for cell in name] for name, line_index in rows],
        columns=names.columns,
    )
    rates = pd.DataFrame(list(rows.values())).fillna("–")
    commands = {
        (row_index, labels.shape[1] + list(rates).index(test)): command
        for (row_index, test), command in marked_cells.items()
    }
    cells = pd.concat([labels, rates], axis=1)
    tabular = format_tabular(cells, RATE_HEADINGS[rate], rates.shape[1], commands)
    return MARKS_COMMENT + tabular if marks else tabular


def write_latex(directory: Path, tables: Tables, key_columns: Sequence[str] = ()) -> None:
    """`key_columns` identify the point of a sweep, or the run, that a row belongs to."""
    directory.mkdir()
    for name in tables.keys() & TABLE_NAMES:
        table = tables[name].drop(columns="point", errors="ignore")
        if name in ("summary", "best_points"):
            table = table.filter([*key_columns, *MAIN_COLUMNS])
        write_text(directory / f"{name}.tex", format_tabular(format_table(table, key_columns)))
    summary = tables.get("summary", pd.DataFrame()).dropna(axis=1, how="all")
    differences = tables.get("comparisons", tables.get("differences"))
    for rate in RATE_HEADINGS.keys() & set(summary):
        is_tested = rate == "eer" and differences is not None
        marks = _choose_marks(summary, differences) if is_tested else {}
        text = format_rates_by_test(summary, rate, key_columns, marks)
        write_text(directory / f"{rate}.tex", text)
