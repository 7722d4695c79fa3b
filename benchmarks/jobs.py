"""The cases that time complete studies, loading, the Verifier and the commands."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from inputs import PAPER_SUBJECT_COUNT, generate_faces, get_paper_manifest, load_paper_faces
from timing import Benchmark, register_case

import torchface as tf
from torchface.config import Data, ImageSizeConfig, Preparation, VerificationConfig
from torchface.data import Faces, read_manifest
from torchface.data.loading import prepare_faces
from torchface.experiment.loading import load_config_faces
from torchface.pipeline import ProjectionCache
from torchface.studies import StudyResult, study_image_size, study_verification

COMPONENT_COUNTS = list(range(10, 201, 10))
SVM_COSTS = (0.1, 0.3, 1, 3, 10, 30, 100, 300)


def make_study_job(faces: Faces, device: torch.device, **keys: Any) -> Callable[[], StudyResult]:
    return partial(study_verification, faces, VerificationConfig(**keys), device)


def run_python(arguments: list[str], directory: Path | str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=directory, check=True, capture_output=True)


@register_case
def benchmark_paper(benchmark: Benchmark) -> None:
    """The paper-size job, from prepared faces to error rates with their intervals."""
    faces, device = load_paper_faces(benchmark.manifest), benchmark.device
    run_peer = partial(peers.evaluate_pgpca, faces.images[:, 0].numpy(), faces.table)
    max_count, durations = COMPONENT_COUNTS[-1], []
    for title, counts in (
        ("paper-size job", COMPONENT_COUNTS),
        (f"{max_count} components only", [max_count]),
    ):
        cpu_peers = {"SciPy, libsvm": partial(run_peer, counts)}
        if device.type == "cuda":  # a CPU peer too, since libsvm takes most of its time
            cpu_peers["plain torch, libsvm"] = partial(run_peer, counts, device)
        job = make_study_job(faces, device, methods=["pgpca"], components=counts, wavelets=False)
        durations.append(benchmark.compare_jobs(title, job, cpu_peers))
    if benchmark.runs_cpu_peers:
        peer_eers, results = run_peer([max_count]), job().tables["results"]
        difference = max(abs(row.eer - peer_eers[row.test][0]) for row in results.itertuples())
        benchmark.print_note(
            f"at {max_count} components the EERs differ by at most "
            f"{100 * difference:.2f} percentage points"
        )
    seconds = benchmark.compare_jobs("four methods and 40 wavelets", make_study_job(faces, device))
    benchmark.print_note(f"that is {seconds / durations[0]:.2f}× the paper-size job")


@register_case
def benchmark_sweep(benchmark: Benchmark) -> None:
    """Eight values of C, as the points of one sweep and as separate runs."""
    faces = load_paper_faces(benchmark.manifest)

    def run_points(counts: list[int], use_cache: bool) -> None:
        cache = ProjectionCache() if use_cache else None
        for cost in SVM_COSTS:
            config = VerificationConfig(
                methods=["pgpca"], components=counts, classifier={"C": cost}, wavelets=False
            )
            study_verification(faces, config, benchmark.device, cache=cache)

    benchmark.repeats = 1
    for title, counts in (
        (f"{len(COMPONENT_COUNTS)} component counts", COMPONENT_COUNTS),
        (f"{COMPONENT_COUNTS[-1]} components", COMPONENT_COUNTS[-1:]),
    ):
        benchmark.compare_jobs(
            f"a sweep of {len(SVM_COSTS)} values of C, pgpca at {title}",
            partial(run_points, counts, use_cache=True),
            device_peers={f"{len(SVM_COSTS)} runs": partial(run_points, counts, use_cache=False)},
        )


@register_case
def benchmark_training(benchmark: Benchmark) -> None:
    """The `train` command, including its start-up."""
    manifest = get_paper_manifest(benchmark.manifest).resolve()

    def train_model() -> None:
        with tempfile.TemporaryDirectory() as directory:
            keys = f"data.path={manifest}", f"device={benchmark.device}", f"output={directory}/run"
            run_python(["train.py", "train", *keys], Path(__file__).parents[1])

    benchmark.measures_subprocesses, benchmark.repeats = True, 1
    benchmark.compare_jobs("train, with calibration", train_model)


@register_case
def benchmark_sizes(benchmark: Benchmark) -> None:
    """The paper's three measures and their shuffled controls, with and without the Weber filter."""
    config = ImageSizeConfig(
        order="paper",
        measures=["fld", "nda", "mi"],
        draws=1,
        half=False,
        sigma_factors=[],
        fixed_sigma_sizes=[],
        bands={"cycles": []},
    )
    faces = load_config_faces(config, benchmark.device)
    images, labels = faces.images[:, 0].numpy(), np.unique(faces.labels, return_inverse=True)[1]
    benchmark.compare_jobs(
        f"image-size study, sides {min(config.sizes)} to {max(config.sizes)}",
        partial(study_image_size, faces, config, benchmark.device),
        {"NumPy, SciPy": partial(peers.study_image_size, images, labels, config.sizes)},
    )
    benchmark.compare_jobs(
        "the same with every control",
        partial(study_image_size, faces, ImageSizeConfig(), benchmark.device),
    )


@register_case
def benchmark_loading(benchmark: Benchmark) -> None:
    manifest = get_paper_manifest(benchmark.manifest)
    benchmark.compare_jobs(
        f"load and prepare {len(read_manifest(Data(path=manifest)).table):,} images",
        partial(tf.load_faces, manifest, device=benchmark.device),
        {"OpenCV": partial(peers.load_with_landmarks, manifest)},
    )


@register_case
def benchmark_detection(benchmark: Benchmark) -> None:
    """Loading with detection. The peer makes one pass, and does not refine or verify landmarks."""
    from kornia.contrib import FaceDetector

    manifest, device = get_paper_manifest(benchmark.manifest), benchmark.device
    data, preparation = Data(path=manifest), Preparation(landmarks="detect")
    detector = FaceDetector(confidence_threshold=0.9).eval().to(device)
    benchmark.compare_jobs(
        f"load {len(read_manifest(data).table):,} images with detection",
        lambda: prepare_faces(read_manifest(data), preparation, device),
        device_peers={
            f"kornia and OpenCV, batch size {batch_size}": partial(
                peers.load_with_detection, manifest, detector, device, batch_size
            )
            for batch_size in (1, 64 if device.type == "cuda" else 8)
        },
    )


@register_case
def benchmark_verifier(benchmark: Benchmark) -> None:
    faces = load_paper_faces(benchmark.manifest)
    gallery, images = faces.where(condition="gallery"), faces.images.to(benchmark.device)
    for method in ("pgpca", "robust"):
        model = tf.Verifier(method).to(benchmark.device)
        title = f"Verifier({method!r}).fit, {len(gallery):,} faces"
        benchmark.compare_jobs(title, partial(model.fit, gallery))
        benchmark.compare_jobs(f"score, {len(images):,} faces", partial(model.score, images))
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory) / "model")
        model = tf.Verifier.load(Path(directory) / "model", benchmark.device)
    peer = partial(peers.apply_opencv_bank, images[:1, 0].numpy(force=True))
    benchmark.compare_jobs(
        "score, one face", partial(model.score, images[:1]), {"OpenCV's 40 filters": peer}
    )


@register_case
def benchmark_commands(benchmark: Benchmark) -> None:
    """Imports and commands, including their start-up."""
    data = f"data.path={get_paper_manifest(benchmark.manifest).resolve()}"
    torchface, device = ["-m", "torchface"], f"device={benchmark.device}"
    commands = {
        "import torch": ["-c", "import torch"],
        "import torch, and torchface's modules": [
            "-c",
            "import torch; from torchface import GaborBank, PCA",
        ],
        "torchface --help": [*torchface, "--help"],
        "evaluate quickstart": [*torchface, "evaluate", "quickstart", device],
        "evaluate verification, paper size": [*torchface, "evaluate", "verification", data, device],
        "train on the sample set": [*torchface, "train", "train", device],
    }
    benchmark.measures_subprocesses = True
    with tempfile.TemporaryDirectory() as directory:
        for title, arguments in commands.items():
            benchmark.compare_jobs(title, partial(run_python, arguments, directory))


@register_case
def benchmark_scale(benchmark: Benchmark) -> None:
    """Ten times the paper's gallery, and ten times its probes."""
    benchmark.repeats = 1
    subject_count, component_count = 10 * PAPER_SUBJECT_COUNT, COMPONENT_COUNTS[-1]
    faces = generate_faces(subject_count, images_per_subject=5)
    benchmark.compare_jobs(
        f"{subject_count:,} subjects, pgpca at {component_count} components",
        make_study_job(faces, benchmark.device, methods=["pgpca"], components=[component_count]),
    )
    model = tf.Verifier("pgpca").to(benchmark.device)
    model.fit(generate_faces(PAPER_SUBJECT_COUNT, images_per_subject=4))
    probes = faces.images[: 11 * PAPER_SUBJECT_COUNT]
    base_seconds, scaled_seconds = (
        benchmark.compare_jobs(f"score, {len(images):,} probes", partial(model.score, images))
        for images in (probes, probes.repeat(10, 1, 1, 1))
    )
    benchmark.print_note(f"ten times the probes take {scaled_seconds / base_seconds:.1f}× as long")
