"""The input contract and the base class that the image modules share."""

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import threshold

from torchface.backend.devices import prefers_few_launches
from torchface.backend.precision import dequantize_images, is_autocast_on, promote_to_float
from torchface.backend.state import Configured

Size = int | tuple[int, int]

OVERSHOOT = 0.25  # the tolerated excess beyond [0, 1], as left by sharpening or added noise
ROUNDING_TOLERANCE = 1e-6  # about 8 float32 epsilons, and 1/15 of a level of a 16-bit image


class ImageModule(Configured):
    """A module whose `repr` lists its `output_settings`."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self.output_settings)


def accept_transform_inputs[Forward: Callable[..., Tensor]](forward: Forward) -> Forward:
    """Extend a module's `forward` to the inputs of torchvision's transforms and of `torch.nn`.

    It then takes one `(C, H, W)` image as well as a batch, and uint8 as well as floats. Half
    precision is computed in float32. Outside autocast, a real result is converted back, since the
    next layer of a half-precision model requires that.
    """

    @wraps(forward)
    def call_forward(module: Any, images: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(images, Tensor):
            raise TypeError(
                f"expected a tensor, got {type(images).__name__}: convert a PIL image or an array "
                "with torchvision's v2.ToImage"
            )
        if images.ndim == 3:
            return call_forward(module, images[None], *args, **kwargs)[0]
        output = forward(module, dequantize_images(images), *args, **kwargs)
        is_half = images.dtype in (torch.float16, torch.bfloat16)
        if is_half and not output.is_complex() and not is_autocast_on(images.device):
            return output.to(images.dtype)
        return output

    return cast(Forward, call_forward)


def check_images(images: Tensor) -> Tensor:
    """Validate `(B, C, H, W)` images, and return them as float32 or float64."""
    if images.ndim != 4 or 0 in images.shape[2:]:
        raise ValueError(f"expected images of shape (B, C, H, W), got {tuple(images.shape)}")
    if not images.is_floating_point():
        raise TypeError(f"expected floats in [0, 1], got {images.dtype}: divide by 255")
    return promote_to_float(images)


def check_count(name: str, value: int) -> int:
    """Convert a positive integer of any type, such as NumPy's, to an `int`."""
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer (at least 1), got {value!r}")
    return operator.index(value)


def check_size(size: Size, name: str = "size") -> tuple[int, int]:
    """Convert a side length or a `(height, width)` pair to a pair of `int`s."""
    is_pair = isinstance(size, tuple | list) or getattr(size, "ndim", 0) > 0
    height, width = cast(tuple[int, int], size if is_pair else (size, size))
    return check_count(name, height), check_count(name, width)


def check_pixel_range(images: Tensor, maximum: float = math.inf) -> tuple[Tensor, Tensor]:
    """Return the `(B, C, 1, 1)` minimum and maximum of each plane, and reject invalid pixels.

    A pixel is invalid if it is not finite, or more than `OVERSHOOT` outside `[0, maximum]`. On a
    CPU that raises a `ValueError`. Reading the values would stall a GPU or end a compiled graph, so
    there a bound that is out of range becomes NaN, and the caller propagates it to its result.
    """
    pixels = images.detach().flatten(2)
    if prefers_few_launches(images.device):
        low, high = pixels.aminmax(dim=2)
    else:  # `aminmax` along a dimension is not vectorised on a CPU
        low, high = pixels.amin(2), pixels.amax(2)
        if not torch.compiler.is_compiling() and pixels.numel():
            _check_bounds(low.amin().item(), high.amax().item(), maximum)
    low = threshold(low, -OVERSHOOT * (1 + 2**-23), math.nan)  # the limit itself is valid
    if maximum < math.inf:
        high = high.masked_fill(high > maximum + OVERSHOOT, math.nan)
    return low[..., None, None], high[..., None, None]


def _check_bounds(low: float, high: float, maximum: float) -> None:
    if not math.isfinite(low + high):
        raise ValueError("expected finite pixels, but the images contain NaN or infinite values")
    if low < -OVERSHOOT or high > maximum + OVERSHOOT:
        raise ValueError(
            f"expected pixels in [0, 1], got {low:.3g} to {high:.3g}: apply Normalize, or any "
            "other scaling, after this step"
        )
