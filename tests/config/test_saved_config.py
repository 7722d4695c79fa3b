"""A run's `config.yaml` holds the values that were used, and repeats the run."""

import math
import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support import write_dataset

from torchface.commands.main import main
from torchface.config import dump_config, find_shipped_configs, load_config, resolve_methods
from torchface.config.sweeps import expand_sweep
from torchface.report.comparison import read_runs

# From release 0.2.0, for `quickstart methods=[pca,dgpca] components=null size=32 resamples=100`.
RELEASE_CONFIG = Path(__file__).with_name("saved_by_0.2.0.yaml")

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_config(name, *overrides, command="evaluate"):
    """Write `saved.yaml` as a run would, and return its values."""
    Path("saved.yaml").write_text(dump_config(load_config(name, overrides, command)))
    return YAML(typ="safe").load(Path("saved.yaml"))


def test_each_method_has_its_own_defaults():
    values = save_config("verification", "methods=[pca,dgpca,robust,wild]", "bank.orientations=4")
    pca, dgpca, robust, wild = values["methods"]
    assert pca == {
        "name": "pca",
        "base": "pca",
        "subspace": "pca",
        "classifier": {"scorer": "svm", "whiten": 0},
    }
    frequency = {"max_frequency": math.pi / 2}
    assert dgpca["bank"] == {"scales": 5, "sigma": 2 * math.pi, "stride": 4} | frequency
    assert robust["bank"] == {"scales": 8, "sigma": 1.3 * math.pi, "stride": 4} | frequency
    assert (robust["classifier"]["whiten"], robust["fusion"]) == (1, "mean")
    assert (wild["subspace"], wild["classifier"]) == ("block-lda", {"scorer": "plda"})
    assert values["bank"]["orientations"] == 4
    assert "scales" not in values["bank"]


@pytest.mark.parametrize(
    ("command", "overrides", "names", "components"),
    [
        ("evaluate", [], ["pca", "fgpca", "dgpca", "pgpca"], [*range(10, 201, 10)]),
        ("evaluate", ["study=wavelets"], ["pgpca"], [200]),
        ("evaluate", ["features=lbp", "subspace=none"], ["lbp"], None),
        ("train", [], ["robust"], [200]),
    ],
)
def test_default_methods_and_components_are_saved(command, overrides, names, components):
    values = save_config("verification", *overrides, command=command)
    assert [method["name"] for method in values["methods"]] == names
    assert values["components"] == components


def test_pairs_save_the_scorer_that_replaces_the_svm():
    (method,) = save_config("quickstart", "pairs=pairs.csv")["methods"]
    assert method["classifier"]["scorer"] == "cosine"


@pytest.mark.parametrize(
    ("command", "name", "overrides"),
    [
        *[("evaluate", name, []) for name in find_shipped_configs()],
        ("train", "verification", []),
        ("train", "lfw", []),
        ("train", "train", ["subspace=none", "finetune.steps=2"]),
        ("evaluate", "quickstart", ["model=model.safetensors"]),
        ("evaluate", "quickstart", ["pairs=pairs.csv"]),
        ("evaluate", "verification", ["features.module=a.b", "features.arguments={n: 1}"]),
        ("evaluate", "ablation", ["bank.sigma=3", "classifier.whiten=0.5", "equalize=false"]),
        ("evaluate", "quickstart", ["sweep={subspace: [null, lda, none], bank.sigma: [3, 4]}"]),
        ("evaluate", "verification", ["sweep.features=[pixels,downsampled]"]),
        ("evaluate", "verification", ["sweep.methods=[pca,robust]"]),
    ],
)
def test_saved_config_loads_as_the_original(command, name, overrides):
    values = save_config(name, *overrides, command=command)
    original, reloaded = (
        load_config(name, overrides, command),
        load_config("saved.yaml", [], command),
    )
    if original.study != "image_size":
        for expected, point in zip(expand_sweep(original), expand_sweep(reloaded), strict=True):
            assert resolve_methods(point.config) == resolve_methods(expected.config)
    assert save_config("saved.yaml", command=command) == values


@pytest.mark.parametrize("override", ["bank.sigma=3", "methods=robust", "subspace=none"])
def test_override_acts_on_a_saved_config_as_on_the_original(override):
    save_config("verification")
    expected = load_config("verification", [override], "evaluate")
    assert load_config("saved.yaml", [override], "evaluate") == expected


def test_edited_value_in_a_saved_config_is_used():
    save_config("quickstart")
    Path("saved.yaml").write_text(Path("saved.yaml").read_text().replace("scales: 5", "scales: 2"))
    (method,) = resolve_methods(load_config("saved.yaml", [], "evaluate"))
    assert (method.method, method.resolve_bank().scales) == ("pgpca", 2)


@pytest.mark.filterwarnings("default")
def test_config_of_release_0_2_runs_and_compares_as_equal():
    manifest = write_dataset(Path("faces"))
    assert main(["evaluate", str(RELEASE_CONFIG), f"data.path={manifest}", "output=new"]) == 0
    shutil.copytree("new", "old")
    text = RELEASE_CONFIG.read_text().replace("path: null", f"path: {manifest.absolute()}")
    Path("old/config.yaml").write_text(text)
    old, new = read_runs([Path("old"), Path("new")])
    assert old.settings == new.settings
    assert load_config("new/config.yaml", [], "evaluate") == load_config("old/config.yaml")
