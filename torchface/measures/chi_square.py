"""The chi-square distance between histograms."""

import torch
from torch import Tensor

from torchface.backend.memory import split_chunks
from torchface.backend.precision import promote_to_float
from torchface.backend.threads import can_use_threads, map_in_threads

EPSILON = 1e-15  # added to each bin, since the reciprocal of 0 has no gradient


def chi_square_distances(first: Tensor, second: Tensor) -> Tensor:
    """`(..., N, M)`: `Σ (a − b)² / (a + b)` between `(..., N, D)` and `(..., M, D)` histograms.

    Values must not be negative. A bin that is empty in both adds nothing.

    Example:
        >>> chi_square_distances(torch.tensor([[1.0, 0, 1]]), torch.tensor([[1.0, 0, 3]]))
        tensor([[1.]])
    """
    # (a − b)² / (a + b) = a + b − 4 / (1/a + 1/b), which takes half the operations for each pair.
    first, second = promote_to_float(first), promote_to_float(second)
    left, right = ((x + EPSILON).reciprocal() for x in (first, second))

    def sum_overlaps(rows: slice) -> Tensor:
        return (left[..., rows, None, :] + right[..., None, :, :]).reciprocal_().sum(-1)

    row_bytes = second.element_size() * second.numel()
    chunks = list(split_chunks(first.shape[-2], row_bytes, first.device))
    overlaps = list(map_in_threads(sum_overlaps, chunks, can_use_threads(first, second)))
    totals = first.sum(-1)[..., :, None] + second.sum(-1)[..., None, :]
    return (totals - 4 * torch.cat(overlaps, -2)).clamp_min(0)
