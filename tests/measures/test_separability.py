from functools import partial

import numpy as np
import oracles
import pytest
import scipy.linalg
import torch
from support import gradcheck
from torch.utils._python_dispatch import TorchDispatchMode

from torchface import FLD, NDA, fisher_criterion, nda_criterion, quadratic_mutual_information
from torchface.measures import information

LABELS = torch.tensor([5] * 9 + [2] * 6 + [8] * 5 + [3] * 4)[torch.arange(24) * 7 % 24]
MEASURES = [
    *(partial(fisher_criterion, criterion=case) for case in ("J1", "J2", "J3")),
    *(partial(nda_criterion, k=3, criterion=case) for case in ("J1", "J2", "J3")),
    partial(fisher_criterion, shrinkage=0.2),
    quadratic_mutual_information,
    partial(quadratic_mutual_information, sigma=2.0, form="cauchy_schwarz"),
]


def draw_samples(features, *batch_shape):
    centres = torch.randn(*batch_shape, 9, features, dtype=torch.float64)
    return centres[..., LABELS, :] + torch.randn(*batch_shape, 24, features, dtype=torch.float64)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("shrinkage", [0, 0.3])
@pytest.mark.parametrize("case", ["J1", "J2", "J3"])
@pytest.mark.parametrize("features", [1, 7, 19, 20, 21, 24, 60])  # N − K = 20
def test_criteria_equal_the_reference_formulas(features, case, shrinkage, offset, device):
    x = draw_samples(features, 2)
    for k in (None, 1, 5):
        measure = fisher_criterion if k is None else partial(nda_criterion, k=k)
        actual = measure(x.to(device) + offset, LABELS, criterion=case, shrinkage=shrinkage)
        expected = oracles.compute_criterion(x[1].numpy(), LABELS.numpy(), case, k, shrinkage)
        assert float(actual[1]) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("features", [10, 40])
def test_criteria_near_a_condition_number_of_1e8(features):
    x = draw_samples(features) * torch.logspace(0, -3.3 * max(1, features / 20), features)
    x = x @ torch.linalg.qr(torch.randn(features, features, dtype=torch.float64)).Q
    values = np.linalg.eigvalsh(oracles.compute_scatter_matrices(x.numpy(), LABELS.numpy())[0])[
        -20:
    ]
    assert 1e6 < values.max() / values.min() < 1e8
    for k, measure in ((None, fisher_criterion), (5, nda_criterion)):
        expected = oracles.compute_criterion(x.numpy(), LABELS.numpy(), "J1", k)
        assert float(measure(x, LABELS)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("features", [12, 22, 60])
@pytest.mark.parametrize("case", ["repeated", "last repeated", "nearly repeated", "far", "flat"])
def test_criteria_on_nearly_dependent_samples(case, features, device):
    x = draw_samples(features)
    class_rows = (LABELS[-1] == LABELS).nonzero()[:, 0]
    if "repeated" in case:
        x[class_rows[-1 if "last" in case else 1]] = (
            x[class_rows[0]] + 1e-3 * ("nearly" in case) * x[5]
        )
    elif case == "far":
        x += 1e5 * torch.randn(9, features)[LABELS]
    else:
        x = x[:, :6] @ torch.randn(6, features, dtype=torch.float64)
    for k, measure in ((None, fisher_criterion), (5, nda_criterion)):
        expected = oracles.compute_criterion(x.numpy(), LABELS.numpy(), "J1", k)
        assert float(measure(x.to(device), LABELS)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("features", [3, 50])
@pytest.mark.parametrize("separation", [0, 1])
def test_no_spread_within_classes_is_not_taken_from_rounding(separation, features):
    x, labels = (
        separation * torch.randn(5, features).double().repeat(3, 1) + 0.1,
        torch.arange(15) % 5,
    )
    for case in ("J1", "J2", "J3"):
        assert fisher_criterion(x, labels, case) == nda_criterion(x, labels, 2, case) == 0
    assert not FLD().fit(x, labels).components.any()


def test_criteria_do_not_depend_on_the_origin_or_the_unit():
    wide, narrow = draw_samples(300), draw_samples(4)
    narrow[:, 3] = 0.3 * narrow[:, 0] + 1e-7 * narrow[:, 3]
    for moved, x in ((wide + 1e10, wide + 1e10 - 1e10), (1e-85 * narrow, narrow)):
        expected = oracles.compute_criterion(x.numpy(), LABELS.numpy(), "J1")
        assert float(fisher_criterion(moved, LABELS)) == pytest.approx(expected, rel=1e-8)


def test_mutual_information_worked_values():
    x, labels = torch.tensor([[0.0], [1], [2], [4], [5]]).double(), [0, 0, 1, 1, 1]
    measure = partial(quadratic_mutual_information, x, labels, 1.0)
    assert float(measure()) == pytest.approx(0.1233515377, abs=1e-10)
    assert float(measure("cauchy_schwarz")) == pytest.approx(0.4159417007, abs=1e-10)


@pytest.mark.parametrize("block_bytes", [2**23, 2000])
@pytest.mark.parametrize("sigma", [None, 1.5])
def test_mutual_information_equals_the_reference_formula(sigma, block_bytes, monkeypatch, device):
    monkeypatch.setattr(information, "BLOCK_BYTES", block_bytes)
    x = draw_samples(6, 2)
    actual = quadratic_mutual_information(x.to(device) + 1e4, LABELS, sigma)
    expected = oracles.compute_mutual_information(x[1].numpy(), LABELS.numpy(), sigma)
    assert float(actual[1]) == pytest.approx(expected, rel=1e-8)
    measure = partial(quadratic_mutual_information, labels=LABELS, sigma=sigma)
    assert gradcheck(measure, x.requires_grad_(), fast_mode=True, device=device)


@pytest.mark.parametrize("features", [4, 22, 30])
@pytest.mark.parametrize("measure", MEASURES)
def test_gradcheck_and_duplicates(measure, features, device):
    x = draw_samples(features).requires_grad_()
    assert gradcheck(partial(measure, labels=LABELS), x, fast_mode=True, device=device)
    for repeated in (x[torch.arange(24) // 2], x[:1].expand(24, -1), x[LABELS]):
        assert torch.autograd.grad(measure(repeated, LABELS), x)[0].isfinite().all()


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("shape", [(5000, 4), (30, 5000)])
@pytest.mark.parametrize("measure", [fisher_criterion, nda_criterion, quadratic_mutual_information])
def test_no_square_matrix_of_the_long_side(measure, shape):
    x = torch.randn(shape, requires_grad=True)
    with LargestTensor() as recorder:
        measure(x, torch.arange(len(x)) % 3).backward()
    assert 0 < recorder.largest < 5000**2 / 10


@pytest.mark.parametrize("features", [3, 6, 40])
@pytest.mark.parametrize(("module", "k"), [(FLD, None), (NDA, 5)])
def test_projections_solve_the_generalised_eigenproblem(module, k, features, device):
    x = draw_samples(features)
    within, between = oracles.compute_scatter_matrices(x.numpy(), LABELS.numpy(), k)
    within = 0.9 * within + 0.1 * np.eye(features) * np.trace(within) / features
    values, vectors = scipy.linalg.eigh(between, within)
    fitted = module(3, shrinkage=0.1).fit(x, LABELS)
    np.testing.assert_allclose(fitted.eigenvalues, values[:-4:-1])
    np.testing.assert_allclose(abs(fitted.components), abs(vectors[:, :-4:-1].T), atol=1e-8)
    probes = torch.randn(2, features, dtype=torch.float64)
    assert gradcheck(
        lambda x: module(2, shrinkage=0.1).fit(x, LABELS)(probes.to(device)),
        x.requires_grad_(),
        fast_mode=True,
        device=device,
    )


def test_bad_settings():
    with pytest.raises(ValueError, match="k must be from 1 to 15"):
        nda_criterion(draw_samples(3), LABELS, k=16)
    with pytest.raises(ValueError, match="at least 2 samples"):
        fisher_criterion(draw_samples(3), torch.arange(24))
