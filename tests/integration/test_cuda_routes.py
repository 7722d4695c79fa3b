"""The commands on a mock of CUDA: the CPU's results, from few launches and waits."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from torchface import Verifier, load_faces
from torchface.commands.main import main


def run_on_fake_cuda(*arguments):
    command = [sys.executable, Path(__file__).parents[1] / "fake_cuda.py", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def run_on_both_devices(arguments, directory):
    counts = run_on_fake_cuda(*arguments, "device=cuda", f"output={directory / 'cuda'}")
    assert main([*arguments, "device=cpu", f"output={directory / 'cpu'}"]) == 0
    return counts, [directory / name for name in ("cuda", "cpu")]


# The counts hardly depend on the size of a job, so the limits are those of the paper-size jobs.
@pytest.mark.parametrize(
    ("arguments", "launches", "waits"),
    [
        (
            ["verification", "methods=[pgpca]", "wavelets=false", "size=48", "split.people=16"],
            10_000,
            200,
        ),
        (
            ["verification", "size=24", "split.people=9", "degradations=[blur,occlusion]"],
            25_000,
            900,
        ),
        (["image_size", "people=6", "images=6"], 40_000, 1500),
    ],
    ids=["pgpca", "every method", "image_size"],
)
def test_studies(arguments, launches, waits, tmp_path):
    counts, directories = run_on_both_devices(["evaluate", *arguments], tmp_path)
    tables = [pd.read_csv(directory / "results.csv") for directory in directories]
    pd.testing.assert_frame_equal(*tables, rtol=2e-2, atol=5e-3)
    assert counts["launches"] <= launches
    assert counts["waits"] <= waits


@pytest.mark.slow
def test_training_and_verifying_with_detection(weights, face_sets, tmp_path):
    arguments = [
        "train",
        "train",
        "size=32",
        "data.keep={subject: [s1,s2,s3,s4,s5,s6,s7,s8,s9,s10], condition: gallery}",
        "data.landmarks=detect",
        "components=40",
    ]
    paths = [
        directory / "model.safetensors" for directory in run_on_both_devices(arguments, tmp_path)[1]
    ]
    models, faces = [Verifier.load(path) for path in paths], load_faces(size=32).images
    torch.testing.assert_close(*(model.score(faces) for model in models), atol=0.05, rtol=0)
    name = models[0].people[0]
    image_path = face_sets / f"orl/{name}/1.pgm"
    assert run_on_fake_cuda("verify", paths[0], name, image_path, "--device=cuda")["waits"] < 150


def test_launches_and_waits_of_the_fitted_modules():
    code = """if True:
        import json, fake_cuda, torch, torchface as tf
        fake_cuda.install()
        x, labels = torch.randn(32, 25, 640).to("cuda"), (torch.arange(25) % 5).to("cuda")
        fake_cuda.counts.clear()
        tf.LinearSVM().fit(x, labels)
        fit_counts, x = dict(fake_cuda.counts), x[:2, :, :9]
        supervised = tf.FLD, tf.NDA, tf.KernelFisher, tf.PLDA, tf.LinearSVM
        modules = [tf.PCA(whiten=True).fit(x), tf.KernelPCA().fit(x)]
        modules += [module_class().fit(x, labels) for module_class in supervised]
        fake_cuda.counts.clear()
        for module in modules:
            module(x)
        print(json.dumps([fit_counts, fake_cuda.counts]))"""
    command, directory = [sys.executable, "-c", code], Path(__file__).parents[1]
    fit_counts, forward_counts = json.loads(subprocess.check_output(command, cwd=directory))
    assert fit_counts["launches"] <= 240
    assert fit_counts["waits"] <= 4
    assert forward_counts.keys() == {"launches"}
