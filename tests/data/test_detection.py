"""Face detection in uncropped images. Most of these need `TORCHFACE_DATA`."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw
from support import CPU, generate_images, run_verification, save_image

from torchface import DataWarning, InputError, Verifier, load_faces
from torchface.commands.main import main
from torchface.data.detection import geometry, network
from torchface.data.detection.search import detect_faces
from torchface.data.framing import select_subject
from torchface.data.images import stack_planes
from torchface.data.sample import load_sample_manifest
from torchface.errors import AcquisitionError


def detect_in_images(images, device=CPU):
    batch = stack_planes([np.asarray(image) for image in images]).to(device)
    return detect_faces(network.load_network(None, batch.device), batch)


def copy_subjects(source, target, count):
    for subject in sorted(path for path in source.iterdir() if path.is_dir())[:count]:
        shutil.copytree(subject, target / subject.name, copy_function=shutil.copyfile)
        (target / subject.name).chmod(0o755)


def paint_out_face(image, face, scale=1.0):
    image, centre, reach = (
        image.copy(),
        face.landmarks.mean() - 5j,
        scale * face.width * (0.5 + 0.65j),
    )
    corners = [(z.real, z.imag) for z in (centre - reach, centre + reach)]
    ImageDraw.Draw(image).ellipse(corners, fill=128)
    return image


@pytest.fixture(scope="module")
def scenes(face_sets):
    """Uncropped images of subjects in a room, and the face in each."""
    images = [Image.open(path).copy() for path in sorted(face_sets.glob("gt/*/05.jpg"))[:12]]
    return images, [face for (face,) in detect_in_images(images)]


@pytest.fixture
def offline(monkeypatch):
    def raise_error(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr("kornia.contrib.FaceDetector", raise_error)
    network.load_network.cache_clear()


def test_the_fit_is_the_weighted_least_squares_similarity():
    landmarks = np.random.default_rng(0).normal(size=(5, 2)) @ [1, 1j] + 30 * geometry.TEMPLATE
    root = np.sqrt(geometry.FIT_WEIGHTS)
    design = np.stack([geometry.TEMPLATE, np.ones(5)], 1) * root[:, None]
    similarity, shift = np.linalg.lstsq(design, landmarks * root)[0]
    np.testing.assert_allclose(geometry.fit_eyes(landmarks), [shift, shift + similarity])


@pytest.mark.parametrize("size", [(112, 92), (127, 255)])
def test_the_batched_network_equals_kornias_detector(size, weights):
    image = torch.tensor(cv2.resize(load_sample_manifest().reader("s1/1.pgm"), size[::-1]))[
        None, None
    ]
    with torch.no_grad():
        expected = network.load_detector(weights)(image.float().expand(-1, 3, -1, -1))[0][0]
    detections = network.load_network(weights, CPU)(image.float())
    best = (detections.landmarks[0].flatten(1) - expected[4:14]).norm(dim=1).argmin()
    score, centre, extent, landmarks = (field[0, best] for field in detections)
    ours = torch.cat([centre - extent / 2, centre + extent / 2, landmarks.flatten(), score[None]])
    torch.testing.assert_close(ours, expected, atol=1e-2, rtol=0)


def test_detected_eyes_are_near_the_published_ones(face_sets, device):
    table = pd.read_csv(face_sets / "muct/manifest.csv")[::41]
    detected = detect_in_images(
        [Image.open(face_sets / "muct" / path) for path in table["path"]], device
    )
    eyes = table.filter(regex="eye").to_numpy().reshape(-1, 2, 2) @ [1, 1j]
    errors = abs(np.array([face.eyes for (face,) in detected]) - eyes) / abs(np.diff(eyes))
    assert np.median(errors) < 0.08


@pytest.mark.parametrize(("degrees", "width"), [(30, 120), (-30, 120), (0, 40), (0, 420)])
def test_tilted_small_and_frame_filling_faces_are_found(degrees, width, scenes):
    for image, face in zip(*scenes, strict=True):
        similarity = np.exp(1j * np.radians(degrees)) * width / face.width
        shift = 320 + 240j - similarity * face.landmarks.mean()
        matrix = np.array(
            [
                [similarity.real, -similarity.imag, shift.real],
                [similarity.imag, similarity.real, shift.imag],
            ]
        )
        smooth = cv2.GaussianBlur(np.asarray(image), (0, 0), 0.3 / abs(similarity))
        ((moved,),) = detect_in_images([cv2.warpAffine(smooth, matrix, (640, 480))])
        assert abs(moved.eyes - (similarity * face.eyes + shift)).max() < 0.06 * width


def test_no_face_is_detected_in_other_images(scenes):
    rng = np.random.default_rng(0)
    frames = [np.full((480, 640), level, np.uint8) for level in (0, 128, 255)]
    frames += list(rng.integers(0, 256, (10, 480, 640), np.uint8))
    frames += [
        paint_out_face(*scene, scale) for scene in zip(*scenes, strict=True) for scale in (1, 0.8)
    ]
    assert not any(detect_in_images(frames))
    assert not any(detect_in_images([image.crop((0, 0, 170, 480)) for image in scenes[0]]))


@pytest.mark.parametrize("name", ["Kate_Hudson_0004", "Ricardo_Mayorga_0001"])
def test_an_upright_face_that_also_looks_inverted_stays_upright(name, face_sets):
    image = np.array(Image.open(face_sets / "lfw" / name[:-5] / f"{name}.jpg").convert("L"))
    (faces,) = detect_in_images([image])
    right_eye, left_eye = select_subject(faces, *image.shape)[0].eyes
    assert abs(np.angle(left_eye - right_eye, deg=True)) < 30


def test_rotated_faces_are_aligned_correctly_or_not_acquired(face_sets):
    # Without the check of their orientation, YuNet takes most of these for upright faces.
    images = [np.array(Image.open(path)) for path in sorted(face_sets.glob("gt/*/01.jpg"))[:16]]
    expected = [face.eyes for (face,) in detect_in_images(images)]
    errors = []
    for quarter_turns in (1, 2):
        detected = detect_in_images([np.rot90(image, quarter_turns) for image in images])
        for faces, eyes in zip(detected, expected, strict=True):
            rotated = (eyes - (319.5 + 239.5j)) * (-1j) ** quarter_turns
            rotated += 319.5 + 239.5j if quarter_turns == 2 else 239.5 + 319.5j
            errors += [abs(face.eyes - rotated).max() / abs(eyes[1] - eyes[0]) for face in faces]
    assert len(errors) > 5
    assert max(errors) < 0.25


def test_autocast_changes_nothing(scenes, device):
    expected = load_faces(scenes[0], device=device).images
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(load_faces(scenes[0], device=device).images, expected)


@pytest.mark.parametrize(
    ("faces", "outcome"),
    [
        ([(20, 30), (70, 15)], "took the largest of 2 faces"),
        ([(52, 18), (15, 20), (85, 19)], "took the middle one of 3 faces"),
        ([(20, 30), (50, 10)], "took the largest of 2 faces"),
        ([(25, 20), (75, 20)], None),
        ([(42, 20), (64, 20)], None),
        ([(15, 30), (50, 18)], None),  # one is the largest, and the other in the middle
    ],
)
def test_the_subject_among_several_faces(faces, outcome):
    faces = [geometry.Face(np.full(5, x + 45j), np.zeros(2), width) for x, width in faces]
    if outcome is None:
        with pytest.raises(AcquisitionError, match="2 faces found"):
            select_subject(faces, 100, 100)
    else:
        face, remark = select_subject(faces[::-1], 100, 100)
        assert (face is faces[0], remark) == (True, outcome)


def test_only_uncropped_images_need_the_detector(offline, tmp_path):
    images, labels = generate_images(2, 2, side=127)
    assert load_faces(images, labels).preparation.framing == "face crops, resized"
    large = generate_images(2, 2, side=128)[0]
    for row, image in enumerate(large):
        save_image(tmp_path / f"s{row // 2}/{row}.pgm", image)
    assert len(load_faces(tmp_path, layout="orl")) == len(load_faces(tmp_path, landmarks="none"))
    with pytest.raises(InputError, match=r"data\.detector_weights.*data\.landmarks=none"):
        load_faces(tmp_path)
    with pytest.raises(InputError, match=r"data\.detector_weights"):
        Verifier("pca").fit(images, labels).score(large)
    assert main(["inspect", str(tmp_path)]) == 0


def test_a_device_error_is_not_reported_as_a_failed_download(weights, monkeypatch):
    def raise_error(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(network.Network, "to", raise_error)
    with pytest.raises(torch.OutOfMemoryError):
        network.load_network(weights, torch.device("meta"))


def test_bad_detector_weights(tmp_path):
    (tmp_path / "weights.pth").write_text("not weights")
    with pytest.raises(InputError, match="not the detector's"):
        load_faces(landmarks="detect", detector_weights=tmp_path / "weights.pth")


def test_the_gallery_decides_between_crops_and_uncropped_images(scenes, face_sets, tmp_path):
    crops = [Image.open(path).copy() for path in sorted(face_sets.glob("yaleb/*/*+000E+00*"))[:4]]
    loose = [Image.open(face_sets / f"orl/s{n}/1.pgm").resize((184, 224)) for n in range(1, 5)]
    for images in (crops, loose):
        assert load_faces(images).preparation.framing == "face crops, resized"
    assert load_faces([*loose, scenes[0][0]]).preparation.landmarks == "detect"
    with pytest.raises(InputError, match=r"no face was found.*data\.landmarks=none"):
        load_faces(generate_images(2, 2, side=200)[0])

    rows = ["path,subject,condition"]
    for number, image in enumerate([*crops, scenes[0][0]]):
        image.save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,p{number % 2},{'gallery' if number < 4 else 'probe'}")
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match=r"4\.png.*an uncropped image, but the gallery holds face"):
        load_faces(tmp_path)
    with pytest.raises(InputError, match="an uncropped image"):
        Verifier("pca").fit(crops, "abab").score(scenes[0][0])


@pytest.mark.slow
def test_the_face_is_recognised_and_not_the_room(face_sets, device):
    (row,) = (
        run_verification(face_sets / "gt", device, size=128, methods=["robust"], components=[200])
        .tables["results"]
        .itertuples()
    )
    assert row.eer <= 0.01
    assert row.failures_to_acquire <= 2


@pytest.mark.slow
def test_detected_landmarks_give_a_low_eer_on_turned_heads(face_sets, device):
    data = {"path": face_sets / "muct", "landmarks": "detect"}
    data["keep"] = {"condition": ["gallery", "large-turn"]}
    results = run_verification(
        None, device, data=data, size=128, methods=["robust"], components=[200]
    )
    assert results.tables["results"]["eer"].item() <= 0.01


def test_failures_to_acquire_are_reported_with_the_rates(scenes, face_sets, tmp_path, capsys):
    copy_subjects(face_sets / "gt", tmp_path, 3)
    rows = ["path,subject,condition"]
    for subject in ("s01", "s03", "s05"):
        conditions = ["gallery"] * 2 + ["easy"] * 2 + ["hard"] * 2
        rows += [
            f"{subject}/0{n}.jpg,{subject},{condition}" for n, condition in enumerate(conditions, 1)
        ]
    (tmp_path / "m.csv").write_text("\n".join(rows))
    for level, name in enumerate(("s01/05.jpg", "s05/01.jpg", "s05/02.jpg")):
        Image.new("L", (640, 480), level * 50).save(tmp_path / name)
    arguments = ["evaluate", "quickstart", f"data.path={tmp_path}/m.csv", "methods=pca", "size=32"]
    assert main([*arguments, "group_by=subject", f"output={tmp_path}/run"]) == 0
    captured = capsys.readouterr().out
    assert "failures to acquire" in captured
    assert "s05" in captured
    assert "the face is found" in captured
    assert "the face is found" in (tmp_path / "run/report.html").read_text()
    for name in ("results", "summary", "operating_points"):
        table = pd.read_csv(tmp_path / f"run/{name}.csv")
        assert set(zip(table["test"], table["failures_to_acquire"], strict=True)) == {
            ("easy", 2),
            ("hard", 3),
        }
    assert pd.read_csv(tmp_path / "run/groups.csv")["failures_to_acquire"].tolist() == [0, 0, 1, 0]
    with pytest.warns(DataWarning, match=r"3 of 18 images.*s01/05\.jpg: no face found"):
        load_faces(tmp_path / "m.csv")


@pytest.mark.slow
def test_uncropped_images_from_training_to_verifying(face_sets, weights, tmp_path, capsys):
    directory, model = tmp_path / "images", str(tmp_path / "m/model.safetensors")
    copy_subjects(face_sets / "muct", directory, 12)
    face, other = (np.array(Image.open(min(directory.glob(f"p00{n}/*")))) for n in (0, 1))
    save_image(directory / "p000/two.png", np.hstack([face, other]))
    save_image(directory / "nobody/none.png", face * 0)
    assert (
        main(["train", "train", f"data.path={directory}", "size=32", f"output={tmp_path}/m"]) == 0
    )
    failures = pd.read_csv(tmp_path / "m/failures.csv")[["path", "reason"]].to_numpy().tolist()
    assert failures == [
        ["nobody/none.png", "no face found: the image is blank"],
        ["p000/two.png", "2 faces found"],
    ]
    assert "No face was acquired for the subject(s) nobody" in capsys.readouterr().out

    Image.fromarray(face).resize((1320, 1440)).rotate(8).save(large := tmp_path / "large.jpg")
    small = np.pad(other[::2, ::2], ((72, 72), (0, 0)))
    save_image(crowd := tmp_path / "crowd.png", np.hstack([small, face]))
    images = [str(path) for path in (large, crowd, directory / "p000/two.png")]
    assert main(["identify", model, f"--detector-weights={weights}", *images, "--json"]) == 2
    captured = capsys.readouterr()
    *answers, failed = json.loads(captured.out)
    assert [answer["name"] for answer in answers] == ["p000", "p000"]
    assert "crowd.png: took the largest of 2 faces" in captured.err
    assert failed["error"].endswith("two.png: 2 faces found")
    assert main(["verify", model, "p000", str(directory / "nobody/none.png")]) == 2


def test_a_format_1_model_finds_the_eyes_as_it_did(weights):
    directory, read = Path(__file__).parents[1] / "models/detected", load_sample_manifest().reader
    model = Verifier.load(directory / "format1.safetensors")
    for path, scores in json.loads((directory / "expected.json").read_text()).items():
        np.testing.assert_allclose(model.score([read(path)])[0], scores, atol=1e-4)
    with pytest.raises(AcquisitionError, match="no upright face"):
        model.score([read(path)[::-1, ::-1]])
