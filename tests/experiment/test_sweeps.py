"""A sweep gives what its points give alone, shares their loading, and resumes."""

import json
import os
import signal
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import CPU, run_verification, write_dataset
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.backend_context import Context
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from torchface import InputError
from torchface.commands.main import main
from torchface.config import VerificationConfig, dump_config, load_config
from torchface.config.sweeps import LOADING_KEYS, expand_sweep, sort_points
from torchface.experiment import runner
from torchface.experiment.loading import load_config_faces
from torchface.report.writer import STUDY_REPORTS
from torchface.studies import STUDIES, study_image_size

SMALL = ["methods=pca", "resamples=100", "device=cpu"]
PENALTY_SWEEP = "sweep.classifier.C=[0.001,1,1000]"
# Runs a command without figures, and calls `on_study`, which is defined before it, at each point.
WRAPPER_SCRIPT = """
from torchface.commands.main import main
from torchface.report.writer import STUDY_REPORTS
from torchface.studies import STUDIES
study = STUDIES["verification"]
STUDIES["verification"] = study._replace(run=lambda *args: on_study(*args) or study.run(*args))
STUDY_REPORTS["verification"] = STUDY_REPORTS["verification"]._replace(plot_sweep=lambda _: ())
sys.exit(main(sys.argv[1:]))
"""
KILL_SCRIPT = f"""
import os, sys
def on_study(faces, config, *_):
    if config.classifier.C == 10:
        os.kill(os.getpid(), 9)
{WRAPPER_SCRIPT}"""
RANK_SCRIPT = f"""
import os, sys
def on_study(faces, config, device, context, *_):
    line = f"rank {{os.environ['RANK']}} of {{context.world_size}}: {{config.classifier.C}}\\n"
    os.write(1, line.encode())
{WRAPPER_SCRIPT}"""
FEATURE_MODULE = """
from pathlib import Path
import torch
from sweep_helper import POWER
class Net(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path, self.scale = Path(path), torch.tensor(float(Path("scale.txt").read_text()))
    def forward(self, images):
        return (self.scale * images + float(self.path.read_text())).flatten(1) ** POWER
"""


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_dataset(
        tmp_path_factory.mktemp("faces"), subject_count=8, images_per_subject=7, noise=1.8
    )


@pytest.fixture
def command(manifest, tmp_path, monkeypatch):
    """The arguments of a small run without figures, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    report = STUDY_REPORTS["verification"]._replace(plot_sweep=lambda _: ())
    monkeypatch.setitem(STUDY_REPORTS, "verification", report)
    return ["evaluate", "quickstart", f"data.path={manifest}", "size=16", *SMALL]


@pytest.fixture
def penalties(monkeypatch):
    """The `classifier.C` of each study that lines. One in `interrupt_at` raises Ctrl-C, once."""

    class CallLog(list):
        interrupt_at = ()

    calls, entry = CallLog(), STUDIES["verification"]

    def run_study(faces, config, *arguments):
        if config.classifier.C in calls.interrupt_at:
            calls.interrupt_at = ()
            raise KeyboardInterrupt
        calls.append(config.classifier.C)
        return entry.run(faces, config, *arguments)

    monkeypatch.setitem(STUDIES, "verification", entry._replace(run=run_study))
    return calls


@pytest.fixture(scope="module")
def sweep_output(manifest, tmp_path_factory):
    output = tmp_path_factory.mktemp("sweep_output")
    grid = "sweep={components: [3, [5, all]], classifier: {whiten: [null, 1]}, size: [12, 16]}"
    arguments = [f"data.path={manifest}", f"output={output}", "save_scores=bob", grid, *SMALL]
    assert main(["evaluate", "quickstart", *arguments, "threshold_from=side-light"]) == 0
    return output


class TestGrid:
    def test_a_file_and_overrides_spell_it_in_any_way(self, tmp_path):
        text = "sweep:\n  classifier.C: [1, 2]\n  bank: {sigma: [3, null]}\n  seed: [1, 2]\n"
        (path := tmp_path / "a.yaml").write_text(text)
        overrides = [
            "sweep.classifier.C=[0.1,1e1,10]",
            "sweep.seed=null",
            "sweep.tests=[007,[a,b]]",
        ]
        config = load_config(path, overrides, "evaluate")
        assert config.sweep == {
            "classifier.C": [0.1, 10],
            "bank.sigma": [3, None],
            "tests": [["007"], ["a", "b"]],
        }
        path.write_text(dump_config(config))
        assert load_config(path, command="evaluate") == config
        assert not load_config(path, ["sweep=null"], "evaluate").sweep

    def test_the_other_keys_may_need_a_swept_one(self):
        config = load_config("quickstart", ["split.column=shot", "sweep.split.gallery=[1,[2,3]]"])
        assert [p.config.split.gallery for p in expand_sweep(config)] == [["1"], ["2", "3"]]

    @pytest.mark.parametrize(
        ("overrides", "message"),
        [
            (["sweep.classifier.c=[1,2]"], r"classifier.c: unknown key"),
            (["sweep.size=[16,2]"], "point size=2: size=2: input should be greater"),
            (["sweep.size=[]"], "size has no values"),
            (["sweep=[1,2]"], "must map keys to lists"),
            (["sweep.output=[a,b]"], "output holds for the whole run"),
            (["sweep.device=[cpu]"], "device holds for the whole run"),
            (["sweep.sweep.size=[16]"], "holds for the whole run"),
            (["sweep={bank: [{sigma: 2}], bank.sigma: [3]}"], "bank.sigma is part of bank"),
            (["methods=pca", "sweep.bank.sigma=[3,5]"], "bank.sigma has no effect on a method"),
            (["sweep.finetune.steps=[0,1]"], "no effect in evaluate"),
            (["size=16", "sweep.size=[8,9]"], "size has no effect, since it is swept"),
            (["bank.sigma=3", "sweep.methods=[pca]"], "bank.sigma has no effect"),
            ([f"sweep.{key}={[*range(10, 50)]}" for key in ("seed", "size")], "1,600 points"),
        ],
    )
    def test_an_invalid_grid_gives_one_line(self, overrides, message):
        with pytest.raises(InputError, match=message) as caught:
            load_config("quickstart", overrides, "evaluate")
        assert "\n" not in str(caught.value)

    def test_train_rejects_a_sweep(self):
        with pytest.raises(InputError, match="train fits one model"):
            load_config("train", [PENALTY_SWEEP], "train")

    def test_loading_varies_slowest_and_the_classifier_fastest(self):
        grid = "sweep={classifier.C: [2, 1], bank.sigma: [3, 5], size: [16, 12]}"
        config = load_config("quickstart", [grid])
        order = sort_points(expand_sweep(config), config.sweep)
        assert [point.number for point in order] == [0, 4, 2, 6, 1, 5, 3, 7]

    def test_loading_reads_only_the_keys_by_which_faces_are_shared(self, manifest):
        accessed_keys = set()

        class RecordingConfig(VerificationConfig):
            def __getattribute__(self, name):
                accessed_keys.add(name)
                return super().__getattribute__(name)

        config = RecordingConfig(data={"path": manifest}, size=8)
        accessed_keys.clear()
        load_config_faces(config, CPU)
        read, accessed_keys = accessed_keys & set(VerificationConfig.model_fields), set()
        STUDIES["verification"].get_preparation(config)  # which is in the cache key too
        assert {"data", "size"} <= read <= {*LOADING_KEYS, *accessed_keys}


class TestOutput:
    def test_each_point_equals_that_setting_alone(self, sweep_output, manifest):
        grid = [(c, w, s) for c in ([3], [5, "all"]) for w in (None, 1) for s in (12, 16)]
        for number, (components, whiten, size) in enumerate(grid):
            settings = {"components": components, "classifier": {"whiten": whiten}, "size": size}
            single_run = run_verification(
                manifest, methods=["pca"], threshold_from="side-light", **settings
            )
            for name, expected in single_run.tables.items():
                rows = pd.read_csv(sweep_output / f"{name}.csv").query(f"point == {number}")
                assert set(rows["size"]) == {size}
                assert set(rows["classifier.whiten"].fillna(-1)) == {whiten or -1}
                assert set(rows["sweep.components"]) == {"3" if components == [3] else "[5, all]"}
                pd.testing.assert_frame_equal(
                    rows.iloc[:, 4:].reset_index(drop=True),
                    expected.reset_index(drop=True),
                    check_dtype=False,
                    rtol=1e-6,
                )
            scores = pd.read_csv(sweep_output / f"scores/point-{number}/pca-side-light.csv")[
                "score"
            ]
            expected = single_run.trials["pca", "side-light"][0].scores.flatten().tolist()
            assert scores.tolist() == pytest.approx(expected, abs=1e-6)
        assert pd.read_csv(sweep_output / "results.csv")["point"].is_monotonic_increasing
        assert not list(sweep_output.glob(".*"))

    def test_the_best_point_is_selected_on_one_test_and_reported_on_the_other(self, sweep_output):
        summary = pd.read_csv(sweep_output / "summary.csv").set_index(["test", "point"])
        selection_eers = summary.loc["side-light", "eer"].tolist()
        (best,) = pd.read_csv(sweep_output / "best_points.csv").to_dict("records")
        assert len(set(selection_eers)) > 2
        assert best["point"] == selection_eers.index(min(selection_eers))
        assert (best["test"], best["chosen_on"]) == ("large-turn", "side-light")
        assert best["hter"] == summary.loc[("large-turn", best["point"]), "hter"]
        assert "biased" in (sweep_output / "report.html").read_text()

    def test_tensorboard_has_a_row_a_point(self, sweep_output):
        rates = (
            pd.read_csv(sweep_output / "summary.csv")
            .query("test == 'large-turn'")
            .to_dict("records")
        )
        assert len(rates) == 8
        for row in rates:
            events = EventAccumulator(
                str(sweep_output / f"tensorboard/point-{row['point']}")
            ).Reload()
            start = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
            values = parse_session_start_info_plugin_data(start).hparams
            assert values["size"].number_value == row["size"]
            assert values["components"].string_value == row["sweep.components"]
            assert events.Scalars("final_eer/large-turn/pca")[0].value == pytest.approx(row["eer"])

    def test_hparams_has_the_columns_of_all_sweeps(self, command):
        assert main([*command, "sweep.classifier.whiten=[0,1]", "output=runs/first"]) == 0
        assert main([*command, "methods=dgpca", "sweep.bank.sigma=[3]", "output=runs/second"]) == 0
        runs = EventMultiplexer().AddRunsFromDirectory("runs").Reload()
        context = Context(TBContext(data_provider=MultiplexerDataProvider(runs, "runs")))
        request = RequestContext()
        experiment = context.experiment_from_metadata(
            request,
            "",
            True,
            context.hparams_metadata(request, ""),
            context.hparams_from_data_provider(request, "", None),
        )
        assert {"classifier.whiten", "bank.sigma"} < {info.name for info in experiment.hparam_infos}
        metrics = {info.name.tag for info in experiment.metric_infos}
        assert {"final_eer/side-light/pca", "final_eer/side-light/dgpca"} < metrics

    def test_without_an_output_directory_no_file_is_written(self, sweep_output, command):
        config = load_config(sweep_output / "config.yaml", ["output=null"], "evaluate")
        experiment = runner.run_experiment(config)
        expected = pd.read_csv(sweep_output / "summary.csv")["eer"].tolist()
        assert experiment.tables["summary"]["eer"].tolist() == pytest.approx(expected)
        assert not list(Path().iterdir())

    def test_each_key_has_a_figure(self, sweep_output):
        for key in ("components", "classifier_whiten", "size"):
            assert (sweep_output / f"figures/sweep_{key}.pdf").stat().st_size
            assert pd.read_csv(sweep_output / f"figures/sweep_{key}.csv").equals(
                pd.read_csv(sweep_output / "summary.csv")
            )

    def test_the_saved_config_repeats_it_and_faces_load_once_a_size(
        self, sweep_output, command, monkeypatch
    ):
        sizes = []

        def load_faces(config, *arguments):
            sizes.append(config.size)
            return load_config_faces(config, *arguments)

        monkeypatch.setattr(runner, "load_config_faces", load_faces)
        assert main(["evaluate", str(sweep_output / "config.yaml"), "output=again"]) == 0
        assert Path("again/results.csv").read_text() == (sweep_output / "results.csv").read_text()
        assert sizes == [12, 16]

    def test_points_with_other_probes_are_not_compared(self, command, capsys, penalties):
        grid = "sweep={split.gallery_size: [1, 4], classifier: {scorer: [svm, cosine], C: [1, 2]}}"
        assert main([*command, grid, "output=o"]) == 0
        assert "on the test set biases its EER" in capsys.readouterr().out
        lowest = pd.read_csv("o/summary.csv").groupby("split.gallery_size")["eer"].min()
        best = pd.read_csv("o/best_points.csv").set_index("split.gallery_size")["eer"]
        assert best.to_dict() == lowest.to_dict()
        assert (len(pd.read_csv("o/summary.csv")), len(penalties)) == (8, 6)  # a cosine has no C

    def test_the_image_size_study(self, manifest, tmp_path, device):
        arguments = [f"data.path={manifest}", "sizes=[6,8]", "draws=1", "bands.cycles=[]"]
        arguments += ["measures=fld", "filters=none", f"device={device}"]
        grid = "sweep={half: [true, false]}"
        assert main(["evaluate", "image_size", *arguments, grid, f"output={tmp_path}"]) == 0
        config = load_config("image_size", arguments)
        single_run = study_image_size(
            load_config_faces(config, CPU), config, torch.device(device)
        ).tables["results"]
        table = pd.read_csv(tmp_path / "results.csv")
        assert table["half"].notna().tolist() == table["sweep.half"].tolist() == [1, 1, 0, 0]
        # On CUDA, the order of atomic additions changes the last bits from run to run.
        tolerance = {"rel": 0 if device == "cpu" else 1e-9, "abs": 0}
        assert table["value"][:2].tolist() == pytest.approx(
            single_run["value"].tolist(), **tolerance
        )
        plotted = pd.read_csv(tmp_path / "figures/sweep_half.csv")["value"][0]
        assert plotted == pytest.approx(single_run["value"].max(), **tolerance)


class TestResume:
    def test_ctrl_c_says_how_to_resume_and_loses_nothing(self, command, penalties, capsys):
        arguments, penalties.interrupt_at = [*command, PENALTY_SWEEP, "save_scores=pyeer"], [1000]
        assert main(arguments) == 130
        (output,) = Path("runs").absolute().iterdir()
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith("2 of 3 points are kept")
        assert last.endswith(f" output={output}")
        for other in ([], ["sweep.seed=[5,6]"]):
            assert main([*command, *other, f"output={output}"]) == 2
            assert "holds a stopped sweep" in capsys.readouterr().err
        assert main(["compare", str(output), "runs"]) == 2
        assert "not finished" in capsys.readouterr().err

        assert main([*arguments, f"output={output}"]) == 0
        assert penalties == [0.001, 1, 1000]
        assert main([*arguments, "output=complete"]) == 0
        files = [*Path("complete").glob("*.csv"), *Path("complete/scores").rglob("*.txt")]
        assert len(files) > 12
        for path in files:
            assert (output / path.relative_to("complete")).read_text() == path.read_text()
        assert main([*arguments, f"output={output}"]) == 2
        assert "is not empty" in capsys.readouterr().err

    @pytest.mark.parametrize("change", ["pixels", "column", "damage"])
    def test_a_point_of_other_data_is_computed_again(self, change, command, penalties):
        manifest = write_dataset(Path("set").absolute())
        arguments, penalties.interrupt_at = (
            [*command, f"data.path={manifest}", PENALTY_SWEEP, "output=o"],
            [1],
        )
        assert main([*arguments, "group_by=site"]) == 130
        if change == "pixels":
            write_dataset(manifest.parent, seed=1)
        elif change == "column":
            manifest.write_text(manifest.read_text().replace("north", "east"))
        else:
            (checkpoint,) = Path("o").rglob("*.json")
            checkpoint.write_text(checkpoint.read_text()[:500])
        assert main([*arguments, "group_by=site"]) == 0
        assert penalties == [0.001, 0.001, 1, 1000]

    @pytest.mark.parametrize("change", ["none", "helper", "weights", "argument"])
    def test_a_change_to_a_feature_module_is_computed_again(self, change, command, penalties):
        files = {"helper": "sweep_helper.py", "weights": "scale.txt", "argument": "shift.txt"}
        for name, text in zip(files.values(), ("POWER = 1", "1", "1"), strict=True):
            Path(name).write_text(text)
        Path("sweep_module.py").write_text(FEATURE_MODULE)
        features = "features={module: sweep_module.Net, arguments: {path: shift.txt}}"
        arguments = [*command, "methods=custom", features, PENALTY_SWEEP, "output=o"]
        penalties.interrupt_at = [1]
        assert main(arguments) == 130
        if change != "none":
            Path(files[change]).write_text(Path(files[change]).read_text() + ".5")
        for name in ("sweep_module", "sweep_helper"):
            del sys.modules[name]
        assert main(arguments) == 0
        assert penalties == ([0.001, 1, 1000] if change == "none" else [0.001, 0.001, 1, 1000])
        for name in ("sweep_module", "sweep_helper"):
            del sys.modules[name]

    @pytest.mark.parametrize(("pair_count", "study_count"), [(4, 1), (2, 2)])
    def test_changed_lfw_pairs_are_computed_again(
        self, pair_count, study_count, command, penalties
    ):
        def write_pairs(count):
            lines = [f"3 {count}"]
            for fold in range(3):
                names = [f"p{4 * fold + index}" for index in range(4)]
                lines += [f"{name} 1 2" for name in names[:count]]
                lines += [f"{names[index]} 3 {names[index - 1]} 4" for index in range(count)]
            Path("lfw/pairs.txt").write_text("\n".join(lines))

        for path in write_dataset(Path("set"), subject_count=12, images_per_subject=4).parent.glob(
            "p*/*.png"
        ):
            name = path.parent.name
            os.renames(path, f"lfw/{name}/{name}_{int(path.stem) + 1:04}.png")
        folds = [["4", *(f"p{4 * fold + index} 4" for index in range(4))] for fold in range(3)]
        Path("lfw/people.txt").write_text("\n".join(["3", *chain.from_iterable(folds)]))
        write_pairs(4)
        arguments = ["evaluate", "lfw", "data.landmarks=none", "size=16", *SMALL]
        arguments += ["components=5", "output=o"]
        assert main([*arguments, "sweep.data.path=[lfw,set]"]) == 2  # set/ is not LFW
        write_pairs(pair_count)
        assert main([*arguments, "sweep.data.path=[lfw]"]) == 0
        assert pd.read_csv("o/summary.csv")["mated"].item() == 3 * pair_count
        assert len(penalties) == study_count

    def test_a_point_that_fails_keeps_the_others(self, command, penalties, capsys):
        assert main([*command, "sweep.tests=[side-light,sied]", "output=o"]) == 2
        assert "point tests=sied: tests: there is no test" in capsys.readouterr().err
        assert main([*command, "sweep.tests=[side-light,large-turn]", "output=o"]) == 0
        assert len(penalties) == 3
        assert pd.read_csv("o/summary.csv")["test"].tolist() == ["side-light", "large-turn"]

    def test_a_missing_file_is_found_before_any_work(self, manifest, command, penalties, capsys):
        assert main([*command[:2], f"sweep.data.path=[{manifest},gone.csv]"]) == 2
        assert "no such file" in capsys.readouterr().err
        assert not penalties
        assert not list(Path().iterdir())

    @pytest.mark.slow
    def test_after_sigkill_two_ranks_share_the_rest(self, command):
        arguments = [*command, "sweep.classifier.C=[0.001,0.1,10,1000]"]
        killed = subprocess.run([sys.executable, "-c", KILL_SCRIPT, *arguments, "output=o"])
        assert killed.returncode == -signal.SIGKILL
        Path("rank.py").write_text(RANK_SCRIPT)
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        process = subprocess.run(
            [*launch, "rank.py", *arguments, "output=o"],
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        )
        lines = {line for line in process.stdout.splitlines() if line.startswith("rank")}
        assert lines == {"rank 0 of 1: 10.0", "rank 1 of 1: 1000.0"}
        assert main([*arguments, "output=one"]) == 0
        pd.testing.assert_frame_equal(
            pd.read_csv("o/results.csv"), pd.read_csv("one/results.csv"), rtol=1e-4
        )
        points = json.loads(Path("o/run.json").read_text())["points"]
        assert [point["values"]["classifier.C"] for point in points] == [0.001, 0.1, 10, 1000]
