"""Join the results of an experiment's points, and select a sweep's best points."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from torchface.config import Config
from torchface.config.sweeps import PROTOCOL_KEYS, Point, format_cell, is_subkey
from torchface.errors import InputError
from torchface.studies.rates import COMPARISON_COLUMNS
from torchface.studies.results import Finding, StudyResult, Tables

SEPARABILITY_BIAS_NOTE = (
    "Selecting the best point on these images biases its separability upwards. Confirm it on "
    "other subjects."
)


@dataclass(repr=False)
class ExperimentResult:
    """The results of a list of points. A run without `sweep` is one point with no swept keys."""

    config: Config
    points: list[Point]
    point_results: list[StudyResult]
    findings: list[Finding] = field(default_factory=list)
    conclusions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)  # seconds by phase
    output_directory: Path | None = None
    write_errors: list[str] = field(default_factory=list)  # one for each output that is missing

    @cached_property
    def key_columns(self) -> dict[str, str]:
        """The column of each swept key.

        A study's column keeps its meaning: `components` is the count that was used, and the
        requested count is `sweep.components`.
        """
        reserved = {
            column
            for result in self.point_results
            for table in (result.tables | result.curves | result.image_tables).values()
            for column in table
        }
        return {key: f"sweep.{key}" if key in reserved else key for key in self.points[0].values}

    @cached_property
    def tables(self) -> Tables:
        """Each table by the name of its CSV file."""
        tables = self.join_tables(result.tables for result in self.point_results)
        return {name: table.reset_index(drop=True) for name, table in tables.items()}

    @property
    def results(self) -> pd.DataFrame:
        return self.tables["results"]

    @property
    def summary(self) -> pd.DataFrame:
        """Empty for a study that has no summary.csv."""
        return self.tables.get("summary", pd.DataFrame())

    @property
    def comparisons(self) -> pd.DataFrame:
        """Empty if no two methods were compared."""
        return self.tables.get("comparisons", pd.DataFrame(columns=COMPARISON_COLUMNS))

    def __repr__(self) -> str:
        return f"<ExperimentResult: {self.config.study}, with the tables {', '.join(self.tables)}>"

    def raise_write_errors(self) -> None:
        if errors := "; ".join(self.write_errors):
            raise InputError(f"{self.output_directory} has every output but these: {errors}")

    def join_tables(self, tables_by_point: Iterable[Tables]) -> Tables:
        """Concatenate the points' tables. In a sweep, rows start with `point` and the keys."""
        if not self.config.sweep:
            return next(iter(tables_by_point))
        labels = pd.DataFrame(
            {"point": point.number}
            | {column: format_cell(point.values[key]) for key, column in self.key_columns.items()}
            for point in self.points
        )
        by_name = defaultdict(list)
        for point, tables in zip(self.points, tables_by_point, strict=True):
            for name, table in tables.items():
                by_name[name].append(table.assign(point=point.number))
        return {name: labels.merge(pd.concat(by_name[name]), on="point") for name in by_name}


def select_lowest_eer(experiment: ExperimentResult) -> str:
    """Add the table `best_points`: the summary's rows at each method's lowest EER.

    Points that differ in a protocol key are not compared, and the earlier point wins a tie. With
    `threshold_from`, that test's EER decides, and the rows are those of the other tests. Returns
    a note on the selection bias.
    """
    columns = experiment.key_columns
    protocol_columns = [columns[key] for key in columns if is_subkey(key, PROTOCOL_KEYS)]
    if len(protocol_columns) == len(columns):
        return (
            "These points differ in their trials and not in their method, so none is selected as "
            "the best. The lowest EER among them is biased downwards."
        )
    summary = experiment.tables["summary"]
    selection_test = getattr(experiment.config, "threshold_from", None)
    candidates = summary[summary["test"] == selection_test] if selection_test else summary
    groups = candidates.dropna(subset="eer").groupby(
        [*protocol_columns, "method", "test"], sort=False
    )
    best = summary.loc[groups["eer"].idxmin()]
    if selection_test:
        # Only a test that shares no image with the selection test has an HTER.
        held_out = summary.dropna(subset="hter") if "hter" in summary else summary[:0]
        best = best[["point", "method"]].merge(held_out)[summary.columns]
    if len(best):
        experiment.tables["best_points"] = best.assign(
            chosen_on=selection_test or best["test"]
        ).reset_index(drop=True)
    if selection_test:
        return (
            f"Each method's best point is selected on the test {selection_test}, and reported on "
            f"the tests that share no image with it. Its EER on {selection_test} is biased "
            "downwards."
        )
    return (
        "Selecting the best point on the test set biases its EER downwards. Set threshold_from to "
        "select on one test and report on the others."
    )
