"""The cases that time one module or function."""

import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
import peers
import torch
from inputs import load_paper_faces
from timing import Benchmark, Job, register_case
from torch import Tensor, nn
from torch_banks import FFTBank, SeparableBank

import torchface as tf

# The problem sizes of the cases. Each comment names the fields of one entry.
BANK_SHAPES = (512, 32), (1, 128), (64, 128), (16, 250), (4, 512)  # batch size, side
CUDA_BANK_SHAPES = (512, 32), (1, 128), (2048, 128), (16, 250), (4, 512)
BACKWARD_SHAPES = (1, 128), (16, 128)
BASELINE_SHAPES = (1, 128), (32, 128), (512, 128)
IMAGE_SHAPES = (1, 256), (256, 256)
WEBER_SHAPES = (398, 22), (128, 64), (32, 128)
# batch size, side, stride
GRADIENT_SHAPES = (16, 128, 1), (64, 48, 1), (3, 250, 1), (32, 112, 4), (1, 128, 1)
# episodes, ways, shots, features
EPISODE_SHAPES = (32, 5, 5, 640), (8, 10, 3, 256), (16, 5, 1, 1600)
# samples, features, standard deviation of the class means
SVM_PROBLEMS = (5000, 50, 0.4), (5000, 200, 0.3), (5000, 200, 0.1)
DISCRIMINANT_SHAPES = (200, 20), (520, 4096), (8000, 200)  # samples, features
MEASURE_SHAPES = (520, 100), (520, 10_000), (8000, 50)
SCORE_COUNTS = 10**4, 10**7
# Of the gallery's PCA, of a small PCA, and of a PCA with gradients
COMPONENT_COUNTS = 200, 20, 60


def make_backward_job(function: Callable[..., Tensor], x: Tensor) -> Job:
    """Return a job that computes `function(x)`, and a gradient with respect to `x`."""
    x = x.clone().requires_grad_()
    return lambda: torch.autograd.grad(function(x).square().sum(), x)


def make_learning_job(module: nn.Module, x: Tensor) -> Job:
    """Return a job that computes `module(x)`, and a gradient with respect to its parameters."""
    return lambda: torch.autograd.grad(module(x).square().sum(), list(module.parameters()))


@register_case
def benchmark_bank(benchmark: Benchmark) -> None:
    bank, is_cuda = tf.GaborBank(), benchmark.device.type == "cuda"
    for batch_size, side in CUDA_BANK_SHAPES if is_cuda else BANK_SHAPES:
        images = torch.rand(batch_size, 1, side, side, device=benchmark.device)
        arrays = images[:, 0].numpy(force=True)
        title, job = f"GaborBank, {batch_size} of {side}²", partial(bank, images)
        if is_cuda:
            peer = partial(peers.apply_to_each, peers.apply_torch_bank, images.split(256))
            seconds = benchmark.compare_jobs(title, job, device_peers={"plain torch": peer})
        else:
            cpu_peers = {
                "SciPy": partial(peers.apply_scipy_bank, arrays),
                "OpenCV": partial(peers.apply_opencv_bank, arrays),
            }
            seconds = benchmark.compare_jobs(title, job, cpu_peers)
        note = f"{batch_size / seconds:,.0f} faces a second"
        if benchmark.runs_cpu_peers:
            subset = arrays[:512]
            exact_peer = partial(peers.apply_scipy_bank, subset, truncation=5)
            peer_seconds = min(benchmark.measure_seconds(exact_peer) for _ in range(3))
            ratio = (peer_seconds / len(subset)) / (seconds / batch_size)
            note += f"; {ratio:.1f}× SciPy at equal accuracy"
        benchmark.print_note(note)
    for batch_size, side in BACKWARD_SHAPES:
        images = torch.rand(batch_size, 1, side, side, device=benchmark.device)
        benchmark.compare_jobs(
            f"GaborBank and backward, {batch_size} of {side}²",
            make_backward_job(bank, images),
            device_peers={"plain torch": make_backward_job(peers.apply_torch_bank, images)},
        )
    if is_cuda:
        compare_bank_baselines(benchmark)


def compare_bank_baselines(benchmark: Benchmark) -> None:
    """Print the ratio to each bank of `torch_banks.py`, for three modes and each batch size."""

    def make_job(bank: nn.Module, images: Tensor, mode: str) -> Job:
        bank.to(images.device)
        if mode == "forward":
            return partial(bank, images)
        # The loss is a plain sum, which adds the least time to both sides of a ratio.
        if mode == "learnable":
            return lambda: torch.autograd.grad(bank(images).sum(), list(bank.parameters()))
        images = images.clone().requires_grad_()
        return lambda: torch.autograd.grad(bank(images).sum(), images)

    for batch_size, side in BASELINE_SHAPES:
        images = torch.rand(batch_size, 1, side, side, device=benchmark.device)
        for mode in ("forward", "with backward", "learnable"):
            learnable = mode == "learnable"
            benchmark.compare_jobs(
                f"GaborBank, {mode}, {batch_size} of {side}²",
                make_job(tf.GaborBank(learnable=learnable), images, mode),
                device_peers={
                    baseline.__name__: make_job(baseline(side, learnable), images, mode)
                    for baseline in (FFTBank, SeparableBank)
                },
                show_all_peers=True,
            )


@register_case
def benchmark_gradients(benchmark: Benchmark) -> None:
    """The gradients of a fixed bank's input, and of a learnable bank's parameters."""
    for batch_size, side, stride in GRADIENT_SHAPES:
        images = torch.rand(batch_size, 1, side, side, device=benchmark.device)
        title = f"bank and backward, {batch_size} of {side}², stride {stride}"
        fixed = tf.GaborBank(stride=stride).to(benchmark.device)
        learnable = tf.GaborBank(stride=stride, learnable=True).to(benchmark.device)
        benchmark.compare_jobs(f"fixed {title}", make_backward_job(fixed, images))
        benchmark.compare_jobs(f"learnable {title}", make_learning_job(learnable, images))


@register_case
def benchmark_episodes(benchmark: Benchmark) -> None:
    """qpth is a peer if it is installed. `pip install --no-deps qpth` does not change NumPy."""
    cost = 0.1

    def score_batch(support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        return tf.LinearSVM(cost).fit(support, labels)(queries)

    def score_in_loop(*episodes: Tensor) -> Tensor:
        return torch.stack([score_batch(*episode) for episode in zip(*episodes, strict=True)])

    def compute_gradients(
        score_queries: Callable[..., Tensor], support: Tensor, labels: Tensor, queries: Tensor
    ) -> None:
        loss = score_queries(support, labels, queries).square().sum()
        torch.autograd.grad(loss, [support, queries])

    solvers = {"a loop over the episodes": score_in_loop}
    if importlib.util.find_spec("qpth"):
        solvers["qpth"] = partial(peers.score_with_qpth, C=cost)
    for episode_count, ways, shots, feature_count in EPISODE_SHAPES:
        labels = torch.rand(episode_count, ways * shots).argsort(1) % ways
        centres = 0.5 * torch.randn(episode_count, ways, feature_count)
        support, queries = (
            (means + torch.randn_like(means)).to(benchmark.device).requires_grad_()
            for means in (centres.take_along_dim(labels[..., None], 1), centres.repeat(1, 15, 1))
        )
        episodes = support, labels, queries
        for name, solver in solvers.items():
            benchmark.compare_jobs(
                f"{episode_count} episodes of {ways} × {shots} in {feature_count}-D, with backward",
                partial(compute_gradients, score_batch, *episodes),
                device_peers={name: partial(compute_gradients, solver, *episodes)},
            )
            error = (solver(*episodes) - score_batch(*episodes)).abs().max()
            benchmark.print_note(f"the scores differ by {error:.0e}")


@register_case
def benchmark_images(benchmark: Benchmark) -> None:
    for batch_size, side in IMAGE_SHAPES:
        images = torch.rand(batch_size, 1, side, side, device=benchmark.device)
        eyes = torch.tensor([[88.0, 100], [168, 104]], device=benchmark.device)
        arrays, coordinates = images[:, 0].numpy(force=True), eyes.flatten().tolist()
        levels = (255 * arrays).astype(np.uint8)
        modules = {
            "AlignEyes": partial(tf.AlignEyes(), eyes=eyes.expand(batch_size, 2, 2)),
            "Equalize": tf.Equalize(straight_through=True),
            "Resize": tf.Resize(22),
            "BlackmanHarrisWindow": tf.BlackmanHarrisWindow(),
            "BandPass": tf.BandPass(8),
        }
        cpu_peers = {
            "AlignEyes": {
                "OpenCV": partial(peers.apply_to_each, peers.align_image, arrays, *coordinates)
            },
            "Equalize": {"OpenCV": partial(peers.apply_to_each, peers.equalize_image, levels)},
            "Resize": {"OpenCV": partial(peers.apply_to_each, peers.resize_image, arrays, 22)},
            "BlackmanHarrisWindow": {"NumPy": partial(peers.apply_window, arrays)},
            "BandPass": {"SciPy": partial(peers.apply_band_pass, arrays, 8)},
        }
        for name, module in modules.items():
            title = f"{name}, {batch_size} of {side}²"
            benchmark.compare_jobs(title, partial(module, images), cpu_peers[name])
            if batch_size > 1:
                benchmark.compare_jobs("the same with backward", make_backward_job(module, images))


@register_case
def benchmark_weber(benchmark: Benchmark) -> None:
    faces, module = tf.load_faces(equalize=False).images.to(benchmark.device), tf.WeberFilter()
    for batch_size, side in WEBER_SHAPES:
        images = tf.Resize(side)(faces[:batch_size])
        benchmark.compare_jobs(
            f"WeberFilter, {batch_size} of {side}²",
            partial(module, images),
            {"spsolve": partial(peers.apply_weber_filter, images[:, 0].numpy(force=True))},
        )
    benchmark.compare_jobs("the same with backward", make_backward_job(module, images))


@register_case
def benchmark_learning(benchmark: Benchmark) -> None:
    """`PCA` and `LinearSVM`, on the gallery's Gabor magnitudes and on Gaussian classes."""

    def project_features(features: Tensor, count: int) -> Tensor:
        return tf.PCA(count).fit(features)(features)

    large_count, small_count, backward_count = COMPONENT_COUNTS
    gallery = load_paper_faces(benchmark.manifest).where(condition="gallery")
    magnitudes = tf.GaborBank()(gallery.images.to(benchmark.device)).flatten(2).transpose(0, 1)
    for features, count in (
        (magnitudes[:8].contiguous(), large_count),
        (magnitudes[:1, :60, ::16].contiguous(), small_count),
    ):
        arrays = torch.cat([features, features], 1).numpy(force=True)  # to fit, and to project

        def run_peer(arrays: np.ndarray = arrays, count: int = count) -> list[np.ndarray]:
            return [peers.project_by_gram_pca(x.copy(), len(x) // 2, count) for x in arrays]

        benchmark.compare_jobs(
            f"PCA, fit and project {tuple(features.shape)}",
            partial(project_features, features, count),
            {"NumPy": run_peer},
        )
    embeddings = project_features(magnitudes, large_count)
    del magnitudes
    subjects = torch.tensor(np.unique(gallery.labels, return_inverse=True)[1])
    compare_svm_fits(benchmark, embeddings, subjects)

    scaled = embeddings[:8] / embeddings[:8].std() / large_count**0.5
    benchmark.compare_jobs(
        "LinearSVM and backward, 8 channels",
        make_backward_job(lambda x: tf.LinearSVM().fit(x, subjects)(x), scaled),
    )
    peer = partial(peers.project_by_torch_svd, count=backward_count)
    benchmark.compare_jobs(
        "PCA and backward, 8 channels",
        make_backward_job(partial(project_features, count=backward_count), scaled),
        device_peers={"plain torch": make_backward_job(peer, scaled)},
    )


def compare_svm_fits(benchmark: Benchmark, embeddings: Tensor, subjects: Tensor) -> None:
    problems = {
        f"40 channels of {len(subjects.unique())} subjects": (embeddings, subjects),
        "5 classes of 4": (embeddings[:1, subjects < 5, :19], subjects[subjects < 5]),
    }
    for sample_count, feature_count, separation in SVM_PROBLEMS:
        labels = torch.arange(sample_count) % 10
        means = separation * torch.randn(10, feature_count)
        samples = means[labels] + torch.randn(sample_count, feature_count)
        title = f"10 classes of {sample_count // 10} in {feature_count}-D, separation {separation}"
        problems[title] = samples[None].to(benchmark.device), labels
    for title, (samples, labels) in problems.items():
        samples = samples / samples.square().sum(-1).mean(-1).sqrt()[:, None, None]
        arrays = samples.double().numpy(force=True)
        thread_count = peers.CORE_COUNT if samples.shape[1] > 100 else 1
        peer = partial(peers.apply_to_each, peers.fit_libsvm, arrays, labels.numpy(), thread_count)
        job = partial(tf.LinearSVM().fit, samples, labels)
        benchmark.compare_jobs(f"LinearSVM, {title}", job, {"libsvm": peer})


@register_case
def benchmark_discriminants(benchmark: Benchmark) -> None:
    for sample_count, feature_count in DISCRIMINANT_SHAPES:
        samples = torch.randn(sample_count, feature_count, device=benchmark.device)
        labels, shape = torch.arange(sample_count) % 20, f"{sample_count}×{feature_count}"
        peer = partial(peers.fit_discriminant, samples.double().numpy(force=True), labels.numpy())
        fld, nda = (partial(module.fit, samples, labels) for module in (tf.FLD(), tf.NDA()))
        benchmark.compare_jobs(f"FLD, {shape}", fld, {"scikit-learn": peer})
        benchmark.compare_jobs(f"NDA, {shape}", nda)
    job = make_backward_job(lambda x: tf.FLD().fit(x, labels)(x), samples)
    benchmark.compare_jobs(f"FLD and backward, {shape}", job)


@register_case
def benchmark_measures(benchmark: Benchmark) -> None:
    measure_peers = {
        tf.fisher_criterion: partial(peers.compute_criterion, name="fld"),
        tf.nda_criterion: partial(peers.compute_criterion, name="nda"),
        tf.quadratic_mutual_information: peers.compute_mutual_information,
    }
    for sample_count, feature_count in MEASURE_SHAPES:
        samples = torch.randn(sample_count, feature_count, dtype=torch.float64)
        labels, shape = torch.arange(sample_count) % 20, f"{sample_count}×{feature_count}"
        array, samples = samples.numpy(), samples.to(benchmark.device)
        for measure, peer in measure_peers.items():
            benchmark.compare_jobs(
                f"{measure.__name__}, {shape}",
                partial(measure, samples, labels),
                {"NumPy": partial(peer, array, labels.numpy())},
            )
    for measure in measure_peers:
        job = make_backward_job(partial(measure, labels=labels), samples)
        benchmark.compare_jobs(f"{measure.__name__} and backward, {shape}", job)
    for score_count in SCORE_COUNTS:
        is_mated = np.arange(score_count) % 100 == 0
        scores = np.random.default_rng(0).normal(size=score_count) + 3 * is_mated
        mated, non_mated = (
            torch.tensor(scores[mask], device=benchmark.device) for mask in (is_mated, ~is_mated)
        )
        benchmark.compare_jobs(
            f"equal_error_rate, {score_count:,} scores",
            partial(tf.equal_error_rate, mated, non_mated),
            {"scikit-learn": partial(peers.compute_eer, is_mated, scores)},
        )
