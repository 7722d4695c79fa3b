"""`torchface compare`, on runs of this release and in the form of the one before."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_curve
from support import write_dataset

from torchface.commands.main import main
from torchface.measures import draw_people
from torchface.report.drawing import RenderedChart

NAMES = {"p0": "=1+1", "p1": "NA", "p2": "007"}
SAVE_SCORES = "save_scores=bob"
RUNS = {
    "pca": ["methods=pca", SAVE_SCORES],
    "dgpca": ["methods=dgpca", SAVE_SCORES],
    "both": ["methods=[dgpca,pca]"],
    "sweep": ["methods=pca", SAVE_SCORES, "sweep.classifier.C=[1e-4,10]"],
    "blur": ["methods=pca", SAVE_SCORES, "degradations=blur"],
    "other-split": ["methods=pca", SAVE_SCORES, "seed=1"],
    "other-data": ["methods=pca", SAVE_SCORES, "data.keep.site=north"],
}


def render_nothing(chart):
    return RenderedChart(b"", b"", 3.5, set())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Runs with two random splits each."""
    directory = tmp_path_factory.mktemp("runs")
    manifest = write_dataset(
        directory / "faces", NAMES, subject_count=10, images_per_subject=7, noise=1.8
    )
    common = [f"data.path={manifest}"]
    arguments = [
        *common,
        "resamples=100",
        "size=16",
        "components=[4,12]",
        "split.gallery_size=3",
        "split.repeats=2",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchface.report.drawing.render_chart", render_nothing)
        patch.setattr("torchface.report.tensorboard.write_figures", lambda *_: None)
        for name, overrides in RUNS.items():
            assert (
                main(
                    ["evaluate", "quickstart", *arguments, *overrides, f"output={directory / name}"]
                )
                == 0
            )
        arguments = [
            *common,
            "sizes=[6,8]",
            "draws=1",
            "bands.cycles=[]",
            "measures=fld",
            "filters=none",
        ]
        for subject_count in (4, 6):
            output = f"output={directory}/sizes{subject_count}"
            assert (
                main(["evaluate", "image_size", *arguments, f"people={subject_count}", output]) == 0
            )
    return directory


@pytest.fixture
def compare(directory, tmp_path, monkeypatch, capsys):
    """The JSON of a comparison, which draws no figures."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchface.report.drawing.render_chart", render_nothing)

    def run_compare(*names):
        capsys.readouterr()
        assert main(["compare", *(str(directory / name) for name in names), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_compare


def compute_resampled_eers(run, method):
    """By scikit-learn's ROC, with each trial weighted by how often its subject is drawn."""
    rates = []
    for path in sorted(run.glob(f"scores/{method}-probe-round?.csv")):
        table = pd.read_csv(path, keep_default_na=False)
        subjects = pd.factorize(table["probe_subject_id"].str.lstrip("'"), sort=True)[0]
        is_same = table["probe_subject_id"] == table["bio_ref_subject_id"]
        for draw in draw_people(10, 100, 0).numpy():
            fmr, true_match_rate, _ = roc_curve(
                is_same, table["score"], sample_weight=draw[subjects]
            )
            rates.append(np.interp(0, fmr - (1 - true_match_rate), fmr))
    return np.reshape(rates, (2, 100)).mean(0)


def test_paired_intervals_are_those_of_one_run_with_both_methods(directory, compare):
    comparison = compare("pca", "dgpca")
    assert comparison["settings"] == {"methods": {"pca": ["pca"], "dgpca": ["dgpca"]}}
    assert (comparison["data"], comparison["notes"]) == ({}, [])
    (row,) = comparison["differences"]
    (joint,) = pd.read_csv(directory / "both/comparisons.csv").to_dict("records")
    assert {key: row[key] for key in joint} == pytest.approx(joint)
    differences = compute_resampled_eers(directory / "dgpca", "dgpca") - compute_resampled_eers(
        directory / "pca", "pca"
    )
    assert [row["low"], row["high"]] == pytest.approx(np.quantile(differences, [0.025, 0.975]))
    assert row["low"] < row["high"]
    assert 0 < row["p_value"] == row["p_holm"] < 1
    report_path = Path(comparison["report"])
    assert "p (Holm)" in report_path.read_text()
    assert (report_path.parent / "latex/eer.tex").read_text().count(r"\textbf") == 1


def test_a_sweeps_points_count_as_runs(compare):
    comparison = compare("pca", "sweep")
    assert comparison["settings"] == {"classifier.C": {"pca": 10, "sweep": {"sweep": [1e-4, 10]}}}
    low, is_same = comparison["differences"]
    assert (low["run"], is_same["run"]) == ("sweep: classifier.C=0.0001", "sweep: classifier.C=10")
    assert low["low"] < low["high"]
    assert (is_same["difference"], is_same["low"], is_same["high"]) == (0, 0, 0)
    assert (is_same["p_value"], low["p_holm"]) == (1, pytest.approx(min(1, 2 * low["p_value"])))
    for name in ("eer_by_components", "det", "cmc"):
        figure_data = pd.read_csv(Path(comparison["report"]).parent / f"figures/{name}.csv")
        assert set(figure_data["line"]) == {"pca", low["run"], is_same["run"]}


@pytest.mark.parametrize(
    ("other", "note", "data"),
    [
        ("other-split", "not comparable on probe: their probes or their folds differ", set()),
        ("other-data", "not comparable: their data differ", {"data_sha256", "people", "images"}),
    ],
)
def test_runs_on_other_probes_get_no_difference(other, note, data, compare):
    comparison = compare("pca", other)
    assert note in comparison["notes"][0]
    assert (comparison["differences"], len(comparison["results"]), set(comparison["data"])) == (
        [],
        2,
        data,
    )


def test_a_degraded_test_has_the_probes_of_its_source(directory, compare):
    copy = Path(shutil.copytree(directory / "blur", "copy")).absolute()
    rows = compare("blur", copy)["differences"]
    expected = [("probe", 0, 0), ("probe+synthetic-blur", 0, 0)]
    assert [(row["test"], row["low"], row["high"]) for row in rows] == expected


def test_without_all_scores_there_is_no_interval(directory, compare):
    incomplete = Path(shutil.copytree(directory / "pca", "incomplete")).absolute()
    (incomplete / "scores/pca-probe-round1.csv").unlink()
    for other in ("both", incomplete):
        comparison = compare("pca", other)
        (row,) = comparison["differences"]
        assert (row["difference"], row["low"], row["significant"]) == (0, None, None)
        assert (row["p_value"], row["p_holm"]) == (None, None)
        assert f"{Path(other).name} has no complete score files" in comparison["notes"][0]


def test_the_report_of_an_older_run_overlays_curves_from_its_scores(directory, tmp_path, capsys):
    old = Path(shutil.copytree(directory / "pca", tmp_path / "<i>old"))
    shutil.rmtree(old / "figures")
    (old / "config.yaml").write_text((old / "config.yaml").read_text().replace("sweep: {}\n", ""))
    record = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps({k: v for k, v in record.items() if k != "framing"}))
    output = tmp_path / "out"
    assert main(["compare", str(old), str(directory / "pca"), "--output", str(output)]) == 0
    assert "The runs have the same settings and data." in capsys.readouterr().out
    det = pd.read_csv(output / "figures/det.csv").set_index("run")[["round", "fmr", "fnmr"]]
    np.testing.assert_allclose(det.loc["<i>old"], det.loc["pca"])
    assert len(pd.read_csv(output / "figures/eer_by_components.csv")) == 4
    assert "<i>" not in (output / "report.html").read_text()
    assert "$<$i$>$old" in (output / "latex/eer.tex").read_text()


def test_image_size_runs(directory, compare):
    comparison = compare("sizes4", "sizes6")
    assert comparison["settings"] == {"people": {"sizes4": 4, "sizes6": 6}}
    assert "not comparable" in comparison["notes"][0]
    values = pd.read_csv(directory / "sizes6/results.csv")["value"]
    assert comparison["results"][1]["value"] == pytest.approx(values.max())
    curves = pd.read_csv(Path(comparison["report"]).parent / "figures/fld.csv")
    assert curves.query("run == 'sizes6'")["value"].tolist() == pytest.approx(values.tolist())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("gone", "is not a directory"),
        ("faces", "is not a finished run"),
        ("pca", "two or more run directories, each once"),
        ("sizes4", "are not comparable"),
        ("damaged", "is a damaged run"),
    ],
)
def test_an_invalid_run_gives_one_line_and_no_output(other, message, directory, tmp_path, capsys):
    if other == "damaged":
        (shutil.copytree(directory / "pca", directory / other) / "summary.csv").write_text(
            "a,b\n1,2\n"
        )
    assert (
        main(["compare", f"{directory}/pca", f"{directory / other}", f"--output={tmp_path}/o"]) == 2
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
