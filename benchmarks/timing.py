"""Time torchface and its peers interleaved, so that changes in machine load affect them equally."""

import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

Job = Callable[[], object]

IDLE_SECONDS = 0.15  # between jobs, so that the previous job's worker threads stop spinning
MIN_SAMPLE_SECONDS = 0.3  # a shorter job is repeated for this long
MEMORY_POLL_SECONDS = 0.005


@dataclass
class Benchmark:
    """The settings of one case, and the methods that print its table rows."""

    device: torch.device
    manifest: Path | None
    repeats: int
    baseline_bytes: int  # the resident memory after importing torch
    runs_cpu_peers: bool = True
    measures_subprocesses: bool = False  # jobs are child processes, whose total memory counts

    def measure_seconds(self, job: Job) -> float:
        start = time.perf_counter()
        job()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - start

    def measure_peak_bytes(self, job: Job) -> int:
        """Run `job`, and return its peak GPU memory, or its resident memory above the baseline."""
        if self.device.type == "cuda" and not self.measures_subprocesses:
            torch.cuda.reset_peak_memory_stats(self.device)
            self.measure_seconds(job)
            return torch.cuda.max_memory_allocated(self.device)
        process, finished, samples = psutil.Process(), threading.Event(), [0]

        def poll_memory() -> None:
            while not finished.wait(MEMORY_POLL_SECONDS):
                with suppress(psutil.NoSuchProcess):
                    processes = process.children() if self.measures_subprocesses else [process]
                    samples.extend(monitored.memory_info().rss for monitored in processes)

        monitor = threading.Thread(target=poll_memory)
        monitor.start()
        try:
            job()
        finally:
            finished.set()
            monitor.join()
        if self.measures_subprocesses:
            return max(samples)
        return max(*samples, process.memory_info().rss) - self.baseline_bytes

    def measure_medians(self, jobs: dict[str, Job]) -> dict[str, float]:
        """Return each job's median seconds over `repeats` interleaved samples."""
        samples: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(self.repeats):
            for name, job in jobs.items():
                time.sleep(IDLE_SECONDS)
                durations = [self.measure_seconds(job)]
                while sum(durations) < MIN_SAMPLE_SECONDS:
                    durations.append(self.measure_seconds(job))
                samples[name].append(statistics.median(durations))
        return {name: statistics.median(values) for name, values in samples.items()}

    def compare_jobs(
        self,
        title: str,
        job: Job,
        cpu_peers: dict[str, Job] | None = None,
        device_peers: dict[str, Job] | None = None,
        show_all_peers: bool = False,
    ) -> float:
        """Print one table row, and return the median seconds of `job`.

        Args:
            job: The torchface implementation. Measuring its memory is also its warm-up.
            cpu_peers: Peers that compute on the CPU, whatever `device` is. `--no-peers` skips them.
            device_peers: Peers in torch on `device`. On a GPU they get a warm-up too.
            show_all_peers: List the ratio to each peer, and not only to the fastest.
        """
        peak_bytes, peers = self.measure_peak_bytes(job), dict(device_peers or {})
        if self.device.type == "cuda":
            for peer in peers.values():
                self.measure_seconds(peer)
        if self.runs_cpu_peers:
            peers |= cpu_peers or {}
        medians = self.measure_medians({"torchface": job, **peers})
        seconds = medians.pop("torchface")
        names = list(medians) if show_all_peers else sorted(medians, key=medians.__getitem__)[:1]
        cells = [
            title,
            format_duration(seconds),
            "; ".join(names),
            "; ".join(format_duration(medians[name]) for name in names),
            "; ".join(f"{medians[name] / seconds:.1f}×" for name in names),
            f"{peak_bytes / 1e9:.2f}",
        ]
        print(f"| {' | '.join(cell or '–' for cell in cells)} |", flush=True)
        return seconds

    def print_note(self, text: str) -> None:
        print(f"| *{text}* | | | | | |", flush=True)


Case = Callable[[Benchmark], None]
CASES: dict[str, Case] = {}


def register_case(function: Case) -> Case:
    """Make `benchmark_NAME` available as `run.py NAME`."""
    CASES[function.__name__.removeprefix("benchmark_")] = function
    return function


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
