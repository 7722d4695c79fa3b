"""Detect autograd, compilers, graph capture and `torch.func`, and cache constants under all.

Those rule out in-place operations, or reading values. A constant is built once for each device,
since a copy from the host makes the host wait for a GPU, and a CUDA graph cannot capture it.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

MAX_CACHED_RESULTS = 128  # for each function
_captured_constants: dict[int, object] = {}  # by id


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_traced() -> bool:
    """Whether operations are being compiled, traced or transformed, and not run eagerly."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    try:
        return (
            torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        )
    except AttributeError:  # without this private API, use the traced code paths, which always work
        return True


def is_untracked(*tensors: Tensor) -> bool:
    """Whether neither autograd nor a tracer records operations on these tensors."""
    return not (is_traced() or needs_grad(*tensors))


def holds_values(tensor: Tensor) -> bool:
    """False for the fake and meta tensors of a shape check, and inside its mode."""
    return not tensor.is_meta and type(torch.empty(0, device="cpu")) is Tensor


def copy_to_host(values: Tensor) -> np.ndarray:
    """Synchronise and read a tensor. Under a `torch.func` transform, only `tolist` works."""
    return values.numpy(force=True) if is_untracked() else np.array(values.tolist())


def disable_compile[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run a function with data-dependent control flow eagerly under `torch.compile`."""

    @wraps(function)
    def call_eagerly(*args: P.args, **kwargs: P.kwargs) -> R:
        # Decided at the call, since `torch.compiler.disable` takes seconds to import.
        eager = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return eager(*args, **kwargs)

    return call_eagerly


def retain_if_captured[T](constant: T) -> T:
    """Never free a cached `constant` that a CUDA graph captures, since each replay reads it."""
    if is_capturing_graph():
        _captured_constants[id(constant)] = constant
    return constant


def cache_constant[Builder: Callable[..., object]](
    build: Builder, max_size: int | None = MAX_CACHED_RESULTS
) -> Builder:
    """Cache `build` by its positional arguments, except under tracing or fake tensors."""
    # Autograd cannot use tensors that were created in inference mode.
    build_cached = lru_cache(max_size)(torch.inference_mode(False)(build))

    @wraps(build)
    def get_result(*args: Hashable) -> object:
        if is_traced() or not holds_values(torch.empty(0, device="cpu")):
            return build(*args)
        return retain_if_captured(build_cached(*args))

    return cast(Builder, get_result)


def _build_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


# `values` as a shared tensor, which callers must not modify. These few bytes are never evicted.
get_constant = cache_constant(_build_constant, max_size=None)


def is_capturing_graph() -> bool:
    """Whether a CUDA graph is being captured, during which the host cannot wait for the GPU."""
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()
