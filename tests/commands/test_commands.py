import html
import json
import os
import signal
import subprocess
import sys
import time
import types
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from support import write_dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchface import Verifier, load_faces
from torchface.commands.main import main

ROOT = Path(__file__).parents[2]
NAMES = {"p0": "<b>x</b>", "p1": "=1+1", "p2": "[red]$a^$[/x]"}
SMALL = ["size=32", "resamples=100"]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    path = write_dataset(
        tmp_path_factory.mktemp("faces"), NAMES, subject_count=12, images_per_subject=7, noise=1.5
    )
    path.write_text(path.read_text().replace("large-turn", "=turn/<i>$^$"))
    return path


@pytest.fixture(scope="module")
def run_output(manifest, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    options = "components=[10,20]", "save_scores=[bob,pyeer,channels]", "group_by=subject"
    assert (
        main(
            [
                "evaluate",
                "verification",
                f"data.path={manifest}",
                f"output={output}",
                *SMALL,
                *options,
            ]
        )
        == 0
    )
    return output


def test_quickstart(tmp_path):
    command = [sys.executable, ROOT / "evaluate.py", ROOT / "configs/quickstart.yaml"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (output,) = (tmp_path / "runs").iterdir()
    assert pd.read_csv(output / "results.csv")["eer"].iloc[-1] == pytest.approx(0.017, abs=0.002)
    assert "pgpca" in process.stdout
    assert "AT&T" in process.stdout
    assert (output / "figures/eigenfaces.png").exists()


def test_the_output_records_the_run_and_shows_no_faces(run_output, manifest):
    assert set(json.loads((run_output / "timings.json").read_text())) == {
        "load",
        "compute",
        "report",
    }
    record = json.loads((run_output / "run.json").read_text())
    assert record["data_sha256"] == load_faces(manifest).digest
    assert record["versions"]["torch"] == torch.__version__
    assert pd.read_csv(run_output / "split.csv")["role"].value_counts()["gallery"] == 36
    figures = {path.stem for path in (run_output / "figures").glob("*.pdf")}
    assert {"filter_bank", "eer_by_components", "wavelet_map", "det", "cmc"} < figures
    assert not {"eigenfaces", "responses"} & figures


def test_figures_have_no_type_3_font_and_come_with_their_data(run_output):
    for path in (run_output / "figures").glob("*.pdf"):
        assert b"/Type3" not in path.read_bytes()
        assert b"/FontFile2" in path.read_bytes()  # embedded TrueType
        assert len(pd.read_csv(path.with_suffix(".csv")))
    for figure, table in (("eer_by_components", "results"), ("wavelet_map", "wavelets")):
        assert (run_output / f"figures/{figure}.csv").read_text() == (
            run_output / f"{table}.csv"
        ).read_text()
    rank1 = pd.read_csv(run_output / "figures/cmc.csv").query("rank == 1")["identified"]
    assert rank1.tolist() == pytest.approx(
        pd.read_csv(run_output / "summary.csv")["rank1"].tolist()
    )
    assert {"eer", "summary", "comparisons"} < {
        path.stem for path in (run_output / "latex").iterdir()
    }


def test_the_saved_config_repeats_the_run(run_output, tmp_path):
    assert (
        main(["evaluate", str(run_output / "config.yaml"), f"output={tmp_path}", "wavelets=false"])
        == 0
    )
    assert (tmp_path / "results.csv").read_text() == (run_output / "results.csv").read_text()


def test_names_stay_text(run_output):
    page = (run_output / "report.html").read_text()
    assert html.escape("<b>x</b>") in page
    assert not any(text in page for text in ("<b>", "<i>", "http:", "https:"))
    for path in run_output.rglob("*.csv"):
        assert not pd.read_csv(path, dtype=str).stack().str.startswith("=").any()


def test_tensorboard_events_read_back(run_output):
    events = EventAccumulator(str(run_output / "tensorboard")).Reload()
    rows = pd.read_csv(run_output / "results.csv").query(
        "method == 'pgpca' and test == 'side-light'"
    )
    curve = events.Scalars("eer_by_components/side-light/pgpca")
    assert [point.step for point in curve] == [10, 20]
    assert [point.value for point in curve] == pytest.approx(rows["eer"].tolist())
    assert [point.step for point in events.Scalars("eer_by_mu/side-light/nu=2")] == list(range(8))
    assert "figures/filter_bank" in events.Tags()["images"]
    assert events.Histograms("scores/side-light/pca/mated")[0].histogram_value.num == 24
    assert b"seed: 0" in events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")


@pytest.mark.filterwarnings("ignore")
def test_pyeer_and_metrics_read_the_score_files(run_output, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pkg_resources", types.ModuleType("gone from setuptools"))
    from pyeer import eer_info

    expected = pd.read_csv(run_output / "summary.csv").set_index(["method", "test"])["eer"][
        "fgpca", "side-light"
    ]
    lists = [run_output / f"scores/fgpca-side-light-{name}.txt" for name in ("genuine", "impostor")]
    read = getattr(eer_info, "__get_score")
    stats = eer_info.get_eer_stats(
        *([read(line) for line in p.read_text().splitlines()] for p in lists)
    )
    assert expected > 0
    assert stats.eer == pytest.approx(expected, abs=1 / 24)
    bob = run_output / "scores/fgpca-side-light.csv"
    assert bob.read_text().startswith(
        "bio_ref_subject_id,probe_subject_id,probe_key,probe_template_id,score\n"
    )
    for files in (lists, [bob]):
        capsys.readouterr()
        assert main(["metrics", *map(str, files), "--json"]) == 0
        metrics = json.loads(capsys.readouterr().out)
        assert (metrics["eer"], metrics["mated"]) == (pytest.approx(expected), 24)
    assert main(["metrics", str(bob)]) == 0
    assert "too few non-mated trials" in capsys.readouterr().out
    channels = np.load(run_output / "scores/pgpca-side-light-channels.npz")["scores"]
    fused = pd.read_csv(run_output / "scores/pgpca-side-light.csv")["score"]
    np.testing.assert_allclose(channels.mean(0).ravel(), fused, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.yaml"], "no config file"),
        (["quickstart", "sede=1"], "did you mean seed"),
        (["quickstart", "data.path=gone.csv"], "no such file"),
        (["quickstart", "device=cuda:99"], "cuda"),
        (["quickstart", "model=gone"], "no such file"),
    ],
)
def test_an_invalid_config_gives_one_line_and_no_output(arguments, message, tmp_path, capsys):
    assert main(["evaluate", *arguments, f"output={tmp_path / 'run'}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_an_earlier_run_is_never_overwritten(run_output, capsys):
    before = (run_output / "results.csv").read_text()
    for command in ("evaluate", "train"):
        assert main([command, "train", f"output={run_output}"]) == 2
        assert "is not empty" in capsys.readouterr().err
    assert (run_output / "results.csv").read_text() == before


def wait_until_stopped(process, timeout=60):
    """An orphan stays a zombie in a container whose first process does not reap it."""
    deadline = time.monotonic() + timeout
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_partial_result_or_worker(signal_number, manifest, tmp_path):
    command = [sys.executable, "-m", "torchface", "evaluate", "verification", *SMALL]
    command += [f"data.path={manifest}", f"output={tmp_path}/run"]

    def allow_ctrl_c():  # a shell's background jobs ignore it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    # With two threads, workers draw the figures.
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    with subprocess.Popen(
        command, preexec_fn=allow_ctrl_c, env=environment, stdout=subprocess.PIPE
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("run/.*/results.csv")):
            time.sleep(0.02)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        assert b"pgpca" in process.stdout.read()  # the results are printed before the report
    assert workers or sys.platform != "linux" or os.cpu_count() == 1
    for worker in workers:
        wait_until_stopped(worker)
    assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 130)
    remaining = [path.name for path in tmp_path.glob("run/*")]
    assert remaining == ([".partial-run"] if signal_number == signal.SIGKILL else [])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_stops_even_if_a_library_discards_the_interrupt(
    signal_number, manifest, tmp_path, monkeypatch, capsys, request
):
    def discard_interrupt(*_):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal_number)

    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal_number, previous_handler))
    monkeypatch.setattr("torchface.experiment.runner.write_report", discard_interrupt)
    overrides = f"data.path={manifest}", f"output={tmp_path}/run", *SMALL
    assert main(["evaluate", "verification", *overrides]) == 130
    assert capsys.readouterr().err.endswith("interrupted\n")
    assert not (tmp_path / "run").exists()
    assert signal.getsignal(signal_number) is signal.default_int_handler


def test_train_verify_identify_and_evaluate(manifest, tmp_path, capsys):
    data, model = f"data.path={manifest}", str(tmp_path / "a/model.safetensors")
    assert (
        main(
            [
                "train",
                "train",
                data,
                "size=32",
                f"output={tmp_path}/a",
                "finetune.steps=2",
                "false_match_rate=0.02",
            ]
        )
        == 0
    )
    events = EventAccumulator(str(tmp_path / "a/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2]
    assert [event.step for event in events.Scalars("held_out_eer")] == [0, 2]
    image, non_enrolled = (
        str(manifest.parent / "p1/0.png"),
        write_dataset(tmp_path / "new", seed=9).parent,
    )
    assert main(["verify", model, "=1+1", image]) == 0
    capsys.readouterr()
    assert main(["verify", model, "p5", image, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["accepted"] is False
    assert (
        main(["identify", model, image, str(non_enrolled / "p0/0.png"), "gone.png", "--json"]) == 2
    )
    answers = json.loads(capsys.readouterr().out)
    assert [answer.get("name", "error") for answer in answers] == ["=1+1", None, "error"]

    assert main(["evaluate", "quickstart", data, f"model={model}", f"output={tmp_path}/b"]) == 0
    row = pd.read_csv(tmp_path / "b/summary.csv").set_index("test").loc["side-light"]
    verifier, probes = (
        Verifier.load(model),
        load_faces(manifest, size=32).where(condition="side-light"),
    )
    rejected = [
        not verifier.verify(*pair).accepted
        for pair in zip(probes.labels, probes.images, strict=True)
    ]
    assert (row.method, row.fnmr) == ("robust", pytest.approx(np.mean(rejected)))
    leaky = "split.column=shot", "split.gallery=6"
    assert (
        main(["evaluate", "quickstart", data, f"model={model}", f"output={tmp_path}/c", *leaky])
        == 2
    )
    assert "in the gallery too" in capsys.readouterr().err


@pytest.mark.parametrize(
    "job",
    [
        [
            "evaluate.py",
            "verification",
            "size=32",
            "components=[10,20]",
            "methods=[pca,pgpca,robust]",
        ],
        [
            "evaluate.py",
            "image_size",
            "sizes=[6,8,10]",
            "draws=1",
            "bands.cycles=4",
            "measures=[fld,held-out]",
        ],
        [
            "train.py",
            "train",
            "size=32",
            "methods=pgpca",
            "finetune.steps=1",
            "false_match_rate=0.02",
        ],
    ],
    ids=["verification", "image_size", "train"],
)
@pytest.mark.slow
def test_two_ranks_give_the_results_of_one(job, manifest, tmp_path):
    options = [*job[1:], f"data.path={manifest}", "device=cpu"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, ROOT / job[0], *options], cwd=tmp_path, check=True)
    (two,), one = (tmp_path / "runs").iterdir(), tmp_path / "one"
    assert main([job[0].removesuffix(".py"), *options, f"output={one}"]) == 0
    if job[0] == "train.py":
        models = [Verifier.load(directory / "model.safetensors") for directory in (one, two)]
        faces = load_faces(manifest, size=32)
        torch.testing.assert_close(*(model.score(faces) for model in models), atol=1e-4, rtol=0)
        assert models[0].thresholds.verify == pytest.approx(models[1].thresholds.verify, abs=1e-4)
    else:
        tables = [pd.read_csv(directory / "results.csv") for directory in (one, two)]
        pd.testing.assert_frame_equal(*tables, rtol=1e-4)
