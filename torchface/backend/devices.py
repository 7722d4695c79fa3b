"""Choose and describe a device."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchface.errors import InputError


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve a device name. `auto` prefers a usable GPU; under `torchrun`, one for each rank."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if name == "auto":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        usable = [index for index in range(count) if _has_kernels(index)]
        if not usable:
            return torch.device("cpu")
        name = f"cuda:{usable[local_rank] if local_rank < len(usable) else count}"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}") from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise InputError(f"device={name}, but torch finds no CUDA GPU here; use device=cpu")
    index = local_rank if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise InputError(f"there is no device cuda:{index}: torch finds {count} GPU(s)")
    if not _has_kernels(index):
        raise InputError(
            f"this build of torch has no kernels for cuda:{index}, a "
            f"{torch.cuda.get_device_name(index)}: install one that has, or use device=cpu"
        )
    return torch.device("cuda", index)


def _has_kernels(index: int) -> bool:
    """`sm_` code runs within its major version, and PTX (`compute_`) on all later ones."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    capability = tuple(torch.cuda.get_device_capability(index))
    return not builds or any(
        (int(major), int(minor)) <= capability
        and (prefix == "compute" or int(major) == capability[0])
        for prefix, major, minor in builds
    )


@contextmanager
def isolate_device_state(device: torch.device) -> Iterator[None]:
    """Make `device` current. Afterwards, restore the current GPU and the random generators."""
    gpu_indices = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpu_indices), torch.cuda.device(next(iter(gpu_indices), -1)):
        yield


def get_hardware_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def choose_faster_device(first: torch.device, second: torch.device) -> torch.device:
    """`first` if it is a GPU, and else `second`."""
    return second if first.type == "cpu" else first


def prefers_few_launches(device: torch.device) -> bool:
    """Whether fewer, larger operations are faster, even with extra arithmetic on padding."""
    return device.type != "cpu"
