"""LFW's protocol, on a small set in its layout."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from support import CPU, generate_images, save_image

from torchface import InputError, Verifier, load_faces
from torchface.commands.main import main
from torchface.config import Variant, load_config
from torchface.data import FaceBatch
from torchface.data.detection.geometry import TEMPLATE, Face
from torchface.data.framing import select_nominal_face
from torchface.data.layouts import LFW_EYES
from torchface.data.preparation import DETECTED
from torchface.experiment.loading import load_config_faces
from torchface.pipeline import fit_pipelines
from torchface.pipeline.descriptors import Pixels
from torchface.report.record import write_scores
from torchface.studies import study_verification, verification

FOLD_COUNT, SUBJECTS_PER_FOLD, IMAGES_PER_SUBJECT = 4, 8, 3
OVERRIDES = ["data.landmarks=none", "size=16", "components=12", "resamples=100"]
METHODS = "methods=[pca, {name: b, base: pca, subspace: lda, scorer: plda}]"


def format_name(fold, subject_index):
    return f"Person_{fold}_{subject_index}"


@pytest.fixture
def lfw(tmp_path):
    images = iter(
        generate_images(FOLD_COUNT * SUBJECTS_PER_FOLD, IMAGES_PER_SUBJECT, 16, noise=1.0)[0]
    )
    subject_lines, pair_lines = [str(FOLD_COUNT)], [f"{FOLD_COUNT}\t{SUBJECTS_PER_FOLD}"]
    for fold in range(FOLD_COUNT):
        names = [format_name(fold, subject_index) for subject_index in range(SUBJECTS_PER_FOLD)]
        for name, number in itertools.product(names, range(1, IMAGES_PER_SUBJECT + 1)):
            save_image(tmp_path / f"lfw/{name}/{name}_{number:04}.png", next(images))
        subject_lines += [
            str(SUBJECTS_PER_FOLD),
            *(f"{name}\t{IMAGES_PER_SUBJECT}" for name in names),
        ]
        pair_lines += [f"{name}\t1\t3" for name in names]
        pair_lines += [f"{name}\t2\t{names[index - 1]}\t1" for index, name in enumerate(names)]
    for stem, lines in (("people", subject_lines), ("pairs", pair_lines)):
        (tmp_path / f"lfw/{stem}.txt").write_text("\r\n".join(lines) + "\r\n")
    return tmp_path / "lfw"


def run_lfw_study(directory):
    config = load_config("lfw", [f"data.path={directory}", METHODS, *OVERRIDES], "evaluate")
    return study_verification(load_config_faces(config, CPU), config, CPU)


def test_the_report_has_the_accuracy_of_all_folds(lfw, tmp_path, monkeypatch):
    batch_sizes, extract_features = [], Pixels.extract_features
    monkeypatch.setattr(
        Pixels,
        "extract_features",
        lambda self, x: batch_sizes.append(len(x.images)) or extract_features(self, x),
    )
    arguments = (
        f"data.path={lfw}",
        METHODS,
        *OVERRIDES,
        "save_scores=bob",
        f"output={tmp_path / 'run'}",
    )
    assert main(["evaluate", "lfw", *arguments]) == 0
    assert (
        sum(count for count in batch_sizes if count > 1)
        == FOLD_COUNT * SUBJECTS_PER_FOLD * IMAGES_PER_SUBJECT
    )
    summary, folds = (pd.read_csv(tmp_path / f"run/{n}.csv") for n in ("summary", "folds"))
    accuracies = []
    for fold, threshold in enumerate(folds.query("method == 'b'")["threshold"]):
        scores = pd.read_csv(tmp_path / f"run/scores/b-pairs-round{fold}.csv")
        is_mated = scores["bio_ref_subject_id"] == scores["probe_subject_id"]
        accuracies.append(((scores["score"] >= threshold) == is_mated).mean())
    row = summary.iloc[1]
    assert row["accuracy"] == pytest.approx(np.mean(accuracies))
    assert row["accuracy_se"] == pytest.approx(np.std(accuracies, ddof=1) / FOLD_COUNT**0.5)
    assert (row["mated"], row["non_mated"]) == (FOLD_COUNT * SUBJECTS_PER_FOLD,) * 2
    assert summary["accuracy"][0] > 0.7
    assert "b is unrestricted" in (tmp_path / "run/report.html").read_text()
    assert (tmp_path / "run/figures/roc.pdf").exists()


def test_no_image_or_name_of_a_fold_affects_its_fit_or_its_threshold(lfw, monkeypatch):
    fits = []

    def record_fit(pipelines, gallery, labels, *arguments, **options):
        result = fit_pipelines(pipelines, gallery, labels, *arguments, **options)
        matchers = [pipeline.matcher for pipeline in pipelines]
        stages = [stage for m in matchers for stage in (m.reduction, m.scorer) if stage]
        learned = [tensor for stage in stages for tensor in stage.state_dict().values()]
        fits.append(
            [labels.indices, *(faces.gallery.values for faces in result.projected), *learned]
        )
        return result

    monkeypatch.setattr(verification, "fit_pipelines", record_fit)
    before = run_lfw_study(lfw).tables["folds"].set_index("fold")["threshold"]
    new_images = iter(generate_images(SUBJECTS_PER_FOLD, IMAGES_PER_SUBJECT, 16, seed=9)[0])
    for subject_index, number in itertools.product(
        range(SUBJECTS_PER_FOLD), range(1, IMAGES_PER_SUBJECT + 1)
    ):
        old, new = format_name(1, subject_index), f"Another_{subject_index}"
        (lfw / f"{old}/{old}_{number:04}.png").unlink()
        save_image(lfw / f"{new}/{new}_{number:04}.png", next(new_images))
    for path in lfw.glob("*.txt"):
        path.write_text(path.read_text().replace("Person_1_", "Another_"))
    after = run_lfw_study(lfw).tables["folds"].set_index("fold")["threshold"]
    assert after[2].tolist() == before[2].tolist()
    assert all(torch.equal(*pair) for pair in zip(fits[1], fits[FOLD_COUNT + 1], strict=True))
    assert (after[1].to_numpy() != before[1].to_numpy()).all()  # the other folds are fitted on them


@pytest.mark.parametrize(
    ("corrupt_dataset", "message"),
    [
        (lambda lfw: (lfw / "Person_0_0/Person_0_0_0003.png").unlink(), "0_0003 is missing"),
        (lambda lfw: (lfw / "people.txt").unlink(), "people.txt is neither"),
        (lambda lfw: (lfw / "pairs.txt").write_text("4 8\nPerson_0_0 1 2\n"), "has 1 pairs"),
        (lambda lfw: (lfw / "pairs.txt").write_text("4 8\nPerson_0_0 one\n"), "expected counts"),
    ],
)  # fmt: skip
def test_an_incomplete_dataset_raises(lfw, corrupt_dataset, message):
    corrupt_dataset(lfw)
    with pytest.raises(InputError, match=message):
        run_lfw_study(lfw)


def test_the_subject_is_the_central_face_or_else_the_nominal_one():
    def make_face(right, left):
        return Face(
            right + TEMPLATE * (left - right), np.array([right, left]), 2 * abs(left - right)
        )

    central, large = make_face(108 + 112j, 147 + 116j), make_face(10 + 60j, 90 + 60j)
    assert select_nominal_face([large, central], LFW_EYES)[0] is central
    assert select_nominal_face([large], LFW_EYES)[0].eyes.tolist() == list(LFW_EYES)


def test_an_image_without_a_face_gets_nominal_landmarks(face_sets, tmp_path):
    for name in ("Aaron_Peirsol", "Abel_Pacheco"):
        (tmp_path / name).symlink_to(face_sets / "lfw" / name)
    save_image(tmp_path / "No_One/No_One_0001.jpg", np.full((250, 250), 90, np.uint8))
    with pytest.warns(UserWarning, match="nominal landmarks"):
        faces = load_faces(tmp_path, layout="lfw")
    assert (len(faces), len(faces.failures)) == (9, 0)


def test_wild_features_are_mirror_invariant(device):
    images, landmarks = torch.rand(2, 1, 128, 128), torch.full((2, 15, 2), torch.nan)
    landmarks[:, DETECTED] = torch.tensor([[40.0, 50], [86, 53], [70, 80], [48, 99], [83, 97]])
    mirrored = landmarks.clone()
    mirrored[:, DETECTED] = landmarks[:, [1, 0, 9, 13, 12]] * torch.tensor([-1, 1])
    mirrored[..., 0] += 127
    features = Verifier("wild").pipeline.extractor
    actual = features(FaceBatch(images, landmarks).to(device))
    torch.testing.assert_close(features(FaceBatch(images.flip(3), mirrored).to(device)), actual)
    assert not torch.allclose(features(FaceBatch(images.to(device))), actual, atol=1e-2)


def test_wild_identifies_subjects_enrolled_after_training():
    faces = load_faces(size=64)
    model = Verifier("wild", 100).fit(faces.select(range(240)), enrol=False)
    for number in range(31, 41):
        model.enrol(f"s{number}", faces.where(subject=f"s{number}").select(range(3)))
    probes = faces.where(condition="probe")
    probes = probes.select(probes.table["subject"].isin(model.people))
    predictions = [model.people[column] for column in model.score(probes).argmax(1)]
    assert np.mean(np.array(predictions) == probes.labels) >= 0.7  # chance is 0.1


def test_saved_scores_give_the_same_eer_and_thresholds_from_the_other_folds(lfw, tmp_path):
    overrides = [f"data.path={lfw}", "methods=pca", *OVERRIDES, "save_scores=bob"]
    config = load_config("lfw", overrides, "evaluate")
    faces = load_config_faces(config, CPU)
    expected = study_verification(faces, config, CPU)
    write_scores(tmp_path / "scores", expected.trials, faces, config)
    paths = sorted((tmp_path / "scores").iterdir())
    config.methods = [Variant(name="vendor", scores=paths)]
    before = study_verification(faces, config, CPU).tables
    assert before["summary"]["eer"].tolist() == expected.tables["summary"]["eer"].tolist()
    table = pd.read_csv(paths[0])
    table.assign(score=table["score"] + 5).to_csv(paths[0], index=False)
    after = study_verification(faces, config, CPU).tables
    is_equal = before["folds"]["threshold"] == after["folds"]["threshold"]
    assert is_equal.tolist() == [True, False, False, False]
