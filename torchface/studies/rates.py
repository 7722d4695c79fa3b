"""Error rates over the folds of a study: EERs with bootstrap intervals, and DET, ROC and CMC."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from torchface import measures
from torchface.backend.memory import split_chunks
from torchface.measures.intervals import adjust_p_values, compute_p_value, compute_rate_interval
from torchface.studies.results import Tables, Trials, TrialsByKey

type Key = tuple[str, str]  # method and test

MAX_DET_FOLDS = 3  # more curves would overlap
MAX_CMC_RANK = 20
COMPARISON_COLUMNS = [
    "test", "method", "other", "difference", "low", "high", "significant", "p_value", "p_holm",
]  # fmt: skip


class _FoldRates(NamedTuple):
    rates: Tensor  # (positions, 1 + resamples)
    split: int
    component_counts: Sequence[int]
    mated_subjects: list[int]  # of each mated trial
    mated_count: int
    non_mated_count: int


class Difference(NamedTuple):
    """A difference of two rates, with its paired 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_resamples(cls, differences: Tensor) -> Self:
        """`differences` holds the measured value, followed by its bootstrap resamples."""
        interval = measures.percentile_interval(differences[1:])
        return cls(float(differences[0]), *map(float, interval))


class ErrorRateAccumulator:
    """EERs for each method and test, at several positions: component counts, or wavelets.

    All rates use the same resamples of the subjects, so their differences are paired.
    """

    def __init__(self, subject_count: int, resample_count: int, seed: int) -> None:
        # The first row takes every subject once, and so gives the measured rate.
        self.subject_weights = torch.cat(
            [
                torch.ones(1, subject_count),
                measures.draw_people(subject_count, resample_count, seed),
            ]
        )
        self.folds: dict[Key, list[_FoldRates]] = defaultdict(list)

    @property
    def keys(self) -> list[Key]:
        return list(self.folds)

    def add_scores(
        self,
        key: Key,
        scores: Tensor,
        mated: Tensor,
        non_mated: Tensor,
        probe_subjects: Tensor,
        split: int,
        positions: Sequence[int] | None,
        component_counts: Sequence[int],
    ) -> None:
        """Add one fold. `positions` indexes the first axis of `(M, probes, subjects)` scores."""
        values, subjects = zip(
            *(_select_trials(scores, mask, probe_subjects) for mask in (mated, non_mated)),
            strict=True,
        )
        rates = torch.full((len(scores), len(self.subject_weights)), torch.nan, dtype=torch.float64)
        if all(map(len, subjects)):
            rates = measures.resampled_eer(
                values[0], values[1], subjects[0], subjects[1], self.subject_weights
            ).cpu()
        rates = rates if positions is None else rates[list(positions)]
        self.folds[key].append(
            _FoldRates(rates, split, component_counts, subjects[0].tolist(), *map(len, subjects))
        )

    def get_rates(self, key: Key) -> Tensor:
        """Return `(positions, 1 + resamples)` means over the folds."""
        return torch.stack([fold.rates for fold in self.folds[key]]).nanmean(0)

    def get_component_counts(self, key: Key) -> list[int]:
        """Return each position's largest count, since the galleries of folds can differ in rank."""
        return torch.tensor([fold.component_counts for fold in self.folds[key]]).amax(0).tolist()

    def build_split_table(self, keys: Sequence[Key]) -> pd.DataFrame:
        """Tabulate the EER of each split, as the mean over its folds."""
        rows = [
            (*key, fold.split, position, fold.component_counts[position], rate)
            for key in keys
            for fold in self.folds[key]
            for position, rate in enumerate(fold.rates[:, 0].tolist())
        ]
        names = ["method", "test", "split"]
        return (
            pd.DataFrame(rows, columns=[*names, "position", "components", "eer"])
            .groupby([*names, "position"], sort=False, as_index=False)
            .agg({"components": "max", "eer": "mean"})
            .drop(columns="position")
            .drop_duplicates([*names, "components"])
        )

    def build_table(self, keys: Sequence[Key]) -> pd.DataFrame:
        """Tabulate the mean EER and its interval, with a row for each key and position."""
        tables = []
        for key in keys:
            folds, rates = self.folds[key], self.get_rates(key)
            by_fold = pd.DataFrame([fold.rates[:, 0].tolist() for fold in folds])
            by_split = by_fold.groupby(pd.Series([fold.split for fold in folds])).mean()
            # Folds reuse the same probes, so they add no independent trials.
            low, high = compute_rate_interval(
                rates[:, 1:], max(1, *(fold.mated_count for fold in folds))
            )
            columns = {
                "method": key[0],
                "test": key[1],
                "components": self.get_component_counts(key),
                "eer": rates[:, 0].numpy(),
                "eer_low": low.numpy(),
                "eer_high": high.numpy(),
                "eer_sd": by_split.std(),
                "splits": len(by_split),
                "mated": sum(fold.mated_count for fold in folds),
                "non_mated": sum(fold.non_mated_count for fold in folds),
                "position": range(len(rates)),
            }
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)


def _select_trials(scores: Tensor, mask: Tensor, probe_subjects: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(M, trials)` scores under the mask, and the subject of each trial's probe."""
    count, end = int(mask.count_nonzero()), 0
    values = scores.new_empty(len(scores), count)
    subjects = probe_subjects.new_empty(count, dtype=torch.int32)
    for rows in split_chunks(len(mask), 32 * mask.shape[1], mask.device, 2**25):
        indices = mask[rows].flatten().nonzero()[:, 0]
        trials = slice(end, end := end + len(indices))
        values[:, trials] = scores[:, rows].flatten(1).index_select(1, indices)
        subjects[trials] = probe_subjects[rows][indices // mask.shape[1]]
    return values, subjects


def compare_methods(accumulator: ErrorRateAccumulator, keys: Sequence[Key]) -> pd.DataFrame:
    """Tabulate the paired EER difference of each two methods, at their largest component count."""
    rates = {key: accumulator.get_rates(key)[-1] for key in keys}
    rows = []
    for (method, test), (other, other_test) in combinations(keys, 2):
        if test == other_test:
            differences = rates[method, test] - rates[other, test]
            subjects = [fold.mated_subjects for fold in accumulator.folds[method, test]]
            statistics = summarise_difference(float(differences[0]), differences[1:], subjects)
            rows.append({"test": test, "method": method, "other": other, **statistics})
    return build_difference_table(rows, COMPARISON_COLUMNS).sort_values("test", kind="stable")


def summarise_difference(
    difference: float, resamples: Tensor, mated_subjects: Iterable[Iterable[Any]]
) -> dict[str, Any]:
    """Return the interval and the p-value. `mated_subjects` has each fold's mated probes' subjects.

    Folds reuse the same subjects, so they add no degrees of freedom.
    """
    low, high = map(float, measures.percentile_interval(resamples))
    return {
        "difference": difference,
        "low": low,
        "high": high,
        "significant": low > 0 or high < 0,
        "p_value": compute_p_value(difference, resamples, len(set().union(*mated_subjects))),
    }


def build_difference_table(rows: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    """Tabulate differences, with their p-values corrected over all rows as `p_holm`."""
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(p_holm=adjust_p_values(table["p_value"].to_numpy(float)))


def build_curve_tables(trials: TrialsByKey) -> Tables:
    """Tabulate `det`, and `roc` for pairs or else `cmc`, with a row for each corner of a curve."""
    curves = defaultdict(list)
    for (method, test), folds in trials.items():
        for name, curve in _compute_curves(folds):
            curves[name].append(pd.DataFrame({"method": method, "test": test, **curve}))
    return {name: pd.concat(tables, ignore_index=True) for name, tables in curves.items()}


def _compute_curves(folds: list[Trials]) -> Iterator[tuple[str, pd.DataFrame]]:
    if complete := [trials for trials in folds if trials.has_both_classes]:
        yield "det", compute_det_curves(trials.split_scores() for trials in complete)
    if complete and all(trials.fold.reference_indices is not None for trials in folds):
        mated, non_mated = zip(*map(Trials.split_scores, folds), strict=True)
        pooled = _compute_corners(torch.cat(mated), torch.cat(non_mated))
        yield "roc", pd.DataFrame({"fmr": pooled["fmr"], "true_match_rate": 1 - pooled["fnmr"]})
    closed_sets = filter(None, map(Trials.select_closed_set, folds))
    if cmcs := [measures.cmc_curve(*closed_set) for closed_set in closed_sets]:
        max_rank = min(MAX_CMC_RANK, *map(len, cmcs))
        mean = torch.stack([cmc[:max_rank] for cmc in cmcs]).mean(0)
        yield "cmc", pd.DataFrame({"rank": range(1, max_rank + 1), "identified": mean.numpy()})


def compute_det_curves(folds: Iterable[tuple[Tensor, Tensor]]) -> pd.DataFrame:
    """Tabulate the DET curves of the first folds, from their mated and non-mated scores."""
    return pd.concat(
        pd.DataFrame({"round": index, **_compute_corners(*scores)})
        for index, scores in zip(range(MAX_DET_FOLDS), folds, strict=False)
    )


def _compute_corners(mated: Tensor, non_mated: Tensor) -> pd.DataFrame:
    """Compute the FMR and FNMR at each mated score, and at the thresholds −∞ and +∞."""
    thresholds = torch.cat([mated, mated.new_tensor([-torch.inf, torch.inf])]).unique()
    fmr, fnmr, threshold = measures.error_rates(mated, non_mated, thresholds)
    return pd.DataFrame({"threshold": threshold.numpy(), "fmr": fmr.numpy(), "fnmr": fnmr.numpy()})
