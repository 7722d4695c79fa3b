"""Walk the config schema: changing any key either changes an output or is refused.

A new key fails here until it has an entry in `CASES`, and a row in docs/config.md.
"""

import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import get_args
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import CPU, write_dataset

from torchface import InputError
from torchface.commands.main import main
from torchface.config import (
    FrequencyTuningConfig,
    ImageSizeConfig,
    Settings,
    Variant,
    VerificationConfig,
    load_config,
)
from torchface.config.base import is_subkey
from torchface.config.sweeps import expand_sweep
from torchface.experiment.runner import PointRunner


class Network(torch.nn.Module):
    """It takes any number of channels, and is nonlinear, so that a shift of its input matters."""

    def __init__(self, channel_count=2):
        super().__init__()
        self.convolution = torch.nn.Conv2d(1, channel_count, 3)

    def forward(self, images):
        return self.convolution(images.sum(1, keepdim=True)).tanh()


def walk_schema(annotation, prefix=""):
    """Yield the dotted keys of each `Settings` class in `annotation`, apart from `Variant`."""
    for argument in get_args(annotation):
        yield from walk_schema(argument, prefix)
    if isinstance(annotation, type) and issubclass(annotation, Settings) and annotation != Variant:
        for name, field in annotation.model_fields.items():
            is_section = isinstance(field.annotation, type) and issubclass(
                field.annotation, Settings
            )
            if not is_section:
                yield prefix + name
            yield from walk_schema(field.annotation, f"{prefix}{name}.")


VERIFICATION_KEYS = list(walk_schema(VerificationConfig))
IMAGE_SIZE_KEYS = list(walk_schema(ImageSizeConfig))
TUNING_KEYS = list(walk_schema(FrequencyTuningConfig))
# A variant's `bank` and `classifier` have the keys of the top-level sections.
VARIANT_KEYS = [
    key
    for name in Variant.model_fields
    for key in (
        [key for key in VERIFICATION_KEYS if is_subkey(key, [name])]
        if name in ("bank", "classifier")
        else [name]
    )
]

NOMINAL = "data.path=faces/no_eyes.csv data.landmarks={reye:[9,12],leye:[23,12]}"
BY_COLUMN = "split.column=shot split.gallery=[0,1,2]"
MODULE = "methods=custom features.module=test_every_key.Network"
FINETUNE = "finetune.steps=2"
CALIBRATED = "data.path=other/manifest.csv false_match_rate=0.1"
# Enough bands that the bootstrap interval of some peak depends on the number of samples.
MANY_BANDS = "bands.cycles=[2,4,5,6,7,8,9,10,12,14,16,19] bands.octaves=[0.5,1] bands.size=64"
PAPER_BANK = "bank.scales=5 bank.orientations=8"

# For each key: its changed value, then the overrides that both runs need for it to apply.
CASES = {
    "study": f"wavelets wavelets=true {PAPER_BANK}",
    "output": "faces",
    "device": "cuda:99",
    "seed": "1 split.gallery_size=3",
    "resamples": f"1000 {MANY_BANDS} people=null",
    "show_faces": "true",
    "sweep": "{seed:[0,1]}",
    "data.path": "other/manifest.csv",
    "data.layout": "folders data.path=faces",
    "data.root": "other",
    "data.pattern": r"(?P<subject>p[0-4]).* data.path=flat data.pattern=(?P<subject>p\d).*",
    "data.signatures": "frgc/fewer.xml data.path=frgc data.layout=frgc",
    "data.landmarks": "none",
    "data.landmarks.reye": f"[8,11] {NOMINAL}",
    "data.landmarks.leye": f"[24,13] {NOMINAL}",
    "data.landmarks.mouth": f"[16,22] {NOMINAL}",
    "data.landmarks.image_size": f"[64,64] {NOMINAL}",
    "data.detector_weights": "missing.pth data.landmarks=detect",
    "data.keep": "{subject:[p0,p1,p2,p3]}",
    "data.max_light_angle": "45",
    "methods": "dgpca",
    "components": "3",
    "tests": "side-light",
    "protocol": "strangers",
    "split.gallery_size": "2",
    "split.repeats": "2 split.gallery_size=3",
    "split.column": f"reversed_shot {BY_COLUMN}",
    "split.gallery": f"[0,1] {BY_COLUMN}",
    "split.tests": f"{{last:5}} {BY_COLUMN}",
    "split.background": "p0",
    "split.people": "4",
    "pairs": "pairs.csv",
    "degradations": "blur",
    "kinds": "{side-light:occlusion} methods=fgpca",
    "size": "12",
    "frame": "wide",
    "equalize": "false",
    "light": "tan-triggs",
    "bank.scales": "1",
    "bank.orientations": "3",
    "bank.sigma": "3",
    "bank.max_frequency": "1",
    "bank.stride": "2",
    "bank.border": "zeros",
    "bank.output": "phase",
    "bank.learnable": "true",
    "bank.wavelets": "[0,1]",
    "features": "pixels",
    "features.module": f"torch.nn.Tanh {MODULE}",
    "features.arguments": f"{{channel_count:3}} {MODULE}",
    "features.weights": f"weights.safetensors {MODULE}",
    "features.output": f"convolution {MODULE}",
    "features.mode": f"rgb {MODULE}",
    "features.size": f"12 {MODULE}",
    "features.mean": f"0.5 {MODULE}",
    "features.std": f"0.2 {MODULE}",
    "features.file": "second.npz methods=custom features.file=first.npz",
    "features.colours": f"3 {MODULE}",
    "features.parallel": f"true {MODULE}",
    "subspace": "lda",
    "classifier.scorer": "cosine",
    "classifier.C": "0.1",
    "classifier.loss": "squared_hinge",
    "classifier.class_weight": "balanced",
    "classifier.whiten": "1",
    "classifier.normalize": f"true {CALIBRATED}",
    "fusion": f"median {CALIBRATED}",
    "model": "trained/model.safetensors",
    "wavelets": f"true {PAPER_BANK}",
    "fmr": "0.1",
    "threshold_from": "side-light",
    "group_by": "site",
    "save_scores": "bob",
    "false_match_rate": f"0.2 {CALIBRATED}",
    "enrol": "false classifier.scorer=cosine",
    "finetune.steps": "1",
    "finetune.people": f"3 {FINETUNE}",
    "finetune.learning_rate": f"0.1 {FINETUNE}",
    "finetune.module_learning_rate": f"0.1 {FINETUNE} {MODULE}",
    "finetune.checkpoint_every": f"1 {FINETUNE}",
    "finetune.resume": f"true {FINETUNE}",
    "sizes": "[8,10]",
    "filters": "weber",
    "measures": "fld",
    "order": "paper",
    "window": "radial",
    "people": "5",
    "min_images": "6 people=null",
    "images": "4 neighbours=2",
    "draws": "2",
    "criterion": "J2",
    "neighbours": "2",
    "shrinkage": "0.5",
    "smoothness": "1 filters=weber",
    "sigma_factors": "3",
    "fixed_sigma_sizes": "9",
    "half": "false",
    "bands.cycles": "3",
    "bands.octaves": "0.5",
    "bands.size": "20",
    "noise.cycles": "3",
    "noise.octaves": "0.5",
    "noise.levels": "0.3",
    "name": "other",
    "base": "dgpca",
    "scorer": "cosine",
    "scores": "scores.csv",
}
# These change files and no table, so their cases run the whole command.
FILE_KEYS = ("output", "device", "show_faces", "save_scores")
# Their cases name a device, path, image size or checkpoint that cannot be used, and so must fail.
UNSATISFIABLE_KEYS = (
    "output",
    "device",
    "data.detector_weights",
    "data.landmarks.image_size",
    "finetune.resume",
)
# Like a manifest's `mouth` columns, it describes the data, and only the image-size study reads it.
MOUTH_KEY = "data.landmarks.mouth"
TRAINING_KEYS = ("false_match_rate", "enrol", "finetune", "bank.learnable")
EVALUATION_KEYS = (
    "study", "resamples", "show_faces", "sweep", "tests", "protocol", "split.repeats",
    "split.tests", "pairs", "degradations", "kinds", "model", "wavelets", "fmr", "threshold_from",
    "group_by", "save_scores", "features.file",
)  # fmt: skip
NON_TUNING_KEYS = (
    *TRAINING_KEYS, "protocol", "split.repeats", "pairs", "degradations", "kinds", "model",
    "wavelets", "fmr", "threshold_from", "group_by", "save_scores", "features.file",
)  # fmt: skip
REFUSED_KEYS = {
    "verification": TRAINING_KEYS,
    "train": EVALUATION_KEYS,
    "frequency_tuning": NON_TUNING_KEYS,
}

# The values that make each run small. They are in files that stand in for shipped configs, since a
# key in a user's file would be refused in the cases where it has no effect.
VERIFICATION = """
methods: pgpca
bank: {scales: 2, orientations: 2}
components: 5
size: 16
resamples: 100
wavelets: false
false_match_rate: null"""
IMAGE_SIZE = """
study: image_size
sizes: 8
filters: none
draws: 1
people: 3
resamples: 100
fixed_sigma_sizes: 8
bands: {cycles: 2, octaves: 1, size: 16}"""
FREQUENCY_TUNING = """
study: frequency_tuning
noise: {cycles: [2, 3.5], levels: [0.01, 0.1, 0.2, 1]}"""
CONFIGS = {
    "verification": VERIFICATION,
    "train": VERIFICATION,
    "image_size": IMAGE_SIZE,
    "frequency_tuning": VERIFICATION + FREQUENCY_TUNING,
}


def write_inputs():
    """Write 6 subjects in each of four layouts, and 12 others, who suffice for calibration."""
    write_dataset(Path("other"), eyes=True, subject_count=12, seed=1, noise=1)
    manifest = write_dataset(Path("faces"), eyes=True, subject_count=6, noise=1)
    table = pd.read_csv(manifest).iloc[:-1]  # the last subject has one image fewer
    table = table.assign(
        reversed_shot=5 - table["shot"], azimuth=50 - 10 * table["shot"], elevation=0
    )
    table.to_csv(manifest, index=False)
    table.filter(regex="^(?!.eye)").to_csv("faces/no_eyes.csv", index=False)
    pairs = [(f"p{a}/0.png", f"p{b}/1.png", int(a == b)) for a in range(4) for b in range(4)]
    pd.DataFrame(pairs, columns=["path1", "path2", "same"]).to_csv("pairs.csv", index=False)
    torch.manual_seed(1)  # a config builds its module with the seed 0
    save_file(Network().state_dict(), "weights.safetensors")
    rng = np.random.default_rng(0)
    for name in ("first", "second"):
        np.savez(name, paths=table["path"].to_numpy(str), embeddings=rng.random((len(table), 8)))
    probes = table[table["condition"] != "gallery"]
    trials = pd.DataFrame({"probe_key": probes["path"], "probe_subject_id": probes["subject"]})
    trials = trials.merge(pd.Series(table["subject"].unique(), name="bio_ref_subject_id"), "cross")
    trials.assign(score=rng.random(len(trials))).to_csv("scores.csv", index=False)

    names = table["path"].str.replace("/", "_")
    Path("flat").mkdir()
    for path, name in zip(table["path"], names, strict=True):
        shutil.copyfile(f"faces/{path}", f"flat/{name}")
    shutil.copytree("flat", "frgc")
    eyes = '<LeftEyeCenter x="23" y="12"/><RightEyeCenter x="9" y="12"/>'
    recordings = [f'<Recording recording_id="{name}">{eyes}</Recording>' for name in names]
    signatures = [
        f'<biometric-signature name="{subject}"><presentation name="{name}" file-name="{name}"/>'
        "</biometric-signature>"
        for subject, name in zip(table["subject"], names, strict=True)
    ]
    files = {"FRGC_2.0_Metadata": recordings, "FRGC_Exp_2.0.1_Target": signatures}
    for stem, elements in (
        files | {"fewer": [text for text in signatures if "_0" not in text]}
    ).items():
        Path(f"frgc/{stem}.xml").write_text(f"<root>{''.join(elements)}</root>")
    for name, text in CONFIGS.items():
        Path(f"{name}.yaml").write_text(f"{text}\ndata: {{path: faces/manifest.csv}}\n")


@pytest.fixture(scope="module", autouse=True)
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("every_key")
    shipped = {name: directory / f"{name}.yaml" for name in CONFIGS}
    with (
        contextlib.chdir(directory),
        mock.patch("torchface.config.loading.find_shipped_configs", return_value=shipped),
    ):
        write_inputs()
        assert main(["train", "train", "methods=dgpca", "output=trained"]) == 0
        yield


def run_study(name, overrides):
    """Return the study's tables, findings and scores, without writing a report."""
    outputs = []
    for point in expand_sweep(load_config(name, overrides, "evaluate")):
        results = PointRunner(CPU).run_point(point.config).result
        outputs += [table.to_csv() for table in results.tables.values()] + results.findings
        outputs += [
            fold.scores.numpy().tobytes() for folds in results.trials.values() for fold in folds
        ]
    return outputs


def save_blank_figure(figure, path, **options):
    """Replace `Figure.savefig`, which takes most of a run's time."""
    Image.new("RGB", (4, 4)).save(path, "PNG")


def run_command(name, overrides):
    """Return the names of the command's files, and what a trained model holds besides settings."""
    command = "train" if name == "train" else "evaluate"
    output = Path(tempfile.mkdtemp(dir="."))
    with (
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        mock.patch("matplotlib.figure.Figure.savefig", save_blank_figure),
        mock.patch("os.replace", wraps=os.replace) as replace,
    ):
        if main([command, name, f"output={output}", *overrides]) == 2:
            raise InputError(stderr.getvalue())
    files = sorted(
        str(path.relative_to(output)) for path in output.rglob("*") if "tfevents" not in path.name
    )
    if not (path := output / "model.safetensors").exists():
        return files
    tensors = {key: tensor.numpy().tobytes() for key, tensor in load_file(path).items()}
    write_count = sum("checkpoint" in str(call.args[1]) for call in replace.call_args_list)
    with safe_open(path, "pt") as file:  # the metadata repeat the settings, so take only results
        thresholds = re.findall(r'"threshold": ?[^,]+', str(file.metadata()))
    return files, tensors, thresholds, write_count


@functools.cache
def get_outputs(name, overrides, needs_files):
    # The cases are split at spaces, but YAML needs one after a colon.
    overrides = [text.replace(":", ": ") if "{" in text else text for text in overrides]
    return (run_command if needs_files or name == "train" else run_study)(name, overrides)


def check_key(name, key, refused_keys, build_overrides):
    assert key in CASES, f"add a case for the key {key}"
    value, *context = CASES[key].split()
    study_keys = IMAGE_SIZE_KEYS if name == "image_size" else VERIFICATION_KEYS
    context_keys = {other for other in study_keys if not is_subkey(other, refused_keys)}
    context = [text for text in context if text.partition("=")[0] in context_keys]
    baseline, changed = build_overrides(context, value)
    needs_files = key in FILE_KEYS
    if is_subkey(key, [*refused_keys, *UNSATISFIABLE_KEYS]):
        # The message names the key or the value. An image size is written as 64×64.
        expected = [key.rpartition(".")[2], value.strip("[]").replace(",", "×")]
        with pytest.raises(InputError, match="|".join(map(re.escape, expected))):
            get_outputs(name, tuple(changed), needs_files)
    else:
        outputs = [get_outputs(name, tuple(run), needs_files) for run in (baseline, changed)]
        assert outputs[0] != outputs[1], f"{key} is accepted and ignored"


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *[
            (name, key)
            for name in ("verification", "train")
            for key in VERIFICATION_KEYS
            if key != MOUTH_KEY
        ],
        *[("image_size", key) for key in IMAGE_SIZE_KEYS if key != "study"],
        *[("frequency_tuning", key) for key in TUNING_KEYS if key not in ("study", MOUTH_KEY)],
    ],
)
def test_key_changes_an_output_or_is_refused(name, key):
    refused_keys = REFUSED_KEYS.get(name, ())
    check_key(
        name, key, refused_keys, lambda context, value: (context, [*context, f"{key}={value}"])
    )


@pytest.mark.parametrize("key", VARIANT_KEYS)
def test_variant_key_changes_an_output_or_is_refused(key):
    def build_overrides(context, value):
        section, _, name = key.rpartition(".")
        change = {section: f"{{{name}:{value}}}"} if section else {name: value}
        variant = {"name": "x", "base": "pgpca"}
        entries = (",".join(map(":".join, keys.items())) for keys in (variant, variant | change))
        return [[*context, f"methods=[{{{entry}}}]"] for entry in entries]

    check_key("verification", key, TRAINING_KEYS, build_overrides)


@pytest.mark.parametrize(
    ("name", "overrides"), [*((name, ()) for name in CONFIGS), ("train", tuple(CALIBRATED.split()))]
)
def test_outputs_are_equal_without_a_change(name, overrides):
    assert get_outputs.__wrapped__(name, overrides, False) == get_outputs(name, overrides, False)


def test_every_key_is_documented_and_no_case_is_stale():
    manual = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    keys = {*VERIFICATION_KEYS, *IMAGE_SIZE_KEYS, *TUNING_KEYS}
    assert [key for key in keys if f"`{key}`" not in manual] == []
    assert CASES.keys() == keys | set(VARIANT_KEYS)
