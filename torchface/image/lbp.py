"""Local binary patterns (Ojala, Pietikäinen and Mäenpää, 2002), counted in cells."""

import math

import torch
from torch import Tensor, nn

from torchface.backend.threads import apply_in_chunks
from torchface.backend.tracing import get_constant, needs_grad
from torchface.image.checks import (
    ROUNDING_TOLERANCE,
    ImageModule,
    Size,
    accept_transform_inputs,
    check_count,
    check_images,
    check_size,
)

# A pattern is uniform if its bits change at most twice around the circle.
UNIFORM = [code for code in range(256) if (code ^ (code << 1 | code >> 7) & 255).bit_count() <= 2]
BIN_COUNT = len(UNIFORM) + 1
BIN_OF_CODE = tuple(
    UNIFORM.index(code) if code in UNIFORM else BIN_COUNT - 1 for code in range(256)
)


def compute_lbp_codes(images: Tensor, radius: int = 1, margin: Tensor | float = 0) -> Tensor:
    """uint8 codes. Bit p is set unless the neighbour at the angle pπ/4 is darker than the centre.

    It must be darker by more than `margin`. Angles turn anticlockwise from the right. Neighbours
    between pixels are interpolated, and border pixels repeat.
    """
    height, width = images.shape[2:]
    padded = nn.functional.pad(images, (radius,) * 4, mode="replicate")

    def shift_pixels(x: Tensor, dim: int, offset: float, length: int) -> Tensor:
        floor = math.floor(offset)
        start, fraction = radius + floor, offset - floor
        lower = x.narrow(dim, start, length)
        return lower.lerp(x.narrow(dim, start + 1, length), fraction) if fraction else lower

    diagonal = radius / math.sqrt(2)
    offsets = (radius, diagonal, 0, -diagonal, -radius, -diagonal, 0, diagonal)
    columns = {x: shift_pixels(padded, 3, x, width) for x in offsets[:5]}
    centres, codes = images - margin, torch.full_like(images, 255)
    for bit, x in enumerate(offsets):
        neighbours = shift_pixels(columns[x], 2, offsets[(bit + 2) % 8], height)
        is_darker = (centres - neighbours).gt_(0)  # floats are faster than booleans on a CPU
        codes.sub_(is_darker, alpha=2**bit)
    return codes.byte()


def lbp_histograms(
    images: Tensor, radius: int = 1, cells: Size = 8, tolerance: float = ROUNDING_TOLERANCE
) -> Tensor:
    """The `(B, 59·C, rows, columns)` frequencies of each pattern in cells of `(B, C, H, W)` images.

    The bins are the 58 uniform codes in ascending order, and one for all other codes. The result is
    a step function, so its gradient is zero. A channel with a NaN or infinite pixel gives NaN.

    A neighbour within `tolerance` times the channel's largest magnitude counts as equal to the
    centre, so that rounding errors do not break ties. `tolerance=0` compares exactly.
    """
    images, (rows, columns) = check_images(images), check_size(cells, "cells")
    radius, (channels, height, width) = check_count("radius", radius), images.shape[1:]
    if rows > height or columns > width or not tolerance >= 0:
        raise ValueError(
            f"expected images of shape {rows}×{columns} or larger (a pixel for each of the cells) "
            f"and tolerance >= 0, got {height}×{width} and {tolerance=}"
        )
    cell_row, cell_column = (
        torch.arange(length, device=images.device) * count // length
        for length, count in ((height, rows), (width, columns))
    )
    cell_indices = (cell_row[:, None] * columns + cell_column).flatten()
    bin_offsets = get_constant(BIN_OF_CODE, torch.int64, images.device) * (rows * columns)

    def count_patterns(chunk: Tensor) -> Tensor:
        peak = chunk.abs().amax((2, 3), keepdim=True)
        # float64 resolves any offset, but may inherit the errors of float32 pixels in [0, 1].
        scale = peak.clamp_max(1) if chunk.dtype == torch.float64 else peak
        codes = compute_lbp_codes(chunk, radius, tolerance * scale).flatten(2)
        indices = bin_offsets.index_select(0, codes.flatten().int()).view(codes.shape)
        counts = chunk.new_zeros(*codes.shape[:2], BIN_COUNT * rows * columns)
        counts.scatter_add_(2, indices.add_(cell_indices), chunk.new_ones(()).expand(codes.shape))
        counts = counts.unflatten(2, (BIN_COUNT, rows, columns))
        totals = counts.sum(2) + 0 * peak  # NaN if a pixel is not finite
        return counts.div_(totals[:, :, None]).flatten(1, 2)

    if not images.numel():
        return images.new_zeros(len(images), BIN_COUNT * channels, rows, columns)
    frequencies = apply_in_chunks(count_patterns, images.detach())
    return frequencies + 0 * images.sum() if needs_grad(images) else frequencies


class LBPHistograms(ImageModule):
    """`lbp_histograms` as a module.

    Example:
        >>> LBPHistograms(cells=4)(torch.rand(2, 1, 32, 32)).shape
        torch.Size([2, 59, 4, 4])
    """

    output_settings = ("radius", "cells", "tolerance")

    def __init__(
        self, radius: int = 1, cells: Size = 8, tolerance: float = ROUNDING_TOLERANCE
    ) -> None:
        super().__init__()
        self.radius, self.cells = check_count("radius", radius), check_size(cells, "cells")
        self.tolerance = float(tolerance)

    @accept_transform_inputs
    def forward(self, images: Tensor) -> Tensor:
        return lbp_histograms(images, self.radius, self.cells, self.tolerance)
