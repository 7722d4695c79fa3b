"""Methods that are composed of non-default stages, in the Verifier and in the study."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import additive_chi2_kernel
from sklearn.svm import SVC
from support import CPU, generate_tensors, run_verification, write_dataset

from torchface import FLD, PCA, GaborBank, InputError, LBPHistograms, Verifier, load_faces
from torchface.commands.main import main
from torchface.config import VerificationConfig, load_config
from torchface.experiment.runner import PointRunner
from torchface.pipeline.blocks import BlockExtractor
from torchface.verifier import ModuleFeatures

SMALL_BANK = {"scales": 2, "orientations": 3}
COMPLEX_BANK = SMALL_BANK | {"output": "complex", "stride": 2}
VARIANTS = {
    "weber": {"base": "pca", "light": "weber"},
    "raw": {"base": "fgpca", "light": "none", "bank": {"wavelets": [3, 20, 21]}},
    "fisher": {"base": "dgpca", "light": "tan-triggs", "subspace": "lda"},
    "nda": {"base": "pca", "subspace": "nda", "scorer": "euclidean"},
    "kpca": {"base": "pgpca", "bank": SMALL_BANK, "subspace": "kpca", "fusion": "max"},
    "kfa": {"base": "dgpca", "subspace": "kfa", "scorer": "cosine"},
    "lbp": {"base": "pca", "features": "lbp", "subspace": "none", "scorer": "chi-square"},
    "lgbp": {"base": "pgpca", "features": "gabor-lbp", "bank": SMALL_BANK, "fusion": "median"},
    "plda": {"base": "pgpca", "bank": SMALL_BANK, "scorer": "plda", "fusion": "learned"},
    "no-subspace": {"base": "pgpca", "bank": COMPLEX_BANK, "subspace": "none"},
    "block": {"base": "pgpca", "bank": SMALL_BANK, "subspace": "block-lda", "classifier": {"C": 1}},
}  # fmt: skip


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("faces"), subject_count=8, images_per_subject=6)


@pytest.fixture(scope="module")
def joint_result(manifest):
    methods = ["pca", *({"name": name, **stages} for name, stages in VARIANTS.items())]
    return run_verification(
        manifest, methods=methods, components=[4, 6], degradations=["occlusion"]
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_scores_equally_in_the_study_the_verifier_and_its_file(
    name, manifest, joint_result, tmp_path, device
):
    faces = load_faces(manifest, size=32, equalize="light" not in VARIANTS[name])
    gallery, probes = (faces.where(condition=c) for c in ("gallery", "side-light"))
    components = None if VARIANTS[name].get("subspace") == "none" else 6
    model = Verifier({"name": name, **VARIANTS[name]}, components).to(device)
    scores = model.fit(gallery, false_match_rate=0.1).score(probes)
    expected = joint_result.trials[name, "side-light"][0].scores
    torch.testing.assert_close(scores.cpu(), expected, atol=2e-3, rtol=1e-3)
    assert (scores.argmax(1).cpu() == torch.arange(8)).float().mean() >= 0.5
    model.save(tmp_path / "model")
    loaded = Verifier.load(tmp_path / "model", device)
    assert torch.equal(loaded.score(probes), scores)
    assert loaded.description == model.description
    images = probes.images.to(device).requires_grad_()
    torch.testing.assert_close(actual := loaded(images), scores, atol=1e-3, rtol=1e-3)
    (gradient,) = torch.autograd.grad(actual.square().sum(), images)
    assert gradient.isfinite().all()
    assert gradient.any() or "lbp" in VARIANTS[name].get("features", "")


def test_a_method_scores_the_same_whichever_others_run(manifest, joint_result):
    separate_result = run_verification(
        manifest, methods=["pca"], components=[4, 6], degradations=["occlusion"]
    )
    for key, (trials,) in separate_result.trials.items():
        torch.testing.assert_close(joint_result.trials[key][0].scores, trials.scores)


def test_top_level_keys_apply_to_all_methods_and_variant_keys_override_them(manifest, joint_result):
    variant = {"name": "plain", "base": "pca", "light": "equalize"}
    actual = run_verification(
        manifest, methods=["pca", variant], light="weber", components=[6]
    ).trials
    for name, expected in (("pca", "weber"), ("plain", "pca")):
        pair = actual[name, "side-light"], joint_result.trials[expected, "side-light"]
        torch.testing.assert_close(*(trials.scores for (trials,) in pair))


@pytest.mark.parametrize(
    ("fusion", "rule"), [("median", np.median), ("max", np.max), ("min", np.min)]
)
def test_fusion_rules_on_a_subset_of_the_wavelets(fusion, rule):
    (images, labels), wavelets = (
        generate_tensors(subject_count=4, images_per_subject=3),
        [1, 2, 17, 39],
    )
    responses = GaborBank()(images)[:, wavelets].split(1, 1)
    channels = [Verifier("pca", 5).fit(x, labels).score(x) for x in responses]
    model = Verifier("pgpca", 5, bank={"wavelets": wavelets}, fusion=fusion).fit(images, labels)
    np.testing.assert_allclose(model.score(images), rule(channels, 0), atol=1e-4)


def test_learned_fusion_ignores_a_channel_of_noise():
    class WithNoise(torch.nn.Module):
        def forward(self, images):
            return torch.cat([images, (1e4 * images).frac()], 1)

    model = Verifier(ModuleFeatures(WithNoise(), parallel=True), fusion="learned")
    images, labels = generate_tensors(subject_count=12, images_per_subject=4)
    model.fit(images + torch.rand_like(images) / 255, labels)
    assert model.pipeline.matcher.fusion.logits.softmax(0)[0] > 0.8


def test_distances_to_each_subjects_mean():
    images, labels = generate_tensors(subject_count=3, images_per_subject=3)
    pixels, patterns = images.flatten(1).double(), LBPHistograms(2)(images).flatten(1).double()
    euclidean = Verifier("pca", subspace="none", scorer="euclidean").fit(images, labels)
    expected = -cdist(pixels, pixels.view(3, 3, -1).mean(1))
    np.testing.assert_allclose(euclidean.score(images), expected, atol=1e-4)
    ahonen = Verifier("pca", features="lbp", subspace="none", scorer="chi-square").fit(
        images, labels
    )
    expected = additive_chi2_kernel(patterns.numpy(), patterns.view(3, 3, -1).mean(1).numpy())
    np.testing.assert_allclose(ahonen.score(images), expected, atol=1e-3)


@pytest.mark.parametrize("subspace", ["none", "lda"])
def test_svms_in_other_subspaces_equal_libsvm(subspace):
    images, labels = generate_tensors(subject_count=4, images_per_subject=4, side=12)
    embeddings, is_gallery = images.flatten(1).double(), np.arange(16) % 4 < 3
    names = np.array(labels)[is_gallery]
    if subspace == "lda":
        embeddings = PCA().fit(embeddings[is_gallery])(embeddings)
        embeddings = FLD(shrinkage=0.1).fit(embeddings[is_gallery], torch.arange(12) // 3)(
            embeddings
        )
    embeddings = embeddings / embeddings[is_gallery].var(0, correction=0).sum().sqrt()
    svms = [
        SVC(kernel="linear", C=10, tol=1e-7).fit(embeddings[is_gallery], names == subject)
        for subject in labels[::4]
    ]
    model = Verifier("pca", subspace=subspace).fit(images[is_gallery], names)
    expected = np.stack([svm.decision_function(embeddings) for svm in svms], 1)
    np.testing.assert_allclose(model.score(images), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("base: pca, scorer: chi-square", "chi-square.*subspace pca"),
        ("base: dgpca, scorer: chi-square, subspace: none", "chi-square.*features downsampled"),
        ("base: pca, scorer: plda, subspace: none", "plda.*subspace none"),
        ("base: pca, fusion: median", "fusion has no effect on a method with one channel"),
        ("base: pca, bank: {scales: 2}", "bank.scales has no effect"),
        ("base: pca, subspace: block-lda", "block-lda joins channels"),
        ("base: pca, subspace: lda, classifier: {whiten: 1}", "whiten has no effect"),
        ("base: pgpca, bank: {wavelets: [40]}", "numbered from 0 to 39"),
        ("base: robust, bank: {output: phase}", "bank.output=phase is not supported"),
        ("base: pgpca, bank: {scale: 2}", "unknown key"),
        ("base: pgpca, light: flash", "input should be 'none'"),
        ("base: pca}, {name: X, base: dgpca", "two are named"),
        ("base: pca}, {name: pgpca, base: pca", "pgpca is a preset"),
    ],
)
def test_invalid_variants_raise_errors_that_name_the_key(stages, message):
    with pytest.raises(InputError, match=message):
        load_config("verification", [f"methods=[{{name: x, {stages}}}]"], "evaluate")


def test_supervised_stages_require_two_images_of_a_subject():
    for stages in ({"subspace": "lda"}, {"scorer": "plda"}, {"fusion": "learned"}):
        with pytest.raises(InputError, match="at least 2"):
            Verifier("pgpca", bank=SMALL_BANK, **stages).fit(
                *generate_tensors(images_per_subject=1)
            )


@pytest.mark.parametrize("stages", [{"subspace": "lda"}, {"scorer": "plda", "fusion": "learned"}])
def test_two_images_per_subject_are_enough_to_calibrate(stages):
    model = Verifier("pgpca", bank=SMALL_BANK, **stages)
    model.fit(*generate_tensors(subject_count=12, images_per_subject=2), false_match_rate=0.1)
    assert model.thresholds.trained_verify.mated_count == 12


def test_a_sweeps_points_share_a_pca_only_where_it_is_the_same(manifest, monkeypatch):
    projection_fits, release_memory = (
        [],
        BlockExtractor.release_memory,
    )  # which ends each fit of projections
    monkeypatch.setattr(
        BlockExtractor,
        "release_memory",
        lambda self: projection_fits.append(1) or release_memory(self),
    )
    illumination_methods = [
        {"name": illumination, "base": "pca", "light": illumination}
        for illumination in ("weber", "tan-triggs")
    ]
    methods = [*illumination_methods, {"name": "c", "base": "pca", "subspace": "lda"}]
    runner = PointRunner(CPU, caches_projections=True)
    common = {"methods": methods, "size": 32, "components": [5]}
    for illumination, cost, fit_count in (
        ("weber", 1, 1),
        ("weber", 0.01, 0),
        ("tan-triggs", 0.01, 1),
    ):
        settings = {"light": illumination, "classifier": {"C": cost}, **common}
        separate_result = run_verification(manifest, **settings).trials
        projection_fits.clear()
        config = VerificationConfig(data={"path": manifest}, **settings)
        swept = runner.run_point(config).result.trials
        assert len(projection_fits) == fit_count
        for key, (trials,) in separate_result.items():
            torch.testing.assert_close(swept[key][0].scores, trials.scores, atol=1e-4, rtol=0)


def test_robust_scores_do_not_depend_on_the_image_size():
    images, labels = generate_tensors(subject_count=3, images_per_subject=2, side=64)
    larger = torch.nn.functional.interpolate(images, 128, mode="bilinear")
    small, large = (Verifier("robust").fit(x[::2], labels[::2]).score(x) for x in (images, larger))
    torch.testing.assert_close(small, large, atol=1e-3, rtol=0)


def test_a_module_in_the_working_directory_and_each_splits_rates(manifest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_features.py").write_text("import torch\nPool = torch.nn.AvgPool2d\n")
    arguments = "features={module: my_features.Pool, arguments: {kernel_size: 2}}", "components=5"
    arguments += (
        f"data.path={manifest}",
        "size=16",
        "split={gallery_size: 2, repeats: 3}",
        "output=run",
    )
    assert main(["evaluate", "verification", *arguments]) == 0
    splits, results = (pd.read_csv(f"run/{name}.csv") for name in ("splits", "results"))
    assert splits["split"].tolist() == [0, 1, 2]
    assert splits["eer"].agg(["mean", "std"]).tolist() == pytest.approx(
        results[["eer", "eer_sd"]].iloc[0].tolist()
    )


@pytest.mark.slow
def test_weber_and_tan_triggs_lower_the_pca_eer_under_side_illumination(face_sets):
    illumination_methods = [
        {"name": illumination, "base": "pca", "light": illumination}
        for illumination in ("weber", "tan-triggs")
    ]
    results = run_verification(
        face_sets / "yaleb", size=128, tests=["side-light"], methods=["pca", *illumination_methods]
    )
    baseline_eer, *normalized_eers = results.tables["results"]["eer"]
    assert max(normalized_eers) < baseline_eer
