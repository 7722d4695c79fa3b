"""The case that times the alternative stages of a method: features, subspaces, scorers, fusion."""

from functools import partial

import cv2
import numpy as np
import peers
import scipy.linalg
import torch
from skimage.feature import local_binary_pattern
from sklearn.decomposition import KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics.pairwise import additive_chi2_kernel, euclidean_distances
from timing import Benchmark, register_case
from torch import Tensor

import torchface as tf
from torchface.measures import chi_square_distances
from torchface.pipeline.scorers import EuclideanScorer

IMAGE_SHAPES = (256, 128), (40, 250)  # batch size, side
FEATURE_SHAPES = (8, 436, 200), (40, 120, 100)  # channels, samples, features
KERNEL_COMPONENT_COUNT, PLDA_FEATURE_COUNT = 100, 64
DISTANCE_SHAPE = 400, 109, 3776  # probes, references, features
SCORE_SHAPE = 40, 1199, 109  # channels, probes, subjects


def apply_tan_triggs(image: np.ndarray) -> np.ndarray:
    image = image**0.2
    inner, outer = (
        cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REFLECT) for sigma in (1, 2)
    )
    edges = inner - outer
    compressed = abs(edges) ** 0.1
    first_mean = compressed.mean()
    second_mean = np.minimum(compressed / first_mean, 10**0.1).mean()
    return 10 * np.tanh(edges / (10 * (first_mean * second_mean) ** 10))


def compute_lbp_histograms(image: np.ndarray) -> np.ndarray:
    cell = np.arange(len(image)) * 8 // len(image)
    codes = local_binary_pattern(image, 8, 2, "nri_uniform").astype(int)
    return np.bincount((64 * codes + 8 * cell[:, None] + cell).ravel(), minlength=59 * 64)


def project_by_kernel_pca(x: np.ndarray, count: int | None) -> np.ndarray:
    return KernelPCA(count, kernel="rbf", gamma=0.5 / x.var(0).sum()).fit(x).transform(x)


def project_by_kernel_fisher(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    lda = LinearDiscriminantAnalysis("eigen", 0.1)
    return lda.fit_transform(project_by_kernel_pca(x, None), labels)


def score_by_plda(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit PLDA, and return the log-likelihood ratio of each pair of rows, up to a constant."""
    class_sizes, means = np.bincount(labels), np.zeros((labels.max() + 1, x.shape[1]))
    np.add.at(means, labels, x / class_sizes[labels, None])
    residuals = x - means[labels]
    within = residuals.T @ residuals / (len(x) - len(class_sizes))
    eigenvalues, eigenvectors = scipy.linalg.eigh(np.cov(means.T), within)
    psi = np.maximum(eigenvalues - np.mean(1 / class_sizes), 0)
    latent = ((x - means.mean(0)) @ eigenvectors).astype(np.float32)
    cross_weights = (psi / (1 + 2 * psi)).astype(np.float32)
    square_terms = latent**2 @ (-psi * cross_weights / (2 + 2 * psi)).astype(np.float32)
    return (latent * cross_weights) @ latent.T + square_terms[:, None] + square_terms


def compare_image_modules(benchmark: Benchmark, batch_size: int, side: int) -> None:
    images = torch.rand(batch_size, 1, side, side, device=benchmark.device)
    arrays = images[:, 0].numpy(force=True)
    levels = (255 * arrays).astype(np.uint8)
    benchmark.compare_jobs(
        f"TanTriggs, {batch_size} of {side}²",
        partial(tf.TanTriggs(), images),
        {"OpenCV": partial(peers.apply_to_each, apply_tan_triggs, arrays)},
    )
    benchmark.compare_jobs(
        f"LBPHistograms, {batch_size} of {side}²",
        partial(tf.LBPHistograms(2), images),
        {"scikit-image": partial(peers.apply_to_each, compute_lbp_histograms, levels)},
    )


def compare_subspaces(benchmark: Benchmark, features: Tensor) -> None:
    labels, arrays = np.arange(features.shape[1]) // 4, features.numpy(force=True)
    title, count = f"fit and apply {format_shape(features.shape)}", KERNEL_COMPONENT_COUNT
    benchmark.compare_jobs(
        f"KernelPCA, {title}",
        lambda: tf.KernelPCA(count).fit(features)(features),
        {"scikit-learn": partial(peers.apply_to_each, project_by_kernel_pca, arrays, count)},
    )
    benchmark.compare_jobs(
        f"KernelFisher, {title}",
        lambda: tf.KernelFisher().fit(features, labels)(features),
        {"scikit-learn": partial(peers.apply_to_each, project_by_kernel_fisher, arrays, labels)},
    )
    truncated, arrays = features[..., :PLDA_FEATURE_COUNT], arrays[..., :PLDA_FEATURE_COUNT]
    benchmark.compare_jobs(
        f"PLDA, fit and score {format_shape(truncated.shape)}",
        lambda: tf.PLDA().fit(truncated, labels).score(truncated, truncated),
        {"SciPy": partial(peers.apply_to_each, score_by_plda, arrays, labels)},
    )


def compare_distances(benchmark: Benchmark) -> None:
    *row_counts, feature_count = DISTANCE_SHAPE
    probes, references = (torch.rand(n, feature_count, device=benchmark.device) for n in row_counts)
    arrays = probes.numpy(force=True), references.numpy(force=True)
    for name, function, peer in (
        ("chi-square", chi_square_distances, additive_chi2_kernel),
        ("Euclidean", EuclideanScorer().compare_embeddings, euclidean_distances),
    ):
        benchmark.compare_jobs(
            f"{name}, {format_shape(DISTANCE_SHAPE)}",
            partial(function, probes, references),
            {"scikit-learn": partial(peer, *arrays)},
        )


def compare_fusion_rules(benchmark: Benchmark) -> None:
    scores = torch.randn(SCORE_SHAPE, device=benchmark.device)
    for rule in ("median", "max", "min"):
        benchmark.compare_jobs(
            f"{rule} of {format_shape(SCORE_SHAPE)}",
            partial(tf.ScoreFusion(len(scores), rule=rule).to(benchmark.device), scores),
            {"NumPy": partial(getattr(np, rule), scores.numpy(force=True), 0)},
        )


def format_shape(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{size:,}" for size in shape)


@register_case
def benchmark_parts(benchmark: Benchmark) -> None:
    for batch_size, side in IMAGE_SHAPES:
        compare_image_modules(benchmark, batch_size, side)
    for shape in FEATURE_SHAPES:
        compare_subspaces(benchmark, torch.randn(shape, device=benchmark.device))
    compare_distances(benchmark)
    compare_fusion_rules(benchmark)
