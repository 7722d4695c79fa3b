"""Compare finished runs: their settings, their data, and the differences in their results."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchface import measures
from torchface.config import Degradation
from torchface.config.sweeps import format_point
from torchface.errors import InputError, format_list
from torchface.studies.rates import build_difference_table, compute_det_curves, summarise_difference
from torchface.studies.results import Tables, format_test_name

DATA_KEYS = ("data", "data_sha256", "people", "images", "framing")  # of run.json
DIFFERENCE_COLUMNS = [
    "test", "run", "method", "other_run", "other", "difference", "low", "high", "significant",
    "p_value", "p_holm",
]  # fmt: skip


class SavedScores(NamedTuple):
    """One fold's trials, from a score file."""

    mated: Tensor
    non_mated: Tensor
    mated_subjects: np.ndarray  # the subject of each trial's probe
    non_mated_subjects: np.ndarray


@dataclass(eq=False)
class SavedPoint:
    """A finished run, or one point of a finished sweep."""

    run_name: str
    values: dict[str, Any]  # of the swept keys
    metadata: dict[str, Any]  # as in run.json
    tables: Tables
    read_scores: Callable[[str, str], list[SavedScores]]  # by method and test; empty if not saved

    @property
    def name(self) -> str:
        return f"{self.run_name}: {format_point(self.values)}" if self.values else self.run_name

    def list_probes(self, test: str) -> list[tuple[str, ...]]:
        """List the probes of `test` in each fold, and for pairs their references."""
        split = self.tables["split"]
        sources = {
            format_test_name(role, degradation): role
            for degradation in (*get_args(Degradation), None)
            for role in split["role"].unique()
        }
        rows = split[split["role"].isin([sources.get(test), "reference"])].fillna({"fold": -1})
        return sorted(map(tuple, rows[["split", "fold", "role", "path", "subject"]].to_numpy()))

    def get_eers(self, test: str) -> dict[str, float]:
        rows = self.tables["summary"].dropna(subset="eer")
        return rows[rows["test"] == test].set_index("method")["eer"].to_dict()


class SavedRun(NamedTuple):
    name: str
    study: str
    settings: dict[str, Any]  # by dotted key
    points: list[SavedPoint]


@dataclass
class Comparison:
    settings: dict[str, dict[str, Any]]  # the keys that differ, each with its value by run
    data: dict[str, dict[str, Any]]  # likewise, of `DATA_KEYS`
    tables: Tables = field(default_factory=dict)  # the main table, under its name in a run
    curves: Tables = field(default_factory=dict)
    differences: pd.DataFrame = field(default_factory=pd.DataFrame)
    notes: list[str] = field(default_factory=list)

    @property
    def results(self) -> pd.DataFrame:
        return next(iter(self.tables.values()))


def compare_inputs(runs: Sequence[SavedRun]) -> Comparison:
    """Find the settings, and the properties of the data, that differ between the runs."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: {run.name: run.settings.get(key) for run in runs} for key in keys}
    data = {key: {run.name: _get_metadata(run, key) for run in runs} for key in DATA_KEYS}
    return Comparison(
        {
            key: row
            for key, row in settings.items()
            if any(value != row[runs[0].name] for value in row.values())
        },
        # A value that an earlier release did not record is no difference.
        {key: row for key, row in data.items() if len({*map(str, filter(None, row.values()))}) > 1},
    )


def _get_metadata(run: SavedRun, key: str) -> Any:
    """Return a value of run.json, or a list if it differs between the points of a sweep."""
    values = list(dict.fromkeys(point.metadata.get(key) for point in run.points))
    return values[0] if len(values) == 1 else values


def _concatenate_points(tables: Mapping[SavedPoint, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(
        [pd.DataFrame({"run": point.name, **table}) for point, table in tables.items()],
        ignore_index=True,
    )


def compare_separability(runs: Sequence[SavedRun], comparison: Comparison) -> None:
    """Add each measure's curve and maximum, for runs of the image-size study."""
    curves = comparison.curves["results"] = _concatenate_points(
        {point: point.tables["results"] for run in runs for point in run.points}
    )
    groups = curves.dropna(subset="value").groupby(["run", "filter", "measure"], sort=False)
    comparison.tables["results"] = curves.loc[groups["value"].idxmax()].filter(
        ["run", "filter", "measure", "size", "value", "shuffled"]
    )
    images = {
        run.name: {
            (point.metadata["data_sha256"], *point.tables["split"]["path"]) for point in run.points
        }
        for run in runs
    }
    comparison.notes = [
        *(
            f"{first} and {second} are not comparable: they measure different images, and "
            "separability depends on the subjects and on their number."
            for first, second in combinations(images, 2)
            if images[first] != images[second]
        ),
        "The image-size study saves no scores, so there are no paired intervals.",
    ]


def compare_error_rates(runs: Sequence[SavedRun], comparison: Comparison) -> None:
    """Add the summaries, the curves, and the paired EER differences of each two runs."""
    points = [point for run in runs for point in run.points]
    comparison.tables["summary"] = _concatenate_points(
        {point: point.tables["summary"] for point in points}
    )
    comparison.curves["results"] = _concatenate_points(
        {point: point.tables.get("fused", point.tables["results"]) for point in points}
    )
    bootstrap = _PairedBootstrap(runs[0])
    rows = [row for pair in combinations(runs, 2) for row in bootstrap.compute_differences(*pair)]
    comparison.differences = build_difference_table(rows, DIFFERENCE_COLUMNS)
    comparison.notes = list(dict.fromkeys(bootstrap.notes))
    for name in ("det", "roc", "cmc"):
        curves = {p: curve for p in points if (curve := _get_curve(p, name)) is not None}
        missing = dict.fromkeys(point.run_name for point in points if point not in curves)
        if curves:
            comparison.curves[name] = _concatenate_points(curves)
        if curves and missing:
            comparison.notes.append(
                f"The {name.upper()} figure lacks the curves of {format_list(missing)}."
            )


def _get_curve(point: SavedPoint, name: str) -> pd.DataFrame | None:
    """Runs of release 0.1 have no curve tables, but their score files give the DET curve."""
    if name in point.tables or name != "det":
        return point.tables.get(name)
    curves = [
        compute_det_curves(scores[:2] for scores in folds).assign(method=method, test=test)
        for method, test in point.tables["summary"][["method", "test"]].to_numpy()
        if (folds := point.read_scores(method, test))
    ]
    return pd.concat(curves, ignore_index=True) if curves else None


class _Resamples(NamedTuple):
    eers: Tensor
    subjects: list[np.ndarray]  # of each fold's mated trials


class _PairedBootstrap:
    """EER differences on the same probes, tested on the same resamples of subjects."""

    def __init__(self, run: SavedRun) -> None:
        """Use the seed and the resample count of `run`, which reproduce that run's intervals."""
        self.seed = run.points[0].metadata["seed"]
        self.resample_count = run.points[0].values.get("resamples", run.settings["resamples"])
        self.notes: list[str] = []
        self.get_probes, self.get_resamples = (
            cache(SavedPoint.list_probes),
            cache(self._resample_subjects),
        )

    def compute_differences(self, first: SavedRun, second: SavedRun) -> Iterator[dict[str, Any]]:
        """Yield rows of `DIFFERENCE_COLUMNS`, for the EERs of `second` minus those of `first`."""
        pairs = _match_items(second.points, first.points, lambda point: point.values)
        reasons: Counter[str] = Counter()
        for point, other_point in pairs:
            tests, reason = self._find_comparable_tests(point, other_point)
            reasons[reason] += 1
            for test in tests:
                eers, other_eers = point.get_eers(test), other_point.get_eers(test)
                for method, other in _match_items([*eers], [*other_eers], str):
                    difference = eers[method] - other_eers[other]
                    cells = test, point.name, method, other_point.name, other, difference
                    row = dict(zip(DIFFERENCE_COLUMNS, cells, strict=False))
                    resamples = self.get_resamples(point, method, test)
                    other_resamples = self.get_resamples(other_point, other, test)
                    if resamples and other_resamples:
                        differences = resamples.eers - other_resamples.eers
                        row |= summarise_difference(difference, differences, resamples.subjects)
                    yield row
        for reason in filter(None, reasons):
            count = reasons[reason]
            scope = f" at {count} of {len(pairs)} pairs of points" if count < len(pairs) else ""
            self.notes.append(f"{first.name} and {second.name} are not comparable{scope}{reason}.")

    def _find_comparable_tests(
        self, first: SavedPoint, second: SavedPoint
    ) -> tuple[list[str], str]:
        """Return the tests with identical probes, and the reason if any others are excluded."""
        if first.metadata["data_sha256"] != second.metadata["data_sha256"]:
            return [], ": their data differ"
        tests = first.tables["summary"]["test"]
        if not (common := list(tests[tests.isin(second.tables["summary"]["test"])].unique())):
            return [], ": they have no test in common"
        excluded = [
            test for test in common if self.get_probes(first, test) != self.get_probes(second, test)
        ]
        return (
            [test for test in common if test not in excluded],
            f" on {format_list(excluded)}: their probes or their folds differ" if excluded else "",
        )

    def _resample_subjects(self, point: SavedPoint, method: str, test: str) -> _Resamples | None:
        """Compute the mean EER over the folds, for each resample of the probes' subjects."""
        if not (folds := point.read_scores(method, test)):
            self.notes.append(
                f"{point.run_name} has no complete score files with subject names, so it has no "
                "paired intervals or p-values. Run it again with save_scores=bob."
            )
            return None
        subjects = pd.Index(sorted({probe[-1] for probe in self.get_probes(point, test)}))
        weights, eers = measures.draw_people(len(subjects), self.resample_count, self.seed), []
        for mated, non_mated, *names in folds:
            indices = [torch.tensor(subjects.get_indexer(array)) for array in names]
            if (torch.cat(indices) < 0).any():
                raise InputError(
                    f"{point.run_name}: its score files name subjects that are not in split.csv"
                )
            eers.append(measures.resampled_eer(mated, non_mated, indices[0], indices[1], weights))
        return _Resamples(torch.stack(eers).nanmean(0), [fold.mated_subjects for fold in folds])


def _match_items[T](first: list[T], second: list[T], key: Callable[[T], Any]) -> list[tuple[T, T]]:
    """Pair the items with equal keys, and then each remaining item with all remaining others."""
    pairs = list(product(first, second))
    equal_pairs = [(left, right) for left, right in pairs if key(left) == key(right)]
    matched = {item for pair in equal_pairs for item in pair}
    return equal_pairs + [pair for pair in pairs if matched.isdisjoint(pair)]
