"""The floating-point types of computations, independent of the autocast and TF32 settings."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

SIGNIFICANT_BITS = {"tf32": 11, "bf16": 8}  # of float32's 24, in a reduced-precision product


def promote_to_float(x: Tensor) -> Tensor:
    """Promote anything but float64 to float32."""
    return x if x.dtype == torch.float64 else x.float()


def dequantize_images(images: Tensor) -> Tensor:
    """Convert uint8 images to floats in [0, 1]. Other dtypes are returned unchanged."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def is_autocast_on(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocast_on(device) else nullcontext()


def get_matmul_bits(device: torch.device) -> int:
    """The significant bits of float32 that this device's matrix products keep."""
    return _get_matmul_bits(device.type)


def _get_matmul_bits(device_type: str) -> int:
    backend = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return SIGNIFICANT_BITS.get(backend.matmul.fp32_precision, 24)


# What `torch.compiler.assume_constant_result` sets; calling it would import the compiler. A torch
# that ignores the mark breaks the graph here, and gives the same results.
_get_matmul_bits._dynamo_marked_constant = True  # type: ignore[attr-defined]
