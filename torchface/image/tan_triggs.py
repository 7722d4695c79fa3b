"""The illumination normalisation of Tan and Triggs (2010)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import threshold

from torchface.backend.memory import split_chunks
from torchface.image.checks import (
    ROUNDING_TOLERANCE,
    ImageModule,
    accept_transform_inputs,
    check_images,
    check_pixel_range,
)

TRUNCATION_SIGMAS = 4  # the radius of a Gaussian kernel
MIN_EDGE_SCALE = 1e-15  # the lower bound of the divisors, for an image without edges


def blur_gaussian(images: Tensor, sigma: float) -> Tensor:
    """Convolve the last two dimensions with a Gaussian, with symmetric borders."""
    return _blur_gaussians(images, [sigma])[0]


def _blur_gaussians(images: Tensor, sigmas: list[float]) -> list[Tensor]:
    """`blur_gaussian` for each of the `sigmas`, which share one padded copy of the images.

    Every output pixel takes the same arithmetic, so equal neighbourhoods give identical values.
    """
    radii = [int(TRUNCATION_SIGMAS * sigma + 0.5) for sigma in sigmas]
    margin, outputs = max(radii), []
    padded = _pad_symmetric(_pad_symmetric(images, -1, margin), -2, margin)
    for sigma, radius in zip(sigmas, radii, strict=True):
        taps = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
        start, total = margin - radius, sum(taps)
        output = padded[..., start : padded.shape[-2] - start, start : padded.shape[-1] - start]
        for dim in (-1, -2):
            source, length = output, images.shape[dim]
            output = source.narrow(dim, 0, length) * (taps[0] / total)
            for offset, tap in enumerate(taps[1:], 1):
                output.add_(source.narrow(dim, offset, length), alpha=tap / total)
        outputs.append(output)
    return outputs


def _pad_symmetric(x: Tensor, dim: int, margin: int) -> Tensor:
    if margin > (length := x.shape[dim]):
        return _pad_symmetric(_pad_symmetric(x, dim, length), dim, margin - length)
    first, last = (x.narrow(dim, start, margin).flip(dim) for start in (0, length - margin))
    return torch.cat([first, x, last], dim)


def _compute_power(x: Tensor, exponent: float, cutoff: float = 0) -> Tensor:
    """`x ** exponent`, twice as fast. Up to `cutoff` it is almost 0, and its gradient is 0."""
    tiny = torch.finfo(x.dtype).tiny
    return threshold(x, max(cutoff, tiny), tiny).log2_().mul_(exponent).exp2_()


def tan_triggs(
    images: Tensor,
    gamma: float = 0.2,
    inner: float = 1.0,
    outer: float = 2.0,
    alpha: float = 0.1,
    tau: float = 10.0,
    tolerance: float = ROUNDING_TOLERANCE,
) -> Tensor:
    """Normalise the illumination of each channel of `(B, C, H, W)` images, to within ±`tau`.

    The steps are I ← I^γ, a difference of Gaussians with the standard deviations `inner` and
    `outer`, I ← I / mean(|I|^α)^(1/α), I ← I / mean(min(τ, |I|)^α)^(1/α), and I ← τ·tanh(I / τ).

    These steps would amplify rounding errors to full contrast. So pixels up to `tolerance` count as
    black, and the output is 0 where I^γ is locally constant to within `tolerance` times its
    maximum. `tolerance=0` disables both rules.
    """
    if not (min(gamma, alpha, tau) > 0 and 0 < inner < outer and tolerance >= 0):
        raise ValueError(
            "expected positive gamma, alpha and tau, 0 < inner < outer and tolerance >= 0, got "
            f"{gamma=}, {alpha=}, {tau=}, {inner=}, {outer=} and {tolerance=}"
        )
    images = check_images(images)

    def compute_mean(x: Tensor) -> Tensor:
        return x.mean((2, 3), keepdim=True).clamp_min(MIN_EDGE_SCALE**alpha)

    def normalize_chunk(chunk: Tensor) -> Tensor:
        low, high = check_pixel_range(chunk)
        levels = _compute_power(chunk, gamma, tolerance)
        levels = levels - levels[..., :1, :1]  # an exactly constant image becomes exactly 0
        narrow_blur, wide_blur = _blur_gaussians(levels, [inner, outer])
        detail = (levels - narrow_blur).detach()
        edges = narrow_blur.sub_(wide_blur)
        if tolerance:  # `edges` alone is also small at the zero crossings of true edges
            variation = detail.mul_(detail).addcmul_(edges.detach(), edges.detach())
            edges.mul_(variation.gt_(high.pow(2 * gamma).mul_(tolerance**2)))
        compressed = _compute_power(edges.abs(), alpha)
        first_mean = compute_mean(compressed)
        second_mean = compute_mean((compressed / first_mean).clamp_max_(tau**alpha))
        # Adding 0·low propagates the NaN that marks an invalid plane.
        gain = torch.addcmul(0 * low, first_mean, second_mean).pow(-1 / alpha) * (2 / tau)
        # tanh z = 2·sigmoid(2z) − 1, which is ten times as fast on a CPU.
        return ((edges * gain).sigmoid_() * (2 * tau)).sub_(tau)

    chunks = split_chunks(images.shape[0], 4 * images.shape[1:].numel(), images.device)
    outputs = [normalize_chunk(images[chunk]) for chunk in chunks]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class TanTriggs(ImageModule):
    """`tan_triggs` as a module.

    Example:
        >>> face = torch.rand(1, 1, 32, 32)
        >>> torch.allclose(TanTriggs()(face), TanTriggs()(face / 4), atol=0.01)
        True
    """

    output_settings = ("gamma", "inner", "outer", "alpha", "tau", "tolerance")

    def __init__(
        self,
        gamma: float = 0.2,
        inner: float = 1.0,
        outer: float = 2.0,
        alpha: float = 0.1,
        tau: float = 10.0,
        tolerance: float = ROUNDING_TOLERANCE,
    ) -> None:
        super().__init__()
        self.gamma, self.inner, self.outer = float(gamma), float(inner), float(outer)
        self.alpha, self.tau, self.tolerance = float(alpha), float(tau), float(tolerance)

    @accept_transform_inputs
    def forward(self, images: Tensor) -> Tensor:
        return tan_triggs(
            images, self.gamma, self.inner, self.outer, self.alpha, self.tau, self.tolerance
        )
