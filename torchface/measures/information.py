"""Quadratic mutual information between samples and their classes (Torkkola, 2003)."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchface.backend.linalg import matmul
from torchface.backend.memory import split_chunks
from torchface.backend.tracing import disable_compile, is_traced, needs_grad
from torchface.measures.samples import (
    Classes,
    Labels,
    centre_samples,
    check_samples,
    gather_rows,
    project_to_span,
)

Form = Literal["euclidean", "cauchy_schwarz"]

BLOCK_BYTES = 2**23
BLOCK_ROWS = 128


@disable_compile
def quadratic_mutual_information(
    x: Tensor, labels: Labels, sigma: float | Tensor | None = None, form: Form = "euclidean"
) -> Tensor:
    """The mutual information of `(..., N, D)` samples and their labels, by Gaussian Parzen windows.

    With `G_ij = exp(−‖x_i − x_j‖² / 4σ²)` and class priors `P`, the `euclidean` form is
    `N⁻² Σ G_ij ([c_i = c_j] + Σ P_c² − 2 P_{c_i})`, and `cauchy_schwarz` is
    `log(V_in · V_all / V_between²)` of the same three sums. The Gaussian's constant is omitted, so
    that values are comparable across dimensions. `sigma` is a number or broadcasts with the leading
    dimensions; the default is `default_sigma`. Pairs are summed in blocks, also for the gradient.

    Example:
        >>> x, labels = torch.tensor([[0.0], [1], [2], [4], [5]]), torch.tensor([0, 0, 1, 1, 1])
        >>> quadratic_mutual_information(x, labels, sigma=1.0)
        tensor(0.1234)
    """
    if form not in get_args(Form):
        raise ValueError(f"form must be one of {get_args(Form)}, got {form!r}")
    x = check_samples(x)
    pairs = Pairs(x, Classes(labels, x))
    if sigma is None:
        return pairs.compute_information(pairs.compute_default_sigma(), form).to(x.dtype)
    sigma = torch.as_tensor(sigma, dtype=torch.float64, device=x.device)
    if not (sigma > 0).all():
        raise ValueError(f"sigma must be positive, got {sigma.tolist()}")
    return pairs.compute_information(sigma, form).to(x.dtype)


def default_sigma(x: Tensor, labels: Labels) -> Tensor:
    """Half the mean distance over all pairs of different samples of the same class."""
    x = check_samples(x)
    return Pairs(x, Classes(labels, x)).compute_default_sigma().to(x.dtype)


class Pairs:
    """Sums over all pairs of `(..., N, D)` samples, computed a block of rows at a time.

    The samples are centred, in float64, so that `cdist`'s products do not cancel. They are sorted
    by class, so that the within-class pairs lie near the diagonal.
    """

    def __init__(self, x: Tensor, classes: Classes) -> None:
        self.samples = gather_rows(project_to_span(centre_samples(x)), classes.order)
        self.classes, self.index = classes, classes.index.gather(-1, classes.order)

    def _mask_same_class(self, rows: slice) -> Tensor:
        """The within-class pairs of `rows`, from the diagonal to the end of their last class."""
        class_ends = self.classes.counts.cumsum(-1)
        class_ends = np.where(class_ends >= rows.stop, class_ends, self.index.shape[-1])
        stop = int(class_ends.min(-1).max(initial=rows.stop))
        return self.index[..., rows, None] == self.index[..., None, rows.start : stop]

    def compute_default_sigma(self) -> Tensor:
        if len(self.classes) == (sample_count := self.index.shape[-1]):
            raise ValueError("sigma is required: its default needs a class with at least 2 samples")

        def sum_distances(samples: Tensor, rows: slice) -> Tensor:
            is_same = self._mask_same_class(rows)
            distances = _compute_distances(samples, rows, is_same.shape[-1])
            return (distances * is_same.triu(1)).sum((-2, -1))

        ordered_pair_count = self.classes.sizes.square().sum(-1) - sample_count
        sigma = _sum_over_blocks(sum_distances, self.samples) / ordered_pair_count
        # If every class is one repeated sample, the kernel tends to 1 for equal samples, else to 0.
        floor = 1e-4 * torch.linalg.matrix_norm(self.samples.detach()) / sample_count**0.5 + 1e-100
        return sigma.where(sigma > 1e-3 * floor, floor)

    def compute_information(self, sigma: Tensor, form: Form = "euclidean") -> Tensor:
        sample_count = self.index.shape[-1]
        class_priors = self.classes.sizes / sample_count
        priors = class_priors.gather(-1, self.index)

        def sum_kernel(samples: Tensor, rate: Tensor, rows: slice) -> Tensor:
            # G is symmetric: pairs after the diagonal block count twice, those before it never.
            kernel = (_compute_distances(samples, rows, sample_count).square() * rate).exp_()
            columns = torch.arange(rows.start, sample_count, device=samples.device)
            weights, is_same = (columns >= rows.stop).double() + 1, self._mask_same_class(rows)
            near = slice(is_same.shape[-1])
            within = (kernel[..., near] * (is_same * weights[near])).sum((-2, -1))
            weighted_priors = weights * priors[..., rows.start :]
            row_sums, weighted_sums = matmul(
                kernel, torch.stack([weights.expand_as(weighted_priors), weighted_priors], -1)
            ).unbind(-1)
            between = (row_sums * priors[..., rows] + weighted_sums).sum(-1) / 2
            return torch.stack([within, row_sums.sum(-1), between])

        rate = (-0.25 / sigma.square())[..., None, None]
        v_in, v_all, v_between = _sum_over_blocks(sum_kernel, self.samples, rate) / sample_count**2
        v_all = v_all * class_priors.square().sum(-1)
        if form == "cauchy_schwarz":
            return (v_in * v_all / v_between.square()).log()
        return v_in + v_all - 2 * v_between


def _compute_distances(samples: Tensor, rows: slice, column_count: int) -> Tensor:
    """The distances from `rows` to at most `column_count` samples, starting at the diagonal."""
    return torch.cdist(
        samples[..., rows, :],
        samples[..., rows.start : rows.start + column_count, :],
        compute_mode="use_mm_for_euclid_dist",
    )


def _sum_over_blocks(function: Callable[..., Tensor], samples: Tensor, *args: Tensor) -> Tensor:
    """Σ `function(samples, *args, rows)`. The `args` broadcast with the matrix of all pairs."""
    batch_shape = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in (samples, *args)))
    row_bytes = 8 * math.prod(batch_shape) * samples.shape[-2]
    # On a CPU, blocks of few rows skip more of the pairs below the diagonal.
    cpu_bytes = min(BLOCK_BYTES, BLOCK_ROWS * row_bytes)
    blocks = list(split_chunks(samples.shape[-2], row_bytes, samples.device, cpu_bytes))
    # Without checkpointing, autograd keeps every block. `torch.func` does not support it.
    if len(blocks) > 1 and needs_grad(samples, *args) and not is_traced():
        function = partial(checkpoint, function, use_reentrant=False)
    return reduce(torch.add, (function(samples, *args, rows) for rows in blocks))
