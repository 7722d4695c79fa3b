"""A key is refused in the combinations in which it has no effect, and only in those."""

import re

import pytest

from torchface import InputError
from torchface.config import load_config

MODULE = "features.module=a.b"


def format_variants(*settings):
    entries = (f"{{name: v{index}, {keys}}}" for index, keys in enumerate(settings))
    return f"methods=[{', '.join(entries)}]"


@pytest.mark.parametrize(
    ("command", "overrides", "expected"),
    [
        (
            "evaluate",
            ["subspace=none", "components=10"],
            "components has no effect with the subspace",
        ),
        ("train", ["subspace=none", "components=10"], "components has no effect with the subspace"),
        (
            "evaluate",
            [format_variants("base: pca, subspace: none"), "components=all"],
            "components has no effect",
        ),
        (
            "evaluate",
            ["subspace=none", "sweep.components=[5,9]"],
            "sweep: components has no effect",
        ),
        ("train", ["fusion=learned", "finetune.steps=2"], "fusion=learned would replace"),
        (
            "train",
            [format_variants("base: pgpca, fusion: learned"), "finetune.steps=2"],
            "fusion=learned would replace",
        ),
        (
            "evaluate",
            [format_variants("base: pca", "base: dgpca, bank: {sigma: 2}"), "bank.sigma=3"],
            "bank.sigma has no effect",
        ),
        (
            "evaluate",
            [format_variants("base: pgpca, fusion: max"), "fusion=mean"],
            "fusion has no effect where each method sets its own",
        ),
        ("evaluate", ["model=m", "fusion=mean"], "fusion has no effect with a model"),
        ("evaluate", ["methods=pgpca", "bank.wavelets=3", "fusion=max"], "fusion has no effect"),
        ("evaluate", [MODULE, "fusion=max"], "fusion has no effect on a method with one channel"),
        ("evaluate", ["light=equalize", "equalize=false"], "equalize has no effect"),
        (
            "train",
            ["features=gabor-lbp", "methods=pgpca", "fusion=max", "finetune.steps=2"],
            "finetune.steps has no effect on gabor-lbp",
        ),
        (
            "train",
            ["features=gabor-lbp", "subspace=block-lda", "finetune.steps=2"],
            "finetune.steps has no effect on gabor-lbp",
        ),
        ("evaluate", ["enrol=false"], "enrol has no effect"),
        (
            "evaluate",
            [format_variants("base: pca, scorer: svm"), "pairs=p.csv"],
            "the method v0: classifier.scorer has no effect with pairs",
        ),
    ],
)
def test_inapplicable_key_is_refused(command, overrides, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        load_config("verification", overrides, command)


def test_resamples_needs_a_held_out_measure_or_bands():
    overrides = ["measures=fld", "resamples=200"]
    assert load_config("image_size", overrides, "evaluate").resamples == 200
    with pytest.raises(InputError, match="resamples has no effect"):
        load_config("image_size", [*overrides, "bands.cycles=[]"], "evaluate")


@pytest.mark.parametrize(("name", "command"), [("quickstart", "evaluate"), ("train", "train")])
def test_components_of_a_shipped_config_is_dropped(name, command):
    assert load_config(name, ["subspace=none"], command).components is None


@pytest.mark.parametrize(
    "overrides",
    [[format_variants("base: pca, subspace: none", "base: pca")], ["sweep.subspace=[none,pca]"]],
)
def test_components_is_accepted_if_one_method_or_point_uses_it(overrides):
    assert load_config("verification", [*overrides, "components=7"], "evaluate").components == [7]
