"""Thresholds as order statistics of a cohort's non-mated scores, with their error rates.

A cohort is a set of subjects on whom nothing was fitted, from the source where the model is used.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from torchface.config import Settings
from torchface.errors import InputError
from torchface.measures import draw_people
from torchface.measures.intervals import compute_rate_interval

DEFAULT_FALSE_MATCH_RATE = 0.01
MIN_FALSE_MATCHES = 3  # that a cohort's scores must be expected to hold at the target rate
MIN_FALSELY_MATCHED_PAIRS = 0.9  # of subjects, likewise. At 1%, ten subjects give that
MAX_IDENTIFICATION_RATIO = 10  # of the rate that `identify` can guarantee to the target rate
RESAMPLE_COUNT = 400

Interval = tuple[float, float]


class OperatingPoint(Settings):
    """A threshold with its error rates and their 95% intervals, where these are known."""

    threshold: float
    false_accept_rate: float
    false_accept_interval: Interval | None = None
    false_reject_rate: float | None = None
    false_reject_interval: Interval | None = None
    non_mated_count: int = 0
    mated_count: int = 0

    def format_rates(self, accept_name: str, reject_name: str) -> str:
        def format_rate(rate: float | None, interval: Interval | None) -> str:
            text = "unknown" if rate is None else f"{rate:.2%}"
            return text if interval is None else f"{text} ({interval[0]:.2%} to {interval[1]:.2%})"

        return (
            f"threshold {self.threshold:.4f}, "
            f"{accept_name} {format_rate(self.false_accept_rate, self.false_accept_interval)}, "
            f"{reject_name} {format_rate(self.false_reject_rate, self.false_reject_interval)}"
        )


class CohortThresholds(Settings):
    """The thresholds for subjects that the model was not trained on."""

    match: OperatingPoint
    verify: list[OperatingPoint]  # for a subject enrolled from 1, 2, ... images
    identify: list[OperatingPoint] = []  # noqa: RUF012 (among 1, 2, ... such subjects)

    def get_verify_point(self, image_count: int) -> OperatingPoint:
        return self.verify[min(image_count, len(self.verify)) - 1]


class Thresholds(Settings):
    """A model's calibration. Where `identify` has no operating point, the text gives the reason."""

    false_match_rate: float = DEFAULT_FALSE_MATCH_RATE  # the highest target of any threshold
    # For the subjects that training enrolled.
    trained_verify: OperatingPoint | None = None
    trained_identify: OperatingPoint | str | None = None
    # For `match`, and for the subjects enrolled after training.
    cohort: CohortThresholds | None = None
    cohort_source: Literal["calibration", "training", "enrolment"] | None = None
    later_identify: OperatingPoint | str | None = None
    # From held-out training subjects. It becomes `cohort` only if the user declares one source.
    training_cohort: CohortThresholds | None = None

    @property
    def cohort_rate(self) -> float:
        """The target of `cohort`, which may be stricter than that of training."""
        return self.cohort.match.false_accept_rate if self.cohort else self.false_match_rate

    @property
    def verify(self) -> float | None:
        """The threshold of `verify` for the subjects that training enrolled."""
        return get_threshold(self.trained_verify)

    @property
    def identify(self) -> float | None:
        """The threshold of `identify` for the subjects that training enrolled."""
        return get_threshold(self.trained_identify)

    @property
    def match(self) -> float | None:
        return self.cohort.match.threshold if self.cohort else None

    @property
    def false_non_match_rate(self) -> float | None:
        return self.trained_verify.false_reject_rate if self.trained_verify else None

    @property
    def false_identification_rate(self) -> float:
        """An upper bound on the rate at which `identify` names a non-enrolled subject."""
        points = self.trained_identify, self.later_identify
        return sum(point.false_accept_rate for point in points if isinstance(point, OperatingPoint))

    def __str__(self) -> str:
        return "\n".join(self._format_lines())

    def _format_lines(self) -> Iterator[str]:
        if self.trained_verify:
            yield f"verify: {self.trained_verify.format_rates('FMR', 'FNMR')}"
        if self.cohort:
            yield f"match: {self.cohort.match.format_rates('FMR', 'FNMR')}"
            for image_count, point in enumerate(self.cohort.verify, 1):
                title = f"verify, enrolled later from {image_count} image(s)"
                yield f"{title}: {point.format_rates('FMR', 'FNMR')}"
        titles = "identify", "identify, enrolled later"
        for title, result in zip(titles, (self.trained_identify, self.later_identify), strict=True):
            if isinstance(result, OperatingPoint):
                yield f"{title}: {result.format_rates('FPIR at most', 'FNIR')}"
            elif result:
                yield f"{title}: no threshold, since {result}"


def get_threshold(point: OperatingPoint | str | None) -> float | None:
    return point.threshold if isinstance(point, OperatingPoint) else None


class CohortScores(NamedTuple):
    """Scores with the subjects behind them, on the host."""

    scores: Tensor  # (n,), float64
    subjects: Tensor  # (n, 2): of the probe and of the reference. Equal if only the probe's counts

    @classmethod
    def from_table(cls, scores: Tensor, mask: Tensor, probes: Tensor, references: Tensor) -> Self:
        """The masked entries of `(B, R)` scores, given the subject of each row and column."""
        rows, columns = mask.nonzero(as_tuple=True)
        subjects = torch.stack([probes[rows], references[columns]], 1)
        return cls(scores[rows, columns].double(), subjects)

    @classmethod
    def from_probes(cls, scores: Tensor, probes: Tensor) -> Self:
        """One score for each probe. A probe that was compared with nobody has −∞."""
        return cls(scores.double(), probes[:, None].expand(-1, 2))

    @classmethod
    def concatenate(cls, all_trials: Iterable[Self]) -> Self:
        empty = cls(torch.empty(0, dtype=torch.float64), torch.empty(0, 2, dtype=torch.long))
        return cls(*map(torch.cat, zip(empty, *all_trials, strict=True)))

    def count_subject_pairs(self) -> int:
        first, second = self.subjects.T
        return len((first * (second.max() + 1) + second).unique())


def check_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise InputError(f"false_match_rate must lie in (0, 1), not {rate}")


def count_required_scores(rate: float) -> int:
    return math.ceil(MIN_FALSE_MATCHES / rate - 1e-9)


def estimate_threshold(non_mated: Tensor, rate: float) -> float:
    """Just above the ⌈(n + 1)(1 − rate)⌉-th smallest of n scores, or above the highest.

    Accepting starts above that score, so that scores which tie with it are rejected.
    """
    rank = min(math.ceil((len(non_mated) + 1) * (1 - rate) - 1e-9), len(non_mated))
    score = non_mated.kthvalue(rank).values.float()
    return float(score.nextafter(score.new_tensor(math.inf)))


def estimate_verification_point(
    mated: CohortScores, non_mated: CohortScores, rate: float
) -> OperatingPoint:
    """The operating point at `rate`, or at the highest score if few subjects are compared.

    All scores of two subjects are correlated, so more images cannot replace subjects. With 5 or 7
    subjects, the order statistic for 1% gave up to 1.4%, and the highest score at most 1%.
    """
    is_resolved = non_mated.count_subject_pairs() * rate >= MIN_FALSELY_MATCHED_PAIRS - 1e-9
    threshold = estimate_threshold(non_mated.scores, rate if is_resolved else 0)
    return _measure_point(mated, non_mated, threshold, rate)


def estimate_identification_point(
    mated: CohortScores, non_mated: CohortScores, rate: float, min_threshold: float
) -> OperatingPoint | str:
    """The operating point from each cohort probe's highest score, or the reason to refuse it.

    A subject's probes err together, so S subjects cannot show a rate under 1 / (S + 1), however
    many probes they have. The stated rate therefore counts the next subject as wholly accepted
    (hierarchical conformal prediction), which holds for any correlation among a subject's probes.
    """
    threshold = max(estimate_threshold(non_mated.scores, rate), min_threshold)
    _, subjects, probe_counts = non_mated.subjects[:, 0].unique(True, True, True)
    accepted_subjects = float(((non_mated.scores >= threshold) / probe_counts[subjects]).sum())
    bound = (accepted_subjects + 1) / (len(probe_counts) + 1)
    if bound > MAX_IDENTIFICATION_RATIO * rate + 1e-9:
        required_count = math.ceil(1 / ((MAX_IDENTIFICATION_RATIO - 1) * rate))
        return (
            f"{len(probe_counts)} subjects bound its false positive rate only to {bound:.1%}, and "
            f"false_match_rate={rate:g} needs at least {required_count} subjects"
        )
    point = _measure_point(mated, non_mated, threshold, max(rate, bound))
    return point.model_copy(update={"false_accept_interval": None})


def _measure_point(
    mated: CohortScores, non_mated: CohortScores, threshold: float, false_accept_rate: float
) -> OperatingPoint:
    point = OperatingPoint(
        threshold=threshold,
        false_accept_rate=false_accept_rate,
        false_accept_interval=_estimate_interval(non_mated, non_mated.scores >= threshold),
        non_mated_count=len(non_mated.scores),
        mated_count=len(mated.scores),
    )
    if point.mated_count:
        point.false_reject_rate = float((mated.scores < threshold).double().mean())
        point.false_reject_interval = _estimate_interval(mated, mated.scores < threshold)
    return point


def _estimate_interval(trials: CohortScores, is_error: Tensor) -> Interval:
    """The 95% interval of an error rate, from resampling the subjects on both sides of a trial."""
    weights = draw_people(len(subjects := trials.subjects[:, 0].unique()), RESAMPLE_COUNT)
    weights = torch.cat([weights, weights.new_ones(RESAMPLE_COUNT, 1)], 1)
    error_counts = weights.new_zeros(RESAMPLE_COUNT)
    for errors in trials.subjects[is_error].split(10_000):
        # The last weight, 1, serves a reference that is the probe's subject or outside the cohort.
        is_resampled = torch.isin(errors, subjects)
        is_resampled[:, 1] &= errors[:, 0] != errors[:, 1]
        indices = torch.searchsorted(subjects, errors).where(is_resampled, len(subjects))
        error_counts += weights[:, indices].prod(2).sum(1)
    low, high = compute_rate_interval(error_counts / len(is_error), trials.count_subject_pairs())
    return float(low), min(1.0, float(high))
