"""The p-values of paired EER differences: their level, their power and their correction."""

import numpy as np
import pytest
import torch
from scipy import stats

from torchface.measures import draw_people
from torchface.measures.intervals import adjust_p_values, compute_p_value
from torchface.studies.rates import ErrorRateAccumulator, summarise_difference


def simulate_p_values(subject_count, separation, advantage=0.0, draw_count=200):
    """Two noisy methods, on five probes of each subject. Subjects differ in their difficulty."""
    subjects = torch.arange(subject_count).repeat_interleave(5)
    mated = subjects[:, None] == torch.arange(subject_count)
    difficulty = 0.5 * torch.randn(draw_count, 1, subject_count, 1)
    difficulty = difficulty + 0.4 * torch.randn(draw_count, 2, subject_count, 1)
    means = separation + torch.tensor([advantage, 0])[:, None, None] - difficulty[:, :, subjects]
    noise = 0.5 * torch.randn(draw_count, 1, *mated.shape)
    scores = mated * means + noise + 0.8 * torch.randn(draw_count, 2, *mated.shape)
    accumulator, key = ErrorRateAccumulator(subject_count, 200, seed=0), ("method", "test")
    accumulator.add_scores(key, scores.flatten(0, 1), mated, ~mated, subjects, 0, None, [])
    differences = accumulator.get_rates(key).view(draw_count, 2, -1).diff(dim=1)[:, 0]
    rows = [summarise_difference(float(d[0]), d[1:], [subjects.tolist()]) for d in differences]
    return np.array([row["p_value"] for row in rows])


@pytest.mark.parametrize(("subject_count", "separation"), [(40, 2.5), (10, 2.5), (20, 5.5)])
def test_equally_good_methods_rarely_differ_significantly(subject_count, separation):
    assert (simulate_p_values(subject_count, separation) < 0.05).mean() <= 0.08


def test_a_real_difference_is_detected():
    assert (simulate_p_values(40, 1.8, advantage=0.7, draw_count=20) < 0.05).mean() >= 0.8


@pytest.mark.parametrize(("subject_count", "mean"), [(8, 0.5), (30, 1.0), (2000, 0.15)])
def test_the_p_value_of_a_mean_is_that_of_scipys_t_test(subject_count, mean):
    values = torch.linspace(-1.7, 1.7, subject_count, dtype=torch.float64) + mean
    deviations = draw_people(subject_count, 1000) @ (values - mean)
    standard_error = values.std(correction=0) / subject_count**0.5  # of infinitely many resamples
    resamples = mean + deviations / deviations.std() * standard_error
    expected = stats.ttest_1samp(values, 0).pvalue
    assert compute_p_value(mean, resamples, subject_count) == pytest.approx(expected, 1e-3, 0)


def test_degenerate_resamples():
    constant = torch.full((100,), 0.1, dtype=torch.float64)
    assert compute_p_value(0.1, constant, 6) == 2 / 2**6
    assert compute_p_value(0.1, constant, 5000) > 0
    assert compute_p_value(1e-17, 1e-16 * constant, 50) == 1
    assert np.isnan(compute_p_value(0.1, constant[:0], 6))
    assert np.isnan(compute_p_value(0.1, constant * torch.nan, 6))


def test_holms_correction_of_values_worked_by_hand():
    p_values = np.array([0.04, 0.01, np.nan, 0.6, 0.011, 0.7])
    expected = [3 * 0.04, 5 * 0.01, np.nan, 1, 5 * 0.01, 1]  # 4 × 0.011 is under its predecessor
    np.testing.assert_allclose(adjust_p_values(p_values), expected)
