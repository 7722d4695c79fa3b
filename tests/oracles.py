"""Direct, unoptimised implementations of the methods in NumPy, SciPy and scikit-learn."""

import functools

import numpy as np
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_curve

PADDING = {"symmetric": "symmetric", "zeros": "constant", "wrap": "wrap"}


@functools.lru_cache(40)  # the default bank
def build_wavelet(nu, mu, sigma=2 * np.pi, orientations=8, max_frequency=np.pi / 2):
    k, angle = max_frequency / 2 ** (nu / 2), mu * np.pi / orientations
    radius = int(np.ceil(8 * sigma / k))
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    carrier = np.exp(1j * k * (x * np.cos(angle) + y * np.sin(angle))) - np.exp(-(sigma**2) / 2)
    return (k / sigma) ** 2 * np.exp(-(k**2) * (x**2 + y**2) / (2 * sigma**2)) * carrier


def compute_gabor_responses(image, scales=5, orientations=8, border="symmetric", **shape):
    responses = []
    for nu in range(scales):
        for mu in range(orientations):
            kernel = build_wavelet(nu, mu, orientations=orientations, **shape)
            padded = np.pad(np.asarray(image, float), len(kernel) // 2, PADDING[border])
            responses.append(scipy.signal.fftconvolve(padded, kernel, "valid"))
    return np.stack(responses)


def apply_weber_filter(image, smoothness=5.0, epsilon=1 / 255):
    pixels = np.asarray(image, float).ravel()
    indices = np.arange(pixels.size).reshape(image.shape)
    a = np.concatenate([indices[:, :-1].ravel(), indices[:-1].ravel()])
    b = np.concatenate([indices[:, 1:].ravel(), indices[1:].ravel()])
    weight = np.maximum(np.minimum(pixels[a], pixels[b]), epsilon)
    weight = smoothness * weight / np.maximum(abs(pixels[a] - pixels[b]), epsilon)
    adjacency = scipy.sparse.coo_matrix((weight, (a, b)), (pixels.size, pixels.size))
    adjacency = adjacency + adjacency.T
    system = scipy.sparse.diags(1 + np.asarray(adjacency.sum(1)).ravel()) - adjacency
    illumination = scipy.sparse.linalg.spsolve(system.tocsc(), pixels)
    return ((pixels - illumination) / np.maximum(illumination, epsilon)).reshape(image.shape)


def compute_scatter_matrices(x, labels, k=None):
    classes = np.unique(labels)
    within = sum(np.atleast_2d(np.cov(x[labels == c].T)) for c in classes) / len(classes)
    if k is None:
        offsets = np.stack([x[labels == c].mean(0) - x.mean(0) for c in classes])
        return within, offsets.T @ offsets / len(classes)
    between = 0
    for sample, label in zip(x, labels, strict=True):
        others = x[labels != label]
        differences = others[np.argsort(cdist([sample], others)[0])[:k]] - sample
        between = between + differences.T @ differences / max(k - 1, 1)
    return within, between / len(x)


def compute_criterion(x, labels, variant, k=None, shrinkage=0.0):
    within, between = compute_scatter_matrices(x, labels, k)
    isotropic = np.eye(len(within)) * np.trace(within) / len(within)
    within = (1 - shrinkage) * within + shrinkage * isotropic
    if variant == "J3":
        return np.trace(between) / np.trace(within)
    ratio = np.linalg.pinv(within, 1e-12, hermitian=True) @ between
    if variant == "J1":
        return np.trace(ratio)
    values = np.linalg.eigvals(ratio).real
    return np.log(values[values > 1e-10 * values.max()]).sum()


def compute_mutual_information(x, labels, sigma=None):
    distance, is_same_class = cdist(x, x), labels[:, None] == labels
    sigma = sigma or distance[is_same_class & ~np.eye(len(x), dtype=bool)].mean() / 2
    priors = is_same_class.mean(1)
    return np.mean(
        np.exp(-(distance**2) / (4 * sigma**2))
        * (is_same_class + priors.mean() - 2 * priors[:, None])
    )


def compute_eer(mated, non_mated):
    is_mated = np.r_[np.ones(len(mated)), np.zeros(len(non_mated))]
    fmr, true_match_rate, _ = roc_curve(is_mated, np.r_[mated, non_mated])
    return np.interp(0, fmr + true_match_rate - 1, fmr)
