"""Run independent jobs concurrently, each on a fraction of torch's CPU threads.

For many small operations this is faster than one job on all threads: nothing waits at a barrier,
and each job's data stays in one core's cache. Each torch call releases the GIL, so threads that
make many small calls contend for it: minimise the calls in a hot loop.

After a large operation, the caller's OpenMP threads spin for milliseconds on the cores that the
workers need. So conversions belong inside the jobs, and a loop around them should do little else.

Never call `torch.set_num_threads`: afterwards torch's batched LU hangs or fails from 150 rows.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchface.backend.memory import allocate_empty, split_chunks, split_evenly
from torchface.backend.tracing import is_untracked

MAX_WORKERS = 8  # more would contend for the GIL


@cache
def _get_openmp_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


def get_worker_count() -> int:
    return min(MAX_WORKERS, torch.get_num_threads())


def can_use_threads(*tensors: Tensor) -> bool:
    """Whether worker threads may process these. A GPU has one queue, and autograd one graph."""
    return all(tensor.is_cpu for tensor in tensors) and is_untracked(*tensors)


def map_in_threads[T, R](
    function: Callable[[T], R], jobs: Sequence[T], allowed: bool = True
) -> Iterator[R]:
    """`map`, in threads and without gradients. If not `allowed`, it is the built-in `map`."""
    thread_count, worker_count = torch.get_num_threads(), min(get_worker_count(), len(jobs))
    if not allowed or worker_count < 2:
        yield from map(function, jobs)
        return
    is_inference, openmp = torch.is_inference_mode_enabled(), _get_openmp_controller()

    def initialise_worker() -> None:
        torch.get_num_threads()  # a thread's first call resets its thread count, so it comes first
        # This affects only the calling thread, while `torch.set_num_threads` changes MKL globally.
        openmp.limit(limits=thread_count // worker_count)

    def run_job(job: T) -> R:
        with torch.inference_mode(is_inference), torch.no_grad():
            return function(job)

    # If a job raises or the iterator is closed, `map` cancels the jobs that have not started.
    with ThreadPoolExecutor(worker_count, initializer=initialise_worker) as pool:
        yield from pool.map(run_job, jobs)


def split_for_threads(
    count: int,
    bytes_each: int,
    device: torch.device,
    min_bytes: int,
    max_bytes: int,
    max_workers: int = MAX_WORKERS,
) -> list[slice]:
    """`split_chunks`, with a chunk count that is a multiple of a CPU's worker count."""
    worker_count = min(max_workers, get_worker_count())
    chunk_bytes = min(max_bytes, max(min_bytes, -(-count // worker_count) * bytes_each))
    chunks = list(split_chunks(count, bytes_each, device, chunk_bytes))
    if len(chunks) == 1 or device.type != "cpu":
        return chunks
    return split_evenly(count, min(count, len(chunks) + -len(chunks) % worker_count))


def apply_in_chunks(function: Callable[..., Tensor], batch: Tensor, *args: Tensor) -> Tensor:
    """`function(batch, *args)`, where the items of the first dimension are independent."""
    if not can_use_threads(batch, *args):
        return function(batch, *args)

    def apply_function(chunk: slice) -> Tensor:
        return function(*(tensor[chunk] for tensor in (batch, *args)))

    first, *others = split_chunks(len(batch), 4 * batch.shape[1:].numel(), batch.device)
    first_result = apply_function(first)
    if not others:
        return first_result
    out = allocate_empty(first_result, len(batch), *first_result.shape[1:])
    out[first] = first_result
    list(map_in_threads(lambda chunk: out[chunk].copy_(apply_function(chunk)), others))
    return out
