"""Read the output directories of finished runs, of any release, and report their comparison."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from ruamel.yaml import YAML, YAMLError

from torchface.config import flatten_settings, serialize_config
from torchface.config.loading import remove_defaults
from torchface.config.sweeps import format_value, is_subkey
from torchface.data.names import escape_undecodable
from torchface.data.tables import unescape_formulas, write_table
from torchface.errors import InputError, format_exception
from torchface.report.drawing import ChartRenderer
from torchface.report.latex import write_latex
from torchface.report.output_directory import CHECKPOINT_DIRECTORY, format_point_directory
from torchface.report.plots import MAX_LINES
from torchface.report.record import BOB_COLUMNS, make_score_file_stems
from torchface.report.terminal import MAIN_COLUMNS
from torchface.report.writer import (
    STUDY_REPORTS,
    format_sections,
    save_figures,
    submit_plots,
    write_html,
)
from torchface.studies import STUDIES
from torchface.studies.comparison import Comparison, SavedPoint, SavedRun, SavedScores

TABLE_NAMES = ("results", "summary", "fused", "split", "figures/det", "figures/roc", "figures/cmc")
# These hold text, even where it reads 007 or NA.
TEXT_COLUMNS = (
    "method", "test", "path", "subject", "role", BOB_COLUMNS["claimed"], BOB_COLUMNS["subject"],
)  # fmt: skip
RATE_COLUMNS = {"method", "test", "components", "eer", "eer_low", "eer_high", "mated", "non_mated"}
SPLIT_COLUMNS = {"path", "subject", "role", "split", "fold"}
REQUIRED_COLUMNS = {
    "verification": {"split": SPLIT_COLUMNS, "summary": RATE_COLUMNS, "results": RATE_COLUMNS},
    "wavelets": {"split": SPLIT_COLUMNS, "summary": RATE_COLUMNS, "fused": RATE_COLUMNS},
    "image_size": {"split": {"path"}, "results": {"filter", "measure", "size", "value"}},
    "frequency_tuning": {},
}
TABLE_TITLES = {
    "summary": ("Results", "At the largest component count."),
    "results": ("Results", "Each measure at the size where it is highest."),
    "differences": (
        "Paired differences",
        "The method's EER minus the other's, in percentage points, on the same resamples. "
        "Holm's correction is over all rows.",
    ),
}


def read_runs(directories: Sequence[Path]) -> list[SavedRun]:
    """Each run is named by its directory, with as much of the path as makes the names unique."""
    paths = [directory.resolve() for directory in directories]
    if len(set(paths)) < max(2, len(paths)):
        raise InputError("compare takes two or more run directories, each once")
    if len({path.name for path in paths}) < len(paths):
        common_directory = os.path.commonpath([path.parent for path in paths])
        names = [str(path.relative_to(common_directory)) for path in paths]
    else:
        names = [path.name for path in paths]
    runs = []
    for directory, name in zip(directories, names, strict=True):
        _check_finished(directory)
        try:
            runs.append(_read_run(directory, escape_undecodable(name)))
        except (ValueError, KeyError, TypeError, AttributeError, YAMLError) as error:
            raise InputError(f"{directory} is a damaged run: {format_exception(error)}") from None
    return runs


def _check_finished(directory: Path) -> None:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory; expected the output directory of a run")
    required_files = "results.csv", "config.yaml", "run.json", "split.csv"
    if missing := [name for name in required_files if not (directory / name).is_file()]:
        if (directory / CHECKPOINT_DIRECTORY).is_dir():
            raise InputError(f"{directory} holds a sweep that is not finished; resume it first")
        if (directory / "model.safetensors").is_file():
            raise InputError(
                f"{directory} holds a trained model and no results; evaluate it with model="
            )
        raise InputError(f"{directory} is not a finished run: it has no {missing[0]}")


def _read_run(directory: Path, name: str) -> SavedRun:
    # The config is not validated, since another release may have keys that this one lacks.
    config = YAML(typ="safe", pure=True).load(directory / "config.yaml")
    metadata = json.loads((directory / "run.json").read_bytes())
    paths = (directory / f"{table_name}.csv" for table_name in TABLE_NAMES)
    tables = {path.stem: _read_table(path) for path in paths if path.is_file()}
    for table_name, columns in REQUIRED_COLUMNS[config["study"]].items():
        if missing := columns - set(tables.get(table_name, ())):
            raise ValueError(f"{table_name}.csv is missing, or has no column {min(missing)}")
    if missing := {"data_sha256", "seed"} - set(metadata):
        raise ValueError(f"run.json has no {min(missing)}")

    points = []
    for point in metadata.pop("points", [{}]):
        point_tables, score_directory = tables, directory / "scores"
        if point:
            point_tables = {
                table_name: rows
                for table_name, table in tables.items()
                if len(rows := _select_point(table, point))
            }
            score_directory /= format_point_directory(point["point"])
        read_scores = partial(_read_scores, score_directory, point_tables.get("summary"))
        points.append(
            SavedPoint(name, point.get("values", {}), metadata | point, point_tables, read_scores)
        )
    return SavedRun(name, config["study"], _flatten_config(config), points)


def _flatten_config(config: dict[str, Any]) -> dict[str, Any]:
    """A key that is newer than the run has its default, and a swept key has all its values."""
    with suppress(InputError):  # a later release may have keys that this one lacks
        config = remove_defaults(config)
    grid = config.pop("sweep", None) or {}
    settings = dict(flatten_settings(config))
    defaults = flatten_settings(serialize_config(STUDIES[config["study"]].config_class()))
    settings = {key: value for key, value in defaults if not is_subkey(key, settings)} | settings
    settings = {key: value for key, value in settings.items() if not is_subkey(key, grid)}
    return settings | {key: {"sweep": values} for key, values in grid.items()}


def _select_point(table: pd.DataFrame, point: dict[str, Any]) -> pd.DataFrame:
    """A sweep's tables start with `point` and a column for each key. Figure data adds `line`."""
    rows = table[table["point"] == point["point"]].iloc[:, 1 + len(point["values"]) :]
    return rows.drop(columns="line", errors="ignore")


def _read_table(path: Path) -> pd.DataFrame:
    columns = pd.read_csv(path, nrows=0).columns
    text_columns = columns.intersection(TEXT_COLUMNS)
    table = pd.read_csv(
        path,
        dtype=dict.fromkeys(text_columns, str),
        keep_default_na=False,
        na_values={column: ["", "nan"] for column in columns.drop(text_columns)},
        low_memory=False,
    )
    return table.assign(**{column: unescape_formulas(table[column]) for column in text_columns})


def _read_scores(
    directory: Path, summary: pd.DataFrame, method: str, test: str
) -> list[SavedScores]:
    """Read each fold's bob file. The list is empty unless all trials of the summary are there."""
    keys = list(zip(summary["method"], summary["test"], strict=True))
    stem = make_score_file_stems(keys)[method, test]
    paths = list(filter(Path.is_file, [directory / f"{stem}.csv"]))
    while (path := directory / f"{stem}-round{len(paths)}.csv").is_file():
        paths.append(path)
    folds = []
    for path in paths:
        try:
            table = _read_table(path).dropna(subset="score")  # NaN is a failure to acquire
            scores = torch.tensor(table["score"].to_numpy(np.float32))
            subjects = table[BOB_COLUMNS["subject"]].to_numpy()
            is_mated = subjects == table[BOB_COLUMNS["claimed"]].to_numpy()
        except (ValueError, KeyError) as error:
            raise InputError(f"{path} is damaged: {format_exception(error)}") from None
        folds.append(
            SavedScores(
                scores[is_mated], scores[~is_mated], subjects[is_mated], subjects[~is_mated]
            )
        )
    row = summary.iloc[keys.index((method, test))]
    if sum(len(f.mated) + len(f.non_mated) for f in folds) != row["mated"] + row["non_mated"]:
        return []
    return [fold for fold in folds if len(fold.mated) and len(fold.non_mated)]


def _tabulate_by_run(values: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """Make a row for each key, and a column for each run."""
    names = list(next(iter(values.values()), ()))
    cells = [[key, *map(format_value, row.values())] for key, row in values.items()]
    return pd.DataFrame(cells, columns=["key_" if "key" in names else "key", *names])


def format_comparison(comparison: Comparison) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the sections and the conclusions that the terminal and the HTML page show."""
    inputs = {
        "settings": _tabulate_by_run(comparison.settings),
        # SHA-256 digests are abbreviated.
        "data": _tabulate_by_run(comparison.data).replace(
            r"\b(\w{12})[0-9a-f]{52}\b", r"\1…", regex=True
        ),
    }
    tables = comparison.tables | {"differences": comparison.differences}
    if "summary" in tables:
        tables["summary"] = tables["summary"].filter(["run", *MAIN_COLUMNS])
    # The columns of `inputs` are the names of runs, which `format_table` must not interpret.
    sections = [
        {"title": f"{name.capitalize()} that differ", "caption": "", "cells": table}
        for name, table in inputs.items()
        if len(table)
    ]
    identical = " and ".join(name for name, table in inputs.items() if table.empty)
    conclusions = [f"The runs have the same {identical}."] if identical else []
    return sections + format_sections(tables, TABLE_TITLES), conclusions + comparison.notes


def write_comparison(
    directory: Path, comparison: Comparison, study: str, renderer: ChartRenderer
) -> list[str]:
    """Write the comparison's files, and return the notes on its figures."""
    lines, notes = comparison.results.filter(["run", "method"]).drop_duplicates(), []
    if len(lines) > MAX_LINES:
        notes.append(f"The figures show the first {MAX_LINES} of {len(lines)} lines.")
    lines = lines[:MAX_LINES].assign(line=lambda rows: rows["run"])
    if "method" in lines and lines["method"].nunique() > 1:
        lines["line"] += ", " + lines["method"]
    curves = comparison.tables | comparison.curves
    tables = {name: table.merge(lines) for name, table in curves.items()}
    plots = submit_plots(
        directory / "figures", STUDY_REPORTS[study].plot_overlays(tables), renderer
    )

    for name, table in {
        "settings": _tabulate_by_run(comparison.settings),
        "data": _tabulate_by_run(comparison.data),
        "results": comparison.results,
        "differences": comparison.differences,
    }.items():
        if len(table):
            write_table(table, directory / f"{name}.csv")
    differences = {"differences": comparison.differences} if len(comparison.differences) else {}
    write_latex(directory / "latex", comparison.tables | differences, ["run"])
    sections, conclusions = format_comparison(comparison)
    write_html(
        directory / "report.html",
        save_figures(directory / "figures", plots, renderer, notes),
        title="Comparison of runs",
        notes=notes,
        conclusions=conclusions,
        tables=sections,
        leading_table_count=len(sections),
    )
    return notes
