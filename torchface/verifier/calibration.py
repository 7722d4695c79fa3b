"""Collect the scores of a cohort: from training's held-out folds, or from stored embeddings."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchface.errors import InputError
from torchface.pipeline import FacePipeline, FitResult, Matcher, SubjectLabels, fit_folds
from torchface.pipeline.labels import UNLABELLED, select_rows
from torchface.pipeline.scorers import Templates
from torchface.progress import track_progress
from torchface.verifier.thresholds import (
    CohortScores,
    CohortThresholds,
    OperatingPoint,
    Thresholds,
    count_required_scores,
    estimate_identification_point,
    estimate_verification_point,
)

# A smaller gallery gives higher non-mated scores, so larger folds give stricter thresholds.
FOLD_COUNT, LARGE_GALLERY_FOLD_COUNT, LARGE_GALLERY_SIZE = 10, 5, 50
MAX_FOLD_SUBJECTS = 500
MIN_SUBJECT_COUNT = 4
MAX_IMAGES_PER_SUBJECT = 15  # so that no subject dominates a cohort's scores
MAX_TABULATED_SUBJECTS = 32  # of `CohortThresholds.identify`; more subjects are their own cohort


def count_required_subjects(rate: float) -> int:
    """The smallest cohort with about 1 / `rate` pairs of subjects."""
    return max(MIN_SUBJECT_COUNT, math.ceil(math.sqrt(2 / rate) - 1e-9))


def split_subjects(labels: SubjectLabels, subjects: Tensor, fold_count: int) -> list[Tensor]:
    """The image masks of folds of these `subjects`. With very many subjects, one fold suffices."""
    step = max(fold_count, math.ceil(len(subjects) / MAX_FOLD_SUBJECTS))
    used_count = step if len(subjects) < 2 * MAX_FOLD_SUBJECTS else 1
    folds = (subjects[start::step] for start in range(min(used_count, len(subjects))))
    return [torch.isin(labels.indices, fold) for fold in folds]


class TrainingFolds(NamedTuple):
    """Masks of the gallery images that each refit holds out."""

    non_mated: list[Tensor]  # whole subjects, to be scored against the enrolled ones
    mated: list[Tensor]  # some images of the enrolled subjects
    pairs: list[Tensor]  # whole subjects, to be scored against each other


def plan_folds(
    labels: SubjectLabels, rate: float, is_tuned_on: Tensor, can_enrol: bool
) -> TrainingFolds:
    """The folds for a false match `rate`. A gallery that is too small is refused before any work.

    The subjects of the images `is_tuned_on` have trained the features, and are never held out.
    """
    all_subjects = labels.indices[labels.indices != UNLABELLED].unique()
    subjects = all_subjects[~torch.isin(all_subjects, labels.indices[is_tuned_on])]
    pair_folds: list[Tensor] = []
    for fold_count in (3, 2) if can_enrol else ():
        folds = split_subjects(labels, subjects, fold_count)
        if is_cohort_sufficient([labels.indices[fold] for fold in folds], rate):
            pair_folds = folds
            break
    if not labels.enrolled_count:
        return TrainingFolds([], [], pair_folds)

    is_large = len(all_subjects) >= LARGE_GALLERY_SIZE
    fold_fraction = 1 / (LARGE_GALLERY_FOLD_COUNT if is_large else FOLD_COUNT)
    fold_count = math.ceil(len(subjects) / len(all_subjects) / fold_fraction - 1e-9)
    folds, score_count = [], 0
    for fold in split_subjects(labels, subjects, max(2, fold_count)):
        if enrolled_count := labels.select_images(~fold).enrolled_count:
            folds.append(fold)
            score_count += enrolled_count * int(_limit_images(labels.indices[fold]).sum())
    if len(subjects) < MIN_SUBJECT_COUNT or score_count < count_required_scores(rate):
        raise InputError(
            f"the gallery is too small to calibrate false_match_rate={rate:g}: that needs "
            f"{MIN_SUBJECT_COUNT} subjects that can be held out and "
            f"{count_required_scores(rate):,} non-mated scores, from at most "
            f"{MAX_IMAGES_PER_SUBJECT} images of each. It has {len(subjects)} and {score_count:,}. "
            "Add subjects or images, raise false_match_rate, or set it to null for a model "
            "without thresholds"
        )
    return TrainingFolds(folds, labels.make_mated_folds()[: 1 if is_large else 2], pair_folds)


def _limit_images(subjects: Tensor) -> Tensor:
    """The mask of the images that a cohort uses."""
    return SubjectLabels(subjects, 0).image_ranks < MAX_IMAGES_PER_SUBJECT


def is_cohort_sufficient(fold_subjects: Sequence[Tensor], rate: float) -> bool:
    """Whether pairs within these folds resolve `rate`. A fold gives the subject of each image."""
    subject_pair_count = image_pair_count = 0
    for subjects in fold_subjects:
        image_counts = subjects[_limit_images(subjects)].unique(return_counts=True)[1]
        subject_pair_count += math.comb(len(image_counts), 2)
        image_pair_count += int(image_counts.sum() ** 2 - image_counts.square().sum()) // 2
    required_pair_count = math.comb(count_required_subjects(rate), 2)
    has_enough_scores = image_pair_count >= count_required_scores(rate)
    return subject_pair_count >= required_pair_count and has_enough_scores


def calibrate_training(
    pipeline: FacePipeline,
    fit_result: FitResult,
    folds: TrainingFolds,
    rate: float,
    is_suspect: Tensor,
) -> Thresholds:
    """The thresholds from training's folds, without the subjects of the images `is_suspect`."""
    labels, thresholds = fit_result.labels, Thresholds(false_match_rate=rate)
    suspects = labels.indices[is_suspect].unique()
    if folds.non_mated:
        trials = _collect_gallery_scores(pipeline, fit_result, folds, suspects)
        mated, non_mated, identified, highest = map(CohortScores.concatenate, trials)
        verify = thresholds.trained_verify = estimate_verification_point(mated, non_mated, rate)
        identify = estimate_identification_point(identified, highest, rate, verify.threshold)
        mated_scores = _score_gallery(pipeline, fit_result)
        if isinstance(reason := reject_lock_out(verify, mated_scores), str):
            raise InputError(
                f"cannot calibrate false_match_rate={rate:g}, since {reason}. Use more components "
                "or subjects, a more accurate method such as robust, or a higher false_match_rate"
            )
        thresholds.trained_identify = reject_lock_out(identify, mated_scores)

    fits = fit_folds(pipeline, fit_result, folds.pairs, augments=True)
    cohorts = []
    for mask, (matcher, embeddings) in track_progress(
        zip(folds.pairs, fits, strict=True), "Calibrating on pairs", len(folds.pairs)
    ):
        subjects = labels.indices[mask]
        cohort = Cohort(matcher, *split_copies(embeddings, len(subjects)), subjects)
        cohorts.append(cohort.select_images(~torch.isin(subjects, suspects)))
    if is_cohort_sufficient([cohort.subjects for cohort in cohorts], rate):
        thresholds.training_cohort = estimate_cohort_thresholds(cohorts, rate, is_tabulated=True)
    return thresholds


def _collect_gallery_scores(
    pipeline: FacePipeline, fit_result: FitResult, folds: TrainingFolds, suspects: Tensor
) -> tuple[list[CohortScores], ...]:
    """The held-out mated and non-mated trials of verification, and then of identification."""
    labels, masks = fit_result.labels, folds.non_mated + folds.mated
    mated, non_mated, identified, highest = [], [], [], []
    fits = track_progress(fit_folds(pipeline, fit_result, masks), "Calibrating", len(masks))
    for mask, (matcher, embeddings) in zip(masks, fits, strict=True):
        probes, references = (
            labels.indices[mask],
            labels.indices[~mask & labels.is_enrolled].unique(),
        )
        # The SVMs of two names of one subject were fitted against each other, and are erratic.
        is_used, is_reliable = _limit_images(probes), ~torch.isin(references, suspects)
        if 2 * is_reliable.sum() < len(references):
            raise InputError(
                "most subjects seem to have mislabelled images, so no threshold can be set: check "
                "that each subject has one name"
            )
        scores = matcher(select_rows(embeddings, is_used)).cpu()[:, is_reliable]
        probes, references = probes[is_used], references[is_reliable]
        is_mated = probes[:, None] == references
        if is_mated.any():
            mated.append(CohortScores.from_table(scores, is_mated, probes, references))
            identified.append(collect_identifications(scores, is_mated, probes))
        elif not torch.isin(probes, labels.indices[~mask]).any():
            non_mated.append(CohortScores.from_table(scores, ~is_mated, probes, references))
            highest.append(CohortScores.from_probes(scores.amax(1), probes))
    return mated, non_mated, identified, highest


def collect_identifications(scores: Tensor, is_mated: Tensor, probes: Tensor) -> CohortScores:
    """The mated score of each enrolled probe, or −∞ if another subject scores higher."""
    best_scores, best_columns = scores.max(1, keepdim=True)
    mated_scores = best_scores.where(is_mated.gather(1, best_columns), -math.inf)[:, 0]
    return CohortScores.from_probes(mated_scores[is_mated.any(1)], probes[is_mated.any(1)])


def _score_gallery(pipeline: FacePipeline, fit_result: FitResult) -> Tensor:
    """The scores of the enrolled subjects' gallery images against their own templates."""
    labels, matcher = fit_result.labels, pipeline.matcher
    coefficients = select_rows(fit_result.projected[0].gallery.values, labels.is_enrolled)
    scores = matcher(matcher.embed_coefficients(coefficients).to(fit_result.group.like.dtype))
    return scores.cpu().gather(1, labels.indices[labels.is_enrolled, None])[:, 0]


def reject_lock_out(point: OperatingPoint | str, mated_scores: Tensor) -> OperatingPoint | str:
    """`point`, or the reason to refuse it: it rejects most of the images that were enrolled."""
    if isinstance(point, str) or (mated_scores >= point.threshold).double().mean() >= 0.5:
        return point
    return (
        f"the threshold {point.threshold:.4f} would reject "
        f"{int((mated_scores < point.threshold).sum())} of the {len(mated_scores)} enrolment images"
    )


def split_copies(embeddings: Tensor, image_count: int) -> tuple[Tensor, Tensor]:
    """Each image's embedding as a probe, and as a reference: the mean over its augmented copies."""
    return embeddings[:, :image_count], embeddings.unflatten(1, (-1, image_count)).mean(1)


class Cohort(NamedTuple):
    """Images of subjects on whom `matcher` was not fitted."""

    matcher: Matcher
    probes: Tensor  # (C, N, K)
    references: Tensor  # (C, N, K)
    subjects: Tensor  # (N,), on the host

    def select_images(self, mask: Tensor) -> "Cohort":
        probes, references = (select_rows(x, mask) for x in (self.probes, self.references))
        return Cohort(self.matcher, probes, references, self.subjects[mask])

    def collect_pair_scores(self) -> tuple[CohortScores, CohortScores]:
        """The mated and the non-mated trials of all pairs of images."""
        scores, subjects = (
            self.matcher.score_references(self.probes, self.probes).cpu(),
            self.subjects,
        )
        is_mated = subjects[:, None] == subjects
        return (
            CohortScores.from_table(scores, is_mated.triu(1), subjects, subjects),
            CohortScores.from_table(scores, (~is_mated).triu(1), subjects, subjects),
        )

    def score_templates(self, image_count: int) -> "TemplateScores":
        """Enrol each subject that has enough images from its first `image_count`, and score all."""
        labels = SubjectLabels(self.subjects, 0)
        is_enrolled = (labels.image_ranks < image_count) & (labels.image_counts >= image_count)
        references, indices = self.subjects[is_enrolled].unique(return_inverse=True)
        templates = build_templates(
            self.matcher, select_rows(self.references, is_enrolled), indices
        )
        scores = self.matcher(self.probes, templates).cpu()
        return TemplateScores(scores, self.subjects, references, is_enrolled)


def build_templates(matcher: Matcher, embeddings: Tensor, subject_indices: Tensor) -> Templates:
    """The templates of the subjects 0, 1, ..., from their `(C, N, K)` embeddings."""
    labels = SubjectLabels(subject_indices, len(subject_indices.unique()))
    counts = [embeddings.shape[2]]
    return Templates(
        *matcher.scorer.compute_templates(embeddings, labels, counts, embeddings.dtype)[0]
    )


class TemplateScores(NamedTuple):
    scores: Tensor  # (N, R)
    probes: Tensor  # (N,): the subject of each row
    references: Tensor  # (R,): the subject of each column, increasing
    is_enrolled: Tensor  # (N,): the images that the templates consist of

    def collect_trials(self) -> tuple[CohortScores, CohortScores]:
        is_mated, subjects = self.probes[:, None] == self.references, (self.probes, self.references)
        return (
            CohortScores.from_table(self.scores, is_mated & ~self.is_enrolled[:, None], *subjects),
            CohortScores.from_table(self.scores, ~is_mated, *subjects),
        )

    def collect_highest(self, subject_count: int) -> CohortScores:
        """Each probe's highest score on the `subject_count` templates that follow its own."""
        first_columns = torch.searchsorted(self.references, self.probes, right=True)
        columns = (first_columns[:, None] + torch.arange(subject_count)) % len(self.references)
        return CohortScores.from_probes(self.scores.gather(1, columns).amax(1), self.probes)


def estimate_cohort_thresholds(
    cohorts: Sequence[Cohort], rate: float, is_tabulated: bool = False
) -> CohortThresholds:
    """The thresholds from the pooled scores within sufficient `cohorts`.

    The mean of more images scores higher against other subjects too, so `verify` has a threshold
    for each number of enrolment images. If `is_tabulated`, `identify` has one for each number of
    enrolled subjects, for cohorts whose embeddings the model cannot score again.
    """
    cohorts = [cohort.select_images(_limit_images(cohort.subjects)) for cohort in cohorts]

    def estimate_point(fold_trials: Sequence[tuple[CohortScores, CohortScores]]) -> OperatingPoint:
        mated, non_mated = map(CohortScores.concatenate, zip(*fold_trials, strict=True))
        return estimate_verification_point(mated, non_mated, rate)

    match = estimate_point([cohort.collect_pair_scores() for cohort in cohorts])
    # At least half of a minimal cohort must have that many images.
    image_counts = torch.cat([c.subjects.unique(return_counts=True)[1] for c in cohorts])
    template_count = min(len(image_counts), math.ceil(count_required_subjects(rate) / 2))
    verify, identify = [], []
    for image_count in range(1, int(image_counts.topk(template_count).values[-1]) + 1):
        tables = [
            cohort.score_templates(image_count)
            for cohort in cohorts
            if cohort.subjects.bincount().max() >= image_count
        ]
        verify.append(estimate_point([table.collect_trials() for table in tables]))
    max_count = min(len(table.references) - 1 for table in tables) if is_tabulated else 0
    for subject_count in range(1, min(max_count, MAX_TABULATED_SUBJECTS) + 1):
        highest = CohortScores.concatenate(table.collect_highest(subject_count) for table in tables)
        point = estimate_identification_point(
            CohortScores.concatenate([]), highest, rate, -math.inf
        )
        if isinstance(point, str):
            break
        identify.append(point)
    return CohortThresholds(match=match, verify=verify, identify=identify)
