"""Smooth windows: Blackman-Harris in space, and a raised cosine in frequency (a band-pass filter).

Keil et al. hide hair and background with the first. The second isolates a band of frequencies.
"""

import math
from functools import reduce

import torch
from torch import Tensor

from torchface.backend.devices import prefers_few_launches
from torchface.backend.linalg import matmul
from torchface.backend.memory import allocate_empty
from torchface.backend.threads import apply_in_chunks
from torchface.backend.tracing import get_constant, is_untracked
from torchface.image.checks import ImageModule, accept_transform_inputs, check_images

BLACKMAN_HARRIS_COEFFICIENTS = (0.35875, 0.48829, 0.14128, 0.01168)


def _round_half_away(x: Tensor) -> Tensor:
    # The margin keeps an exact half from rounding down after the rounding error of a warp.
    return x.sign() * (x.abs() + (0.5 + 1e-9)).floor()


def estimate_nose(eyes: Tensor, mouth: Tensor) -> Tensor:
    """Keil et al.'s equation 1, for `(..., 2, 2)` eyes (right, left) and a `(..., 2)` mouth.

    Positions are in the aligned 160×160 frame. Halves round away from zero.

    Example:
        >>> estimate_nose(torch.tensor([[55.0, 64], [105, 64]]), torch.tensor([81.0, 117]))
        tensor([81., 86.])
    """
    (eye_x, eye_y), (mouth_x, mouth_y) = eyes.double().mean(-2).unbind(-1), mouth.unbind(-1)
    x = _round_half_away((eye_x + mouth_x) / 2)
    y = _round_half_away(eyes[..., 1, 1] + (mouth_y - eye_y) / 2)
    return torch.stack([x, _round_half_away(0.95 * y)], -1).to(mouth.dtype)


def _evaluate_window(u: Tensor) -> Tensor:
    terms = enumerate(BLACKMAN_HARRIS_COEFFICIENTS)
    return sum(weight * torch.cos(order * math.pi * u) for order, weight in terms) * (u.abs() <= 1)


def blackman_harris(images: Tensor, centres: Tensor | None = None, radial: bool = False) -> Tensor:
    """Multiply `(B, C, H, W)` images by a 4-term window of their width and height.

    `centres` is `(B, 2)` or `(2,)`, as x and y in pixels; the default is the image's centre.
    The window is the product of a function of x and one of y, or with `radial` a function of the
    distance from the centre.
    """
    images = check_images(images)
    height, width = images.shape[2:]
    if centres is None:
        centres = get_constant(((width - 1) / 2, (height - 1) / 2), images.dtype, images.device)
    centres = torch.as_tensor(centres).to(images, non_blocking=prefers_few_launches(images.device))
    if centres.shape != ((2,) if centres.ndim == 1 else (images.shape[0], 2)):
        raise ValueError(
            f"expected centres of shape (2,) or ({len(images)}, 2), got {tuple(centres.shape)}"
        )
    x, y = centres.reshape(-1, 2, 1, 1, 1).unbind(1)
    u = (torch.arange(width, device=images.device) - x) / (width / 2)
    v = (torch.arange(height, device=images.device)[:, None] - y) / (height / 2)
    if radial:
        factors = [_evaluate_window((u * u + v * v + torch.finfo(u.dtype).tiny).sqrt())]
    else:
        factors = [_evaluate_window(u), _evaluate_window(v)]
    # A window that all images share is small, so its factors are multiplied first.
    first, *others = [reduce(torch.mul, factors)] if centres.ndim == 1 else factors
    if not is_untracked(images, centres):
        return reduce(torch.mul, others, images * first)
    output = torch.mul(images, first, out=allocate_empty(images, *images.shape))
    return reduce(Tensor.mul_, others, output)


def build_dct_matrix(row_count: int, length: int, like: Tensor) -> Tensor:
    """The first rows of the orthonormal DCT-II. Row `q` has `q/2` cycles across the image."""
    index = torch.arange(length, dtype=torch.float64, device=like.device)
    rows = torch.cos(index[:row_count, None] * (index + 0.5) * (math.pi / length))
    return (rows / rows.norm(dim=1, keepdim=True)).to(like.dtype)


def band_pass(images: Tensor, cycles: float, octaves: float = 1.0) -> Tensor:
    """Keep the frequencies of `(B, C, H, W)` images within `octaves / 2` of `cycles` per width.

    The gain is a raised cosine of log frequency: 1 at `cycles`, and exactly 0 outside the band, so
    that a classifier cannot amplify other frequencies again. Borders are symmetric.
    """
    if not (cycles > 0 and octaves > 0):
        raise ValueError(f"cycles and octaves must be positive, got {cycles} and {octaves}")
    images = check_images(images)
    height, width = images.shape[2:]
    max_index = 2.0 * cycles * 2 ** min(octaves / 2, 64)  # of a cosine with a non-zero gain
    dct_y, dct_x = (
        build_dct_matrix(math.ceil(min(length, max_index * length / width)), length, images)
        for length in (height, width)
    )
    index_y, index_x = (
        torch.arange(len(dct), dtype=images.dtype, device=images.device) for dct in (dct_y, dct_x)
    )
    frequency = torch.hypot(index_y[:, None] * (width / height / 2), index_x / 2)
    distance = (frequency / cycles).log2().abs() / (octaves / 2)
    gain = (1 + torch.cos(math.pi * distance.clamp_max(1))) / 2

    def filter_chunk(chunk: Tensor) -> Tensor:
        spectrum = matmul(matmul(chunk, dct_x.mT).mT, dct_y.mT) * gain.mT
        return matmul(matmul(spectrum, dct_y).mT, dct_x)

    return apply_in_chunks(filter_chunk, images)


class BlackmanHarrisWindow(ImageModule):
    """`blackman_harris` as a module.

    Example:
        >>> BlackmanHarrisWindow()(torch.ones(1, 1, 8, 8), torch.tensor([[2.0, 4.0]]))[0, 0, 4, 2]
        tensor(1.)
    """

    output_settings = ("radial",)

    def __init__(self, radial: bool = False) -> None:
        super().__init__()
        self.radial = radial

    @accept_transform_inputs
    def forward(self, images: Tensor, centres: Tensor | None = None) -> Tensor:
        return blackman_harris(images, centres, self.radial)


class BandPass(ImageModule):
    """`band_pass` as a module.

    Example:
        >>> bool(BandPass(cycles=8)(torch.ones(1, 1, 32, 32)).abs().max() < 1e-6)
        True
    """

    output_settings = ("cycles", "octaves")

    def __init__(self, cycles: float, octaves: float = 1.0) -> None:
        super().__init__()
        self.cycles, self.octaves = float(cycles), float(octaves)

    @accept_transform_inputs
    def forward(self, images: Tensor) -> Tensor:
        return band_pass(images, self.cycles, self.octaves)
