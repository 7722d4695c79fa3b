import numpy as np
import pytest
import sklearn.decomposition
import torch
from support import gradcheck

from torchface import PCA
from torchface.backend import linalg


def draw_decaying(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype) / torch.arange(1, shape[-1] + 1)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(30, 8), (12, 12), (10, 50), (260, 2100)])
def test_equals_scikit_learn_up_to_sign(shape, dtype, whiten, device):
    x, probes = (
        draw_decaying(2, *shape, dtype=dtype) + 3,
        draw_decaying(2, 5, shape[1], dtype=dtype) + 3,
    )
    pca = PCA(6, whiten).fit(x.to(device))
    peer = sklearn.decomposition.PCA(6, whiten=whiten, svd_solver="full").fit(x[1].double())
    actual, expected = pca(probes.to(device))[1].cpu().numpy(), peer.transform(probes[1].double())
    tolerance = 2e-4 if dtype == torch.float32 else 1e-10
    np.testing.assert_allclose(actual * np.sign(actual[0] * expected[0]), expected, atol=tolerance)
    np.testing.assert_allclose(pca.explained_variance[1].cpu(), peer.explained_variance_, 1e-4)


@pytest.mark.parametrize(("shape", "column_count"), [((5, 9), 4), ((9, 3), 3), ((30, 30), 20)])
def test_column_count(shape, column_count):
    x = torch.randn(shape)
    assert PCA(20).fit(x)(x).shape == (shape[0], column_count)


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(40, 10), (12, 60), (60, 5000)])
def test_columns_past_the_rank_are_zero(shape, dtype, offset):
    x = torch.randn(shape[0], 3, dtype=dtype) @ torch.randn(3, shape[1], dtype=dtype) + offset
    actual = PCA(8, whiten=True).fit(x)(torch.randn(4, shape[1], dtype=dtype))
    assert actual[:, :3].all()
    assert not actual[:, 3:].any()


def test_small_but_real_variance_is_kept_in_float32():
    x = torch.randn(50, 4) * torch.tensor([1e3, 1, 1, 1e-2])
    torch.testing.assert_close(PCA(whiten=True).fit(x)(x).std(0), torch.ones(4), atol=1e-2, rtol=0)


def test_signs_depend_on_neither_order_nor_precision(device):
    x = draw_decaying(20, 40)
    other = PCA(5).fit(x[torch.randperm(20)].float().to(device)).components
    torch.testing.assert_close(other.cpu(), PCA(5).fit(x).components.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("shape", [(8, 4), (5, 9)])
def test_gradcheck(shape, whiten, device):
    x, probes = draw_decaying(2, *shape).requires_grad_(), draw_decaying(3, shape[1])
    assert gradcheck(lambda x: PCA(3, whiten).fit(x)(probes.to(device)), x, device=device)


@pytest.mark.parametrize("x", [torch.eye(6), torch.ones(5, 3), torch.rand(3, 9).repeat(2, 1)])
def test_gradients_are_finite_at_repeated_and_zero_eigenvalues(x):
    x = x.clone().requires_grad_()
    PCA(whiten=True).fit(x)(x).pow(3).sum().backward()
    assert x.grad.abs().max() < 1e4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spectrum", ["decaying", "flat", "low_rank"])
def test_truncated_decomposition_equals_the_full_one(spectrum, dtype, monkeypatch):
    x = {
        "decaying": draw_decaying(2, 200, 300),
        "flat": torch.randn(2, 200, 3000),
        "low_rank": torch.randn(2, 200, 4) @ torch.randn(2, 4, 300),
    }[spectrum].to(dtype)
    expected = PCA(10).fit(x)(x)
    monkeypatch.setattr(linalg, "MIN_TRUNCATED_SIZE", 100)
    monkeypatch.setattr(linalg, "LANCZOS_BLOCK_SIZE", 4)
    torch.testing.assert_close(PCA(10).fit(x)(x), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("spectrum", ["power law", "low rank", "repeated", "zero"])
def test_leading_eigenpairs_of_a_known_spectrum(spectrum, is_rotated, dtype, tolerance, device):
    size, count = linalg.MIN_TRUNCATED_SIZE, 100
    ranks = torch.arange(1, size + 1, dtype=torch.float64)
    expected = {
        "power law": 1 / ranks,
        "low rank": (ranks <= 20) / ranks,
        "repeated": 1 / (ranks - 70).clamp_min(1),  # more often than a Lanczos block has rows
        "zero": 0 * ranks,
    }[spectrum]
    reflector = torch.nn.functional.normalize(torch.randn(size, 1).double(), dim=0) * is_rotated
    rotation = torch.eye(size).double() - 2 * reflector * reflector.T
    matrix = (rotation * expected) @ rotation
    values, vectors = linalg.compute_leading_eigenpairs(matrix.to(device, dtype), count)
    values, vectors = values.cpu(), vectors.cpu()
    torch.testing.assert_close(values, expected[:count], atol=tolerance, rtol=0)
    assert (matrix @ vectors - vectors * values).norm(dim=0).max() <= tolerance
    is_nonzero = expected[:count] > 0
    products = (vectors.T @ vectors)[is_nonzero]
    torch.testing.assert_close(
        products, torch.eye(count).double()[is_nonzero], atol=tolerance, rtol=0
    )


def test_values_whose_products_overflow_are_refused(device):
    with pytest.raises(ValueError, match="huge values"):
        PCA(2).fit(1e25 * torch.randn(5, 4096, device=device))
