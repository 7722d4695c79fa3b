"""A corrupted model file does not load, and modules work with safetensors and fake tensors."""

import random
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import generate_tensors
from torch._subclasses import FakeTensorMode

from torchface import FLD, PCA, GaborBank, InputError, LinearSVM, Verifier, WeberFilter, load_faces
from torchface.verifier.migrations import find_format_1_damage

FORMAT_1 = sorted((Path(__file__).parents[1] / "models").glob("format1-*.safetensors"))


def corrupt_bytes(content, rng):
    header_length = 8 + int.from_bytes(content[:8], "little")
    start = rng.randrange(header_length if rng.random() < 0.6 else len(content))
    length = rng.choice([1, 1, 4, 512])
    return rng.choice([
        content[:start] + bytes([content[start] ^ 1 << rng.randrange(8)]) + content[start + 1 :],
        content[:start] + rng.randbytes(length) + content[start + length :],
        content[:start] + bytes(length) + content[start + length :],
        content[:start],
        content[:start].ljust(len(content), b"\0"),
        content[:start] + content[start + length :],
        content + bytes(length),
    ])  # fmt: skip


def test_a_modified_truncated_or_padded_file_gives_the_same_model_or_an_error(tmp_path):
    faces, path, rng = load_faces(size=16).select(range(60)), tmp_path / "model", random.Random(0)
    model = Verifier("dgpca", 4).fit(faces, false_match_rate=0.05)
    model.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    content, error_count = path.read_bytes(), 0
    for _ in range(1500):
        path.write_bytes(corrupt_bytes(content, rng))
        try:
            loaded = Verifier.load(path)
        except InputError:
            error_count += 1
            continue
        assert loaded.description == model.description
        assert torch.equal(loaded.score(faces), model.score(faces))
    assert error_count > 1400


@pytest.mark.parametrize("path", FORMAT_1, ids=lambda path: path.stem)
@pytest.mark.parametrize("intact_fraction", [0.1, 0.3, 0.6, 0.8])
def test_a_partially_copied_format_1_file_raises(path, intact_fraction, tmp_path):
    content = path.read_bytes()
    header_length = 8 + int.from_bytes(content[:8], "little")
    intact_length = header_length + int(intact_fraction * (len(content) - header_length)) // 4 * 4
    (tmp_path / "model").write_bytes(content[:intact_length].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match="damaged"):
        Verifier.load(tmp_path / "model")


@pytest.mark.parametrize("components", [20, 200])
def test_a_zeroed_range_in_a_large_format_1_file_is_detected(components, tmp_path):
    model = Verifier("dgpca", components).fit(load_faces(size=32).where(condition="gallery"))
    model.save(tmp_path / "model")
    state, description = (
        safetensors.torch.load_file(tmp_path / "model"),
        model.description.model_dump(),
    )
    state["fingerprints"] = state["fingerprints"].sort().values  # as format 1 has them
    assert find_format_1_damage(description, state) is None
    for name in ("basis", "offset", "weight")[: 2 + bool(state["weight"].numel())]:
        for start in (0, state[name].numel() // 2):
            corrupted = state[name].clone()
            corrupted.view(-1)[start : start + 1024] = 0
            assert find_format_1_damage(description, state | {name: corrupted})


@pytest.mark.parametrize("other_features", [torch.nn.Identity(), WeberFilter(smoothness=2)])
def test_a_model_loads_only_with_the_feature_module_of_its_fit(other_features, tmp_path):
    Verifier(WeberFilter()).fit(*generate_tensors()).save(tmp_path / "model")
    assert Verifier.load(tmp_path / "model", features=WeberFilter()).is_fitted
    with pytest.raises(InputError, match="other features"):
        Verifier.load(tmp_path / "model", features=other_features)


@pytest.mark.parametrize(
    ("create_module", "shape"),
    [
        (lambda: PCA(30), (18, 32, 16384)),
        (lambda: PCA(3), (2, 32, 8)),
        (LinearSVM, (2, 32, 8)),
        (FLD, (2, 32, 8)),
        (lambda: Verifier("pgpca", 3), (32, 1, 16, 16)),
    ],
)
def test_fitted_modules_save_with_safetensors(create_module, shape, tmp_path):
    x, module, loaded = torch.rand(shape), create_module(), create_module()
    if isinstance(module, PCA):
        module.fit(x)
    else:
        module.fit(x, torch.arange(32) % 4)
    safetensors.torch.save_model(module, tmp_path / "module")
    safetensors.torch.load_model(loaded, tmp_path / "module")
    assert torch.equal(loaded(x), module(x))


@pytest.mark.parametrize(
    "mode", [FakeTensorMode, torch.inference_mode, lambda: torch.device("meta")]
)
def test_shape_inference_does_not_corrupt_the_bank(mode):
    bank = GaborBank(2, 2, sigma=4.321, output="complex")
    with mode():
        assert bank(torch.empty(1, 1, 26, 26)).shape == (1, 4, 26, 26)
    images = torch.rand(1, 1, 26, 26, requires_grad=True)
    bank(images).abs().sum().backward()
    assert images.grad.isfinite().all()
