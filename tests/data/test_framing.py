"""Coordinates are used only with the image size that they refer to."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import generate_images, save_image, write_dataset

from torchface import DataWarning, InputError, Verifier, load_faces
from torchface.commands.main import main
from torchface.config import Landmarks, Preparation
from torchface.data.loading import prepare_faces
from torchface.data.manifest import build_memory_manifest

EYES = {"reye": [9, 12], "leye": [23, 12]}


def test_a_model_rejects_probes_of_another_size_than_its_nominal_landmarks(tmp_path):
    images, labels = generate_images(3, 2)
    gallery = load_faces(images, labels, size=16, landmarks=EYES)
    Verifier("pca").fit(gallery).save(tmp_path / "model")
    model = Verifier.load(tmp_path / "model")
    torch.testing.assert_close(model.score(images), model.score(gallery))
    with pytest.raises(InputError, match="size is 32×34, but the nominal landmarks refer to 32×32"):
        model.score([np.pad(images[0], ((2, 0), (0, 0)))])


def test_nominal_landmarks_need_images_of_one_size():
    images = [*generate_images(1, 3)[0], generate_images(1, 1, side=48)[0][0]]
    with pytest.raises(InputError, match="image 3: the image size is 48×48"):
        load_faces(images, landmarks=EYES)


def test_nominal_landmarks_without_a_recorded_size_must_be_plausible(weights):
    """Models of formats 1 and 2 have such a preparation."""
    preparation, images = (
        Preparation(landmarks=Landmarks(**EYES)),
        generate_images(1, 1, side=48)[0],
    )
    with pytest.raises(InputError, match=r"off centre in images of 48×48.*image_size=\[48,48\]"):
        prepare_faces(build_memory_manifest(images), preparation, torch.device("cpu"))
    assert len(load_faces(images, landmarks={**EYES, "image_size": [48, 48]})) == 1


def test_the_detector_confirms_nominal_landmarks_that_are_off_centre(face_sets):
    image = np.pad(Image.open(face_sets / "orl/s1/1.pgm"), ((20, 20), (20, 100)))
    faces = load_faces([image], landmarks={"reye": [48, 72], "leye": [84, 72]})
    assert faces.preparation.landmarks.image_size == (212, 152)


@pytest.mark.parametrize("size", [(210, 240), (252, 288)])
def test_enlarged_crops_do_not_confirm_nominal_landmarks(size, face_sets):
    for path in sorted(face_sets.glob("yaleb/*/*+000E+00*"))[:4]:
        with pytest.raises(InputError, match="off centre"):
            load_faces(
                [Image.open(path).resize(size)], landmarks={"reye": [33, 46], "leye": [131, 46]}
            )


def test_given_landmarks_are_checked_on_one_resized_image_among_others(face_sets):
    images = [Image.open(path) for path in sorted(face_sets.glob("yaleb/*/*+000E+00*"))[:3]]
    images.append(Image.open(face_sets / "orl/s1/1.pgm").resize((276, 336)))
    with pytest.raises(InputError, match="the landmarks miss the face"):
        load_faces(images, eyes=[[33, 46, 131, 46]] * 3 + [[28, 52, 64, 52]])


@pytest.mark.parametrize(
    ("box", "size"),
    [
        ((0, 0, 250, 250), (112, 112)),
        ((30, 10, 220, 250), (190, 240)),
        ((25, 25, 225, 225), (250, 250)),
    ],
    ids=["resized", "not square", "cropped at the published size"],
)
def test_other_editions_of_lfw_are_aligned_like_the_original(box, size, face_sets, tmp_path):
    paths = sorted(face_sets.glob("lfw/Ab*/*_0001.jpg"))[:6]
    for path in paths:
        original, name = Image.open(path), f"{path.parent.name}/{path.stem}.png"
        save_image(tmp_path / "original" / name, np.array(original))
        save_image(tmp_path / "edition" / name, np.array(original.resize(size, box=box)))
    expected, actual = (
        load_faces(tmp_path / name, layout="lfw", size=32).images.flatten(1)
        for name in ("original", "edition")
    )
    assert np.median(torch.cat([expected, actual]).corrcoef().diagonal(6)) > 0.9


def test_lfw_nominal_landmarks_follow_the_edition(face_sets, tmp_path):
    for path in sorted(face_sets.glob("lfw/Ab*/*_0001.jpg"))[:5]:
        (directory := tmp_path / path.parent.name).mkdir()
        Image.open(path).resize((125, 125)).save(directory / path.name)
    ramp = np.tile(np.arange(125, dtype=np.uint8), (125, 1))  # each pixel holds its x
    Image.fromarray(ramp).save(directory / f"{directory.name}_0002.png")
    Image.fromarray(ramp[:100]).save(directory / f"{directory.name}_0003.png")
    with pytest.warns(DataWarning):
        faces = load_faces(tmp_path, layout="lfw", equalize=False)
    eye_columns = 255 * faces.where(image="2").images[0, 0, 48, [36, 92]]
    assert eye_columns.tolist() == pytest.approx([104.8 / 2, 145.7 / 2], abs=2)
    assert faces.failures["image"].tolist() == ["3"]


@pytest.mark.parametrize("landmarks", ["auto", "none"])
def test_the_wide_frame_is_rejected_for_face_crops(landmarks):
    with pytest.raises(InputError, match="frame has no effect on face crops"):
        load_faces(*generate_images(2, 2), frame="wide", landmarks=landmarks)


def test_given_landmarks_must_be_given(tmp_path, capsys):
    manifest = write_dataset(tmp_path)
    for source in (manifest, generate_images(2, 2)[0], None):
        with pytest.raises(InputError, match="landmarks=given needs eye positions"):
            load_faces(source, landmarks="given")
    assert main(["inspect", str(manifest), "landmarks=given"]) == 0
    assert capsys.readouterr().out.count("needs eye positions") == 1
