"""Bootstrap confidence intervals and significance tests that resample subjects.

The trials of one subject are resampled together, since they are not independent. Two methods that
are resampled with the same draws give a paired interval for their difference.
"""

import math
import sys

import numpy as np
import torch
from torch import Tensor

from torchface.backend.memory import split_chunks
from torchface.measures.rates import CHUNK_SCORES, bin_scores, check_scores, interpolate_eer

GRID_SIZE = 64  # thresholds at which all draws are evaluated in one step


def draw_people(people: int, resamples: int = 1000, seed: int = 0) -> Tensor:
    """`(resamples, people)`: how often each draw with replacement contains each subject."""
    generator, subject_count = torch.Generator().manual_seed(int(seed)), int(people)
    counts = torch.zeros(resamples, subject_count, dtype=torch.float64)
    for chunk in counts.split(max(1, 2**20 // subject_count)):
        chunk.scatter_add_(
            1,
            torch.randint(subject_count, chunk.shape, generator=generator),
            chunk.new_ones(()).expand_as(chunk),
        )
    return counts


def resampled_eer(
    mated: Tensor, non_mated: Tensor, mated_person: Tensor, non_mated_person: Tensor, draws: Tensor
) -> Tensor:
    """The `(..., resamples)` EERs of `(..., trials)` scores, given each probe's subject index.

    A draw without mated or without non-mated trials gives NaN.
    """
    # `amax` propagates NaN, so the check reads one value for each set of scores.
    check_scores(*(s.amax(-1) if s.numel() else s for s in (mated, non_mated)))
    draws = draws.to(mated.device, torch.float64)
    subjects = [index.to(mated.device, torch.int32) for index in (mated_person, non_mated_person)]
    tables = [scores.detach().reshape(-1, scores.shape[-1]) for scores in (mated, non_mated)]
    table_bytes = 24 * (mated.shape[-1] + non_mated.shape[-1]) + 48 * GRID_SIZE * sum(draws.shape)
    rates = [
        _search_eers([table[chunk] for table in tables], subjects, draws)
        for chunk in split_chunks(len(tables[0]), table_bytes, mated.device, 2**25)
    ]
    return torch.cat(rates).view(*mated.shape[:-1], len(draws))


def _search_eers(scores: list[Tensor], subjects: list[Tensor], draws: Tensor) -> Tensor:
    """The `(tables, draws)` EERs of mated and non-mated `(tables, trials)` scores.

    Threshold t rejects the scores that `bin_scores` puts below bin t. The ROCs are evaluated only
    near the EERs, so memory grows with the trials and with the subjects, never with their product.
    """
    levels = scores[0].sort().values
    all_bins = [bin_scores(levels, values) for values in scores]

    def compute_rates(start: Tensor, step: int, count: int) -> tuple[Tensor, Tensor]:
        """`(tables, draws, count)` FMR and FNMR at the thresholds `start + step·(0, 1, …)`."""
        rejections = []
        for bins, subject_indices in zip(all_bins, subjects, strict=True):
            histogram = draws.new_zeros(len(bins), draws.shape[1], count + 1)
            chunks = bins.split(CHUNK_SCORES, 1), subject_indices.split(CHUNK_SCORES)
            for chunk, chunk_subjects in zip(*chunks, strict=True):
                first_rejection = (
                    (chunk - (start - step)).clamp_(0, step * count).floor_divide_(step)
                )
                indices = first_rejection.add_(chunk_subjects * (count + 1))
                histogram.flatten(1).scatter_add_(1, indices, draws.new_ones(()).expand_as(indices))
            rejections.append((draws @ histogram.cumsum_(2)).split(count, 2))
        (false_non_matches, mated_total), (true_non_matches, non_mated_total) = rejections
        fmr = (non_mated_total - true_non_matches) / non_mated_total
        return fmr, false_non_matches / mated_total

    # Narrow down the range of thresholds in which the draws cross FMR = FNMR.
    start, length = torch.zeros_like(all_bins[0][:, :1], dtype=torch.long), 2 * levels.shape[1] + 1
    while length >= GRID_SIZE:
        step = -(-length // (GRID_SIZE - 1))
        fmr, fnmr = compute_rates(start, step, GRID_SIZE)
        crossings = (fmr > fnmr).sum(2)  # 0 only for a draw whose EER is NaN
        last = crossings.amax(1, keepdim=True).clamp_min(1)
        first = crossings.where(crossings > 0, last).amin(1, keepdim=True)
        start = start + step * (first - 1)
        length, previous_length = step * int((last - first).amax() + 1), length
        if 2 * length > previous_length:
            break
    rates = draws.new_full((len(start), len(draws)), torch.nan)
    width = min(length, 4 * GRID_SIZE)
    for offset in range(0, length, width):
        fmr, fnmr = compute_rates(start + offset, 1, width + 1)
        crosses = (fmr[..., 0] > fnmr[..., 0]) & (fmr[..., -1] <= fnmr[..., -1])
        rates = interpolate_eer(fmr, fnmr).where(crosses, rates)
    return rates


def percentile_interval(values: Tensor, level: float = 0.95) -> tuple[Tensor, Tensor]:
    """The central interval that contains a fraction `level` of `(..., resamples)` values.

    NaN values are ignored.
    """
    low, high = values.nanquantile(values.new_tensor([(1 - level) / 2, (1 + level) / 2]), -1)
    return low, high


def compute_rate_interval(values: Tensor, trial_count: int) -> tuple[Tensor, Tensor]:
    """The 95% interval of a resampled error rate.

    Resampling cannot produce errors that were never observed, so the upper end is at least the
    rate at which `trial_count` trials have no error with a probability of 5%.
    """
    low, high = percentile_interval(values)
    return low, high.clamp_min(1 - 0.05 ** (1 / trial_count))


def compute_p_value(difference: float, resamples: Tensor, subject_count: int) -> float:
    """The two-sided p-value of a difference in rates, from its paired `resamples`.

    It is the largest of three values, each of which is too small alone:

    - Twice the fraction of resamples at or beyond zero, which fails with few subjects.
    - That of a t-test with the bootstrap's standard error, which fails if a few subjects cause all
      errors. It resolves values under 1 / len(resamples), as the correction of a large table needs.
    - 2 / 2^subject_count, the probability that all subjects favour the same method by chance.
    """
    # Rounding removes the error of averaging equal rates over folds.
    resamples, degrees = resamples[~resamples.isnan()].round(decimals=12), subject_count - 1
    if len(resamples) < 2 or degrees < 1:
        return math.nan
    fraction = min(float(side.double().mean()) for side in (resamples <= 0, resamples >= 0))
    # The bootstrap variance is too small by the factor degrees / subject_count, so this angle is
    # atan(|t| / √degrees). In it, the density of Student's t is proportional to cos^(degrees − 1).
    angle = math.atan2(abs(difference), float(resamples.std()) * math.sqrt(subject_count))
    grids = torch.from_numpy(np.linspace([angle, 0], math.pi / 2, 10_001, axis=1))
    tail, total = torch.trapezoid(grids.cos() ** (degrees - 1), grids)
    return min(1.0, max(2 * fraction, float(tail / total), 0.5**degrees, sys.float_info.min))


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Apply Holm's step-down correction. NaN values stay NaN, and do not count as tests."""
    order = p_values.argsort()  # NaN last
    factors = np.count_nonzero(~np.isnan(p_values)) - np.arange(len(order))
    return np.maximum.accumulate(factors * p_values[order]).clip(max=1)[order.argsort()]
