"""`(..., N, D)` samples and their labels: validation, class indices and changes of coordinates."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchface.backend.linalg import compute_gram, matmul
from torchface.backend.memory import allocate_empty
from torchface.backend.precision import promote_to_float
from torchface.backend.tracing import copy_to_host, is_untracked

Labels = Tensor | np.ndarray | Sequence[Any]  # (..., N), numbers or strings

# Relative to the largest squared norm. Smaller pivots are inaccurate in the Gram matrix.
MIN_PIVOT = 1e-6


def check_samples(x: Tensor) -> Tensor:
    """Validate the shape and values of samples, and return them as float32 or float64."""
    x = promote_to_float(torch.as_tensor(x))
    if x.ndim < 2 or x.shape[-2] < 2 or x.shape[-1] < 1:
        raise ValueError(
            f"expected x of shape (..., N, D) with at least 2 samples, got {tuple(x.shape)}"
        )
    if not math.isfinite(x.detach().sum().item()):
        raise ValueError("x contains NaN or infinite values")
    return x


def check_labels(labels: Labels, x: Tensor) -> np.ndarray:
    """Validate the labels of `(..., N, D)` samples, and return them as a host array."""
    try:
        array = _convert_to_array(labels)
    except ValueError:
        raise ValueError("labels are ragged: expected the same number in each episode") from None
    if array.dtype.kind not in "biufU" or (array != array).any():
        raise ValueError("labels must be numbers or strings, with none missing")
    shape = tuple(x.shape[:-1])
    size_pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    broadcasts = array.ndim <= len(shape) and all(size in (1, full) for size, full in size_pairs)
    if not broadcasts or array.shape[-1:] != shape[-1:]:
        expected = f"{shape[-1:]} or {shape}" if len(shape) > 1 else shape
        raise ValueError(f"expected labels of shape {expected}, got {array.shape}")
    return array


def _convert_to_array(labels: Labels) -> np.ndarray:
    if isinstance(labels, Tensor):
        return copy_to_host(labels)
    if isinstance(labels, list | tuple) and any(isinstance(item, Tensor) for item in labels):
        return np.array([_convert_to_array(item) for item in labels])
    array = np.asarray(labels)
    # pandas stores strings as objects, and a missing one as NaN, which must not become "nan".
    is_convertible = array.dtype.kind in "OT" and all(
        isinstance(label, str | Real) and label == label for label in array.flat
    )
    return np.array(array.tolist()) if is_convertible else array


class Classes:
    """The classes of `(..., N)` labels. They are counted on the host, to avoid later device syncs.

    Each row of labels is an episode with its own classes, and all episodes have the same number of
    classes. Every attribute has the labels' leading dimensions, which broadcast with the samples'.

    Attributes:
        names: A host array, `(..., classes)`: the sorted labels.
        counts: A host array, `(..., classes)`: the number of samples in each class.
        sizes: `counts` on the samples' device, in float64.
        index: `(..., N)`: each sample's class, as an index into `names`.
        order: `(..., N)`: the permutation that sorts the samples by class.
        first_indices: `(..., classes)`: the first sample of each class.
        other_indices: `(..., N − classes)`: all other samples.
    """

    def __init__(self, labels: Labels, x: Tensor) -> None:
        labels = check_labels(labels, x)
        *batch_shape, sample_count = labels.shape
        order, is_first = labels.argsort(kind="stable"), np.ones(labels.shape, bool)
        sorted_labels = np.take_along_axis(labels, order, -1)
        is_first[..., 1:] = sorted_labels[..., 1:] != sorted_labels[..., :-1]
        # An empty batch of episodes is valid.
        class_count, *larger_counts = sorted(set(is_first.sum(-1).ravel().tolist())) or [2]
        if larger_counts:
            raise ValueError(
                f"every episode must have the same number of classes, got {class_count} to "
                f"{larger_counts[-1]}: fit the episodes separately"
            )
        if class_count < 2:
            raise ValueError(f"labels must contain at least 2 classes, got {class_count}")
        shape = *batch_shape, class_count
        self.names = sorted_labels[is_first].reshape(shape)
        self.counts = np.diff(is_first.nonzero()[-1].reshape(shape), append=sample_count)
        arrays = [
            np.take_along_axis(is_first.cumsum(-1) - 1, order.argsort(), -1),
            order,
            order[is_first].reshape(shape),
            order[~is_first].reshape(*batch_shape, sample_count - class_count),
            self.counts,
        ]
        joined = torch.tensor(np.concatenate(arrays, -1), device=x.device)  # one transfer
        self.index, self.order, self.first_indices, self.other_indices, sizes = joined.split(
            [array.shape[-1] for array in arrays], -1
        )
        self.sizes = sizes.double()

    def __len__(self) -> int:
        return self.counts.shape[-1]

    def compute_means(self, x: Tensor) -> Tensor:
        """The `(..., classes, D)` class means of float64 `(..., N, D)` samples."""
        sums = x.new_zeros(*x.shape[:-2], len(self), x.shape[-1])
        return sums.scatter_add(-2, self.index[..., None].expand_as(x), x) / self.sizes[..., None]


def gather_rows(x: Tensor, indices: Tensor) -> Tensor:
    """The `(..., M, D)` rows of `(..., N, D)` at each problem's `(..., M)` indices."""
    if indices.ndim == 1:  # copies contiguous rows, which is faster
        return x.index_select(-2, indices)
    return x.gather(-2, indices[..., None].expand(*x.shape[:-2], -1, x.shape[-1]))


def centre_samples(x: Tensor) -> Tensor:
    """A float64 copy of `(..., N, D)` samples, with their mean subtracted."""
    x = x.double()
    out = allocate_empty(x, *x.shape) if is_untracked(x) else None
    return torch.sub(x, x.mean(-2, keepdim=True), out=out)


def project_to_span(centred: Tensor) -> Tensor:
    """Centred float64 samples in at most N orthonormal coordinates, with equal inner products.

    The Cholesky factor of the Gram matrix is used where its pivots prove full rank. Otherwise, and
    for gradients, a QR decomposition is used.
    """
    if centred.shape[-1] <= centred.shape[-2]:
        return centred
    if not is_untracked(centred):
        # A function of the inner products has its gradient in the span, so the basis is constant.
        return matmul(centred, torch.linalg.qr(centred.detach().mT).Q)
    # Once the mean's rounding error is removed, the last sample is minus the sum of the others.
    gram = centre_gram(compute_gram(centred))[..., :-1, :-1]
    factor, info = torch.linalg.cholesky_ex(gram)
    min_pivot = MIN_PIVOT * gram.diagonal(0, -2, -1).amax(-1, keepdim=True)
    if (info == 0).all() & (factor.diagonal(0, -2, -1).square() > min_pivot).all():
        return torch.cat([factor, -factor.sum(-2, keepdim=True)], -2)
    return torch.linalg.qr(centred.mT, mode="r").R.mT


def centre_gram(gram: Tensor) -> Tensor:
    """The `(..., N, N)` Gram matrix of the same samples with their mean subtracted."""
    gram = gram - gram.mean(-2, keepdim=True)
    return gram.sub_(gram.mean(-1, keepdim=True))
