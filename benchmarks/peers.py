"""The same jobs in NumPy, SciPy, OpenCV, libsvm and plain torch, each written to be fast."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, groupby
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np
import pandas as pd
import scipy.fft
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import torch
from joblib import Parallel, delayed
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_curve
from sklearn.svm import _libsvm
from torch import Tensor

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# A kernel's radius in standard deviations of its envelope. It is much less accurate than torchface,
# which favours the peers.
TRUNCATION = 3
MAX_DETECTOR_SIDE = 320  # torchface's detector reduces a larger image too


def apply_to_each(function: Callable[..., Any], items: Iterable[Any], *arguments: Any) -> list[Any]:
    return [function(item, *arguments) for item in items]


# Gabor banks


def build_kernels(scale: int, truncation: float = TRUNCATION) -> np.ndarray:
    """Return the eight wavelets of one scale."""
    width = 4 * math.sqrt(2) ** scale
    radius = math.ceil(truncation * width)
    t, angles = np.arange(-radius, radius + 1) / width, np.arange(8)[:, None] * np.pi / 8
    along_y, along_x = (
        np.exp(2j * np.pi * direction * t - t**2 / 2) / width
        for direction in (np.sin(angles), np.cos(angles))
    )
    return (along_y[:, :, None] * along_x[:, None]).astype(np.complex64)


def iterate_magnitudes(
    faces: np.ndarray, scale: int, orientations: Sequence[int], truncation: float = TRUNCATION
) -> Iterator[np.ndarray]:
    """Yield each orientation's magnitudes in one reused buffer. Chunks fit in the CPU cache."""
    kernels, side = build_kernels(scale, truncation), faces.shape[1]
    margin = kernels.shape[1] - 1
    grid = [scipy.fft.next_fast_len(side + margin)] * 2
    padded = np.pad(faces, [(0, 0), *[(margin // 2, margin // 2)] * 2], "symmetric")
    spectra, magnitudes = scipy.fft.fft2(padded, grid), np.empty_like(faces)
    chunk_size, valid = max(1, 2**17 // grid[0] ** 2), slice(margin, margin + side)
    for transfer_function in scipy.fft.fft2(kernels[list(orientations)], grid):
        for start in range(0, len(faces), chunk_size):
            chunk = slice(start, start + chunk_size)
            rows = scipy.fft.ifft(spectra[chunk] * transfer_function, overwrite_x=True)
            responses = scipy.fft.ifft(rows[..., valid], axis=1, overwrite_x=True)
            np.abs(responses[:, valid], out=magnitudes[chunk])
        yield magnitudes


def apply_scipy_bank(faces: np.ndarray, truncation: float = TRUNCATION) -> None:
    def filter_shard(shard: np.ndarray) -> None:
        for scale in range(5):
            for _ in iterate_magnitudes(shard, scale, range(8), truncation):
                pass

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        list(pool.map(filter_shard, np.array_split(faces, min(CORE_COUNT, len(faces)))))


def apply_opencv_bank(faces: np.ndarray) -> None:
    pairs = [(k.real.copy(), k.imag.copy()) for scale in range(5) for k in build_kernels(scale)]

    def filter_face(face: np.ndarray) -> None:
        for pair in pairs:
            cv2.magnitude(*(cv2.filter2D(face, -1, k, borderType=cv2.BORDER_REFLECT) for k in pair))

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        list(pool.map(filter_face, faces))


def apply_torch_bank(images: Tensor) -> Tensor:
    """An FFT bank in torch with one padding per scale, for gradients and for GPUs."""
    side, magnitudes = images.shape[-1], []
    for scale in range(5):
        kernels = torch.tensor(build_kernels(scale), device=images.device)
        margin = kernels.shape[1] - 1
        index = torch.arange(-margin // 2, side + margin // 2, device=images.device) % (2 * side)
        index = index.minimum(2 * side - 1 - index)
        grid = [scipy.fft.next_fast_len(side + margin)] * 2
        spectra = torch.fft.fft2(images[..., index, :][..., index], grid)
        responses = torch.fft.ifft2(spectra * torch.fft.fft2(kernels, grid))
        magnitudes.append(responses[..., margin : margin + side, margin : margin + side].abs())
    return torch.cat(magnitudes, 1)


# Subspaces and SVMs


def project_by_gram_pca(x: np.ndarray, gallery_size: int, count: int) -> np.ndarray:
    """Fit `count` components to the first `gallery_size` rows; project all rows. Overwrites `x`."""
    gallery, probes = x[:gallery_size], x[gallery_size:]
    x -= gallery.mean(0)
    gram = (gallery @ gallery.T).astype(float)
    values, vectors = (ascending[..., : -count - 1 : -1] for ascending in np.linalg.eigh(gram))
    probe_embeddings = (probes @ gallery.T) @ (vectors / np.sqrt(values))
    return np.concatenate([vectors * np.sqrt(values), probe_embeddings])


def project_by_torch_svd(x: Tensor, count: int) -> Tensor:
    x = x - x.mean(-2, keepdim=True)
    return x @ torch.linalg.svd(x, full_matrices=False).Vh[..., :count, :].mT


def fit_discriminant(x: np.ndarray, labels: np.ndarray) -> None:
    LinearDiscriminantAnalysis("eigen" if len(x) > x.shape[1] else "svd").fit(x, labels)


def score_with_qpth(support: Tensor, labels: Tensor, queries: Tensor, C: float) -> Tensor:
    """Solve `LinearSVM`'s problems for `(episodes, N, D)` samples as one batch of duals."""
    sys.modules.setdefault("cvxpy", ModuleType("cvxpy"))  # qpth imports it for another solver
    from qpth.qp import QPFunction

    support, queries, sample_count = support.double(), queries.double(), support.shape[1]
    y = 2 * torch.nn.functional.one_hot(labels).mT.to(support) - 1  # (episodes, classes, N)
    kernel, identity = support @ support.mT, torch.eye(sample_count).to(support)
    quadratic = (kernel[:, None] * y[..., None] * y[..., None, :]).flatten(0, 1)
    ones, signs = identity.diagonal(), y.flatten(0, 1)[:, None]
    bounds = torch.cat([-identity, identity]), torch.cat([0 * ones, C * ones])
    solve_qp = QPFunction(verbose=-1, check_Q_spd=False)
    alpha = solve_qp(quadratic, -ones, *bounds, signs, 0 * signs[..., 0]).view_as(y)
    dual, free_weights = alpha * y, (alpha * (C - alpha)).detach()  # 0 unless 0 < alpha < C
    bias = ((y - dual @ kernel) * free_weights).sum(2) / free_weights.sum(2)
    return (queries @ support.mT) @ dual.mT + bias[:, None]


def fit_libsvm(
    x: np.ndarray, labels: np.ndarray, thread_count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return one-vs-rest weights and biases. It skips `SVC`'s input checks, and shares a kernel."""
    kernel, class_count = x @ x.T, labels.max() + 1
    duals, biases = np.zeros((class_count, len(x))), np.zeros(class_count)
    _libsvm.set_verbosity_wrap(0)

    def fit_class(label: int) -> None:
        target = (labels != label).astype(float)
        support, _, _, dual, bias, *_ = _libsvm.fit(kernel, target, kernel="precomputed", C=10)
        duals[label, support], biases[label] = dual[0], bias[0]

    with ThreadPoolExecutor(thread_count) as pool:
        list((pool.map if thread_count > 1 else map)(fit_class, range(class_count)))
    return duals @ x, biases


# The verification study


def score_channel(embeddings: np.ndarray, labels: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """Return `(counts, probes, subjects)` scores. The first `len(labels)` rows are the gallery."""
    scores = []
    for count in counts:
        gallery, probes = np.split(embeddings[:, :count], [len(labels)])
        norm = np.sqrt(np.square(gallery).sum(1).mean())
        weights, biases = fit_libsvm(gallery / norm, labels)
        scores.append(probes @ (weights.T / norm) + biases)
    return np.stack(scores)


def score_wavelets(
    faces: np.ndarray, labels: np.ndarray, scale: int, orientations: Any, counts: Sequence[int]
) -> np.ndarray:
    """Return the sum of `score_channel` over the `orientations` of one scale."""
    embeddings = (
        project_by_gram_pca(magnitudes.reshape(len(faces), -1), len(labels), max(counts))
        for magnitudes in iterate_magnitudes(faces, scale, orientations)
    )
    return sum(score_channel(channel, labels, counts) for channel in embeddings)


def embed_in_torch(images: Tensor, gallery_size: int, count: int) -> list[np.ndarray]:
    """Return each wavelet's PCA coefficients, from `apply_torch_bank` and an SVD."""
    magnitudes, embeddings = torch.cat([apply_torch_bank(batch) for batch in images.split(64)]), []
    for features in magnitudes.flatten(2).unbind(1):
        centred = features - features[:gallery_size].mean(0)
        components = torch.linalg.svd(centred[:gallery_size], full_matrices=False).Vh[:count]
        embeddings.append((centred @ components.T).double().numpy(force=True))
    return embeddings


def compute_eer(is_mated: np.ndarray, scores: np.ndarray) -> float:
    fmr, true_match_rate, _ = roc_curve(is_mated.ravel(), scores.ravel())
    return float(np.interp(0, fmr + true_match_rate - 1, fmr))


def evaluate_pgpca(
    faces: np.ndarray,
    table: pd.DataFrame,
    counts: Sequence[int],
    device: torch.device | None = None,
) -> dict[str, list[float]]:
    """Return each test's EER at each count. With a `device`, filtering and PCA run in torch."""
    conditions = table["condition"].to_numpy()
    order = np.argsort(conditions != "gallery", kind="stable")
    faces, gallery_size = faces[order], int((conditions == "gallery").sum())
    gallery_labels, probe_labels = np.split(
        pd.factorize(table["subject"])[0][order], [gallery_size]
    )
    if device is None:
        shards = np.array_split(range(8), min(8, max(2, CORE_COUNT // 2)))
        tasks = [
            delayed(score_wavelets)(faces, gallery_labels, scale, orientations, counts)
            for scale in range(5)
            for orientations in shards
        ]
    else:
        images = torch.tensor(faces, device=device)[:, None]
        tasks = [
            delayed(score_channel)(channel, gallery_labels, counts)
            for channel in embed_in_torch(images, gallery_size, max(counts))
        ]
    scores = sum(Parallel(CORE_COUNT)(tasks))
    is_mated = probe_labels[:, None] == np.arange(scores.shape[2])
    tests = conditions[order][gallery_size:]
    return {
        test: [compute_eer(is_mated[tests == test], matrix[tests == test]) for matrix in scores]
        for test in np.unique(tests)
    }


# Image operations and loading


def align_image(
    image: np.ndarray, right_x: float, right_y: float, left_x: float, left_y: float
) -> np.ndarray:
    """Move the eyes to (36, 48) and (92, 48) in an image of 128×128."""
    dx, dy = left_x - right_x, left_y - right_y
    linear = np.array([[dx, dy], [-dy, dx]]) * 56 / (dx * dx + dy * dy)
    affine = np.c_[linear, (36, 48) - linear @ (right_x, right_y)]
    return cv2.warpAffine(image, affine, (128, 128), borderMode=cv2.BORDER_REPLICATE)


equalize_image = cv2.equalizeHist


def resize_image(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)


def apply_window(images: np.ndarray, centre: tuple[int, int] = (86, 80)) -> np.ndarray:
    """Multiply by a Blackman-Harris window."""
    side, coefficients = images.shape[1], (0.35875, 0.48829, 0.14128, 0.01168)
    u = (np.arange(side) - np.array(centre)[:, None]) / (side / 2)
    profiles = sum(a * np.cos(n * np.pi * u) for n, a in enumerate(coefficients)) * (abs(u) <= 1)
    return images * np.outer(*profiles).astype(np.float32)


def apply_band_pass(images: np.ndarray, cycles: float) -> np.ndarray:
    frequencies = np.arange(images.shape[1], dtype=np.float32) / 2
    distance = 2 * abs(np.log2(np.hypot(frequencies[:, None], frequencies).clip(1e-9) / cycles))
    spectra = scipy.fft.dctn(images, axes=(1, 2), workers=CORE_COUNT)
    spectra *= (1 + np.cos(np.pi * distance.clip(0, 1))) / 2
    return scipy.fft.idctn(spectra, axes=(1, 2), workers=CORE_COUNT, overwrite_x=True)


def apply_weber_filter(images: np.ndarray) -> np.ndarray:
    outputs, width, epsilon = np.empty(images.shape), images.shape[2], 1 / 255
    for output, image in zip(outputs, images.astype(float), strict=True):
        pixels, off_diagonals = image.ravel(), []
        diagonal = np.ones(pixels.size)
        for shift in (1, width):
            a, b = pixels[shift:], pixels[:-shift]
            weights = 5 * np.maximum(np.minimum(a, b), epsilon) / np.maximum(abs(a - b), epsilon)
            if shift == 1:
                weights[width - 1 :: width] = 0  # between the end of a row and the next row
            diagonal[shift:] += weights
            diagonal[:-shift] += weights
            off_diagonals.append(-weights)
        system = scipy.sparse.diags(
            [diagonal, *off_diagonals, *off_diagonals], [0, 1, width, -1, -width], format="csc"
        )
        illumination = scipy.sparse.linalg.spsolve(system, pixels, permc_spec="MMD_AT_PLUS_A")
        output.flat = (pixels - illumination) / np.maximum(illumination, epsilon)
    return outputs


def load_with_landmarks(manifest: Path) -> np.ndarray:
    faces = []
    for row in pd.read_csv(manifest).itertuples():
        image = cv2.imread(f"{manifest.parent}/{row.path}", cv2.IMREAD_GRAYSCALE)
        eyes = row.reye_x, row.reye_y, row.leye_x, row.leye_y
        faces.append(equalize_image(align_image(image, *eyes)))
    return np.stack(faces)


@torch.inference_mode()
def load_with_detection(
    manifest: Path, detector: torch.nn.Module, device: torch.device, batch_size: int
) -> list[np.ndarray]:
    """Align each image by the best detection of kornia's `FaceDetector`, or skip it if it has none.

    Consecutive images of one shape form a batch.
    """
    paths, faces = pd.read_csv(manifest)["path"], []
    images = (cv2.imread(f"{manifest.parent}/{path}", cv2.IMREAD_GRAYSCALE) for path in paths)
    for shape, group in groupby(images, np.shape):
        scale = min(1, MAX_DETECTOR_SIDE / max(shape))
        for batch in batched(group, batch_size):
            reduced = np.stack([cv2.resize(image, None, fx=scale, fy=scale) for image in batch])
            inputs = torch.from_numpy(reduced).to(device).float()[:, None].expand(-1, 3, -1, -1)
            for image, detections in zip(batch, detector(inputs), strict=True):
                if len(detections):
                    eyes = [coordinate / scale for coordinate in detections[0, 4:8].tolist()]
                    faces.append(equalize_image(align_image(image, *eyes)))
    return faces


# The image-size study


def compute_squared_distances(x: np.ndarray) -> np.ndarray:
    gram = x @ x.T
    return np.maximum(np.add.outer(gram.diagonal(), gram.diagonal()) - 2 * gram, 0)


def project_on_span(x: np.ndarray) -> np.ndarray:
    """Centre the samples, and reduce them to at most `len(x)` features with the same distances."""
    x = x - x.mean(0)
    if x.shape[1] <= len(x):
        return x
    values, vectors = np.linalg.eigh(x @ x.T)
    return vectors * np.sqrt(np.maximum(values, 0))


def compute_scatter_criteria(
    x: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> list[float]:
    """Return the criteria `fld` and `nda` of centred samples, from one eigendecomposition."""
    class_sizes = np.bincount(labels)
    class_count = len(class_sizes)
    means = (np.eye(class_count)[labels] / class_sizes).T @ x
    residuals = (x - means[labels]) / np.sqrt(class_count * (class_sizes - 1))[labels, None]
    values, vectors = np.linalg.eigh(residuals.T @ residuals)
    is_nonzero = values > 1e-12 * values[-1]
    whitening, criteria = vectors[:, is_nonzero] / np.sqrt(values[is_nonzero]), []
    if "fld" in names:
        criteria.append(np.square(means @ whitening).sum() / class_count)
    if "nda" in names:
        distances = np.where(labels[:, None] == labels, np.inf, compute_squared_distances(x))
        neighbours, whitened = np.argpartition(distances, 5)[:, :5], x @ whitening
        criteria.append(np.square(whitened[neighbours] - whitened[:, None]).sum() / (4 * len(x)))
    return criteria


def compute_criterion(x: np.ndarray, labels: np.ndarray, name: str) -> float:
    return compute_scatter_criteria(project_on_span(x), labels, [name])[0]


def compute_mutual_information(x: np.ndarray, labels: np.ndarray) -> float:
    squares, is_same_class = compute_squared_distances(x), labels[:, None] == labels
    sigma = np.sqrt(squares[is_same_class]).sum() / (is_same_class.sum() - len(x)) / 2
    kernel, priors = np.exp(squares / (-4 * sigma**2)), is_same_class.mean(1)
    potential = kernel[is_same_class].sum() + kernel.sum(1) @ (priors.mean() - 2 * priors)
    return potential / len(x) ** 2


def study_image_size(
    faces: np.ndarray, labels: np.ndarray, sizes: Sequence[int]
) -> list[list[float]]:
    """The paper's three measures: true and shuffled labels, without and with the Weber filter."""
    windowed = apply_window(faces)
    shuffled_labels = np.random.default_rng(0).permutation(labels)

    def measure_size(size: int) -> list[float]:
        resized, values = np.stack(apply_to_each(resize_image, windowed, size)), []
        for images in (resized, apply_weber_filter(resized)):
            x = project_on_span(images.reshape(len(images), -1).astype(float))
            for y in (labels, shuffled_labels):
                values += compute_scatter_criteria(x, y, ("fld", "nda"))
                values.append(compute_mutual_information(x, y))
        return values

    tasks = (delayed(measure_size)(size) for size in sorted(sizes, reverse=True))
    return Parallel(CORE_COUNT, batch_size=1)(tasks)
