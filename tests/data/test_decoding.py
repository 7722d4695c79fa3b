"""Decoding image files, arrays and datasets."""

import cv2
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import generate_images, write_dataset

from torchface import InputError, Verifier, load_faces
from torchface.data import preparation
from torchface.data.images import read_image

GREY = generate_images(1, 1, 40)[0][0][:, :30]


def read_unit_range(path):
    plane = read_image(path)
    return plane / 255 if plane.dtype == np.uint8 else plane


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        ("pgm", "L"), ("ppm", "RGB"), ("bmp", "RGB"), ("bmp", "P"), ("gif", "L"), ("tif", "L"),
        ("tif", "CMYK"), ("png", "P"), ("png", "LA"), ("png", "RGBA"), ("webp", "RGB"),
        ("jpg", "RGB"), ("jpg", "CMYK"),
    ],
)  # fmt: skip
def test_formats_and_modes(suffix, mode, tmp_path):
    Image.fromarray(GREY).convert(mode).save(tmp_path / f"a.{suffix}", lossless=True, quality=100)
    tolerance = 3 / 255 if suffix == "jpg" else 0
    np.testing.assert_allclose(
        read_unit_range(tmp_path / f"a.{suffix}"), GREY / 255, atol=tolerance
    )


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bits_are_not_clipped(suffix, tmp_path):
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), GREY.astype(np.uint16) * 257)
    np.testing.assert_allclose(read_unit_range(tmp_path / f"a.{suffix}"), GREY / 255, atol=1e-6)


def test_12_bits_in_16_keep_their_levels():
    actual, expected = (load_faces([x]).images for x in (GREY.astype(np.uint16) * 16, GREY))
    assert (actual - expected).abs().max() < 0.03


@pytest.mark.parametrize("maximum", [15, 255, 1000, 65535])
@pytest.mark.parametrize("text", [False, True])
def test_pgm_of_any_maximum(maximum, text, tmp_path):
    levels = (GREY / 255 * maximum).round().astype(">u2" if maximum > 255 else "u1")
    body = " ".join(map(str, levels.ravel())).encode() if text else levels.tobytes()
    header = f"P{2 if text else 5}\n# a comment\n30 40\n{maximum}\n"
    (tmp_path / "a.pgm").write_bytes(header.encode() + body)
    np.testing.assert_allclose(read_unit_range(tmp_path / "a.pgm"), levels / maximum, atol=1e-5)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_rotation(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / f"a.{suffix}", exif=exif, quality=100)
    np.testing.assert_allclose(read_unit_range(tmp_path / f"a.{suffix}"), GREY / 255, atol=3 / 255)


def test_transparent_pixels_are_white(tmp_path):
    Image.fromarray(np.stack([GREY, np.zeros_like(GREY)], -1)).save(tmp_path / "a.png")
    assert (read_unit_range(tmp_path / "a.png") == 1).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an image"),
        (b"P5\n30 40\n255\nshort", "cannot read"),
        (b"P5\n9000 9000\n255\n", "pixels, the limit"),
        (b"P5\n90000 90000\n255\n", "pixels, the limit"),
    ],
)
def test_bad_files(content, message, tmp_path):
    (tmp_path / "a.pgm").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.pgm")


def test_nan_pixels_are_rejected(tmp_path):
    Image.fromarray(np.full((9, 9), np.nan, np.float32)).save(tmp_path / "a.tif")
    for image in (tmp_path / "a.tif", torch.full((9, 9), torch.nan)):
        with pytest.raises(InputError, match="NaN"):
            load_faces([image], ["a"])


def test_a_20_megapixel_image_among_small_ones_does_not_alias(tmp_path):
    stripes = np.broadcast_to((np.arange(5000) % 3 == 0) * np.uint8(255), (4000, 5000))
    Image.fromarray(stripes).save(tmp_path / "a.bmp")
    sources, small = [GREY, tmp_path / "a.bmp", GREY[::-1]], [[8, 12], [22, 12]]
    for eyes in (None, [small, [[1800, 1500], [3101, 1530]], small]):
        images = load_faces(
            sources, "abc", eyes=eyes, equalize=False, landmarks="given" if eyes else "none"
        ).images
        assert (images[1] - 1 / 3).abs().max() < 0.01
        assert images[0].std() > 0.05


def test_arrays_tensors_and_datasets_agree_with_files(tmp_path):
    write_dataset(tmp_path, subject_count=3, images_per_subject=2)
    expected, (images, labels) = load_faces(tmp_path, equalize=False), generate_images(3, 2)
    tensor, numbers = torch.tensor(images)[:, None] / 255, torch.arange(6) // 2
    sources = [
        (images, labels),
        (np.repeat(images[..., None], 3, -1), np.array(labels)),
        (tensor.expand(-1, 3, -1, -1), labels),
        ([Image.fromarray(image) for image in images], labels),
        (torchvision.datasets.ImageFolder(tmp_path), None),
        (torchvision.datasets.ImageFolder(tmp_path, torchvision.transforms.ToTensor()), None),
        (zip(images, labels, strict=True), None),
    ]
    for source, source_labels in sources:
        actual = load_faces(source, source_labels, equalize=False)
        torch.testing.assert_close(actual.images, expected.images)
        assert actual.labels == labels
    assert load_faces(torch.utils.data.TensorDataset(tensor, numbers)).labels == list("001122")


def test_faces_in_a_temporary_file_equal_those_in_memory(tmp_path, monkeypatch, device):
    manifest = write_dataset(tmp_path, eyes=True, subject_count=15)
    expected = load_faces(manifest, equalize=False, device="cpu")
    monkeypatch.setattr(preparation, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(preparation, "TASK_ROWS", 7)
    actual = load_faces(manifest, equalize=False, device=device)
    torch.testing.assert_close(actual.images, expected.images)
    assert actual.digest == expected.digest


def test_the_sample_set():
    faces = load_faces()
    assert (len(faces), len(set(faces.labels)), faces.duplicates) == (398, 40, [])
    assert not {"s8/10.pgm", "s9/8.pgm"} & set(faces.table["path"])


@pytest.mark.parametrize("light", ["none", "tan-triggs"])
def test_12_bit_images_are_stretched_alike_by_load_faces_and_fit(light):
    images, labels = generate_images(4, 3)
    images = images.astype(np.uint16) * 16
    model = Verifier("pca", 5, light=light).fit(images, labels)
    faces = load_faces(images, equalize=False)
    assert torch.equal(model.score(faces), model.score(images))
    assert faces.images.max() > 0.95


@pytest.mark.parametrize(("factor", "expected"), [(16, True), (257, False)])
def test_faces_record_whether_an_image_is_dim(factor, expected):
    assert load_faces([GREY, GREY[::-1].astype(np.uint16) * factor]).has_dim_images == expected
    assert not load_faces([GREY // 8]).has_dim_images


def test_numpy_values_equal_built_in_ones(tmp_path):
    write_dataset(tmp_path, subject_count=2, images_per_subject=2)
    eyes = {"reye": [9, 12], "leye": [23, 12]}
    expected = load_faces(tmp_path, size=16, equalize=False, landmarks=eyes, keep={"shot": [1]})
    actual = load_faces(
        tmp_path,
        size=np.int64(16),
        equalize=np.False_,
        landmarks={name: np.array(position) for name, position in eyes.items()},
        keep={"shot": np.array([1])},
    )
    assert actual.preparation == expected.preparation
    assert torch.equal(actual.images, expected.images)
