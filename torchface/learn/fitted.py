"""The base class of the modules that store the result of `fit` in buffers."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchface.backend.linalg import matmul
from torchface.backend.precision import promote_to_float
from torchface.backend.threads import apply_in_chunks
from torchface.backend.tracing import is_untracked, needs_grad
from torchface.errors import NotFittedError


class Fitted(nn.Module):
    """A module whose buffers are empty until `fit`, resized on load and detached on copy.

    Once gradients have flowed through `fit`, the fit is *transient*: a model refits the module in
    each step, in any shape. DDP and `AveragedModel` copy buffers in place and need their shapes to
    agree, so a transient fit is stored in plain attributes. It is still saved and moved.

    The arithmetic is in float32 or float64. A module that was cast to half precision, as by
    `model.to(torch.bfloat16)`, returns its outputs in that dtype, which the next layer expects.
    """

    _module_dtype = torch.float32  # the last dtype that the module was cast to

    def __init__(self, *names: str) -> None:
        super().__init__()
        self._fitted_names = names
        for name in names:
            self.register_buffer(name, torch.empty(0))

    @property
    def is_fitted(self) -> bool:
        return bool(getattr(self, self._fitted_names[0]).ndim > 1)

    def _store_fit(self, *tensors: Tensor, dtype: torch.dtype | None = None) -> Self:
        """Store the result of `fit` in the order of the names, converted to `dtype` if given."""
        if needs_grad(*tensors) and not self._get_transient_fit():
            self._make_fit_transient()
        for name, tensor in zip(self._fitted_names, tensors, strict=True):
            setattr(self, name, tensor.to(dtype or tensor.dtype))
        return self

    def _make_fit_transient(self) -> None:
        # `AveragedModel` pairs buffers by position, so each is replaced by a scalar, which can be
        # copied into any shape. As NaN, it invalidates the averaged model's stale fit.
        for name, buffer in list(self._buffers.items()):
            is_persistent = name not in self._non_persistent_buffers_set
            delattr(self, name)
            if name in self._fitted_names and buffer is not None:
                scalar = buffer.new_full((), torch.nan if buffer.is_floating_point() else 0)
                self.register_buffer(f"_{name}", scalar, persistent=False)
            else:
                self.register_buffer(name, buffer, is_persistent)

    def _get_transient_fit(self) -> dict[str, Tensor]:
        return {name: vars(self)[name] for name in self._fitted_names if name in vars(self)}

    def _project_features(self, x: Tensor, mean: Tensor, components: Tensor) -> Tensor:
        """`(x − mean) @ componentsᵀ`, after checking `x` against the fitted `(..., D)` mean."""
        if not self.is_fitted:
            raise NotFittedError(f"call fit before using {type(self).__name__}")
        size_pairs = zip(reversed(x.shape[:-2]), reversed(mean.shape[:-1]), strict=False)
        broadcasts = all(size == fitted or 1 in (size, fitted) for size, fitted in size_pairs)
        if x.ndim < 2 or x.shape[-1] != mean.shape[-1] or not broadcasts:
            expected = ", ".join(map(str, [*mean.shape[:-1], "N", mean.shape[-1]]))
            raise ValueError(f"expected features of shape ({expected}), got {tuple(x.shape)}")
        x = promote_to_float(x)
        operands = x, mean.to(x.dtype).unsqueeze(-2), components.to(x.dtype)
        if x.ndim > 2 and x.shape[:-2] == mean.shape[:-1]:
            return apply_in_chunks(_project_centred, *operands)
        return _project_centred(*operands)

    def _cast_output(self, output: Tensor) -> Tensor:
        return output.to(self._module_dtype) if self._module_dtype.itemsize < 4 else output

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_fitted_names", ()) and not _owns_storage(value):
            value = value.clone(memory_format=torch.contiguous_format)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._module_dtype = fn(torch.empty(0, dtype=self._module_dtype, device="cpu")).dtype
        vars(self).update({name: fn(tensor) for name, tensor in self._get_transient_fit().items()})
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._get_transient_fit().items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing_keys, _, _ = args
        for name in self._fitted_names:
            device, key = getattr(self, name).device, prefix + name
            if name in self._buffers:
                if key in state_dict:
                    setattr(self, name, torch.empty_like(state_dict[key], device=device))
            elif key in state_dict:
                setattr(self, name, state_dict.pop(key).detach().to(device, copy=True))
            else:
                missing_keys.append(key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        buffers = {k: None if v is None else v.detach() for k, v in self._buffers.items()}
        transient = {name: tensor.detach() for name, tensor in self._get_transient_fit().items()}
        return {**super().__getstate__(), **transient, "_buffers": buffers}


def check_component_count(n_components: int | None) -> int | None:
    """Validate an `n_components` argument, and return it as a Python integer or None."""
    if n_components is not None and not (isinstance(n_components, Integral) and n_components >= 1):
        raise ValueError(f"n_components must be an integer of at least 1, got {n_components!r}")
    return n_components and int(n_components)


def _owns_storage(tensor: Tensor) -> bool:
    """Whether the tensor is contiguous and fills its storage, as safetensors requires."""
    return (
        is_untracked(tensor)
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    )


def _project_centred(x: Tensor, mean: Tensor, components: Tensor) -> Tensor:
    return matmul(x - mean, components.mT)
