"""`torchface.evaluate`, against the command that it mirrors."""

import copy
import os
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import generate_images, write_dataset
from torch import nn

import torchface
from torchface import InputError, load_faces
from torchface.commands.main import main
from torchface.config import VerificationConfig
from torchface.report.drawing import RenderedChart

SETTINGS = {"methods": ["pca", "dgpca"], "components": [4, 8], "resamples": 100}
NETWORK_STAGES = {"subspace": "none", "scorer": "cosine"}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_dataset(
        tmp_path_factory.mktemp("faces"),
        subject_count=8,
        images_per_subject=7,
        noise=1.8,
        eyes=True,
    )


@pytest.fixture(autouse=True)
def _skip_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chart = RenderedChart(b"", b"", 3.5, set())
    monkeypatch.setattr("torchface.report.drawing.render_chart", lambda _: chart)
    monkeypatch.setattr("torchface.report.tensorboard.write_figures", lambda *_: None)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("quickstart", {**SETTINGS, "size": 16}),
        ("quickstart", {**SETTINGS, "size": 16, "sweep": {"classifier.C": [0.01, 10]}}),
        ("image_size", {"sizes": [6, 8], "draws": 1, "bands.cycles": [], "measures": "fld"}),
    ],
)
def test_the_tables_are_the_commands_files(name, overrides, manifest, capfd):
    result = torchface.evaluate(name, data={"path": manifest}, **overrides)
    assert (capfd.readouterr(), list(Path().iterdir())) == (("", ""), [])
    arguments = [f"{key}={value}" for key, value in overrides.items()]
    assert main(["evaluate", name, f"data.path={manifest}", *arguments, "output=run"]) == 0
    for table_name, table in result.tables.items():
        expected = pd.read_csv(f"run/{table_name}.csv")
        pd.testing.assert_frame_equal(table, expected, check_dtype=False)
    for table_name in ("results", "summary", "comparisons"):
        table = getattr(result, table_name)
        assert table is result.tables[table_name] if table_name in result.tables else table.empty


def test_every_form_of_config_and_data_gives_the_same_results(manifest):
    values = {**SETTINGS, "size": 16, "frame": "wide", "data": {"path": str(manifest)}}
    original = copy.deepcopy(values)
    expected = torchface.evaluate(values, output="run").results
    assert values == original
    faces = load_faces(manifest, size=16, frame="wide")
    for result in (
        torchface.evaluate(Path("run/config.yaml")),
        torchface.evaluate(VerificationConfig(**values | {"size": 32}), size=16),
        torchface.evaluate(SETTINGS, data=faces),
        torchface.evaluate(
            SETTINGS | {"data": load_faces(manifest, size=16, frame="wide", equalize=False)}
        ),
    ):
        pd.testing.assert_frame_equal(result.results, expected)


def test_a_sweep_takes_tuples_and_ranges(manifest):
    config = {"methods": "pca", "tests": "side-light", "sweep": {"classifier.C": (1, 2)}}
    result = torchface.evaluate(
        config, data=load_faces(manifest, size=16), sweep={"seed": range(2)}
    )
    assert result.summary[["classifier.C", "seed"]].to_numpy().tolist() == [
        [1, 0], [1, 1], [2, 0], [2, 1],
    ]  # fmt: skip


def test_faces_from_memory_are_not_reported_as_the_sample_set():
    faces = load_faces(*generate_images(), size=16)
    result = torchface.evaluate(SETTINGS, data=faces, methods="pca", output="run")
    assert result.comparisons.empty
    assert "ORL" not in Path("run/report.html").read_text()
    assert not Path("run/figures/eigenfaces.png").exists()
    with pytest.raises(InputError, match="no such file"):
        torchface.evaluate("run/config.yaml")


def test_a_saved_model_takes_faces_that_are_loaded_like_its_gallery(manifest):
    faces = load_faces(manifest, size=16)
    torchface.Verifier("pca").fit(faces.where(condition="gallery")).save("model")
    expected = torchface.evaluate({"model": "model"}, data={"path": manifest}).summary
    actual = torchface.evaluate({"model": "model"}, data=faces).summary
    pd.testing.assert_frame_equal(actual, expected)
    for options in ({"size": 24}, {"size": 16, "equalize": False}):
        with pytest.raises(InputError, match=r"these faces"):
            torchface.evaluate({"model": "model"}, data=load_faces(manifest, **options))


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("missing", {}, "no config file missing"),
        (7, {}, "config=7"),
        ({}, {"metods": "pca"}, "did you mean methods"),
        ({"methods": ["pca"]}, {"bank": {"sigma": 3}}, "bank.sigma has no effect"),
        ({"size": 32}, {}, "size=32, but the faces were loaded with size=16"),
        ({}, {"size": 128}, "size=128, but"),
        ({}, {"data.landmarks": "none"}, "data.landmarks has no effect on loaded faces"),
        ({}, {"sweep": {"size": [16, 32]}}, "size has no effect on loaded faces"),
        ({}, {"light": "weber"}, "equalize=False"),
        ("image_size", {}, "data.path"),
    ],
)
def test_errors_are_input_errors(config, overrides, message, manifest):
    with pytest.raises(InputError, match=message):
        torchface.evaluate(config, data=load_faces(manifest, size=16), **overrides)


class NoisyNetwork(nn.Sequential):
    def forward(self, images):
        torch.rand(1, device=images.device)
        return super().forward(images)


def test_a_live_module_and_the_process_keep_their_state(manifest, monkeypatch, device):
    network = NoisyNetwork(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Tanh().eval())
    state, generator_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    monkeypatch.setitem(os.environ, "WORLD_SIZE", "2")  # as in a caller's own torchrun job
    methods = [{"name": "net", "features": network, **NETWORK_STAGES}]
    result = torchface.evaluate(
        {"data": {"path": manifest}}, size=16, methods=methods, device=device, output="run"
    )
    assert [module.training for module in network] == [True, True, True, False]
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert torch.is_grad_enabled()
    assert result.summary["eer"].between(0.01, 0.45).all()


def test_live_modules_score_as_plain_torch_does(manifest):
    networks = {name: nn.Sequential(nn.Conv2d(3, 2, 5), nn.Flatten()) for name in "ab"}
    methods = [
        {"name": name, "features": {"module": network, "mode": "rgb"}, **NETWORK_STAGES}
        for name, network in networks.items()
    ]
    faces = load_faces(manifest, size=16, mode="rgb")
    for data in (faces, {"path": manifest}):
        result = torchface.evaluate({"size": 16}, data=data, methods=methods, tests="side-light")
        for name, network in networks.items():
            gallery, probes = (
                network(faces.where(condition=condition).images).detach()
                for condition in ("gallery", "side-light")
            )
            templates = gallery.view(8, 3, -1).mean(1)
            expected = nn.functional.cosine_similarity(probes[:, None], templates, dim=2)
            (trials,) = result.point_results[0].trials[name, "side-light"]
            torch.testing.assert_close(trials.scores, expected, atol=1e-4, rtol=0)
