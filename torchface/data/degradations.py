"""Seeded synthetic degradations of prepared probes."""

import math

import torch
from torch import Tensor, nn

from torchface.config import Degradation
from torchface.image import align_eyes, resize
from torchface.image.align import get_default_eyes

# As fractions of the face's side.
OCCLUSION_SIDE = 0.5
BLUR_SIGMA = 1 / 40
LOW_RESOLUTION = 1 / 8
JITTER_SIGMA = 1 / 32
RANDOM_NUMBERS = 4  # per image


def degrade_images(images: Tensor, degradation: Degradation, uniform: Tensor) -> Tensor:
    """Degrade `(B, C, S, S)` images, given `(B, RANDOM_NUMBERS)` uniform random numbers."""
    side, uniform = images.shape[-1], uniform.to(images)
    if degradation == "occlusion":
        corner = uniform[:, :2, None] * (1 - OCCLUSION_SIDE) * side
        offset = torch.arange(side, device=images.device) - corner
        inside = (offset >= 0) & (offset < OCCLUSION_SIDE * side)
        return images.masked_fill(inside[:, None, 0, :, None] & inside[:, None, 1, None, :], 0)
    if degradation == "blur":
        radius = math.ceil(4 * BLUR_SIGMA * side)
        offsets = torch.arange(-radius, radius + 1, device=images.device)
        taps = (-0.5 * (offsets / (BLUR_SIGMA * side)) ** 2).softmax(0)
        images = nn.functional.pad(images, (radius,) * 4, "replicate")
        for dim in (2, 3):
            images = sum(
                (tap * images.narrow(dim, start, side) for start, tap in enumerate(taps)),
                images.new_zeros(()),
            )
        return images
    if degradation == "low-resolution":
        return resize(resize(images, max(1, round(LOW_RESOLUTION * side))), side)
    noise = torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6)).view(-1, 2, 2)
    eyes = images.new_tensor(get_default_eyes(side)) + JITTER_SIGMA * side * noise
    return align_eyes(images, eyes, side)
