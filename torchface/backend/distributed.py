"""Shard work over the processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from torchface.backend.devices import choose_device
from torchface.errors import InputError


class DistributedContext(NamedTuple):
    """This process's rank. The default is a single process, whatever process groups exist."""

    rank: int = 0
    world_size: int = 1

    def get_shard(self, count: int) -> range:
        """This process's shard of `range(count)`. Rank 0's is never empty."""
        return range(*(-(-rank * count // self.world_size) for rank in (self.rank, self.rank + 1)))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            tensor = tensor.contiguous()
            distributed.all_reduce(tensor)
        return tensor

    def gather_shards(self, shard: Tensor, count: int) -> Tensor:
        """All `count` rows, from each process's `shard` of them."""
        if self.world_size == 1:
            return shard
        gathered, indices = shard.new_zeros(count, *shard.shape[1:]), self.get_shard(count)
        gathered[indices.start : indices.stop] = shard
        return self.all_reduce(gathered)

    def gather_objects(self, value: Any) -> list[Any]:
        """Every process's `value`, by rank. It is pickled, so a tensor in it must be on the CPU."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed(name: str) -> Iterator[tuple[DistributedContext, torch.device]]:
    """Yield this process's context and device, for the config key `device`."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 and name.startswith("cuda:"):
        raise InputError(
            f"device={name} would give every process the same GPU: use device=cuda, and select "
            "the GPUs with CUDA_VISIBLE_DEVICES"
        )
    device = choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS, device
        return
    # The other ranks wait while rank 0 fine-tunes. If one fails, torchrun terminates them all.
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=1)
    )
    yield DistributedContext(distributed.get_rank(), distributed.get_world_size()), device
    # Not after an error: NCCL would wait here for the other ranks, which wait for this one.
    distributed.destroy_process_group()
