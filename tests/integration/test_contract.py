"""Every public module behaves like those of `torch.nn`."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import torchface as tf

LABELS = torch.arange(12) % 3
EYES = torch.tensor([[3.2, 4.1], [8.3, 4.6]])
IMAGES, FEATURES = (2, 14, 11), (40,)
GREY = (1, 28, 22)  # at 14×11, a Verifier amplifies float32's rounding errors to 3e-4


class Case(NamedTuple):
    create: Any
    shape: tuple  # of one sample
    fit: Any = None
    exports: bool = False


def fit_supervised(module, x):
    return module.fit(x, LABELS)


CASES = {
    "GaborBank": Case(lambda: tf.GaborBank(2, 4), IMAGES, exports=True),
    "GaborBank learnable": Case(lambda: tf.GaborBank(1, 2, learnable=True), IMAGES, exports=True),
    "GaborBank complex": Case(
        lambda: tf.GaborBank(1, 3, stride=2, border="zeros", output="complex"), IMAGES, exports=True
    ),
    "AlignEyes": Case(lambda: tf.AlignEyes((9, 8)), IMAGES),
    "Equalize": Case(tf.Equalize, IMAGES, exports=True),
    "Resize": Case(lambda: tf.Resize((5, 7)), IMAGES),
    "BlackmanHarrisWindow": Case(tf.BlackmanHarrisWindow, IMAGES, exports=True),
    "WeberFilter": Case(tf.WeberFilter, IMAGES, exports=True),
    "BandPass": Case(lambda: tf.BandPass(3), IMAGES, exports=True),
    "TanTriggs": Case(tf.TanTriggs, IMAGES, exports=True),
    "LBPHistograms": Case(lambda: tf.LBPHistograms(cells=2), IMAGES),
    "KernelPCA": Case(lambda: tf.KernelPCA(4), FEATURES, lambda m, x: m.fit(x), exports=True),
    "KernelFisher": Case(tf.KernelFisher, FEATURES, fit_supervised, exports=True),
    "PLDA": Case(lambda: tf.PLDA(0.1), FEATURES, fit_supervised, exports=True),
    "PCA": Case(lambda: tf.PCA(4, whiten=True), FEATURES, lambda m, x: m.fit(x), exports=True),
    "LinearSVM": Case(tf.LinearSVM, FEATURES, fit_supervised, exports=True),
    "FLD": Case(lambda: tf.FLD(shrinkage=0.1), FEATURES, fit_supervised, exports=True),
    "NDA": Case(lambda: tf.NDA(3, shrinkage=0.1), FEATURES, fit_supervised, exports=True),
    "ScoreFusion": Case(lambda: tf.ScoreFusion(3, learnable=True), (3, 4, 5), exports=True),
    "Verifier": Case(lambda: tf.Verifier("dgpca", 5), GREY, fit_supervised),
}  # fmt: skip
every_module = pytest.mark.parametrize("name", CASES)


def build_module(name, device="cpu", dtype=torch.float32):
    case = CASES[name]
    x = torch.rand(12, *case.shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    module = case.create().to(device)
    return (case.fit(module, x.clone().requires_grad_()) if case.fit else module), x


def call_module(module, x):
    return module(x, EYES.expand(len(x), 2, 2)) if isinstance(module, tf.AlignEyes) else module(x)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_device=False)


@contextmanager
def use_reduced_precision_matmul():
    """TF32 on a GPU, and bfloat16 on a CPU that has it."""
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_every_public_module_is_covered():
    exported = {name: getattr(tf, name) for name in tf.__all__}
    modules = {
        name
        for name, value in exported.items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    assert modules == {name.split()[0] for name in CASES}


@every_module
def test_batches_layouts_and_dtypes(name, device):
    state = torch.get_rng_state(), torch.get_num_threads()
    (module, x), expected = build_module(name, device), call_module(*build_module(name))
    original, full_output = x.clone(), call_module(module, x)
    assert_close(full_output, expected)
    for count in (0, 1, 5):
        assert_close(call_module(module, x[:count]), full_output[:count])
        with torch.no_grad():
            assert_close(call_module(module, x[:count]), full_output[:count])
    assert_close(call_module(module, x.transpose(0, -1).contiguous().transpose(0, -1)), full_output)
    double = call_module(*build_module(name, device, torch.float64))
    assert double.real.dtype == torch.float64
    assert_close(double.to(full_output.dtype), full_output)
    assert_close(call_module(module.double(), x.double()), double)
    assert_close(call_module(module.cpu().float(), x.cpu()), full_output)
    assert torch.equal(x, original)
    assert torch.equal(state[0], torch.get_rng_state())
    assert state[1] == torch.get_num_threads()


@every_module
def test_autocast_and_reduced_precision_matmul_change_nothing(name, device):
    expected = call_module(*build_module(name, device))
    with torch.autocast(device):
        assert_close(call_module(*build_module(name, device)), expected, 1e-5)
        module, x = build_module(name, device)
        assert call_module(module, x.bfloat16()).isfinite().all()
    with use_reduced_precision_matmul():
        assert_close(call_module(*build_module(name, device)), expected, 2e-5)


@every_module
def test_copies_give_the_same_output(name, device):
    (module, x), stream = build_module(name, device), io.BytesIO()
    torch.save(module.state_dict(), stream)
    stream.seek(0)
    restored = CASES[name].create().to(device)
    restored.load_state_dict(torch.load(stream, weights_only=True))
    for other in (restored, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(call_module(other, x), call_module(module, x), 1e-6)
    assert "=" in repr(module)


@every_module
def test_gradients_are_finite_also_at_zero(name, device):
    module, x = build_module(name, device)
    x[0] = 0
    (gradient,) = torch.autograd.grad(
        call_module(module, x.requires_grad_()).real.square().sum(), x
    )
    assert gradient.isfinite().all()
    assert gradient.any() or name in ("Equalize", "LBPHistograms")


@every_module
def test_clear_errors(name):
    module, x = build_module(name)
    with pytest.raises(ValueError, match=r"expected .*shape"):
        call_module(module, x[..., 1:] if CASES[name].fit else x[0, 0])
    if CASES[name].fit:
        with pytest.raises(tf.NotFittedError, match="call fit"):
            CASES[name].create()(x)


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
@every_module
def test_compile_and_export(name, device):
    torch.compiler.reset()
    module, x = build_module(name, device)
    module, expected = copy.deepcopy(module), call_module(module, x)
    exports = CASES[name].exports
    assert_close(
        torch.compile(
            lambda x: call_module(module, x),
            backend="aot_eager",
            fullgraph=exports and name != "WeberFilter",
        )(x),
        expected,
    )
    if exports:
        program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
        assert_close(program.module()(x), expected)
        assert_close(program.module()(x[:5]), expected[:5])
    assert_close(call_module(module, x), expected)


@pytest.mark.parametrize(
    "measure", [tf.fisher_criterion, tf.nda_criterion, tf.quadratic_mutual_information]
)
def test_measures(measure, device):
    x = torch.rand(2, 3, 12, 6, device=device)
    full_output = measure(x, LABELS)
    assert (full_output.shape, full_output.dtype, full_output.device) == ((2, 3), x.dtype, x.device)
    assert measure(x[:0], LABELS).shape == (0, 3)
    assert_close(
        measure(x[1, 2].mT.contiguous().mT.double(), LABELS.tolist()).float(), full_output[1, 2]
    )
    with torch.autocast(device), use_reduced_precision_matmul():
        assert_close(measure(x, LABELS), full_output, 1e-6)
    with pytest.raises(ValueError, match="expected"):
        measure(x[0, 0, 0], LABELS)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_fitting_and_losses_inside_a_compiled_function():
    def compute_loss(x):
        reduced = tf.PCA(4).fit(x)(x)
        scores = tf.LinearSVM().fit(reduced, LABELS)(reduced)
        return tf.fisher_criterion(scores, LABELS) + tf.quadratic_mutual_information(x, LABELS)

    x = torch.rand(12, 6, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(compute_loss, backend="aot_eager")
    assert_close(*(torch.autograd.grad(function(x), x) for function in (compiled, compute_loss)))


@pytest.mark.parametrize("name", ["PCA", "LinearSVM", "FLD", "NDA"])
def test_fitting_an_empty_batch_of_problems(name):
    x = torch.rand(0, 12, 5)
    assert CASES[name].fit(CASES[name].create(), x)(x).shape[:2] == (0, 12)


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
def test_an_exported_pipeline_runs_without_torchface(tmp_path):
    images, bank = torch.rand(12, 1, 32, 32), nn.Sequential(tf.GaborBank(stride=4), nn.Flatten())
    pca = tf.PCA(8).fit(bank(images))
    model = nn.Sequential(bank, pca, tf.LinearSVM().fit(pca(bank(images)), LABELS))
    probes = torch.rand(5, 1, 32, 32)
    program = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((probes, model(probes)), tmp_path / "case.pt")
    code = """if True:
        import sys, torch
        sys.modules["torchface"] = None
        probes, expected = torch.load("case.pt")
        actual = torch.export.load("model.pt2").module()(probes)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 0


@pytest.mark.parametrize("name", ["AlignEyes", "Equalize", "BlackmanHarrisWindow", "BandPass"])
def test_large_batches_equal_single_images(name):
    module, x = CASES[name].create(), torch.rand(7, 2, 400, 500)
    landmarks = {"AlignEyes": 100 * EYES + 30 * torch.rand(7, 2, 2)}
    landmarks["BlackmanHarrisWindow"] = 300 * torch.rand(7, 2)
    arguments = [x, landmarks[name]] if name in landmarks else [x]
    single_outputs = [module(*(field[row, None] for field in arguments)) for row in range(7)]
    assert_close(module(*arguments), torch.cat(single_outputs), 1e-6)


IMAGE_MODULES = [name for name, case in CASES.items() if case.shape == IMAGES]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [name for name in IMAGE_MODULES if "complex" not in name])
def test_image_modules_work_in_a_half_precision_model(name, dtype, device):
    module, x = build_module(name, device)
    x = x.to(dtype).requires_grad_()
    expected = call_module(module, x.float())
    actual = call_module(module.to(dtype), x)
    assert actual.equal(expected.to(dtype))
    nn.Conv2d(actual.shape[1], 2, 1, device=device, dtype=dtype)(actual).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *module.parameters()))
    with torch.autocast(device):
        assert call_module(module, x).dtype == torch.float32


@pytest.mark.parametrize("integer", [np.int64, np.uint8, np.array])
@pytest.mark.parametrize(
    "create",
    [
        lambda n: tf.GaborBank(n(2), n(3), sigma=n(4), stride=n(2), learnable=True),
        lambda n: tf.AlignEyes(n(200)),
        lambda n: tf.AlignEyes((n(9), n(8)), np.array([[2, 3], [6, 3]])),
        lambda n: tf.Resize(n(200)),
        lambda n: tf.Resize(np.array([n(5), n(7)])),
        lambda n: tf.LBPHistograms(n(2), n(5)),
        lambda n: tf.BandPass(n(3), n(2)),
        lambda n: tf.TanTriggs(inner=n(1), outer=n(3), tau=n(200)),
        lambda n: tf.WeberFilter(n(3)),
    ],
)
def test_settings_may_be_numpy_integers(create, integer):
    x, module, expected = torch.rand(2, *IMAGES), create(integer), create(int)
    assert call_module(module, x).equal(call_module(expected, x))
    assert module.get_extra_state().equal(expected.get_extra_state())


@pytest.mark.parametrize("value", [0, -1, 2.5, "3"])
def test_invalid_counts_are_named(value):
    for argument, create in {
        "size": tf.Resize,
        "radius": tf.LBPHistograms,
        "scales": tf.GaborBank,
    }.items():
        with pytest.raises(ValueError, match=f"{argument} must be a positive integer"):
            create(value)


@pytest.mark.parametrize("value", [-1, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["Equalize", "TanTriggs", "WeberFilter"])
def test_invalid_pixels_raise_on_a_cpu_and_give_nan_on_a_gpu(name, value, device, monkeypatch):
    module, x = build_module(name, device)
    x[1, 1, 2, 2] = -0.25
    expected = module(x)
    x[0, 0, 3, 3] = value
    with pytest.raises(ValueError, match=r"expected .*pixels"):
        module(x.cpu())
    monkeypatch.setattr("torchface.image.checks.prefers_few_launches", lambda device: True)
    actual = module(x)
    assert actual[0, 0].isnan().all()
    assert_close(actual.flatten(0, 1)[1:], expected.flatten(0, 1)[1:])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_lbp_histograms_of_a_non_finite_pixel_are_nan(value, device):
    module, x = build_module("LBPHistograms", device)
    x[0, 0, 3, 3] = value
    assert module(x).isnan().sum() == 59 * 2 * 2


def test_launches_and_waits_of_image_modules_on_a_gpu():
    code = """if True:
        import json, fake_cuda, torch, torchface as tf
        fake_cuda.install()
        images, eyes = torch.rand(2, 1, 64, 64).to("cuda"), (20 * torch.rand(2, 2, 2)).to("cuda")
        for source in json.loads(input()):
            module = eval("tf." + source).to("cuda")
            for _ in range(2):
                fake_cuda.counts.clear()
                with torch.no_grad():
                    module(images, eyes) if "Align" in source else module(images)
            print(fake_cuda.counts["launches"], fake_cuda.counts["waits"])"""
    max_launches = {
        "GaborBank()": 15, "GaborBank(stride=4)": 15, "GaborBank(learnable=True)": 45,
        "Equalize()": 28, "TanTriggs()": 92, "LBPHistograms()": 59, "WeberFilter()": 250,
        "AlignEyes()": 100, "BlackmanHarrisWindow()": 50, "BandPass(4)": 40, "Resize(9)": 1,
    }  # fmt: skip
    lines = subprocess.check_output(
        [sys.executable, "-c", code],
        input=json.dumps(list(max_launches)),
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    ).splitlines()
    for (source, limit), line in zip(max_launches.items(), lines, strict=True):
        launch_count, wait_count = map(int, line.split())
        assert 0 < launch_count <= limit, source
        assert wait_count == 0, source


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", IMAGE_MODULES)
def test_a_cuda_graph_captures_image_modules(name):
    module, x = build_module(name, "cuda")
    arguments = [x, EYES.cuda().expand(len(x), 2, 2)] if name == "AlignEyes" else [x]
    with torch.no_grad():
        expected, images = module(*arguments), x.clone()
        x.zero_()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            actual = module(*arguments)
        x.copy_(images)
        graph.replay()
    assert_close(actual, expected)


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
@pytest.mark.parametrize("illumination", ["equalize", "weber"])
def test_a_verifier_exports_with_its_illumination_normalisation(illumination):
    x = torch.rand(12, 1, 6, 5)
    verifier = tf.Verifier("pca", 5, light=illumination).fit(x, LABELS).eval()
    program = torch.export.export(verifier, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_close(program.module()(x[:5]), verifier(x[:5]), 1e-3)
