"""Measure the peak memory of the tensors that are allocated in a block, on one thread."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemoryTracker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live_bytes, self.bytes = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_mkldnn:
                storage = tensor.untyped_storage()
                if (key := id(storage)) not in self.live_bytes:
                    self.live_bytes[key] = storage.nbytes()
                    weakref.finalize(storage, self.live_bytes.pop, key, None)
        self.bytes = max(self.bytes, sum(self.live_bytes.values()))
        return result
