"""Verification rates from mated and non-mated scores, and closed-set identification rates.

A larger score means more similar, and a score at or above the threshold is accepted. Scores may
have any shape and range. Rates are float64 fractions.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK_SCORES = 2**21  # at a time, in the steps whose temporaries take several times their size


class EqualErrorRate(NamedTuple):
    rate: Tensor
    threshold: Tensor


class ErrorRates(NamedTuple):
    fmr: Tensor  # the fraction of non-mated scores that are accepted
    fnmr: Tensor  # the fraction of mated scores that are rejected
    threshold: Tensor


class OperatingPoint(NamedTuple):
    fnmr: Tensor
    fmr: Tensor  # the achieved rate, which is at most the requested one
    threshold: Tensor
    resolved: bool  # whether there were enough non-mated trials to allow one false match


def check_scores(mated: Tensor, non_mated: Tensor) -> tuple[Tensor, Tensor]:
    """Both sets as flat float64 tensors. Raises `ValueError` if one is empty or contains NaN."""
    mated, non_mated = (
        torch.as_tensor(scores, dtype=torch.float64).flatten() for scores in (mated, non_mated)
    )
    for name, scores in (("mated", mated), ("non-mated", non_mated)):
        if not len(scores):
            raise ValueError(f"there are no {name} scores: expected at least one")
        if scores.isnan().any():
            raise ValueError(f"the {name} scores contain NaN")
    return mated, non_mated.to(mated.device)


def bin_scores(levels: Tensor, scores: Tensor) -> Tensor:
    """Bin `2j + 1` for a score equal to the sorted `levels[j]`, and `2j` for one just below it.

    With the mated scores as levels, the bin edges include every vertex of the ROC.
    """
    bins = torch.empty_like(scores, dtype=torch.int32, memory_format=torch.contiguous_format)
    for chunk, out in zip(
        scores.split(CHUNK_SCORES, -1), bins.split(CHUNK_SCORES, -1), strict=True
    ):
        indices = torch.searchsorted(levels, chunk.contiguous())
        next_levels = levels.gather(-1, indices.clamp_max(levels.shape[-1] - 1))
        torch.add(next_levels == chunk, indices, alpha=2, out=out)
    return bins


def _count_rejections(bins: Tensor, level_count: int) -> Tensor:
    """`(2·level_count + 2,)`: the number of scores below each bin edge, from none to all."""
    return pad(bins.bincount(minlength=2 * level_count + 1).cumsum(0), (1, 0))


def interpolate_eer(fmr: Tensor, fnmr: Tensor) -> Tensor:
    """The rate at which a piecewise linear `(..., points)` curve crosses FMR = FNMR.

    The curve must start at FMR > FNMR and end at FMR ≤ FNMR.
    """
    excess = fmr - fnmr
    after = (excess > 0).sum(-1, keepdim=True).clamp(1, excess.shape[-1] - 1)
    high, low = excess.gather(-1, after - 1), excess.gather(-1, after)
    return torch.lerp(fmr.gather(-1, after - 1), fmr.gather(-1, after), high / (high - low))[..., 0]


def equal_error_rate(mated: Tensor, non_mated: Tensor) -> EqualErrorRate:
    """The rate at which the linearly interpolated ROC crosses FMR = FNMR.

    The threshold is the lowest score at which FMR ≤ FNMR, or infinity if there is none.

    Example:
        >>> rate, threshold = equal_error_rate([1, 2], [0, 0, 0, 1])
        >>> round(float(rate), 4), float(threshold)
        (0.1667, 2.0)
    """
    mated, non_mated = (scores.detach() for scores in check_scores(mated, non_mated))
    levels = mated.unique()
    bins = bin_scores(levels, non_mated)
    false_non_matches = _count_rejections(bin_scores(levels, mated), len(levels))
    false_matches = len(non_mated) - _count_rejections(bins, len(levels))
    rate = interpolate_eer(
        false_matches.double() / len(non_mated), false_non_matches.double() / len(mated)
    )

    # The highest score at which FMR still exceeds FNMR lies in this bin.
    last_bin = int((false_matches * len(mated) > false_non_matches * len(non_mated)).sum()) - 1
    if last_bin % 2:
        last_score = levels[last_bin // 2]
    else:
        allowed_count = false_non_matches[last_bin] * len(non_mated) // len(mated)
        bin_values = non_mated[bins == last_bin].sort(descending=True).values
        last_score = bin_values[allowed_count - false_matches[last_bin + 1]]
    return EqualErrorRate(rate, _find_next_score(last_score, mated, non_mated))


def _find_next_score(limit: Tensor, *scores: Tensor) -> Tensor:
    """The lowest score above `limit`, or infinity."""
    chunks = (chunk for values in scores for chunk in values.split(CHUNK_SCORES))
    return torch.stack([chunk.where(chunk > limit, torch.inf).amin() for chunk in chunks]).amin()


def error_rates(mated: Tensor, non_mated: Tensor, threshold: float | Tensor) -> ErrorRates:
    """FMR and FNMR at one threshold, or at each element of a tensor of thresholds."""
    mated, non_mated = (scores.detach() for scores in check_scores(mated, non_mated))
    threshold = torch.as_tensor(threshold, dtype=torch.float64, device=mated.device)

    def count_rejected(scores: Tensor) -> Tensor:
        counts = (
            torch.searchsorted(x.sort().values, threshold) for x in scores.split(CHUNK_SCORES)
        )
        return reduce(torch.add, counts).double()

    fnmr = count_rejected(mated) / len(mated)
    fmr = (len(non_mated) - count_rejected(non_mated)) / len(non_mated)
    return ErrorRates(fmr, fnmr, threshold)


def det_curve(mated: Tensor, non_mated: Tensor) -> ErrorRates:
    """FMR and FNMR at every distinct score in ascending order, and then at infinity."""
    scores = torch.cat(check_scores(mated, non_mated)).detach()
    thresholds = torch.cat([scores, scores.new_tensor([torch.inf])]).unique()
    return error_rates(mated, non_mated, thresholds)


def roc_curve(mated: Tensor, non_mated: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """FMR, the true match rate and the thresholds, from (0, 0) to (1, 1)."""
    fmr, fnmr, thresholds = (values.flip(0) for values in det_curve(mated, non_mated))
    return fmr, 1 - fnmr, thresholds


def fnmr_at_fmr(mated: Tensor, non_mated: Tensor, fmr: float) -> OperatingPoint:
    """The FNMR at the lowest score whose FMR is at most `fmr`."""
    if not 0 <= fmr < 1:
        raise ValueError(f"fmr must be in [0, 1), got {fmr}")
    mated, non_mated = (scores.detach() for scores in check_scores(mated, non_mated))
    allowed_count = min(int(float(fmr) * len(non_mated) + 1e-9), len(non_mated) - 1)
    highest = non_mated[:0]
    for chunk in non_mated.split(max(CHUNK_SCORES, allowed_count)):
        candidates = torch.cat([highest, chunk])
        highest = candidates.topk(min(allowed_count + 1, len(candidates)), sorted=False).values
    threshold = _find_next_score(highest.amin(), mated, non_mated)
    return OperatingPoint(
        fnmr=(mated < threshold).double().mean(),
        fmr=(non_mated >= threshold).count_nonzero().double() / len(non_mated),
        threshold=threshold,
        resolved=allowed_count > 0,
    )


def half_total_error_rate(mated: Tensor, non_mated: Tensor, threshold: float | Tensor) -> Tensor:
    """The mean of FMR and FNMR. Choose the threshold on other data."""
    fmr, fnmr, _ = error_rates(mated, non_mated, threshold)
    return (fmr + fnmr) / 2


def area_under_roc(mated: Tensor, non_mated: Tensor) -> Tensor:
    """The probability that a mated score exceeds a non-mated one. A tie counts half."""
    mated, non_mated = (scores.detach() for scores in check_scores(mated, non_mated))
    mated = mated.sort().values
    rank_sums = (
        torch.bucketize(chunk, mated, right=side).sum()
        for chunk in non_mated.split(CHUNK_SCORES)
        for side in (False, True)
    )
    return 1 - reduce(torch.add, rank_sums).double() / len(non_mated) / (2 * len(mated))


def d_prime(mated: Tensor, non_mated: Tensor) -> Tensor:
    """The difference of the two means, divided by the root of the mean (population) variance.

    It is differentiable, and 0 where all scores are equal.
    """
    mated, non_mated = check_scores(mated, non_mated)
    variance = (mated.var(correction=0) + non_mated.var(correction=0)) / 2
    difference = mated.mean() - non_mated.mean()
    return difference / variance.where((variance > 0) | (difference != 0), 1).sqrt()


def cmc_curve(scores: Tensor, labels: Tensor) -> Tensor:
    """The fraction of probes whose subject is among the first 1, 2, … candidates.

    `scores` is `(..., probes, subjects)`, and `labels` gives each probe's column. Tied candidates
    are ranked in random order, in expectation, so equal scores give the chance rate.

    Example:
        >>> cmc_curve(torch.tensor([[2.0, 1.0], [4.0, 3.0]]), torch.tensor([0, 1])).tolist()
        [0.5, 1.0]
    """
    scores = torch.as_tensor(scores).detach()
    labels = torch.as_tensor(labels, device=scores.device)
    if scores.ndim < 2 or labels.shape != scores.shape[-2:-1] or not len(labels):
        raise ValueError(
            "expected scores of shape (..., probes, subjects) and labels of shape (probes,), with "
            f"at least one probe, got {tuple(scores.shape)} and {tuple(labels.shape)}"
        )
    if labels.amin() < 0 or labels.amax() >= scores.shape[-1] or scores.isnan().any():
        raise ValueError(
            f"labels must be from 0 to {scores.shape[-1] - 1}, and scores must not contain NaN"
        )
    mated = scores[..., torch.arange(len(labels)), labels, None]
    higher, tied = (scores > mated).sum(-1, keepdim=True), (scores == mated).sum(-1, keepdim=True)
    ranks = torch.arange(1, scores.shape[-1] + 1, dtype=torch.float64, device=scores.device)
    return (ranks - higher).div_(tied).clamp_(0, 1).mean(-2)


def rank1(scores: Tensor, labels: Tensor) -> Tensor:
    """The fraction of probes whose mated score is the highest."""
    return cmc_curve(scores, labels)[..., 0]
