"""Geometric transforms: antialiased resizing, and a similarity warp that aligns the eyes."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from torchface.backend.devices import prefers_few_launches
from torchface.backend.linalg import matmul
from torchface.backend.threads import apply_in_chunks
from torchface.backend.tracing import (
    cache_constant,
    disable_compile,
    get_constant,
    is_capturing_graph,
)
from torchface.image.checks import (
    ImageModule,
    Size,
    accept_transform_inputs,
    check_images,
    check_size,
)

Eyes = tuple[tuple[float, float], tuple[float, float]]

SERRANO_EYES: Eyes = ((36, 48), (92, 48))  # in a 128×128 image
KEIL_EYES: Eyes = ((55, 64), (105, 64))  # in a 160×160 image
MAX_KERNEL_REDUCTION = 64  # CUDA's resize kernel fails at reductions above about 94
MAX_UNSMOOTHED_REDUCTION = 1.5  # up to this factor, bilinear sampling smooths enough
MAX_DENSE_RESIZE_PRODUCTS = 2**31  # an estimate of where dense matrices cost more than a wait


def resize(images: Tensor, size: Size) -> Tensor:
    """Resize `(B, C, H, W)` images to `size`, a side or `(height, width)`, as Pillow's bilinear."""
    images, size = check_images(images), check_size(size)
    if images.shape[2:] == size:
        return images
    sides = list(zip(images.shape[2:], size, strict=True))
    # CUDA's kernel also fails on an empty batch.
    if images.numel() and all(old <= MAX_KERNEL_REDUCTION * new for old, new in sides):
        return nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    along_y, along_x = (
        _build_resize_matrix(images, old, new, torch.arange(new, device=images.device)[:, None])
        for old, new in sides
    )
    return matmul(matmul(images, along_x.mT).mT, along_y.mT).mT


def _build_resize_matrix(
    images: Tensor, old_length: int, new_length: Tensor | int, rows: Tensor
) -> Tensor:
    """The `rows` of the matrix of `resize`: a triangle filter that widens with the reduction."""
    pixels = torch.arange(old_length, dtype=torch.float64, device=images.device)
    reduction = pixels.new_full((), old_length) / new_length
    distance = (pixels + 0.5 - (rows.double() + 0.5) * reduction).abs() / reduction.clamp_min(1)
    weights = (1 - distance).clamp_min(0)
    return (weights / weights.sum(-1, keepdim=True)).to(images.dtype)


def get_default_eyes(size: Size) -> Eyes:
    """Serrano et al.'s eye positions, scaled to an image of `size`."""
    height, width = check_size(size)
    right, left = ((x * width / 128, y * height / 128) for x, y in SERRANO_EYES)
    return right, left


def _convert_to_complex(points: Tensor) -> Tensor:
    return torch.complex(*points.double().unbind(-1))


def _fit_similarity(eyes: Tensor, target: Eyes) -> tuple[Tensor, Tensor]:
    """Complex `(B, 1)` numbers that map output position `z` to input position `scale·z + shift`."""
    source = _convert_to_complex(eyes)
    right, left = (complex(*eye) for eye in target)
    scale = (source[:, 1:] - source[:, :1]) / (left - right)
    return scale, source[:, :1] - scale * right


def align_points(points: Tensor, eyes: Tensor, target: Eyes = SERRANO_EYES) -> Tensor:
    """The positions to which `align_eyes` moves `(B, M, 2)` points."""
    scale, shift = _fit_similarity(eyes, target)
    return torch.view_as_real((_convert_to_complex(points) - shift) / scale).to(points.dtype)


@disable_compile
def align_eyes(
    images: Tensor, eyes: Tensor, size: Size = 128, target: Eyes | None = None
) -> Tensor:
    """Warp `(B, C, H, W)` images so that `eyes` move to `target` in an image of `size`.

    `eyes` is `(B, 2, 2)`: x and y of the subject's right eye (the viewer's left), then of the left.
    Pixel centres have integer coordinates. Border pixels repeat outside the image, and an image
    that is reduced by more than 1.5 is smoothed first. Differentiable in the images and the eyes.
    """
    images, (height, width), eyes = check_images(images), check_size(size), torch.as_tensor(eyes)
    if eyes.shape != (len(images), 2, 2):
        raise ValueError(f"expected eyes of shape ({len(images)}, 2, 2), got {tuple(eyes.shape)}")
    scale, shift = _fit_similarity(eyes, get_default_eyes(size) if target is None else target)

    # The sampling grid is the sum of a term for each column and a term for each row. Those are
    # computed on the device of `eyes`, often the host. `grid_sample` spans an image by [−1, 1].
    half_size = get_constant(tuple(images.shape[:1:-1]), torch.float64, eyes.device) / 2
    positions, is_column = _get_axis_positions(height, width, eyes.device)
    points = torch.addcmul((shift + (0.5 + 0.5j)) * is_column, scale, positions)
    terms = (torch.view_as_real(points) / half_size).mT.contiguous() - is_column
    is_on_gpu = prefers_few_launches(images.device)
    terms = terms.to(images, non_blocking=is_on_gpu)
    by_column, by_row = terms.split([width, height], 2)

    # Steps of a third of an octave let images be smoothed in batches.
    factors = scale.detach().abs().flatten()
    reductions = (2 ** ((3 * factors.log2()).round() / 3)).where(
        factors > MAX_UNSMOOTHED_REDUCTION, 1
    )
    is_valid = (factors > 0) & (factors < math.inf)
    is_small = images.numel() * sum(images.shape[2:]) <= MAX_DENSE_RESIZE_PRODUCTS
    if is_on_gpu and eyes.device == images.device and (is_small or is_capturing_graph()):
        output = _sample_with_dense_resize(reductions, images, by_column, by_row)
        return output.where(is_valid[:, None, None, None], math.nan)
    if not all(is_valid.tolist()):
        raise ValueError(
            "expected two different, finite eye positions for each image, got "
            f"{eyes[~is_valid][0].tolist()}"
        )
    values = reductions.tolist()
    smallest, *others = sorted(set(values)) or [1]
    # Sampling a few images twice is cheaper than copying all the others.
    output = apply_in_chunks(partial(_sample_reduced, smallest), images, by_column, by_row)
    for reduction in others:
        rows = [index for index, value in enumerate(values) if value == reduction]
        output[rows] = _sample_reduced(reduction, images[rows], by_column[rows], by_row[rows])
    return output


@cache_constant
def _get_axis_positions(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The x of each column and then the iy of each row, and a 1 for each of the columns."""
    x, y = (torch.arange(n, dtype=torch.float64, device=device) for n in (width, height))
    return torch.cat([x, 1j * y]), torch.cat([torch.ones_like(x), torch.zeros_like(y)])


def _sample_reduced(reduction: float, images: Tensor, by_column: Tensor, by_row: Tensor) -> Tensor:
    grid = (by_column[:, :, None] + by_row[..., None]).permute(0, 2, 3, 1)
    height, width = (max(1, round(side / reduction)) for side in images.shape[2:])
    return nn.functional.grid_sample(
        resize(images, (height, width)), grid, padding_mode="border", align_corners=False
    )


def _sample_with_dense_resize(
    reductions: Tensor, images: Tensor, by_column: Tensor, by_row: Tensor
) -> Tensor:
    """`_sample_reduced` with a reduction for each image, whose values the host never reads.

    Each reduced image fills the top left of a canvas of the input's size, and its last row and
    column repeat over the remainder.
    """
    fractions = []
    for old_length in images.shape[:1:-1]:
        new_length = (old_length / reductions).round().clamp_min(1)[:, None, None, None]
        rows = torch.arange(old_length, device=images.device)[:, None].minimum(new_length - 1)
        images = matmul(_build_resize_matrix(images, old_length, new_length, rows), images.mT)
        fractions.append(new_length[:, 0] / old_length)
    fraction = torch.cat(fractions, 1).to(images.dtype)
    return _sample_reduced(1, images, (by_column + 1) * fraction - 1, by_row * fraction)


class Resize(ImageModule):
    """`resize` as a module.

    Example:
        >>> Resize(22)(torch.rand(2, 1, 160, 160)).shape
        torch.Size([2, 1, 22, 22])
    """

    output_settings = ("size",)

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = check_size(size)

    @accept_transform_inputs
    def forward(self, images: Tensor) -> Tensor:
        return resize(images, self.size)


class AlignEyes(ImageModule):
    """`align_eyes` as a module. The default frame is Serrano et al.'s; see also `keil`.

    Example:
        >>> eyes = torch.tensor([[[97.0, 126.0], [163.0, 120.0]]])
        >>> AlignEyes()(torch.rand(1, 1, 300, 260), eyes).shape
        torch.Size([1, 1, 128, 128])
    """

    output_settings = ("size", "target")

    def __init__(self, size: Size = 128, target: Eyes | None = None) -> None:
        super().__init__()
        self.size = check_size(size)
        self.target = get_default_eyes(self.size) if target is None else target

    @classmethod
    def keil(cls) -> "AlignEyes":
        """Keil et al.'s frame: 50 pixels between the eyes, in a 160×160 image."""
        return cls(160, KEIL_EYES)

    @accept_transform_inputs
    def forward(self, images: Tensor, eyes: Tensor) -> Tensor:
        eyes = torch.as_tensor(eyes)
        if eyes.ndim == 2 and len(images) == 1:
            eyes = eyes[None]
        return align_eyes(images, eyes, self.size, self.target)
