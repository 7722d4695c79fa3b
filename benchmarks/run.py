"""Time torchface and its fastest peers, and print a Markdown table."""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="NAME",
        help="runs benchmark_NAME of jobs.py, modules.py or variants.py; the default is all",
    )
    parser.add_argument("--data", type=Path, help="a paper-size manifest, or faces are generated")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--no-peers",
        action="store_true",
        help="skip the peers that compute on the CPU; those in torch on --device still run",
    )
    parser.add_argument("--no-header", action="store_true", help=argparse.SUPPRESS)
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(arguments)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # these would slow the peers down
        os.environ.pop(name, None)

    import psutil
    import torch

    baseline_bytes = psutil.Process().memory_info().rss
    import jobs  # noqa: F401
    import modules  # noqa: F401
    import variants  # noqa: F401
    from timing import CASES, Benchmark

    from torchface.backend.devices import choose_device
    from torchface.backend.memory import tune_allocator

    device, names = choose_device(options.device), options.cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; expected one of {', '.join(CASES)}")
    if not options.no_header:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
        print("| job | torchface | fastest peer | its time | ratio | peak GB |")
        print("| --- | --- | --- | --- | --- | --- |", flush=True)
    if len(names) == 1:
        tune_allocator()  # as the commands do
        torch.manual_seed(0)
        runs_cpu_peers = not options.no_peers
        benchmark = Benchmark(device, options.data, options.repeats, baseline_bytes, runs_cpu_peers)
        CASES[names[0]](benchmark)
        return
    flags = [f"--device={device}", f"--repeats={options.repeats}", "--no-header"]
    if options.data:
        flags.append(f"--data={options.data}")
    if options.no_peers:
        flags.append("--no-peers")
    for name in names:  # one process per case, so that peak memory is measured independently
        subprocess.run([sys.executable, __file__, name, *flags], check=True)


if __name__ == "__main__":
    main()
