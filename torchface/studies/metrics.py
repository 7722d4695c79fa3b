"""Metrics of trials: the tables of a study at its largest component count, and of a score file."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchface import measures
from torchface.config import VerificationConfig
from torchface.data import Faces
from torchface.data.external import read_bob_scores, read_score_list
from torchface.data.protocols import Fold
from torchface.errors import InputError
from torchface.measures.intervals import compute_rate_interval
from torchface.studies.results import Tables, Trials, TrialsByKey

type Row = dict[str, Any]

WORST_ERROR_COUNT = 10  # rows for each method, test and class of trial
SWAPPED_SCORES_EER = 0.6  # an EER above this suggests swapped files, or distances


def _iterate_trials(trials: TrialsByKey) -> Iterator[tuple[Row, Trials]]:
    """Yield each fold's trials, with the `method` and `test` columns of its row."""
    return (
        ({"method": method, "test": test}, fold_trials)
        for (method, test), folds in trials.items()
        for fold_trials in folds
    )


def _aggregate_folds(rows: list[Row], keys: list[str]) -> pd.DataFrame:
    """Average the rates, and sum the trial counts, of the rows that agree in `keys`."""
    if (table := pd.DataFrame(rows)).empty:
        return table
    exceptions = {"mated": "sum", "non_mated": "sum", "resolved": "all"}
    functions = {column: exceptions.get(column, "mean") for column in table.columns.drop(keys)}
    return table.groupby(keys, sort=False, as_index=False).agg(functions)


def _find_eer_threshold(mated: Tensor, non_mated: Tensor) -> float:
    return float(measures.equal_error_rate(mated, non_mated).threshold)


def _measure_separation(mated: Tensor, non_mated: Tensor) -> Row:
    return {
        "threshold": _find_eer_threshold(mated, non_mated),
        "auc": float(measures.area_under_roc(mated, non_mated)),
        "d_prime": float(measures.d_prime(mated, non_mated)),
    }


def _measure_errors(mated: Tensor, non_mated: Tensor, threshold: float) -> Row:
    """Compute the FMR and FNMR at `threshold`. A rate without trials is NaN."""
    return {
        "fmr": float((non_mated.double() >= threshold).double().mean()),
        "fnmr": float((mated.double() < threshold).double().mean()),
    }


def _measure_operating_point(mated: Tensor, non_mated: Tensor, target_fmr: float) -> Row:
    point = measures.fnmr_at_fmr(mated, non_mated, target_fmr)
    return {
        "target_fmr": target_fmr,
        "fmr": float(point.fmr),
        "fnmr": float(point.fnmr),
        "mated": len(mated),
        "non_mated": len(non_mated),
        "resolved": point.resolved,
    }


def build_summary(
    trials: TrialsByKey,
    rates: pd.DataFrame,
    faces: Faces,
    config: VerificationConfig,
    model_threshold: float | None,
) -> pd.DataFrame:
    """Extend each method's and test's last row of `rates` with the other metrics.

    `fmr`, `fnmr` and `hter` require a threshold from other data: `model_threshold`, or the EER
    threshold of the test `config.threshold_from`.
    """
    rows = []
    for row, fold_trials in _iterate_trials(trials):
        scores, threshold = fold_trials.split_scores(), model_threshold
        if fold_trials.has_both_classes:
            row |= _measure_separation(*scores)
        if closed_set := fold_trials.select_closed_set():
            row["rank1"] = float(measures.rank1(*closed_set))
        if config.threshold_from:
            sources = trials[row["method"], config.threshold_from]
            threshold = _transfer_threshold(sources, fold_trials, faces.image_ids)
        if threshold is not None:
            errors = _measure_errors(*scores, threshold)
            row |= {"fixed_threshold": threshold, **errors, "hter": sum(errors.values()) / 2}
        rows.append(row)
    keys = ["method", "test"]
    last_rows = rates.groupby(keys, sort=False).tail(1).drop(columns="position")
    return last_rows.merge(_aggregate_folds(rows, keys), on=keys)


def _transfer_threshold(
    sources: list[Trials], target: Trials, image_ids: np.ndarray
) -> float | None:
    """Return the EER threshold of the source in `target`'s fold, unless the two share an image.

    On a shared image, degraded or not, the threshold would be tuned on the probes.
    """
    for source in sources:
        if (
            source.fold is target.fold
            and source.has_both_classes
            and not np.isin(image_ids[target.probes], image_ids[source.probes]).any()
        ):
            return _find_eer_threshold(*source.split_scores())
    return None


def build_operating_points(trials: TrialsByKey, target_fmrs: Sequence[float]) -> pd.DataFrame:
    rows = [
        names | _measure_operating_point(*fold_trials.split_scores(), target_fmr)
        for names, fold_trials in _iterate_trials(trials)
        if fold_trials.has_both_classes
        for target_fmr in target_fmrs
    ]
    return _aggregate_folds(rows, ["method", "test", "target_fmr"])


def build_group_table(
    trials: TrialsByKey, faces: Faces, column: str | None, model_threshold: float | None
) -> pd.DataFrame:
    """Tabulate rates by the probe's `column`, at `model_threshold` or the test's EER threshold."""
    rows = []
    for names, fold_trials in _iterate_trials(trials):
        if not column or (model_threshold is None and not fold_trials.has_both_classes):
            continue
        if (threshold := model_threshold) is None:
            threshold = _find_eer_threshold(*fold_trials.split_scores())
        groups = faces.table[column].iloc[fold_trials.probes].astype(str).to_numpy()
        for group in sorted(set(groups)):
            is_in_group = torch.tensor(groups == group)[:, None]
            mated, non_mated = (
                fold_trials.scores[mask & is_in_group]
                for mask in (fold_trials.mated, fold_trials.non_mated)
            )
            rows.append(
                names
                | {"group": group, "threshold": threshold}
                | _measure_errors(mated, non_mated, threshold)
                | {"mated": len(mated), "non_mated": len(non_mated)}
            )
    return _aggregate_folds(rows, ["method", "test", "group"])


def describe_trials(
    trials: Trials, faces: Faces, probe_indices: np.ndarray, column_indices: np.ndarray
) -> pd.DataFrame:
    """Tabulate the paths and subjects of some scores. A pair's reference is its second image."""
    paths, subjects = (faces.table[column].to_numpy() for column in ("path", "subject"))
    rows = trials.probes[probe_indices]
    columns = {"path": paths[rows], "subject": subjects[rows]}
    if trials.fold.reference_indices is None:
        columns["claimed"] = np.array(trials.fold.subjects, object)[column_indices]
    else:
        rows = trials.fold.reference_indices[probe_indices]
        columns |= {"claimed": subjects[rows], "reference_path": paths[rows]}
    return pd.DataFrame({**columns, "score": trials.scores.numpy()[probe_indices, column_indices]})


def find_worst_errors(trials: TrialsByKey, faces: Faces) -> pd.DataFrame:
    """Tabulate the lowest mated and the highest non-mated scores."""
    tables = []
    for (method, test), (label, sign) in product(trials, (("mated", -1), ("non-mated", 1))):
        candidates = []
        for fold_trials in trials[method, test]:
            mask = fold_trials.mated if label == "mated" else fold_trials.non_mated
            errors = (sign * fold_trials.scores).masked_fill_(~mask, -torch.inf)
            # Only the probes with the worst maxima can hold the worst trials.
            rows = errors.amax(1).topk(min(WORST_ERROR_COUNT, len(errors))).indices.sort().values
            count = min(WORST_ERROR_COUNT, int(mask[rows].sum()))
            positions, columns = np.divmod(
                errors[rows].flatten().topk(count).indices.numpy(), mask.shape[1]
            )
            candidates.append(describe_trials(fold_trials, faces, rows.numpy()[positions], columns))
        worst = pd.concat(candidates).sort_values("score", ascending=sign < 0)[:WORST_ERROR_COUNT]
        tables.append(pd.DataFrame({"method": method, "test": test, "kind": label, **worst}))
    return pd.concat(tables, ignore_index=True)


def add_failure_counts(
    tables: Tables, folds: list[Fold], sources: dict[str, str], group_column: str | None
) -> None:
    """Add the column `failures_to_acquire` to each table of error rates.

    `sources` maps each test to the test whose probes it uses.
    """

    @cache
    def count_failures(test: str, group: str | None = None) -> int:
        indices = set()
        for fold in folds:
            if (rows := fold.acquisition_failures.get(sources[test])) is not None:
                indices.update((rows if group is None else rows[rows[group_column] == group]).index)
        return len(indices)

    for name in tables.keys() - {"worst_errors"}:
        keys = tables[name].filter(["test", "group"]).to_numpy()
        tables[name]["failures_to_acquire"] = [count_failures(*key) for key in keys]


def measure_score_files(
    path: Path, non_mated_path: Path | None, target_fmrs: Sequence[float]
) -> Row:
    """Compute the metrics of bob's CSV file, or of pyeer's mated and non-mated score lists."""
    if non_mated_path is None:
        scores, is_mated, subjects = read_bob_scores(path)
    else:
        lists, subjects = (read_score_list(path), read_score_list(non_mated_path)), None
        scores, is_mated = np.concatenate(lists), np.repeat([True, False], [*map(len, lists)])
    masks = [mask & ~np.isnan(scores) for mask in (is_mated, ~is_mated)]
    mated, non_mated = (torch.tensor(scores[mask]) for mask in masks)
    if not (len(mated) and len(non_mated)):
        raise InputError(
            f"{path}: {len(mated)} mated and {len(non_mated)} non-mated scores; expected at least "
            "one of each"
        )
    metrics: Row = {"eer": float(measures.equal_error_rate(mated, non_mated)[0])}
    if subjects is not None:
        weights = measures.draw_people(int(subjects.max()) + 1)
        mated_subjects, non_mated_subjects = (torch.tensor(subjects[mask]) for mask in masks)
        eers = measures.resampled_eer(mated, non_mated, mated_subjects, non_mated_subjects, weights)
        metrics["eer_low"], metrics["eer_high"] = map(
            float, compute_rate_interval(eers, len(mated))
        )
    metrics |= _measure_separation(mated, non_mated) | {
        "mated": len(mated),
        "non_mated": len(non_mated),
        "failures_to_acquire": int(np.isnan(scores).sum()),
        "operating_points": [
            _measure_operating_point(mated, non_mated, target_fmr) for target_fmr in target_fmrs
        ],
    }
    if metrics["eer"] > SWAPPED_SCORES_EER:
        metrics["hint"] = (
            "The EER is far above 50%. The files may be swapped, or hold distances: a larger "
            "score must mean a greater similarity."
        )
    return metrics
