import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from support import generate_images, run_verification, save_image, write_dataset

from torchface import GaborBank, InputError, Verifier, load_faces
from torchface.data.degradations import degrade_images
from torchface.learn.pca import fit_pca
from torchface.pipeline import fit_pipelines, memory, projections
from torchface.pipeline.memory import MemoryPlan
from torchface.studies import verification
from torchface.studies.findings import evaluate_serrano_claims
from torchface.studies.rates import ErrorRateAccumulator
from torchface.verifier import ModuleFeatures


@pytest.fixture
def manifest(tmp_path):
    return write_dataset(tmp_path, subject_count=12, images_per_subject=7, noise=1.8)


def compute_reference_eer(verifier, probes, non_enrolled_only=False):
    scores = verifier.score(probes).numpy()
    mated = np.array(probes.labels)[:, None] == np.array(verifier.people)
    non_mated = scores[~mated.any(1)].ravel() if non_enrolled_only else scores[~mated]
    return oracles.compute_eer(scores[mated], non_mated)


def test_every_row_equals_a_separately_fitted_verifier(manifest, device):
    methods = ["pca", "fgpca", "dgpca", "pgpca", "robust"]
    results = run_verification(
        manifest, device, methods=methods, components=[5, 20], tests=["side-light"]
    )
    faces, table = load_faces(manifest, size=32), results.tables["results"]
    assert len(table) == 10
    for row in table.itertuples():
        verifier = Verifier(row.method, row.components).fit(faces.where(condition="gallery"))
        assert row.eer == pytest.approx(
            compute_reference_eer(verifier, faces.where(condition=row.test))
        )
        assert row.eer_low <= row.eer <= row.eer_high
        assert (row.mated, row.non_mated) == (24, 24 * 11)


def test_a_single_wavelet_scores_as_a_one_channel_verifier(manifest):
    class OneWavelet(torch.nn.Module):
        def forward(self, images):
            return GaborBank()(images)[:, 8 * 1 + 3]

    tables = run_verification(
        manifest, study="wavelets", components=[20], tests=["side-light"]
    ).tables
    rates, faces = tables["results"].set_index(["nu", "mu"])["eer"], load_faces(manifest, size=32)
    verifier = Verifier(ModuleFeatures(OneWavelet()), 20).fit(faces.where(condition="gallery"))
    assert rates[1, 3] == pytest.approx(
        compute_reference_eer(verifier, faces.where(condition="side-light"))
    )
    mirrors = tables["mirror_pairs"].set_index(["nu", "mu"])["difference"]
    assert (len(rates), mirrors[1, 3]) == (40, pytest.approx(rates[1, 3] - rates[1, 5]))


@pytest.mark.parametrize("project_during_fit", [False, True])
def test_changing_the_probes_leaves_every_fitted_tensor_unchanged(
    manifest, monkeypatch, project_during_fit
):
    fitted, pca_results = [], []

    def record_pca(*arguments):
        result = fit_pca(*arguments)
        pca_results.extend(tensor.clone() for tensor in result)
        return result

    def record_pipelines(pipelines, *arguments, **options):
        result = fit_pipelines(pipelines, *arguments, **options)
        matchers = [pipeline.matcher for pipeline in pipelines]
        templates = [tensor for m in matchers for tensor in m.templates.buffers()]
        bases = [
            tensor for m in matchers for tensor in (m.projection.components, m.projection.offset)
        ]
        fitted.append([*pca_results, *templates, *bases])
        pca_results.clear()
        return result

    monkeypatch.setattr(projections, "fit_pca", record_pca)
    monkeypatch.setattr(verification, "fit_pipelines", record_pipelines)
    monkeypatch.setattr(MemoryPlan, "should_project_probes", lambda *_: project_during_fit)
    settings = {"methods": ["pca", "fgpca", "dgpca", "pgpca", "robust"], "components": [5, 20]}
    before = run_verification(manifest, **settings).tables["results"]["eer"]
    probes = pd.read_csv(manifest).query("condition != 'gallery'")["path"]
    for path, image in zip(probes, generate_images(12, 4, seed=5)[0], strict=True):
        save_image(manifest.parent / path, image)
    assert not before.equals(run_verification(manifest, **settings).tables["results"]["eer"])
    assert len(fitted[0]) == 4 * 10 + 36
    assert all(torch.equal(old, new) for old, new in zip(*fitted, strict=True))


@pytest.mark.parametrize("components", [[5, 20], ["all"]])  # one count is fused if streamed
@pytest.mark.parametrize("options", [{}, {"whiten": 0.5, "scorer": "cosine"}])
@pytest.mark.slow
def test_probes_projected_during_the_fit_score_as_streamed_ones(
    manifest, monkeypatch, device, components, options
):
    monkeypatch.setattr(memory, "PROBE_BYTES", 2**20)
    settings = {"methods": ["pca", "fgpca", "dgpca", "pgpca", "robust"], "classifier": options}
    settings |= {
        "components": components,
        "degradations": ["occlusion"],
        "save_scores": ["channels"],
    }
    runs = []
    for project_during_fit in (False, True):
        monkeypatch.setattr(
            MemoryPlan, "should_project_probes", lambda *_, value=project_during_fit: value
        )
        runs.append(run_verification(manifest, device, **settings).trials)
    assert len(runs[0]) == 20
    for key, (streamed,) in runs[0].items():
        for field in ("scores", "channels"):
            tables = getattr(runs[1][key][0], field), getattr(streamed, field)
            torch.testing.assert_close(*tables, atol=1e-4, rtol=0)


def test_each_face_is_filtered_once_for_all_methods(manifest, monkeypatch):
    batch_sizes, compute_magnitudes = [], GaborBank.compute_magnitudes

    def record_batch_size(bank, planes, *arguments):
        batch_sizes.append(len(planes))
        return compute_magnitudes(bank, planes, *arguments)

    monkeypatch.setattr(GaborBank, "compute_magnitudes", record_batch_size)
    run_verification(manifest)
    assert sum(batch_sizes) == 5 * 84


def test_protocol_with_non_enrolled_subjects(manifest):
    faces, rates = load_faces(manifest, size=32), []
    gallery, subjects = faces.where(condition="gallery"), sorted(set(faces.labels))
    assert subjects[:3] == ["p0", "p1", "p10"]
    for fold in range(3):
        verifier = Verifier("pca").fit(gallery.select(~np.isin(gallery.labels, subjects[fold::3])))
        rates.append(
            compute_reference_eer(
                verifier, faces.where(condition="large-turn"), non_enrolled_only=True
            )
        )
    results = run_verification(
        manifest, methods=["pca"], protocol="strangers", tests=["large-turn"]
    )
    row = results.tables["results"].iloc[0]
    assert (row.eer, row.components, row.mated, row.non_mated) == (
        pytest.approx(np.mean(rates)),
        23,
        48,
        192,
    )


def test_rows_report_the_effective_component_count(manifest):
    table = run_verification(manifest, methods=["pca"], components=[200, 10, 50, "all"]).tables[
        "results"
    ]
    assert table["components"].tolist() == [10, 35, 10, 35]


def test_seeded_splits_give_mean_and_sd_and_never_separate_duplicates(manifest):
    directory = manifest.parent
    manifest.unlink()
    (directory / "p0/copy.png").write_bytes((directory / "p0/0.png").read_bytes())
    settings = {"methods": ["pca"], "split": {"gallery_size": 2, "repeats": 4}}
    results = run_verification(directory, **settings)
    rates = [
        oracles.compute_eer(*trials.split_scores()) for trials in results.trials["pca", "probe"]
    ]
    row = results.tables["results"].iloc[0]
    assert (row.eer, row.eer_sd) == pytest.approx((np.mean(rates), np.std(rates, ddof=1)))
    assert {(len(r.gallery), len(r.tests["probe"])) for r in results.folds} == {(24, 60)}
    assert (
        run_verification(directory, **settings).tables["results"].equals(results.tables["results"])
    )
    assert run_verification(directory, **settings, seed=1).tables["results"]["eer"][0] != row.eer


def test_split_by_column_with_background_and_a_threshold_from_another_test(manifest):
    tests = {"dev": ["2", "3"], "eval": ["4", "5", "6"]}
    split = {"column": "Shot", "gallery": ["0", "1"], "tests": tests, "background": ["p0", "p1"]}
    results = run_verification(
        manifest, methods=["pca"], split=split, threshold_from="dev", group_by="site"
    )
    assert (len(results.folds[0].gallery), len(results.folds[0].subjects)) == (34, 10)
    dev, final = (row for _, row in results.tables["summary"].iterrows())
    mated, non_mated = (
        scores.numpy() for scores in results.trials["pca", "eval"][0].split_scores()
    )
    assert np.isnan(dev.hter)
    assert final.hter == pytest.approx(
        ((mated < dev.threshold).mean() + (non_mated >= dev.threshold).mean()) / 2
    )
    groups = results.tables["groups"].query("test == 'eval'")
    assert (groups["group"].tolist(), groups["mated"].tolist()) == (["north", "south"], [15, 15])
    assert groups["fnmr"].mean() == pytest.approx((mated < final.threshold).mean())
    worst = results.tables["worst_errors"].query("test == 'eval'").groupby("kind").first()
    assert worst["score"].tolist() == [mated.min(), non_mated.max()]
    assert results.tables["operating_points"]["resolved"].tolist() == [True, False] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tests": ["turn"]}, "no test 'turn', only large-turn, side-light"),
        ({"group_by": "sex"}, "no column 'sex'"),
        ({"split": {"gallery_size": 7}}, "no image is left to probe"),
        ({"split": {"repeats": 2}}, "needs a random split"),
        ({"split": {"column": "shot", "gallery": ["9"]}}, "no image has the shot '9'"),
        ({"split": {"people": 2}, "protocol": "strangers"}, "needs 3 enrolled subjects"),
    ],
)
def test_invalid_protocols_raise_input_errors(manifest, settings, message):
    with pytest.raises(InputError, match=message):
        run_verification(manifest, **settings)


def test_degradations_add_labelled_tests_and_do_not_change_the_others(tmp_path):
    manifest, degradations = (
        write_dataset(tmp_path),
        ["occlusion", "blur", "low-resolution", "eye-jitter"],
    )
    settings = {"methods": ["pca"], "tests": ["side-light"]}
    undegraded, results = (
        run_verification(manifest, **settings),
        run_verification(manifest, **settings, degradations=degradations),
    )
    assert results.tables["results"]["synthetic"].tolist() == [False] + [True] * 4
    assert torch.equal(*(r.trials["pca", "side-light"][0].scores for r in (undegraded, results)))
    assert (
        results.tables["summary"]["d_prime"][1:] < results.tables["summary"]["d_prime"][0]
    ).all()
    key, jitter_only = (
        ("pca", "side-light+synthetic-eye-jitter"),
        run_verification(manifest, **settings, degradations=degradations[3:]),
    )
    assert torch.equal(jitter_only.trials[key][0].scores, results.trials[key][0].scores)
    assert degrade_images(torch.ones(5, 1, 32, 32), "occlusion", torch.rand(5, 4)).mean() == 0.75


def test_pairs_use_a_pca_of_other_subjects(manifest):
    rows = [("p0/0", "p0/1", "1"), ("p0/0", "p1/1", "0"), ("p1/2", "p1/3", "Yes")]
    lines = ["path1,path2,same", *(f"{a}.png,{b}.png,{label}" for a, b, label in rows)]
    (pairs := manifest.with_name("pairs.csv")).write_text("\n".join(lines))
    trials = run_verification(manifest, methods=["pca"], components=[9], pairs=pairs).trials[
        "pca", "pairs"
    ][0]
    pixels = load_faces(manifest, size=32).images.flatten(1).double()
    embeddings = torch.tensor(PCA(9, svd_solver="full").fit(pixels[14:]).transform(pixels))
    expected = torch.cosine_similarity(embeddings[[0, 0, 9]], embeddings[[1, 8, 10]])
    torch.testing.assert_close(trials.scores[:, 0], expected.float())
    assert trials.mated[:, 0].tolist() == [True, False, True]
    pairs.write_text("\n".join(lines).replace(",0", ",1"))
    with pytest.raises(InputError, match=r"row 3: same is '1'.*show p0 and p1"):
        run_verification(manifest, pairs=pairs)


def test_a_config_names_features_by_import_path(manifest):
    features = {"module": "torch.nn.AvgPool2d", "arguments": {"kernel_size": "1"}}
    custom, pixels = (
        run_verification(manifest, methods=["custom", "pca"], features=features)
        .tables["results"]
        .groupby("method")["eer"]
    )
    assert custom[1].tolist() == pixels[1].tolist()


def test_findings_follow_the_scores():
    mated, subject_indices = (
        torch.eye(60, dtype=torch.bool).repeat(4, 1),
        torch.arange(60).repeat(4),
    )
    rates, wavelets = ErrorRateAccumulator(60, 200, 0), ErrorRateAccumulator(60, 200, 0)

    def add_random_scores(accumulator, key, separations, counts):
        scores = (
            torch.randn(len(counts), 240, 60) + torch.tensor(separations).view(-1, 1, 1) * mated
        )
        accumulator.add_scores(key, scores, mated, ~mated, subject_indices, 0, None, counts)

    add_random_scores(rates, ("pgpca", "side"), [3.0, 1.0], [60, 200])
    add_random_scores(rates, ("dgpca", "side"), [1.0, 3.0], [60, 200])
    add_random_scores(
        wavelets,
        ("pgpca", "side"),
        [1 + (mu == 0) + nu / 3 for nu in range(5) for mu in range(8)],
        [200] * 40,
    )
    verdicts = [
        finding.verdict
        for finding in evaluate_serrano_claims(rates, wavelets, {"side": "side-light"})
    ]
    assert verdicts == ["holds", "not tested", "holds", "does not hold", "does not hold", "holds"]
