"""NumPy scalars as settings, and models that are cast to half precision."""

import numpy as np
import pytest
import torch
from torch import nn

import torchface as tf
from torchface import measures
from torchface.learn.pca import compute_whitening_scale, fit_pca
from torchface.learn.svm import fit_nested_svms

LABELS = torch.arange(300) % 4
# Each takes the types of its integer and real settings. The reals are exact in float16.
BUILDERS = {
    "PCA": lambda integer, real: tf.PCA(integer(3), whiten=True),
    "KernelPCA": lambda integer, real: tf.KernelPCA(integer(3), real(0.125)),
    "FLD": lambda integer, real: tf.FLD(integer(3), real(0.25)),
    "NDA": lambda integer, real: tf.NDA(integer(3), integer(4), real(0.25)),
    "KernelFisher": lambda integer, real: tf.KernelFisher(integer(3), real(0.125), real(0.25)),
    "PLDA": lambda integer, real: tf.PLDA(real(0.25)),
    "LinearSVM": lambda integer, real: tf.LinearSVM(real(0.5), class_weight=integer(2)),
}
NUMPY_TYPES = [(np.int64, np.float64), (np.uint8, np.float32), (np.int8, np.float16)]


def draw_samples():
    return 2 * torch.randn(4, 6)[LABELS] + torch.randn(len(LABELS), 6)


def fit_module(module, x):
    return module.fit(x) if isinstance(module, tf.PCA | tf.KernelPCA) else module.fit(x, LABELS)


@pytest.mark.parametrize("types", NUMPY_TYPES)
@pytest.mark.parametrize("name", BUILDERS)
def test_modules_accept_numpy_scalars(name, types):
    x = draw_samples()
    expected, actual = (fit_module(BUILDERS[name](*t), x) for t in ((int, float), types))
    torch.testing.assert_close(actual(x), expected(x))
    expected.load_state_dict(actual.state_dict())
    actual.load_state_dict(expected.state_dict())


def test_a_numpy_setting_in_a_state_dict_is_compared_by_value():
    state = tf.PCA(whiten=np.True_).fit(draw_samples()).state_dict()
    assert tf.PCA(whiten=True).load_state_dict(state).missing_keys == []
    with pytest.raises(RuntimeError, match="whiten was saved as True"):
        tf.PCA(whiten=np.False_).load_state_dict(state)


@pytest.mark.parametrize("types", NUMPY_TYPES)
def test_functions_accept_numpy_scalars(types):
    x, mated, non_mated = draw_samples(), torch.randn(50) + 1, torch.randn(70_000)
    member = torch.arange(4)[:, None] == LABELS

    def call_functions(integer, real):
        coefficients = fit_pca(x[None], integer(5)).coefficients
        counts = [integer(4), integer(5)]
        return [
            fit_nested_svms(coefficients, member, counts, real(2), "hinge", real(2), x.dtype),
            compute_whitening_scale(x.abs(), real(0.5)),
            tf.fisher_criterion(x, LABELS, shrinkage=real(0.25)),
            tf.nda_criterion(x, LABELS, integer(3)),
            tf.quadratic_mutual_information(x, LABELS, real(2)),
            measures.draw_people(integer(7), integer(9), integer(1)),
            measures.percentile_interval(mated, real(0.5)),
            measures.fnmr_at_fmr(mated, non_mated, real(0.125)),
            measures.half_total_error_rate(mated, non_mated, real(0.5)),
        ]

    torch.testing.assert_close(call_functions(*types), call_functions(int, float))


@pytest.mark.parametrize("n_components", [0, 2.5, np.float32(0.9), "3"])
def test_an_invalid_component_count_is_named(n_components):
    with pytest.raises(ValueError, match="n_components must be an integer of at least 1, got"):
        tf.PCA(n_components)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_model_works_in_bfloat16(name, device):
    x, module = draw_samples().to(device), BUILDERS[name](int, float)
    width = fit_module(module, x)(x).shape[-1]
    assert module(x.bfloat16()).dtype == torch.float32  # the module itself was not cast
    model = nn.Sequential(module, nn.Linear(width, 2)).to(device)
    expected = model(x)
    model.to(torch.bfloat16)
    actual = model(x.bfloat16())
    assert actual.dtype == torch.bfloat16
    assert (actual - expected).norm() < 0.03 * expected.norm()

    # The same when the module is fitted inside a training step.
    features = x.bfloat16().requires_grad_()
    fit_module(module, features)
    model(features).square().sum().backward()
    assert 0 < features.grad.abs().max() < torch.inf
    assert model.float()(x).dtype == torch.float32


def test_a_cast_does_not_round_float_labels():
    svm = tf.LinearSVM().fit(draw_samples(), LABELS + 1000.0).to(torch.bfloat16)
    assert svm.classes.tolist() == [1000, 1001, 1002, 1003]
