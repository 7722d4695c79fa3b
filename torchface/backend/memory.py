"""Fast allocation, and chunk sizes that suit the device's cache and free memory."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchface.backend.tracing import is_untracked
from torchface.errors import InputError

CACHE_BYTES = 2**22
SMALL_GPU_BYTES = 2**26  # work up to this size is assumed to fit, without a query
GPU_MEMORY_DIVISOR = 16  # a chunk takes 1/16 of the free memory, which leaves room for temporaries


def tune_allocator() -> None:
    """Make glibc keep freed blocks for reuse. This affects the process, so only commands call it.

    glibc returns memory to the system unless a larger block, of up to 32 MB, was freed before.
    Temporaries then cause new page faults, and filtering takes up to three times as long.
    """
    np.empty(2**25 - 2**16, np.uint8)


def allocate_empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. NumPy requests huge pages, which fill several times faster."""
    byte_count = math.prod(shape) * like.element_size()
    if not like.is_cpu or not is_untracked() or type(like) is not Tensor or byte_count < 2**25:
        return like.new_empty(shape)
    buffer = np.empty(byte_count + 64, np.uint8)
    start = -buffer.ctypes.data % 64  # align to a cache line
    return torch.from_numpy(buffer[start : start + byte_count]).view(like.dtype).view(shape)


def get_free_bytes(device: torch.device) -> int:
    """The memory that is available for new tensors on this device."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    import psutil

    return psutil.virtual_memory().available


def require_memory(needed: int, device: torch.device, advice: str) -> None:
    """Raise `InputError` if the device has less than `needed` bytes free."""
    if needed > 2**28 and needed > (free := get_free_bytes(device)):
        raise InputError(
            f"this job needs about {needed / 1e9:.1f} GB on {device}, and {free / 1e9:.1f} GB are "
            f"free: {advice}"
        )


def split_chunks(
    count: int, bytes_each: int, device: torch.device, cpu_bytes: int = CACHE_BYTES
) -> Iterator[slice]:
    """Split `range(count)` into even chunks of at most `get_chunk_bytes`, or of one item."""
    if torch.compiler.is_compiling() or count * bytes_each <= cpu_bytes:
        return iter([slice(0, count)])
    chunk_size = max(1, get_chunk_bytes(count * bytes_each, device, cpu_bytes) // bytes_each)
    return iter(split_evenly(count, -(-count // chunk_size)))


def get_chunk_bytes(total: int, device: torch.device, cpu_bytes: int) -> int:
    """How many of `total` bytes to process at a time. Querying a GPU's free memory is slow."""
    if device.type != "cuda":
        return cpu_bytes
    return total if total <= SMALL_GPU_BYTES else get_free_bytes(device) // GPU_MEMORY_DIVISOR


def split_evenly(count: int, chunk_count: int) -> list[slice]:
    return [
        slice(index * count // chunk_count, (index + 1) * count // chunk_count)
        for index in range(chunk_count)
    ]
