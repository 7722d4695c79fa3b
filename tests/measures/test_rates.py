import math

import numpy as np
import oracles
import pytest
import sklearn.metrics
import torch

from torchface import equal_error_rate, measures
from torchface.measures.intervals import compute_rate_interval


def draw_scores(seed):
    """Half of the seeds give many ties."""
    rng = np.random.default_rng(seed)
    mated = rng.normal(rng.uniform(-1, 4), size=rng.integers(1, 60))
    non_mated = rng.normal(size=rng.integers(1, 200))
    scale = 10.0 ** rng.integers(-9, 9)
    return [(s.round() if seed % 2 else s) * scale for s in (mated, non_mated)]


@pytest.mark.parametrize(
    ("mated", "non_mated", "rate", "threshold"),
    [
        ([1, 2], [0, 0, 0, 1], 1 / 6, 2),
        ([3, 3], [3, 3, 3], 1 / 2, math.inf),
        ([5, 6], [1, 2], 0, 5),
        ([1, 2], [5, 6], 1, 5),
        ([1e300], [-1e300, -math.inf], 0, 1e300),
    ],
)
def test_worked_values(mated, non_mated, rate, threshold):
    actual = equal_error_rate(mated, non_mated)
    assert (float(actual.rate), float(actual.threshold)) == pytest.approx((rate, threshold))


@pytest.mark.parametrize("seed", range(60))
def test_rates_equal_scikit_learn_and_their_definitions(seed, device):
    mated, non_mated = draw_scores(seed)
    tensors = [torch.tensor(scores, device=device) for scores in (mated, non_mated)]
    rate, threshold = map(float, equal_error_rate(*tensors))
    assert rate == pytest.approx(oracles.compute_eer(mated, non_mated), abs=1e-12)

    def compute_rates(t):
        return (non_mated >= t).mean(), (mated < t).mean()

    candidates = [*mated, *non_mated, math.inf]
    assert threshold == min(t for t in candidates if compute_rates(t)[0] <= compute_rates(t)[1])
    assert compute_rates(threshold)[0] - 1e-12 <= rate <= compute_rates(threshold)[1] + 1e-12
    half_total = measures.half_total_error_rate(*tensors, threshold)
    assert float(half_total) == pytest.approx(np.mean(compute_rates(threshold)))

    point = measures.fnmr_at_fmr(*tensors, 0.05)
    assert float(point.threshold) == min(t for t in candidates if compute_rates(t)[0] <= 0.05)
    assert (float(point.fmr), float(point.fnmr)) == pytest.approx(
        compute_rates(float(point.threshold))
    )
    assert point.resolved == (len(non_mated) >= 20)

    truth, scores = np.arange(len(candidates) - 1) < len(mated), candidates[:-1]
    expected = sklearn.metrics.roc_curve(truth, scores, drop_intermediate=False)
    for actual_values, expected_values in zip(measures.roc_curve(*tensors), expected, strict=True):
        np.testing.assert_allclose(actual_values.cpu(), expected_values, atol=1e-12)
    area = sklearn.metrics.roc_auc_score(truth, scores)
    assert float(measures.area_under_roc(*tensors)) == pytest.approx(area)


@pytest.mark.parametrize(
    ("mated", "non_mated", "message"),
    [([], [1], "no mated"), ([1], [], "no non-mated"), ([math.nan], [1], "NaN")],
)
def test_an_empty_class_or_nan_is_an_error(mated, non_mated, message):
    with pytest.raises(ValueError, match=message):
        equal_error_rate(mated, non_mated)


def test_d_prime():
    assert measures.d_prime([4, 6], [0, 2]) == 4
    assert measures.d_prime([1, 1], [1]) == 0


def test_cmc_equals_top_k_accuracy_and_averages_ties():
    scores, labels = torch.randn(50, 6), torch.arange(50) % 6
    expected = [sklearn.metrics.top_k_accuracy_score(labels, scores, k=k) for k in range(1, 6)]
    assert measures.cmc_curve(scores, labels).tolist() == pytest.approx([*expected, 1])
    assert measures.rank1(torch.zeros(3, 4), [0, 1, 2]) == 0.25


@pytest.mark.parametrize("seed", range(8))
def test_resampling_equals_repeating_each_subjects_trials(seed, device):
    scores = [torch.tensor(values) for values in draw_scores(seed)]
    subjects = [torch.arange(len(values)) % 7 for values in scores]
    draws = measures.draw_people(7, 25, seed)
    actual = measures.resampled_eer(*(values.to(device) for values in scores), *subjects, draws)
    for draw, rate in zip(draws.long(), actual.tolist(), strict=True):
        repeated = [s.repeat_interleave(draw[p]) for s, p in zip(scores, subjects, strict=True)]
        expected = oracles.compute_eer(*repeated) if all(map(len, repeated)) else math.nan
        assert rate == pytest.approx(expected, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_many_tables_give_the_rates_of_each(dtype, device):
    subject_indices, draws = torch.arange(500) % 40, measures.draw_people(40, 5)
    separations = torch.tensor([[-9.0], [0], [1], [3], [9]])
    tables = [
        (torch.randn(5, 500) + shift).round(decimals=1).to(device) for shift in (separations, 0)
    ]
    actual = measures.resampled_eer(
        *tables, subject_indices.to(dtype), subject_indices.to(dtype), draws
    )
    for *scores, rates in zip(*tables, actual.tolist(), strict=True):
        for draw, rate in zip(draws.long(), rates, strict=True):
            repeated = [values.cpu().repeat_interleave(draw[subject_indices]) for values in scores]
            assert rate == pytest.approx(oracles.compute_eer(*repeated), abs=1e-12)


def test_intervals_cover_the_true_rate_when_subjects_differ():
    draws, subject_indices, covered = measures.draw_people(60, 300), torch.arange(60).repeat(8), 0
    truth = float(torch.special.ndtr(torch.tensor(-1.0)))
    for _ in range(100):
        mated, non_mated = (
            0.8 * torch.randn(60)[subject_indices] + 0.6 * torch.randn(480) for _ in "ab"
        )
        rates = measures.resampled_eer(
            mated + 2, non_mated, subject_indices, subject_indices, draws
        )
        low, high = compute_rate_interval(rates, 480)
        covered += low <= truth <= high
    assert 88 <= covered <= 99


def test_zero_errors_give_an_interval_of_positive_width():
    assert tuple(map(float, compute_rate_interval(torch.zeros(100), 300))) == pytest.approx(
        (0, 0.01), abs=1e-4
    )


def test_chunks_of_scores_give_the_same_rates(monkeypatch):
    mated, non_mated = torch.randint(5, 30, (40,)) / 4, torch.randint(0, 20, (200,)) / 4
    arguments = torch.arange(40) % 8, torch.arange(200) % 8, measures.draw_people(8, 20)

    def compute_rates():
        return [
            equal_error_rate(mated, non_mated),
            measures.det_curve(mated, non_mated),
            measures.fnmr_at_fmr(mated, non_mated, 0.1),
            measures.area_under_roc(mated, non_mated),
            measures.resampled_eer(mated, non_mated, *arguments),
        ]

    expected = compute_rates()
    for module in ("rates", "intervals"):
        monkeypatch.setattr(f"torchface.measures.{module}.CHUNK_SCORES", 7)
    torch.testing.assert_close(compute_rates(), expected, atol=0, rtol=0)
