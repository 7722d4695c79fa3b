"""Format tables for reading, with rates in percent, and show tables and progress in a terminal.

Names are always plain text, never markup.
"""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from torchface import progress
from torchface.config.sweeps import format_value

RATE_HEADINGS = {
    "eer": "EER %",
    "eer_sd": "sd over splits %",
    "fmr": "FMR %",
    "fnmr": "FNMR %",
    "hter": "HTER %",
    "rank1": "rank-1 %",
    "target_fmr": "target FMR %",
    "accuracy": "accuracy %",
    "accuracy_se": "standard error %",
    "fmr_strangers": "non-enrolled FMR %",
    "fmr_enrolled": "enrolled FMR %",
    "fpir": "FPIR %",
    "fnir": "FNIR %",
    "difference": "difference",
}
HEADINGS = RATE_HEADINGS | {
    "auc": "AUC", "d_prime": "d′", "non_mated": "non-mated", "nu": "ν", "mu": "μ",
    "significant": "interval excludes 0", "p_value": "p", "p_holm": "p (Holm)",
}  # fmt: skip
COUNT_COLUMNS = {"mated", "non_mated", "failures_to_acquire"}
# The columns of a summary in the terminal and in LaTeX.
MAIN_COLUMNS = [
    "method", "test", "chosen_on", "components", "accuracy", "accuracy_se", "eer", "eer_low",
    "eer_high", "eer_sd", "mated", "non_mated", "rank1", "fmr", "fnmr", "hter",
    "fmr_strangers", "fmr_enrolled", "fpir", "fnir", "failures_to_acquire",
]  # fmt: skip


def format_cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if column in COUNT_COLUMNS:  # these are floats if some rows lack them
        return str(int(value))
    if column in ("p_value", "p_holm"):
        return f"{value:.3g}"
    if column == "target_fmr":
        return f"{100 * value:g}"
    if column in RATE_HEADINGS:
        # A small rate must not read 0.00. Below 1e-9, a difference is a rounding error.
        return format(100 * value, ".2g" if 1e-9 < abs(value) < 5e-5 else "z.2f")
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_table(table: pd.DataFrame, key_columns: Collection[str] = ()) -> pd.DataFrame:
    """Convert every cell to text, join the bounds of intervals, and drop empty columns.

    `key_columns` hold swept settings, which keep their heading and all their digits.
    """
    table = table.dropna(axis=1, how="all").drop(columns=["splits", "synthetic"], errors="ignore")
    cells = {
        column: [
            format_value(value)
            if column in key_columns and pd.notna(value)
            else format_cell(column, value)
            for value in table[column].tolist()
        ]
        for column in table
    }
    headings = {
        column: HEADINGS.get(column, column.replace("_", " "))
        for column in table
        if column not in key_columns
    }
    for rate, low, high in (("eer", "eer_low", "eer_high"), ("difference", "low", "high")):
        if {rate, low, high} <= set(table):
            cells[low] = [
                " to ".join(format_cell(rate, bound) for bound in bounds).replace("– to –", "–")
                for bounds in zip(table[low], table[high], strict=True)
            ]
            headings[low] = "95% interval"
            del cells[high]
    if cells.pop("resolved", None):
        note = "too few non-mated trials for this FMR"
        cells["note"] = ["" if is_resolved else note for is_resolved in table["resolved"]]
    return pd.DataFrame(cells).rename(columns=headings)


def print_table(cells: pd.DataFrame, title: str = "") -> None:
    """Print the result of `format_table`."""
    if title:
        print(title)
    table = Table(*cells.columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in cells.to_numpy():
        table.add_row(*row)
    # The width is unlimited, since a narrow terminal would truncate the names.
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    with console.capture() as capture:  # on a closed pipe rich would exit, before files are written
        console.print(table)
    print(capture.get(), end="")


@contextmanager
def show_progress() -> Iterator[None]:
    """Show a bar on stderr for each `track_progress` loop in the block."""
    console = Console(stderr=True)
    with Progress(
        *("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),  # or rich would send piped results to stderr
    ) as bars:

        def track_items(items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
            task = bars.add_task(description, total=total)
            for item in items:
                yield item
                bars.advance(task)
            bars.remove_task(task)

        token = progress.display.set(track_items)
        try:
            yield
        finally:
            progress.display.reset(token)
