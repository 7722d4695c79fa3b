"""The benchmark cases and their peers run, at reduced sizes and without timing."""

import importlib
from pathlib import Path

import pytest
import torch

from torchface import GaborBank

DIRECTORY = Path(__file__).parents[2] / "benchmarks"
REDUCED_SIZES = {
    "inputs.PAPER_SUBJECT_COUNT": 6,
    "peers.CORE_COUNT": 1,
    "modules.BANK_SHAPES": [(2, 16)],
    "modules.BACKWARD_SHAPES": [(1, 16)],
    "modules.BASELINE_SHAPES": [(2, 16)],
    "modules.IMAGE_SHAPES": [(2, 32)],
    "modules.WEBER_SHAPES": [(2, 12)],
    "modules.GRADIENT_SHAPES": [(2, 16, 2)],
    "modules.EPISODE_SHAPES": [(2, 3, 2, 8)],
    "modules.SVM_PROBLEMS": [(40, 5, 0.4)],
    "modules.DISCRIMINANT_SHAPES": [(60, 5)],
    "modules.MEASURE_SHAPES": [(60, 5)],
    "modules.SCORE_COUNTS": [1000],
    "modules.COMPONENT_COUNTS": (10, 5, 3),
    "variants.IMAGE_SHAPES": [(2, 32)],
    "variants.FEATURE_SHAPES": [(2, 24, 8)],
    "variants.KERNEL_COMPONENT_COUNT": 5,
    "variants.DISTANCE_SHAPE": (4, 3, 8),
    "variants.SCORE_SHAPE": (4, 5, 3),
}
# The other cases start subprocesses, need the detector's weights, or take seconds at any size.
QUICK_CASES = [
    *("loading", "bank", "gradients", "episodes", "images", "weber"),
    *("learning", "discriminants", "measures", "parts"),
]


@pytest.fixture
def benchmark(monkeypatch):
    """A `Benchmark` that runs each job once, and reports 1 s for it."""
    monkeypatch.syspath_prepend(DIRECTORY)
    for name, value in REDUCED_SIZES.items():
        monkeypatch.setattr(name, value)
    from timing import Benchmark

    def run_once(self, job):
        job()
        return 1

    monkeypatch.setattr("timing.IDLE_SECONDS", 0)
    monkeypatch.setattr(Benchmark, "measure_seconds", run_once)
    monkeypatch.setattr(Benchmark, "measure_peak_bytes", lambda self, job: 0)
    return Benchmark(torch.device("cpu"), manifest=None, repeats=1, baseline_bytes=0)


@pytest.mark.usefixtures("benchmark")
@pytest.mark.parametrize("name", ["inputs", "jobs", "modules", "peers", "run", "variants"])
def test_module_imports(name):
    assert Path(importlib.import_module(name).__file__).parent == DIRECTORY


@pytest.mark.parametrize("name", QUICK_CASES)
def test_case_prints_table_rows(name, benchmark, capsys):
    from timing import CASES

    CASES[name](benchmark)
    rows = capsys.readouterr().out.splitlines()
    assert {row.count("|") for row in rows} == {7}


def test_no_peers_skips_only_the_cpu_peers(benchmark, capsys):
    benchmark.runs_cpu_peers = False
    benchmark.compare_jobs("job", int, {"NumPy": pytest.fail}, {"plain torch": int})
    assert capsys.readouterr().out == "| job | 1 s | plain torch | 1 s | 1.0× | 0.00 |\n"


def test_bank_baselines_equal_gabor_bank_and_share_a_row(benchmark, capsys):
    from modules import compare_bank_baselines
    from torch_banks import FFTBank, SeparableBank

    images = torch.rand(1, 1, 64, 64)
    expected = GaborBank()(images)
    for baseline, tolerance in ((FFTBank, 1e-2), (SeparableBank, 1e-5)):
        assert (baseline(64)(images) - expected).norm() < tolerance * expected.norm()
    compare_bank_baselines(benchmark)
    assert capsys.readouterr().out.count("FFTBank; SeparableBank | 1 s; 1 s | 1.0×; 1.0×") == 3
