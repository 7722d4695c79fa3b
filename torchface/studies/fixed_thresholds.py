"""Error rates at thresholds that were fixed without the probes.

These are LFW's accuracy on pairs, and a saved model's rates on enrolled and non-enrolled subjects.
"""

from typing import NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from torchface import measures
from torchface.config import MethodConfig, Preparation, VerificationConfig
from torchface.errors import InputError
from torchface.pipeline import FacePipeline, FitResult, fit_folds
from torchface.pipeline.subspaces import SUBSPACES
from torchface.studies.results import Tables, Trials, TrialsByKey
from torchface.verifier import Verifier
from torchface.verifier.calibration import Cohort, split_subjects
from torchface.verifier.thresholds import CohortScores

CANDIDATE_COUNT = 200  # of thresholds, at quantiles of the mated scores
MAX_PAIRED_IMAGES = 4  # of one subject, so that none dominates the mated pairs

CURVE_POINT_COUNT = 200


def estimate_pair_threshold(pipeline: FacePipeline, fit_result: FitResult) -> float:
    """The most accurate threshold on pairs of training subjects, which a refit holds out."""
    labels, subjects = fit_result.labels, fit_result.labels.indices.unique()
    masks = split_subjects(labels, subjects, fold_count=3 if len(subjects) > 5 else 2)
    masks = [mask for mask in masks if len(labels.indices[mask].unique()) > 1]
    is_used, mated, non_mated = labels.image_ranks < MAX_PAIRED_IMAGES, [], []
    for mask, (matcher, embeddings) in zip(
        masks, fit_folds(pipeline, fit_result, masks), strict=True
    ):
        cohort = Cohort(matcher, embeddings, embeddings, labels.indices[mask])
        fold_mated, fold_non_mated = cohort.select_images(is_used[mask]).collect_pair_scores()
        mated.append(fold_mated)
        non_mated.append(fold_non_mated)
    scores = CohortScores.concatenate(mated).scores, CohortScores.concatenate(non_mated).scores
    if not all(map(len, scores)):
        raise InputError("too few training subjects have two images to choose a threshold on")
    return find_best_threshold(*scores)


def find_best_threshold(mated: Tensor, non_mated: Tensor) -> float:
    """The median of the thresholds whose FMR + FNMR is within its standard error of the minimum."""
    candidates = mated.double().quantile(torch.linspace(0, 1, CANDIDATE_COUNT, dtype=torch.float64))
    fmr, fnmr, _ = measures.error_rates(mated, non_mated, candidates)
    errors = fmr + fnmr
    is_near_minimum = errors <= errors.min() + (errors.min() / len(mated)).sqrt()
    return float(candidates[is_near_minimum].median())


def add_accuracy(
    tables: Tables, trials: TrialsByKey, thresholds: dict[tuple[str, int], float]
) -> None:
    """Tabulate each fold's accuracy, and their mean. `thresholds` are by method and fold."""
    rows, keys = [], ["method", "test"]
    for (method, test), folds in trials.items():
        for fold_trials in folds:
            threshold = thresholds[method, split := fold_trials.fold.split]
            is_correct = (fold_trials.scores.double() >= threshold) == fold_trials.mated
            rows.append((method, test, split + 1, float(is_correct.double().mean()), threshold))
    tables["folds"] = pd.DataFrame(rows, columns=[*keys, "fold", "accuracy", "threshold"])
    means = (
        tables["folds"]
        .groupby(keys, sort=False)["accuracy"]
        .agg(accuracy="mean", accuracy_se="sem")
    )
    columns = [*keys, *means.columns, *tables["summary"].columns.drop(keys)]
    tables["summary"] = tables["summary"].join(means, on=keys)[columns]


def describe_protocol(
    config: VerificationConfig, methods: list[MethodConfig], preparation: Preparation
) -> str:
    """Name each method's category of LFW's rules, from what this run used."""
    view = (
        "View 2"
        if config.protocol == "lfw"
        else "View 1, for model selection and not for reporting"
    )
    outside_data = "no outside data for alignment"
    if preparation.landmarks == "detect":
        outside_data = "label-free outside data (the detector's landmarks)"
    categories = []
    for method in methods:
        is_supervised = SUBSPACES[method.subspace].is_supervised
        is_supervised |= method.scorer == "plda" or method.fusion == "learned"
        category = "unrestricted" if is_supervised else "unsupervised, except for the threshold"
        if method.features == "custom":
            category += ", on features whose own training data is not known here"
        categories.append(f"{method.method} is {category}")
    return f"Protocol: LFW {view}, with {outside_data}. {'; '.join(categories)}."


class ModelThresholds(NamedTuple):
    """A model's thresholds, for scores that are shifted so that all subjects share `verify`."""

    verify: float
    identify: Tensor  # (S,); infinite where `identify` is refused
    score_shifts: Tensor  # (S,)

    @classmethod
    def from_model(cls, model: Verifier) -> Self:
        verify, identify = model.thresholds_by_person()
        trained = model.thresholds.verify if model.thresholds else None
        common = float(verify.min()) if trained is None else trained
        return cls(common, identify + (common - verify), common - verify)


def add_open_set_rates(tables: Tables, trials: TrialsByKey, thresholds: ModelThresholds) -> None:
    """Add the rates at the thresholds to the summary, and tabulate FNIR against FPIR."""
    rows, curves = [], [pd.DataFrame()]
    for (method, test), (test_trials,) in trials.items():
        scores, is_enrolled = test_trials.scores.double(), test_trials.mated.any(1)
        is_accepted = scores >= thresholds.verify
        row = {
            "fmr_strangers": is_accepted[~is_enrolled].double().mean(),
            "fmr_enrolled": is_accepted[test_trials.non_mated & is_enrolled[:, None]]
            .double()
            .mean(),
        }
        if thresholds.identify.isfinite().all():
            margins = scores - thresholds.identify
            row["fpir"], row["fnir"] = _measure_identification(test_trials, margins, torch.zeros(1))
        rows.append({name: float(rate) for name, rate in row.items()})
        if is_enrolled.any() and not is_enrolled.all():
            levels = scores.amax(1).unique()
            levels = levels[:: -(-len(levels) // CURVE_POINT_COUNT)]
            fpir, fnir = _measure_identification(test_trials, scores, levels)
            columns = {"threshold": levels.numpy(), "fpir": fpir.numpy(), "fnir": fnir.numpy()}
            curves.append(pd.DataFrame({"method": method, "test": test, **columns}))
    tables["summary"] = tables["summary"].join(pd.DataFrame(rows))
    tables["identification"] = pd.concat(curves, ignore_index=True)


def _measure_identification(
    trials: Trials, scores: Tensor, thresholds: Tensor
) -> tuple[Tensor, Tensor]:
    """The FPIR and the FNIR at each threshold.

    An enrolled subject whose face was not acquired was not identified, and counts in the FNIR.
    """
    best, is_enrolled = scores.max(1), trials.mated.any(1)
    is_named = best.values >= thresholds[:, None]
    is_identified = is_named & trials.mated.gather(1, best.indices[:, None])[:, 0]
    search_count = is_enrolled.sum()
    if (failures := trials.acquisition_failures) is not None:
        search_count += int(failures["subject"].isin(trials.fold.subjects).sum())
    fnir = 1 - is_identified.sum(1).double() / search_count
    return is_named[:, ~is_enrolled].double().mean(1), fnir
