"""The device-specific code, and that no other package contains any."""

import re
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from peak import PeakMemoryTracker
from PIL import Image
from support import generate_tensors, gradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import torchface as tf
from torchface.backend import devices, distributed, linalg, tracing
from torchface.backend.threads import get_worker_count
from torchface.image.gabor import bank
from torchface.image.weber import filter_weber_batches, weber_filter
from torchface.learn.svm import fit_nested_svms, interior, module, solver

SOURCE = Path(tf.__file__).parent


class OperationRecorder(TorchDispatchMode):
    """Records each operation's name with its tensors."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations.append(
            (function.overloadpacket.__name__, [a for a in args if torch.is_tensor(a)])
        )
        return function(*args, **kwargs or {})


def record_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(a), function(*a, **k))[1])
    return calls


def test_only_the_backend_branches_on_the_device_or_uses_private_torch():
    pattern = r"\.is_(cpu|cuda)\b|device\.type|torch\.(cuda|ops|backends)\b|torch[\w.]*\._[a-zA-Z]"
    files = [path for path in SOURCE.rglob("*.py") if path.parent.name != "backend"]
    assert len(files) > 100
    assert not [path.name for path in files if re.search(pattern, path.read_text("utf-8"))]


def test_private_calls_have_public_fallbacks(monkeypatch):
    images, labels = generate_tensors(side=64)
    expected = tf.Verifier("pgpca").fit(images, labels).score(images)
    monkeypatch.setattr(linalg, "_has_onednn", lambda: False)
    torch.testing.assert_close(tf.Verifier("pgpca").fit(images, labels).score(images), expected)
    monkeypatch.delattr(torch.autograd.forward_ad, "_current_level")
    assert tracing.is_traced()
    actual = tf.Verifier("pgpca").fit(images, labels).score(images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_importing_changes_nothing_in_the_process():
    code = """if True:
        import os, tracemalloc, numpy, pandas, torch
        state = lambda: (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist())
        before = state()
        tracemalloc.start()
        import torchface.verifier
        assert tracemalloc.get_traced_memory()[1] < 2**25 - 2**16  # no block that moves malloc
        assert before == state()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_worker_threads_give_the_results_of_one(monkeypatch):
    images, labels = generate_tensors(subject_count=20, images_per_subject=8, side=96)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = tf.Verifier("pgpca", 30).fit(images, labels).score(images)
    threads, search = set(), solver.search_active_sets
    monkeypatch.setattr(
        solver, "search_active_sets", lambda *a: (threads.add(threading.get_ident()), search(*a))[1]
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert get_worker_count() == 2
    actual = tf.Verifier("pgpca", 30).fit(images, labels).score(images)
    assert len(threads) == 2
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [8, 11])
def test_split_products_reach_float32_from_reduced_precision(bits, monkeypatch):
    def multiply_truncated(a, b):  # as the hardware reads its operands
        a, b = ((x.view(torch.int32) & -(1 << 24 - bits)).view(torch.float32) for x in (a, b))
        return torch.matmul(a, b)

    a, b = torch.randn(3, 20, 5000), torch.randn(3, 5000, 30)
    exact = a.double() @ b.double()
    assert (multiply_truncated(a, b) - exact).norm() > 1e-4 * exact.norm()
    monkeypatch.setattr(linalg, "get_matmul_bits", lambda device: bits)
    monkeypatch.setattr(torch.Tensor, "__matmul__", multiply_truncated)
    with OperationRecorder() as calls:
        actual = linalg.matmul(a, b)
    assert (actual - exact).norm() < 1e-6 * exact.norm()
    assert not [x for _, operands in calls.operations for x in operands if x.dtype == torch.float64]


@pytest.mark.parametrize("shapes", [((4, 3), (3, 2)), ((2, 4, 3), (3, 1)), ((4, 1), (2, 1, 5))])
def test_gradcheck_of_products(shapes, device):
    inputs = tuple(torch.randn(shape, dtype=torch.float64) for shape in shapes)
    assert gradcheck(linalg.matmul, inputs, device)
    assert gradcheck(linalg.matmul, inputs, device, second_order=True)
    assert gradcheck(lambda a, b: linalg.matmul(b.mT, a.mT), inputs, device)
    for twice in (False, True):
        assert gradcheck(lambda a: linalg.compute_gram(a.mT), inputs[0], device, second_order=twice)


def test_no_backward_pass_has_a_batched_product_of_inner_size_one():
    """torch 2.14 sends those to Triton on a GPU, which needs a C compiler."""
    x, labels = torch.randn(3, 12, 5, requires_grad=True), torch.arange(12) % 2
    with OperationRecorder() as calls:
        coefficients = tf.PCA(1).fit(x)(x)
        loss = tf.LinearSVM().fit(x, labels)(x).sum() + tf.FLD().fit(x, labels)(x).sum()
        for measure in (tf.fisher_criterion, tf.nda_criterion, tf.quadratic_mutual_information):
            loss = loss + measure(x, labels).sum()
        (loss + tf.LinearSVM().fit(coefficients, labels)(coefficients).sum()).backward()
    sizes = [operands[0].shape[-1] for name, operands in calls.operations if name == "bmm"]
    assert min(sizes) > 1


def test_blocks_of_the_mutual_information_shrink_with_the_number_of_sigmas():
    x, labels = torch.randn(1500, 4), torch.arange(1500) % 5
    with PeakMemoryTracker() as peak:
        tf.quadratic_mutual_information(x, labels, torch.linspace(1, 2, 60))
    assert peak.bytes < 2**25


def test_every_code_path_of_the_bank_runs_and_they_agree(monkeypatch):
    images = torch.rand(2, 1, 100, 90)
    builders = [
        record_calls(monkeypatch, bank, f"build_{name}_filters") for name in ("fixed", "parametric")
    ]
    fixed = tf.GaborBank()
    outputs = [
        fixed(images),
        fixed(images.clone().requires_grad_()),
        tf.GaborBank(output="complex")(images).abs(),
        tf.GaborBank(learnable=True)(images),
        tf.GaborBank(output="complex", learnable=True)(images).abs(),
    ]
    fixed(images)
    assert [len(calls) for calls in builders] == [10, 10]  # each scale, with and without phases
    for actual in outputs[1:]:
        torch.testing.assert_close(actual, outputs[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_both_schedules_of_a_sweep_run_and_agree(loss, monkeypatch):
    faces = tf.load_faces(size=32).select(range(160))
    x = tf.PCA(60).fit(pixels := faces.images.flatten(1).double())(pixels)[None]
    member, scores = torch.tensor(np.unique(faces.labels)[:, None] == np.array(faces.labels)), []
    for stacked in (False, True):
        for source in (module, interior):
            monkeypatch.setattr(source, "prefers_few_launches", lambda device, s=stacked: s)
        splitting_calls, interior_calls = (
            record_calls(monkeypatch, solver, "_run_splitting"),
            record_calls(monkeypatch, interior, "_follow_central_path"),
        )
        hyperplanes = fit_nested_svms(x, member, [2, 5, 20, 60], 10.0, loss, None, torch.float64)
        assert max(len(arguments[2]) for arguments in splitting_calls) == (3 if stacked else 1)
        assert interior_calls or loss == "squared_hinge"
        scores.append([x[..., : w.shape[2]] @ w.mT + b[:, None] for w, b in hyperplanes])
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


def test_images_on_one_canvas_are_filtered_as_if_separately(device):
    batches = [
        torch.rand(3, 1, *size, device=device).double()
        for size in ((9, 9), (4, 7), (12, 5), (2, 2))
    ]
    for actual, images in zip(filter_weber_batches(batches), batches, strict=True):
        torch.testing.assert_close(actual, weber_filter(images), atol=1e-7, rtol=0)


def test_a_steep_reduction_equals_pillows(device):
    image = torch.rand(700, 33)
    expected = Image.fromarray(image.numpy()).resize((40, 5), Image.Resampling.BILINEAR)
    with OperationRecorder() as calls:
        actual = tf.Resize((5, 40))(image[None, None].to(device))
    np.testing.assert_allclose(actual[0, 0].cpu(), np.asarray(expected), atol=1e-5)
    assert not [name for name, _ in calls.operations if "upsample" in name]


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [([(6, 1)], "cpu"), ([(6, 1), (8, 6)], "cuda:1"), ([(12, 0)], "cuda:0")],
)
def test_auto_takes_only_a_gpu_that_torch_has_kernels_for(capabilities, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "gpu")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90", "compute_90"])
    assert str(devices.choose_device("auto")) == expected
    if expected == "cpu":
        with pytest.raises(tf.InputError, match="no kernels"):
            devices.choose_device("cuda")


def test_ranks_never_share_a_named_gpu_nor_wait_after_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with (
        pytest.raises(tf.InputError, match="every process the same GPU"),
        distributed.init_distributed("cuda:1"),
    ):
        pass
    for name in ("init_process_group", "get_rank", "get_world_size"):
        monkeypatch.setattr(torch.distributed, name, lambda *args, **kwargs: 0)
    waits = record_calls(monkeypatch, torch.distributed, "destroy_process_group")
    with pytest.raises(MemoryError), distributed.init_distributed("cpu"):
        raise MemoryError
    assert not waits


@pytest.mark.slow
def test_banks_compile_with_the_default_backend(device):
    code = f"""if True:
        import torch, torchface
        images = torch.rand(2, 1, 40, 32, device="{device}", requires_grad=True)
        for learnable in (False, True):
            bank = torchface.GaborBank(learnable=learnable).to("{device}")
            inputs, results = [images, *bank.parameters()], []
            for module in (bank, torch.compile(bank, fullgraph=True)):
                out = module(images)
                results.append([out, *torch.autograd.grad(out.square().mean(), inputs)])
            torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from inside torch 2.11
def test_compiled_split_products_keep_their_gradient(monkeypatch):
    monkeypatch.setattr(linalg, "get_matmul_bits", lambda device: 11)
    a, b = torch.randn(3, 5, 8, requires_grad=True), torch.randn(3, 8, 4)
    compiled = torch.compile(linalg.matmul, fullgraph=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(f(a, b).sum(), a) for f in (compiled, torch.matmul))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_eviction_frees_only_constants_that_no_cuda_graph_captured(is_capturing, monkeypatch):
    gabor_bank, get_zeros = tf.GaborBank(), tracing.cache_constant(torch.zeros, max_size=1)

    def get_constants(size):
        return get_zeros(size), gabor_bank._get_cached(size, 1, torch.zeros, size)

    get_constants(1)  # the warm-up that precedes a capture
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
        references = [weakref.ref(constant) for constant in get_constants(1)]
    get_constants(2)
    assert [reference() is not None for reference in references] == [is_capturing] * 2
