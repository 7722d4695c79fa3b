"""Histogram equalisation."""

import torch
from torch import Tensor, nn
from torch.nn.functional import threshold

from torchface.backend.devices import prefers_few_launches
from torchface.backend.threads import apply_in_chunks
from torchface.backend.tracing import cache_constant, get_constant, is_untracked
from torchface.image.checks import accept_transform_inputs, check_images, check_pixel_range


def equalize(images: Tensor, straight_through: bool = False) -> Tensor:
    """Equalise each channel of `(B, C, H, W)` images on 256 levels, as OpenCV's `equalizeHist`.

    Values up to 0.25 outside [0, 1] widen the range of their channel's levels, which preserves
    their order. Values further outside are invalid. A constant image keeps its level. The result is
    a step function, so its gradient is zero; with `straight_through` it is the identity.
    """
    images = check_images(images)
    output = apply_in_chunks(_equalize_chunk, images.detach())
    if is_untracked(images):
        return output
    return output.add(images - images.detach(), alpha=float(straight_through))


def _equalize_chunk(images: Tensor) -> Tensor:
    low, high = check_pixel_range(images, maximum=1)
    low = low.clamp_max(0)
    span = high.clamp_min(1) - low
    bins, table = _build_lookup_table((images - low).mul_(torch.div(255, span)))
    # `span` is at least 1, or NaN for an invalid plane, so the minimum only propagates the NaN.
    table = torch.minimum(table.to(images.dtype) / 255, span.flatten()[:, None])
    return table.flatten().index_select(0, bins).view(images.shape)


def equalize_levels(images: Tensor) -> Tensor:
    """`equalize` from floats in [0, 255], which it overwrites, to uint8."""
    bins, table = _build_lookup_table(images)
    return table.byte().flatten().index_select(0, bins).view(images.shape)


def _build_lookup_table(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's flat index into the `(B·C, 256)` table of equalised levels, and that table."""
    levels = images.round_().int().clamp_(0, 255).flatten(2).flatten(0, 1)
    (plane_count, pixel_count), identity = levels.shape, _get_range(256, 1, images.device)
    bins = levels.add_(_get_range(plane_count, 256, images.device)[:, None]).flatten()
    if prefers_few_launches(images.device) or torch.compiler.is_compiling():
        counts = bins.new_zeros(256 * plane_count).index_add_(0, bins, identity[1].expand_as(bins))
    else:  # faster on a CPU, but it reads the largest index
        counts = bins.bincount(minlength=256 * plane_count)
    cumulative = counts.view(plane_count, 256).cumsum(1)
    darkest_count = threshold(cumulative, 0, pixel_count).amin(1, keepdim=True)
    cumulative = cumulative - darkest_count
    brighter_count = cumulative[:, -1:]
    # In float32 and in this order, since OpenCV's rounding decides ties.
    scale = get_constant((255,), torch.float32, images.device) / brighter_count
    return bins, torch.where(brighter_count > 0, (cumulative * scale).round_(), identity)


@cache_constant
def _get_range(count: int, step: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device) * step


class Equalize(nn.Module):
    """`equalize` as a module.

    Example:
        >>> Equalize()(torch.tensor([[[[0.1, 0.2], [0.2, 0.3]]]])).mul(255).flatten()
        tensor([  0., 170., 170., 255.])
    """

    def __init__(self, straight_through: bool = False) -> None:
        super().__init__()
        self.straight_through = straight_through

    @accept_transform_inputs
    def forward(self, images: Tensor) -> Tensor:
        return equalize(images, self.straight_through)

    def extra_repr(self) -> str:
        return f"straight_through={self.straight_through}"
