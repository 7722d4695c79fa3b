"""`python fake_cuda.py ARGS` runs `torchface ARGS` on a mock of CUDA.

The data stays on the CPU, but tensors claim to be on `cuda:0`. So the code takes its GPU paths,
and mixing devices fails as it would there. The last line printed is JSON, with the number of kernel
launches and of waits for the device. It shows nothing of speed, rounding or missing kernels.
"""

import json
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA, FREE_BYTES = torch.device("cuda", 0), 40 * 10**9
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
WAITS = {
    "_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount",
    "unique_consecutive", "equal", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd",
}  # fmt: skip
NO_LAUNCH = {"_unsafe_view", "detach", "lift_fresh", "_linalg_check_errors"}
counts = Counter()


class FakeCudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, real):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=CUDA
        )
        wrapper.real_data = real
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch_operation(op, args, kwargs or {})

    def __repr__(self):
        return f"FakeCudaTensor({self.real_data})"

    def data_ptr(self):
        return self.real_data.data_ptr()

    def tolist(self):
        counts["waits"] += 1
        return self.real_data.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        counts["waits"] += 1
        return self.real_data.numpy(force=True).copy()


def unwrap_tensor(value):
    return value.real_data if isinstance(value, FakeCudaTensor) else value


def mixes_devices(op, name, args, kwargs, on_host):
    if name in INDEXING:
        values = args[2] if len(args) > 2 else args[0]
        has_host_values = not isinstance(values, FakeCudaTensor) and values.numel() > 1
        return has_host_values or not isinstance(args[0], FakeCudaTensor)
    writes_host = op._schema.is_mutable and not isinstance(args[0], FakeCudaTensor) and not kwargs
    takes_scalars = torch.Tag.pointwise in op.tags or "fill" in name
    return any(tensor.ndim for tensor in on_host) or writes_host or not takes_scalars


def dispatch_operation(op, args, kwargs):
    name = op.overloadpacket.__name__
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, FakeCudaTensor)]
    reads = writes = len(on_host) < len(tensors)
    if kwargs.get("device") is not None:
        writes = torch.device(kwargs["device"]).type == "cuda"
        kwargs = {**kwargs, "device": torch.device("cpu")}
    if not (reads or writes):
        return op(*args, **kwargs)
    if reads and on_host and name != "copy_" and mixes_devices(op, name, args, kwargs, on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}")
    if isinstance(kwargs.get("generator"), torch.Generator):
        raise RuntimeError("Expected a 'cuda' device type for generator")

    if not (op.is_view or "empty" in name or name in NO_LAUNCH):
        counts["launches"] += 1
    has_mask_index = name in INDEXING and any(
        i is not None and i.dtype == torch.bool for i in args[1]
    )
    is_transfer = (name == "_to_copy" and reads != writes) or (name == "copy_" and bool(on_host))
    lacks_output_size = name == "repeat_interleave" and kwargs.get("output_size") is None
    if name in WAITS or has_mask_index or is_transfer or lacks_output_size:
        counts["waits"] += 1

    originals = {id(unwrap_tensor(tensor)): tensor for tensor in tensors}

    def wrap_result(result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in originals or not op._schema.is_mutable:
            return FakeCudaTensor(result) if writes else result
        original = originals[id(result)]
        # Repeat an in-place reshape on the wrapper.
        if (original.shape, original.stride()) != (result.shape, result.stride()):
            with no_dispatch():
                torch._C._set_meta_in_tls_dispatch_include(True)
                try:
                    op(*args, **kwargs)
                finally:
                    torch._C._set_meta_in_tls_dispatch_include(False)
        return original

    return tree_map(
        wrap_result, op(*tree_map(unwrap_tensor, args), **tree_map(unwrap_tensor, kwargs))
    )


class OperationMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and importing Dynamo takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch_operation(op, args, kwargs or {})


class LiteralMode(TorchFunctionMode):
    """Python values become tensors below the dispatcher, so they are made on the CPU and moved."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        on_device = bool(args) and isinstance(args[0], FakeCudaTensor)
        if function is torch.Tensor.new_tensor and on_device:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(CUDA)
        is_literal = function in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0])
        if is_literal and torch.device(kwargs.get("device") or "cpu").type == "cuda":
            return function(*args, **{**kwargs, "device": "cpu"}).to(CUDA)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and on_device:
            tensor, index, *values = args
            items = index if isinstance(index, tuple) else (index,)
            sequence_types = list | np.ndarray
            index = tuple(
                torch.as_tensor(np.array(p)) if isinstance(p, sequence_types) else p for p in items
            )
            values = [v if torch.is_tensor(v) else tensor.new_full((), v) for v in values]
            args = (tensor, index, *values)
        return function(*args, **kwargs)


class NoOp:
    def __init__(self, *args, **kwargs): ...
    def __enter__(self): ...
    def __exit__(self, *args): ...
    def __getattr__(self, name):
        return NoOp


def install():
    torch.set_num_threads(1)
    torch._C._ensureCUDADeviceGuardSet()
    results = {
        "_lazy_init": None, "manual_seed_all": None, "empty_cache": None, "synchronize": None,
        "set_device": None, "is_available": True, "device_count": 1, "current_device": 0,
        "memory_reserved": 0, "memory_allocated": 0, "mem_get_info": (FREE_BYTES, FREE_BYTES),
        "get_device_name": "mock", "is_current_stream_capturing": False,
        "get_arch_list": ["sm_90"], "get_device_capability": (9, 0),
        "max_memory_allocated": 0, "reset_peak_memory_stats": None,
        "get_device_properties": SimpleNamespace(
            name="mock", major=9, minor=0, total_memory=FREE_BYTES, multi_processor_count=132
        ),
    }  # fmt: skip
    for name, result in results.items():
        setattr(torch.cuda, name, lambda *args, result=result, **kwargs: result)
    for name in ("Stream", "stream", "current_stream", "Event", "device"):
        setattr(torch.cuda, name, NoOp)
    torch.Tensor.pin_memory = lambda tensor: tensor
    FakeCudaTensor.record_stream = lambda tensor, stream: None
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    OperationMode().__enter__()
    LiteralMode().__enter__()


if __name__ == "__main__":
    install()
    from torchface.commands.main import main

    status = main(sys.argv[1:])
    print(json.dumps(counts))
    sys.exit(status)
