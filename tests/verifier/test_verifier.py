import copy
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracles
import pytest
import torch
from models.write_fixtures import load_fixture
from safetensors.torch import load_file, save_file
from sklearn.decomposition import PCA
from sklearn.svm import SVC
from support import generate_images, generate_tensors

from torchface import GaborBank, InputError, NotFittedError, Verifier, load_faces
from torchface.config import Finetune
from torchface.data import FaceBatch
from torchface.image import resize
from torchface.pipeline import SubjectLabels, fit_folds, fit_pipelines, memory
from torchface.pipeline.descriptors import FIDUCIAL_TEMPLATE
from torchface.verifier import ModuleFeatures
from torchface.verifier.finetuning import finetune_verifier

METHODS = ["pca", "fgpca", "dgpca", "pgpca", "robust"]
FIXTURES = Path(__file__).parents[1] / "models"


@pytest.fixture(scope="module")
def oracle_inputs():
    """Images, their labels, and their Gabor magnitudes from SciPy."""
    images, labels = generate_tensors(subject_count=4, images_per_subject=4)
    responses = np.stack([oracles.compute_gabor_responses(image) for image in images[:, 0]])
    return images, labels, abs(responses)


def compute_reference_features(method, images, magnitudes):
    """Return `(channels, N, D)` features, computed directly from the definitions."""
    images = images[:, 0].double().numpy()
    if method == "pca":
        return images.reshape(1, len(images), -1)
    if method == "pgpca":
        return magnitudes.reshape(len(images), 40, -1).swapaxes(0, 1)
    if method == "fgpca":
        x, y = (np.array(FIDUCIAL_TEMPLATE) * images.shape[-1] / 128).round().astype(int).T
        return magnitudes[..., y, x].reshape(1, len(images), -1)
    downsampled = magnitudes[..., ::4, ::4].reshape(len(images), 40, -1)
    downsampled = (downsampled - downsampled.mean(2, keepdims=True)) / downsampled.std(
        2, keepdims=True
    )
    return downsampled.reshape(1, len(images), -1)


@pytest.mark.parametrize("components", [3, 8])  # fewer and more than the subjects
@pytest.mark.parametrize("method", METHODS[:4])
def test_scores_equal_a_pipeline_on_scipy_and_scikit_learn(
    method, components, oracle_inputs, device
):
    images, labels, magnitudes = oracle_inputs
    is_gallery, labels, expected = np.arange(16) % 4 < 3, np.array(labels), []
    for channel in compute_reference_features(method, images, magnitudes):
        embeddings = PCA(components, svd_solver="full").fit(channel[is_gallery]).transform(channel)
        embeddings /= np.sqrt((embeddings[is_gallery] ** 2).sum(1).mean())
        svms = [
            SVC(kernel="linear", C=10, tol=1e-6).fit(
                embeddings[is_gallery], labels[is_gallery] == subject
            )
            for subject in sorted(set(labels))
        ]
        expected.append(np.stack([svm.decision_function(embeddings) for svm in svms], 1))
    verifier = Verifier(method, components).fit(images[is_gallery].to(device), labels[is_gallery])
    np.testing.assert_allclose(verifier.score(images).cpu(), np.mean(expected, 0), atol=1e-3)


def test_cosine_scores():
    images, labels = generate_tensors(subject_count=3, images_per_subject=3)
    embeddings = PCA(5).fit_transform(images.flatten(1).double())
    means = embeddings.reshape(3, 3, 5).mean(1)
    expected = (
        embeddings @ means.T / np.outer(*(np.linalg.norm(x, axis=1) for x in (embeddings, means)))
    )
    actual = Verifier("pca", 5, scorer="cosine").fit(images, labels).score(images)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_probes_affect_neither_the_fitted_state_nor_other_probes(method, monkeypatch):
    images, labels = generate_tensors()
    verifier = Verifier(method).fit(images[::2], labels[::2])
    before, batch_scores = copy.deepcopy(verifier), verifier.score(images)
    verifier.score(torch.rand_like(images))
    assert all(map(torch.equal, before.buffers(), verifier.buffers()))
    monkeypatch.setattr(memory, "PROBE_BYTES", 2**18)
    torch.testing.assert_close(verifier.score(images), batch_scores, atol=1e-5, rtol=0)
    assert [verifier.people[column] for column in batch_scores.argmax(1)] == labels


def test_background_images_are_negatives_only():
    images, labels = generate_tensors()
    all_enrolled = Verifier("pca").fit(images, labels)
    two_enrolled = Verifier("pca").fit(images, labels[:12] + [None] * 24)
    assert two_enrolled.people == ["p0", "p1"]
    torch.testing.assert_close(two_enrolled.score(images), all_enrolled.score(images)[:, :2])


def test_a_custom_feature_module_is_saved_and_its_state_is_not_updated(tmp_path):
    def build_network():
        return torch.nn.Sequential(
            torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Dropout()
        )

    (images, labels), module = generate_tensors(), build_network()
    verifier = Verifier(ModuleFeatures(module, colours=3)).fit(images, labels)
    assert module.training
    assert not module[1].num_batches_tracked
    verifier.save(tmp_path / "model")
    with pytest.raises(InputError, match="colours=1"):
        Verifier(module).fit(images, labels)
    with pytest.raises(InputError, match="needs the feature module"):
        Verifier.load(tmp_path / "model")
    loaded = Verifier.load(tmp_path / "model", features=ModuleFeatures(build_network(), colours=3))
    assert torch.equal(loaded.score(images), verifier.score(images))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_feature_module_gets_faces_in_its_dtype(dtype, device, tmp_path):
    images, labels = generate_tensors()
    images, module = images.to(device), torch.nn.Conv2d(1, 2, 5, 3).to(device)
    expected = Verifier(module).fit(images, labels).score(images)
    verifier = Verifier(module.to(dtype)).fit(images, labels)
    torch.testing.assert_close(verifier.score(images), expected, atol=0.05, rtol=0)
    verifier.save(tmp_path / "model")
    features = torch.nn.Conv2d(1, 2, 5, 3).to(dtype)
    loaded = Verifier.load(tmp_path / "model", features=features).to(device)
    assert torch.equal(loaded.score(images), verifier.score(images))


def test_a_bank_as_parallel_features_is_pgpca():
    images, labels = generate_tensors(subject_count=3, images_per_subject=3)
    custom = Verifier(ModuleFeatures(GaborBank(), parallel=True)).fit(images, labels)
    torch.testing.assert_close(custom(images), Verifier("pgpca").fit(images, labels)(images))


def test_source_images_are_prepared_like_the_gallery():
    source_images, labels = generate_images()
    eyes = np.tile([[9.0, 12], [23, 13]], (len(source_images), 1, 1))
    for landmarks in (None, eyes):
        faces = load_faces(source_images, labels, eyes=landmarks, size=24)
        verifier = Verifier("dgpca").fit(faces)
        torch.testing.assert_close(
            verifier.score(source_images, landmarks), verifier.score(faces.images)
        )
    with pytest.raises(InputError, match="the gallery was aligned"):
        verifier.score(load_faces(source_images, labels, size=24))
    with pytest.raises(InputError, match="cannot prepare images"):
        Verifier("pca").fit(faces.images, labels).score(source_images)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (torch.rand(4, 1, 8, 8), "aaaa", "at least 2 subjects"),
        (torch.rand(4, 1, 8, 8), "ab", "a label for each"),
        (torch.full((4, 1, 8, 8), 0.3), "aabb", "do not differ"),
        (torch.full((4, 1, 8, 8), torch.nan), "aabb", "NaN"),
        (torch.rand(4, 3, 8, 8), "aabb", "grey faces"),
    ],
)
def test_invalid_galleries_raise_input_errors(images, labels, message):
    with pytest.raises(InputError, match=message):
        Verifier("dgpca").fit(images, labels)


@pytest.mark.parametrize("method", METHODS)
def test_one_image_per_subject_a_constant_probe_and_too_many_components(method):
    images, labels = generate_tensors(images_per_subject=1)
    verifier = Verifier(method, 5000).fit(images, labels)
    assert verifier.description.components_used == (29 if method == "robust" else 5)
    assert verifier.score(images).argmax(1).tolist() == list(range(6))
    constant_scores = verifier.score(torch.tensor([0.0, 0.5]).view(2, 1, 1, 1).expand(2, 1, 32, 32))
    assert constant_scores.isfinite().all()
    with pytest.raises(InputError, match="NaN"):
        verifier.score(images * torch.nan)


def test_insufficient_memory_raises_before_the_fit(monkeypatch):
    monkeypatch.setattr("torchface.backend.memory.get_free_bytes", lambda device: 10**9)
    with pytest.raises(InputError, match=r"needs about \d+\.\d GB"):
        Verifier("pgpca").fit(torch.rand(1, 1, 128, 128).expand(9000, -1, -1, -1), range(9000))


@pytest.mark.parametrize(
    ("method", "side", "options"),
    [("pgpca", 48, {}), ("robust", 48, {}), ("pca", 4, {"scorer": "cosine", "whiten": 1})],
)
def test_each_fold_equals_a_fit_without_its_images(method, side, options, device):
    images, names = generate_tensors(subject_count=8, images_per_subject=3, side=48)
    images = resize(images, side)
    labels = SubjectLabels.from_names(names, names[::3])
    pipeline = Verifier(method, 12, **options).to(device).pipeline
    with torch.no_grad():
        result = fit_pipelines([pipeline], FaceBatch(images), labels, keeps_span=True)
    masks = [labels.indices == 1, labels.indices == 6, labels.image_ranks == 0]
    for mask, (matcher, embeddings) in zip(masks, fit_folds(pipeline, result, masks), strict=True):
        refitted = Verifier(method, 12, **options).to(device)
        expected = refitted.fit(images[~mask], labels.indices[~mask]).score(images[mask])
        torch.testing.assert_close(matcher(embeddings), expected, atol=1e-4, rtol=0)


def test_calibrated_rates_hold_for_non_enrolled_subjects():
    images, labels = generate_tensors(subject_count=200, images_per_subject=4, side=16, noise=0.8)
    verifier = Verifier("pca").fit(images[:240], labels[:240], false_match_rate=0.05)
    non_enrolled_images = images[240:]
    assert (
        0.035
        < (verifier.score(non_enrolled_images) >= verifier.thresholds.verify).float().mean()
        < 0.065
    )
    is_identified = [
        identity.name is not None for identity in verifier.identify(non_enrolled_images)
    ]
    assert 0.005 < np.mean(is_identified) < 0.1
    assert verifier.identify(images[5])[0].name == "p1"
    assert verifier.verify("p1", images[5]).accepted
    assert not verifier.verify("p2", images[5]).accepted
    with pytest.raises(InputError, match="did you mean"):
        verifier.verify("p1 ", images[5])


def test_fine_tuning_subjects_are_excluded_from_calibration_folds():
    images, labels = generate_tensors(subject_count=20, images_per_subject=2, side=8)
    verifier = Verifier("pca").fit(images, labels, false_match_rate=0.1, tuned_on=set(labels[:20]))
    assert (
        verifier.thresholds.trained_verify.non_mated_count == 5 * (2 * 2) * 18
    )  # five folds of two subjects


def test_no_threshold_without_enough_subjects():
    images, labels = generate_tensors(subject_count=5, images_per_subject=4)
    with pytest.raises(
        InputError, match=r"too small to calibrate.*300 non-mated scores.* 5 and 80"
    ):
        Verifier("pca").fit(images, labels, false_match_rate=0.01)
    with pytest.raises(InputError, match="no threshold"):
        Verifier("pca").fit(images, labels).verify("p0", images[0])
    with pytest.raises(NotFittedError):
        Verifier().score(images)


@pytest.mark.parametrize("components", [4, "all"])
@pytest.mark.parametrize("method", METHODS)
def test_saving_and_loading_give_identical_scores(method, components, tmp_path, device):
    faces = load_faces(*generate_images(), size=24)
    verifier = Verifier(method, components, bank={} if method == "pca" else {"sigma": 5})
    verifier.to(device)
    verifier.fit(faces, false_match_rate=0.2).save(tmp_path / "model")
    loaded = Verifier.load(tmp_path / "model", device)
    assert torch.equal(loaded.score(faces), verifier.score(faces))
    assert loaded.description == verifier.description
    on_cpu = Verifier.load(tmp_path / "model").score(faces)
    torch.testing.assert_close(on_cpu, verifier.score(faces).cpu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.stem)
def test_format_1_loads_with_the_same_scores(path):
    expected = json.loads((FIXTURES / "expected.json").read_text())[path.stem]
    verifier = Verifier.load(path)
    faces = load_faces(size=verifier.description.preparation.size)
    exact = verifier.score(faces.select([4, 14, 394]).images.double())
    np.testing.assert_allclose(exact, expected["float64"], atol=1e-8, rtol=0)
    # Whitening tiny faces amplifies the last bit of a float32 feature, which depends on the
    # processor and on torch's version. The RMS of the error over many probes does not.
    probes = faces.select(range(4, 398, 5))
    errors = verifier.score(probes) - verifier.score(probes.images.double())
    assert errors.square().mean().sqrt() <= max(1e-5, 1.5 * expected["float32_rms_error"])
    assert verifier.people == expected["people"]
    assert verifier.thresholds.verify == expected["threshold"]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format2/*.safetensors")), ids=lambda p: p.stem
)
def test_format_2_loads_with_the_same_scores(path, tmp_path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    model, probes = load_fixture(path)
    model.save(resaved_path := tmp_path / path.name)
    for verifier in (model, load_fixture(resaved_path)[0]):
        assert verifier.people == expected["people"]
        if expected["thresholds"] and path.stem != "only-enrolled-later":
            assert verifier.thresholds.verify == expected["thresholds"]["verify"]
        assert verifier.thresholds is None or verifier.thresholds.match is None
        exact = np.array(expected["float64"])
        rounding = abs(expected["scores"] - exact).max()
        np.testing.assert_allclose(verifier.score(probes), exact, atol=max(1e-4, 3 * rounding))
        scores = verifier.double().score(probes.images.double())
        np.testing.assert_allclose(scores, exact, atol=1e-8, rtol=0)


def test_invalid_model_files_raise_input_errors(tmp_path):
    valid_path = FIXTURES / "format1-robust.safetensors"
    weights, content, invalid_path = (
        load_file(valid_path),
        valid_path.read_bytes(),
        tmp_path / "bad",
    )
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    cases = [
        ("no such file", lambda: None),
        ("cut short", lambda: invalid_path.write_bytes(content[:-100])),
        ("cut short", lambda: invalid_path.write_bytes(b"")),
        ("not a safetensors file", lambda: torch.save(weights, invalid_path)),
        ("not a torchface model", lambda: save_file(weights, invalid_path)),
        (
            "newer torchface",
            lambda: save_file(weights, invalid_path, metadata | {"torchface_format": "4"}),
        ),
        ("damaged", lambda: save_file(weights, invalid_path, metadata | {"description": "{"})),
        ("damaged", lambda: save_file({"basis": weights["basis"]}, invalid_path, metadata)),
        (
            "damaged",
            lambda: save_file(weights | {"offset": torch.ones(2, 2)}, invalid_path, metadata),
        ),
    ]
    for message, write_file in cases:
        write_file()
        with pytest.raises(InputError, match=message):
            Verifier.load(invalid_path)


def test_a_kill_while_saving_leaves_the_old_model(tmp_path):
    old_content = (FIXTURES / "format1-robust.safetensors").read_bytes()
    (tmp_path / "model").write_bytes(old_content)
    # Above this file size the kernel kills the process, during its write.
    code = """if True:
        import resource, signal, sys, torch, torchface
        verifier = torchface.Verifier("pca").fit(torch.rand(4, 1, 64, 64), "aabb")
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        verifier.save(sys.argv[1])"""
    process = subprocess.run([sys.executable, "-B", "-c", code, tmp_path / "model"], check=False)
    assert process.returncode == -signal.SIGXFSZ
    assert (tmp_path / "model").read_bytes() == old_content


def test_fine_tuning_learns_and_resumes_exactly(tmp_path, device):
    images, labels = generate_tensors(side=16, noise=1.2)
    is_member = SubjectLabels.from_names(labels, sorted(set(labels))).is_member

    def finetune_and_fit(steps, checkpoint, resume=False, identity="run", rate=0.05):
        verifier = Verifier("pgpca").to(device)
        settings = Finetune(steps=steps, learning_rate=rate, resume=resume)
        losses = finetune_verifier(
            verifier, FaceBatch(images), is_member, settings, 0, tmp_path / checkpoint, identity
        )
        return verifier.fit(images, labels), losses

    uninterrupted, losses = finetune_and_fit(12, "uninterrupted")
    assert np.mean(losses) < 0.95 * np.mean(
        finetune_and_fit(12, "frozen", rate=1e-9)[1]
    )  # the same episodes
    assert uninterrupted.pipeline.matcher.fusion.logits.std() > 0.01
    assert (
        uninterrupted.pipeline.extractor.bank.angle.cpu() != GaborBank(learnable=True).angle
    ).all()
    finetune_and_fit(5, "interrupted")
    assert finetune_and_fit(12, "interrupted", resume=True)[1] == pytest.approx(losses, rel=1e-3)
    with pytest.raises(InputError, match="other data or settings"):
        finetune_and_fit(12, "interrupted", resume=True, identity="another")
    uninterrupted.save(tmp_path / "model")
    assert torch.equal(
        Verifier.load(tmp_path / "model", device).score(images), uninterrupted.score(images)
    )
