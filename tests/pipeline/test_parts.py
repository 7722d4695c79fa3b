"""The modules that method variants are built from, against independent implementations."""

import numpy as np
import pytest
import torch
from scipy import linalg, ndimage, optimize, stats
from skimage.feature import local_binary_pattern
from sklearn import decomposition
from sklearn.metrics.pairwise import additive_chi2_kernel, rbf_kernel
from support import gradcheck

from torchface import PLDA, KernelFisher, KernelPCA, LBPHistograms, TanTriggs
from torchface.image.lbp import UNIFORM, compute_lbp_codes
from torchface.learn.fusion import SHRINKAGE, ScoreFusion
from torchface.measures import chi_square_distances


def compute_reference_tan_triggs(image):
    """Equations 1 to 3 of the paper, after its gamma correction and difference of Gaussians."""
    image = image**0.2
    image = ndimage.gaussian_filter(image, 1) - ndimage.gaussian_filter(image, 2)
    image = image / np.mean(abs(image) ** 0.1) ** 10
    image = image / np.mean(np.minimum(10, abs(image)) ** 0.1) ** 10
    return 10 * np.tanh(image / 10)


@pytest.mark.parametrize("shape", [(2, 2, 30, 41), (1, 1, 5, 7)])
def test_tan_triggs_follows_its_paper(shape, device):
    images = torch.rand(shape, dtype=torch.float64)
    images[..., :2, :3] = 0
    expected = [compute_reference_tan_triggs(plane) for plane in images.flatten(0, 1).numpy()]
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 2e-3)):
        actual = TanTriggs()(images.to(device, dtype)).flatten(0, 1).cpu()
        np.testing.assert_allclose(actual, np.stack(expected), atol=tolerance)


def test_tan_triggs_on_constant_and_normalised_images(device):
    assert not TanTriggs()(torch.full((1, 1, 20, 20), 0.3, device=device)).any()
    with pytest.raises(ValueError, match="Normalize"):
        TanTriggs()(torch.randn(1, 1, 20, 20))
    assert gradcheck(TanTriggs(), 0.1 + torch.rand(1, 1, 5, 6, dtype=torch.float64), device)


@pytest.mark.filterwarnings("ignore:Applying `local_binary_pattern`")
@pytest.mark.parametrize("radius", [1, 2, 3])
def test_lbp_equals_scikit_image(radius, device):
    image = torch.rand(1, 1, 24, 33, dtype=torch.float64)
    padded = np.pad(image[0, 0].numpy(), radius, "edge")
    codes = local_binary_pattern(padded, 8, radius)[radius:-radius, radius:-radius]
    inner = slice(1, -1), slice(1, -1)  # a border pixel ties with its own copies
    actual = compute_lbp_codes(image.to(device), radius)[0, 0].cpu().numpy()
    np.testing.assert_array_equal(actual[inner], codes[inner])
    histograms = LBPHistograms(radius, (2, 3))(image.to(device))[0].cpu()
    fractions = [(actual[12:, 11:22] == code).mean() for code in UNIFORM]
    np.testing.assert_allclose(histograms[:, 1, 1], [*fractions, 1 - sum(fractions)], atol=1e-12)


def test_a_constant_image_has_one_lbp_pattern():
    assert LBPHistograms(2, 1)(torch.full((1, 1, 9, 9), 0.3))[0, UNIFORM.index(255)] == 1


def test_chi_square_equals_scikit_learn(device):
    first, second = (torch.rand(2, n, 50).sub(0.3).relu().double() for n in (7, 4))
    expected = [
        -additive_chi2_kernel(a.numpy(), b.numpy()) for a, b in zip(first, second, strict=True)
    ]
    actual = chi_square_distances(first.to(device), second.to(device))
    np.testing.assert_allclose(actual.cpu(), np.stack(expected), atol=1e-10)
    assert gradcheck(chi_square_distances, (first[0, :2] + 0.1, second[0, :2] + 0.1), device)
    (gradient,) = torch.autograd.grad(
        chi_square_distances(x := first.float().requires_grad_(), second.float()).sum(), x
    )
    assert gradient.isfinite().all()


def assert_columns_equal_up_to_sign(actual, expected, tolerance=1e-7):
    actual = actual.numpy(force=True)
    np.testing.assert_allclose(
        actual * np.sign((actual * expected).sum(0)), expected, atol=tolerance
    )


@pytest.mark.parametrize("gamma", [None, 0.05])
def test_kernel_pca_equals_scikit_learn(gamma, device):
    x = 3 + torch.randn(2, 40, 6, dtype=torch.float64)
    actual = KernelPCA(5, gamma).fit(x[:, :30].to(device))(x.to(device))
    for samples, embeddings in zip(x.numpy(), actual, strict=True):
        expected_gamma = gamma or 1 / (2 * samples[:30].var(0).sum())
        oracle = decomposition.KernelPCA(5, kernel="rbf", gamma=expected_gamma).fit(samples[:30])
        assert_columns_equal_up_to_sign(embeddings, oracle.transform(samples))


def test_kernel_fisher_solves_the_eigenproblem_of_its_kernel(device):
    x, labels = torch.randn(24, 5, dtype=torch.float64), np.arange(18) % 3
    actual = KernelFisher(gamma=0.1).fit(x[:18].to(device), labels)(x.to(device))
    kernel = rbf_kernel(x.numpy(), x[:18].numpy(), gamma=0.1)
    kernel = (kernel - kernel[:18].mean(0)) @ (np.eye(18) - 1 / 18)
    values, vectors = np.linalg.eigh(kernel[:18])
    mapped = kernel @ (vectors[:, 1:] / np.sqrt(values[1:]))
    within = np.mean([np.cov(mapped[:18][labels == c].T) for c in range(3)], 0)
    within = 0.9 * within + 0.1 * np.trace(within) / 17 * np.eye(17)
    means = np.stack([mapped[:18][labels == c].mean(0) for c in range(3)])
    assert_columns_equal_up_to_sign(
        actual, mapped @ linalg.eigh(means.T @ means, within)[1][:, :-3:-1]
    )


def test_plda_gives_the_log_likelihood_ratio_of_its_gaussians(device):
    labels = np.repeat(np.arange(30), np.arange(30) % 4 + 1)
    x = (3 * torch.randn(2, 30, 3)[:, labels] + torch.randn(2, len(labels), 3)).double() + 5
    probes = x[:, :5] + 1, x[:, 10:14]
    actual = PLDA().fit(x.to(device), labels).score(*(p.to(device) for p in probes)).cpu()
    for samples, first, second, ratios in zip(x.numpy(), *probes, actual, strict=True):
        means = np.stack([samples[labels == c].mean(0) for c in range(30)])
        within = (samples - means[labels]).T @ (samples - means[labels]) / (len(samples) - 30)
        between = np.cov(means.T) - np.mean(1 / np.bincount(labels)) * within
        total, mean = between + within, means.mean(0)
        marginal = stats.multivariate_normal(mean, total)
        joint = stats.multivariate_normal(
            np.tile(mean, 2), np.block([[total, between], [between, total]])
        )
        expected = [
            [joint.logpdf(np.r_[a, b]) - marginal.logpdf(a) - marginal.logpdf(b) for b in second]
            for a in first
        ]
        np.testing.assert_allclose(ratios, expected, atol=1e-8)


def test_plda_recovers_the_variances_and_needs_a_repeated_class():
    class_std, labels = torch.tensor([3.0, 1, 0]), torch.arange(6000) // 2
    x = (class_std * torch.randn(3000, 3))[labels] + torch.randn(6000, 3)
    torch.testing.assert_close(PLDA().fit(x, labels).between, class_std**2, atol=0.05, rtol=0.1)
    with pytest.raises(ValueError, match="at least 2 samples"):
        PLDA().fit(x[::2], labels[::2])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: KernelPCA(3).fit(x[:9])(x),
        lambda x, y: KernelFisher().fit(x[:9], y)(x),
        lambda x, y: PLDA(0.1).fit(x[:9], y).score(x[9:], x[:2]),
    ],
    ids=["KernelPCA", "KernelFisher", "PLDA"],
)
def test_fits_are_differentiable(function, device):
    labels = torch.arange(9) % 3
    x = torch.randn(11, 3, dtype=torch.float64) + 2 * torch.eye(3)[torch.arange(11) % 3]
    assert gradcheck(lambda x: function(x, labels), x, device)


def test_learned_fusion_equals_non_negative_fisher_weights():
    mixing_matrix = torch.randn(6, 6) / 3 + torch.eye(6)
    mated = mixing_matrix @ torch.randn(6, 200) + torch.tensor([2, 1, 0.5, 0, -1, 3])[:, None]
    non_mated = mixing_matrix @ torch.randn(6, 900)
    covariance = (np.cov(mated, bias=True) + np.cov(non_mated, bias=True)) / 2
    cholesky_factor = np.linalg.cholesky(
        (1 - SHRINKAGE) * covariance + SHRINKAGE * np.diag(covariance.diagonal())
    )
    expected = optimize.nnls(
        cholesky_factor.T, np.linalg.solve(cholesky_factor, mated.mean(1) - non_mated.mean(1))
    )[0]
    weights = ScoreFusion(len(mated)).fit(mated, non_mated).weights
    np.testing.assert_allclose(weights, expected / expected.sum(), atol=1e-5)
    assert weights[4] < 1e-9
