"""Subjects join and leave a fitted model, and leave no data behind."""

import json
import os
import shutil
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from support import generate_images, generate_tensors, save_image

from torchface import DataWarning, InputError, Verifier, load_faces
from torchface.commands.main import main

IMAGES, NAMES = generate_images(subject_count=80, images_per_subject=4, side=16, noise=0.4)
TRAINING_ROWS, COHORT_ROWS = slice(160), slice(240, 320)
FIXTURES = Path(__file__).parents[1] / "models"

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="chown and seteuid require root")


def fit_model(scorer="cosine", **options):
    gallery = load_faces(IMAGES[TRAINING_ROWS], NAMES[TRAINING_ROWS], size=16)
    model = Verifier("pca", 30, scorer=scorer)
    return model.fit(gallery, false_match_rate=0.01, **options)


def calibrate_model(model):
    return model.calibrate(IMAGES[COHORT_ROWS], NAMES[COHORT_ROWS], verbose=False)


def get_images(subject):
    return list(IMAGES[4 * subject : 4 * subject + 4])


def write_images(directory):
    """One directory for each subject, and a manifest for each part of the subjects."""
    rows = [(f"{name}/{row % 4}.png", name) for row, name in enumerate(NAMES)]
    for (path, _), image in zip(rows, IMAGES, strict=True):
        save_image(directory / path, image)
    for name, part in {
        "train": TRAINING_ROWS,
        "later": slice(160, 240),
        "cohort": COHORT_ROWS,
    }.items():
        table = pd.DataFrame(rows[part], columns=["path", "subject"])
        table.to_csv(directory / f"{name}.csv", index=False)


@pytest.mark.parametrize("scorer", ["cosine", "plda", "euclidean"])
def test_enrolling_and_removing_changes_no_other_score_or_threshold(scorer, device):
    model = calibrate_model(fit_model(scorer).to(device))
    scores, people, thresholds = model.score(IMAGES), model.people, model.thresholds
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.enroll("p25a", get_images(50)[:3])
    assert model.people == sorted([*people, "p25a"])
    other_columns = [model.people.index(name) for name in people]
    torch.testing.assert_close(model.score(IMAGES)[:, other_columns], scores)
    assert model.verify("p25a", get_images(50)[3]).accepted
    assert model.verify("p3", get_images(3)[0]).threshold == thresholds.verify
    assert model.thresholds.false_identification_rate > thresholds.false_identification_rate
    model.remove("p25a")
    assert model.thresholds == thresholds
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, state[name]) or tensor.numel() == state[name].numel() == 0


@pytest.mark.parametrize(("method", "scorer"), [("robust", "cosine"), ("dgpca", "plda")])
def test_a_subject_enrolled_later_gets_the_template_of_the_fit(method, scorer):
    images, labels = generate_tensors(subject_count=5, images_per_subject=3)
    complete = Verifier(method, 8, scorer=scorer).fit(images, labels)
    later = Verifier(method, 8, scorer=scorer).fit(images, labels, enrol=["p0", "p4"])
    for subject in (3, 1, 2):
        later.enrol(f"p{subject}", images[3 * subject : 3 * subject + 3])
    torch.testing.assert_close(later.score(images), complete.score(images), atol=1e-3, rtol=1e-3)


def test_invalid_enrolments_are_refused():
    model = calibrate_model(fit_model(enrol=False)).enrol("ann", get_images(50)[:2])
    for name, images, message in (
        ("bo", get_images(50)[2:], "show ann"),
        ("bo", get_images(50)[:1], "show ann"),
        ("ann", get_images(51), "enrolled already"),
        ("Ann", get_images(51), "differ only in case"),
        (" ", get_images(51), "empty"),
        ("bo", np.zeros((1, 16, 16), np.uint8), "blank"),
    ):
        with pytest.raises(InputError, match=message):
            model.enrol(name, images)
    with pytest.raises(InputError, match="same files"):
        model.enrol("bo", get_images(50), force=True)
    assert model.people == ["ann"]
    assert model.enrol("twin", get_images(50)[2:], force=True).people == ["ann", "twin"]


def test_a_model_that_cannot_enrol_names_the_setting_that_allows_it():
    model, images = fit_model("svm"), get_images(50)
    for call in (
        lambda: model.enrol("a", images),
        lambda: model.remove("p0"),
        lambda: model.match(*images[:2]),
        lambda: calibrate_model(model),
    ):
        with pytest.raises(InputError, match=r"classifier\.scorer=cosine"):
            call()


def test_removing_deletes_the_hashes_of_training_images_too():
    model = fit_model(enrol=False).enrol("ann", get_images(3)).remove("ann")
    assert not model.knows(load_faces(get_images(3), size=16)).any()
    assert model.knows(load_faces(get_images(4), size=16)).all()


def test_removing_deletes_a_subject_of_the_cohort(tmp_path):
    model = calibrate_model(fit_model(enrol=False)).enrol("p61", get_images(61))
    embeddings = [row.numpy().tobytes() for row in model.records.cohort.probes[:8]]
    model.remove("p60").remove("p61").save(tmp_path / "model")
    contents = (tmp_path / "model").read_bytes()
    assert not [part for part in (*embeddings, b"p60", b"p61") if part in contents]
    assert model.match(*get_images(50)[:2]).accepted


@pytest.mark.parametrize("subspace", ["kpca", "kfa"])
def test_a_kernel_subspace_cannot_forget_a_subject_of_training(subspace):
    gallery = load_faces(IMAGES[:24], NAMES[:24], size=16)
    model = Verifier("pca", 5, subspace=subspace, scorer="cosine").fit(gallery, enrol=["p1"])
    model.enrol("p2", get_images(2)).enrol("new", get_images(50))
    for name in ("p1", "p2"):
        with pytest.raises(InputError, match=r"kernel subspace.*train the model again"):
            model.remove(name)
    assert model.remove("new").people == ["p1", "p2"]


def test_a_model_of_format_2_keeps_its_later_subjects_uncalibrated():
    model = Verifier.load(FIXTURES / "format2/enrolled-later.safetensors")
    faces = load_faces(size=16)
    probe = faces.where(subject="s40").images[-1]
    assert not model.verify("s1", probe).accepted
    for call in (lambda: model.verify("s40", probe), lambda: model.match(probe, probe)):
        with pytest.raises(InputError, match=r"score is .*torchface calibrate \S+enrolled-later"):
            call()
    model.calibrate(faces.select(faces.table["subject"].str.match(r"s2\d")), verbose=False)
    assert model.verify("s40", faces.where(subject="s40").images[0]).accepted
    assert model.remove("s10").remove("s1").people == ["s2", "s4", "s40", "s5", "s6"]


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path)
    overrides = "methods=pca", "classifier.scorer=plda", "components=30", "size=16", "enrol=false"
    assert main(["train", "train", "data.path=train.csv", *overrides, "output=o"]) == 0
    (file := tmp_path / (model := "o/model.safetensors")).chmod(0o640)
    assert main(["identify", model, "p40/0.png"]) == 2
    for subject in range(40, 50):
        command = "enrol" if subject % 2 else "enroll"
        assert main([command, model, f"p{subject}", f"p{subject}/0.png", f"p{subject}/1.png"]) == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o640

    decisions = (
        ["verify", model, "p41", "p41/3.png"],
        ["identify", model, "p41/3.png"],
        ["match", model, "p55/0.png", "p55/1.png"],
    )
    for arguments in decisions:
        capsys.readouterr()
        assert main(arguments) == 2
        error = capsys.readouterr().err
        assert "score is" in error
        assert f"torchface calibrate {model} PATH" in error
        assert main([*arguments, "--threshold", "-100"]) == 0
    assert main(["calibrate", model]) == 2
    for source in ("--same-source", "cohort.csv"):
        assert main(["calibrate", model, source]) == 0
        assert "FMR 1.00% (" in capsys.readouterr().out
        assert [main(arguments) for arguments in decisions] == [0, 0, 0]
    assert main(["match", model, "p55/0.png", "p56/1.png"]) == 1
    contents = file.read_bytes()
    assert main(["enrol", model, "new", "p55/0.png", "missing.png"]) == 2
    assert main(["remove", model, "nobody"]) == 2
    assert file.read_bytes() == contents

    template = load_file(file)["weight"][0, -1].numpy().tobytes()
    capsys.readouterr()
    assert main(["remove", model, "p49", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["people"] == 9
    assert template in contents
    assert not [part for part in (template, b"p49") if part in file.read_bytes()]

    save_image(tmp_path / "p40/3.png", np.zeros((16, 16), np.uint8))  # a failure to acquire
    evaluate = ["evaluate", "verification", f"model={model}"]
    assert main([*evaluate, "data.path=later.csv", "output=e"]) == 0
    (summary,), opened = pd.read_csv("e/summary.csv").itertuples(), Verifier.load(model)
    scores, (verify, identify) = opened.score(IMAGES[196:240]), opened.thresholds_by_person()
    assert summary.fmr_strangers == pytest.approx((scores >= verify).double().mean())
    assert summary.fpir == pytest.approx((scores >= identify).any(1).double().mean())
    rows = [4 * subject + shot for subject in range(40, 49) for shot in (2, 3)]
    rows.remove(4 * 40 + 3)
    names = [identity.name for identity in opened.identify(IMAGES[rows])]
    assert summary.fnir == pytest.approx(1 - np.sum(np.array(names) == np.array(NAMES)[rows]) / 18)
    curve = pd.read_csv("e/figures/identification.csv")
    assert curve["fpir"].is_monotonic_decreasing
    assert curve["fnir"].is_monotonic_increasing
    assert curve["fnir"].min() >= 1 / 18 - 1e-9
    assert main([*evaluate, "data.path=cohort.csv", "output=c"]) == 2  # thresholds were set on it


def test_remove_leaves_the_name_in_no_file_of_the_output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row, name in enumerate(["=alice"] * 4 + NAMES[4:24]):
        save_image(tmp_path / f"faces/{name}/{row}.png", IMAGES[row])
    shutil.copyfile("faces/=alice/0.png", "faces/=alice/copy.png")
    Path("faces/=alice/notes.txt").write_text("skipped")
    overrides = "methods=pca", "classifier.scorer=cosine", "size=16", "false_match_rate=null"
    assert main(["train", "train", "data.path=faces", *overrides, "output=o"]) == 0
    shutil.copyfile("o/model.safetensors", "o/.partial-0123abcd-model.safetensors")
    row_count = len(pd.read_csv("o/split.csv"))
    Path("o/notes.csv").touch()  # the user's file
    assert main(["remove", "o/model.safetensors", "=alice"]) == 0
    assert [path for path in Path("o").iterdir() if b"alice" in path.read_bytes()] == []
    assert len(pd.read_csv("o/split.csv")) == row_count - 4


def test_concurrent_edits_lose_no_subject(tmp_path):
    fit_model(enrol=False).save(tmp_path / "model")

    def enrol_subject(subject):
        with Verifier.editing(tmp_path / "model") as model:
            model.enrol(f"p{subject}", get_images(subject))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(enrol_subject, range(50, 56)))
    assert Verifier.load(tmp_path / "model").people == [f"p{index}" for index in range(50, 56)]


@requires_root
def test_a_shared_model_keeps_its_owner_and_group_for_several_editors():
    owner, editor, group = 54321, 54322, 54323
    with tempfile.TemporaryDirectory() as directory:  # only its owner can enter tmp_path
        os.chown(directory, owner, group)
        Path(directory).chmod(0o770)
        fit_model().save(path := Path(directory, "model.safetensors"))
        os.chown(path, owner, group)
        path.chmod(0o660)
        with Verifier.editing(path) as model:
            model.remove("p1")
        assert (path.stat().st_uid, path.stat().st_gid) == (owner, group)
        previous_groups = os.getgroups()
        try:
            os.setgroups([group])
            os.seteuid(editor)
            with Verifier.editing(path) as model:
                model.remove("p2")
        finally:
            os.seteuid(0)
            os.setgroups(previous_groups)
        assert (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == (group, 0o660)
        assert len(Verifier.load(path).people) == 38


def test_a_subject_of_training_is_no_cohort_even_if_not_enrolled():
    images, labels = generate_tensors(subject_count=20, images_per_subject=6, side=16)
    model = Verifier("pca", 30, scorer="cosine").fit(images[::2], labels[::2], enrol=False)
    with pytest.warns(DataWarning, match="omits"), pytest.raises(InputError, match="too small"):
        model.calibrate(images[1::2], labels[1::2])
    for row in range(0, 120, 6):
        model.enrol(labels[row], images[row + 1 : row + 6 : 2], force=True)
    assert model.thresholds.cohort is None
    for row in range(0, 120, 6):
        model.remove(labels[row]).enrol(labels[row], images[row + 1 : row + 6 : 2], force=True)
    assert model.thresholds.cohort is None


def test_remove_covers_training_subjects_that_are_not_enrolled_and_aliases_in_the_cohort():
    model = calibrate_model(fit_model(enrol=False)).enrol("alias", get_images(60))
    model.remove("p0").remove("alias")
    assert len(model.records.images.content_hashes) == len(model.records.trained.name_hashes) == 156
    assert len(model.records.cohort.probes) == 76
    assert "p60" not in model.description.cohort_subjects
    kernel_model = Verifier("pca", 10, subspace="kpca", scorer="cosine")
    kernel_model.fit(IMAGES[:40:2], NAMES[:40:2], enrol=False).enrol("p0", IMAGES[1:2])
    with pytest.raises(InputError, match="cannot remove p0"):
        kernel_model.remove("p0")


def test_the_stated_target_holds_for_the_subjects_of_training_too():
    model = fit_model()
    model.calibrate(IMAGES[COHORT_ROWS], NAMES[COHORT_ROWS], false_match_rate=0.006, verbose=False)
    assert (model.thresholds.false_match_rate, model.thresholds.cohort_rate) == (0.01, 0.006)


@pytest.mark.parametrize(
    "edit_model",
    [
        lambda model: model.enrol("p50", get_images(50)),
        lambda model: model.remove("p3"),
        lambda model: model.calibrate(IMAGES[160:240], NAMES[160:240], verbose=False),
        lambda model: model.calibrate(same_source=True, verbose=False),
    ],
)
def test_an_interrupted_edit_leaves_the_model_unchanged(edit_model, monkeypatch):
    def interrupt_update(*arguments):
        raise KeyboardInterrupt

    model = calibrate_model(fit_model())
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    monkeypatch.setattr("torchface.verifier.enrolment.update_thresholds", interrupt_update)
    with pytest.raises(KeyboardInterrupt):
        edit_model(model)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert not model.removed_names
