"""The readers of each `data.layout`."""

import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import generate_images, save_image

from torchface import InputError, load_faces
from torchface.commands.main import main


@pytest.fixture
def write_files(tmp_path):
    """Write a different image under each name, and junk under each name in `junk`."""
    images = iter(generate_images(30, 4)[0])

    def write(*names, junk=()):
        for name in names:
            save_image(tmp_path / name, next(images))
        for name in junk:
            (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / name).write_text("junk")
        return tmp_path

    return write


def get_column(faces, name):
    return faces.table[name].tolist()


def list_skipped(faces):
    return sorted(path for path, _ in faces.skipped)


def run_evaluate(directory, config, *overrides):
    output = directory.parent / f"{directory.name}-run"
    assert main(["evaluate", config, f"data.path={directory}", f"output={output}", *overrides]) == 0
    return (output / "results.csv").read_text()


def test_subject_directories_account_for_every_file(write_files):
    junk = [".DS_Store", "ann/._1.png", "ann/Thumbs.db", "__MACOSX/ann/1.png", "notes.txt"]
    faces = load_faces(write_files("ann/10.PNG", "ann/2.png", "007/a.jpg", "loose.png", junk=junk))
    assert get_column(faces, "path") == ["007/a.jpg", "ann/2.png", "ann/10.PNG"]
    assert faces.labels == ["007", "ann", "ann"]
    assert list_skipped(faces) == sorted([*junk[:3], "__MACOSX/", "notes.txt", "loose.png"])


def test_nested_directories(write_files):
    root = write_files("women/ann/1.png", "men/bo/1.png")
    faces = load_faces(root)
    assert (faces.labels, get_column(faces, "group")) == (["bo", "ann"], ["men", "women"])
    with pytest.raises(InputError, match="may be one subject or two"):
        load_faces(write_files("men/ann/1.png"))
    assert len(set(load_faces(root, pattern="(?P<subject>.+)/.*").labels)) == 3
    assert len(set(load_faces(root, pattern="(?P<group>.+)/(?P<subject>[^/]+)/.*").labels)) == 2


def test_a_looping_link_and_a_broken_image(write_files):
    root = write_files("ann/1.png")
    (root / "ann" / "loop").symlink_to(root)
    assert list_skipped(load_faces(root)) == ["ann/loop/"]
    with pytest.raises(InputError, match=r"ann/2\.png: not an image"):
        load_faces(write_files(junk=["ann/2.png"]))


def test_flat_directories(write_files):
    root = write_files("Ann_Lee_01.png", "bo-2.png", "x.png")
    assert load_faces(root, layout="flat").labels == ["Ann_Lee", "bo"]
    faces = load_faces(root, pattern=r"(?P<subject>\w+)-(?P<sitting>\d)")
    assert (faces.labels, get_column(faces, "sitting"), len(faces.skipped)) == (["bo"], ["2"], 2)
    with pytest.raises(InputError, match=r"finds no images.*data.layout=flat"):
        load_faces(root)


def test_orl(write_files):
    faces = load_faces(
        write_files("s1/4.pgm", "s1/10.pgm", "s2/1.pgm", junk=["README"]), layout="orl"
    )
    assert get_column(faces, "condition") == ["gallery", "probe", "gallery"]


def test_yale(write_files):
    root = write_files("subject01.happy", "subject01.gif", "subject02.sad.gif", junk=["Readme.txt"])
    faces = load_faces(root, layout="yale")
    assert get_column(faces, "variant") == ["centerlight", "happy", "sad"]
    assert (faces.labels[1:], list_skipped(faces)) == (["subject01", "subject02"], ["Readme.txt"])


def test_extended_yale_b(write_files):
    angles = {
        "+000E+00": "gallery", "+000E+90": "top-light", "+020E+10": "mild-light",
        "+070E+00": "side-light", "+085E-20": "grazing-light", "+130E+20": "back-light",
    }  # fmt: skip
    stem = "CroppedYale/yaleB01/yaleB01_P00"
    junk = [f"{stem}.info", f"{stem}A+095E+00.pgm.bad", "CroppedYale/yaleB01/WS_FTP.LOG"]
    root = write_files(
        *(f"{stem}A{angle}.pgm" for angle in angles), f"{stem}_Ambient.pgm", junk=junk
    )
    faces = load_faces(root, layout="yaleb")
    assert get_column(faces, "condition") == list(angles.values())
    assert (
        list_skipped(faces)
        == sorted([*junk, f"{stem}_Ambient.pgm"])
        == list_skipped(load_faces(root))
    )
    assert len(load_faces(root, layout="yaleb", max_light_angle=50.5)) == 2


def test_muct(write_files):
    names = [f"i000{light}{camera}-fn" for light in "qrs" for camera in "abcde"]
    root = write_files(*(f"jpg/{name}.jpg" for name in names))
    landmarks = np.ones((76, 2))
    landmarks[[31, 36, 66, 67]] = [[9, 12], [23, 12], [16, 26], [16, 20]]
    lines = ["name,tag," + ",".join(f"{axis}{n:02}" for n in range(76) for axis in "xy")]
    lines += [f"{n},0000," + ",".join(map(str, landmarks.flat)) for n in [*names, "ir000qa-fn"]]
    (root / "muct76-opencv.csv").write_text("\n".join(lines))
    faces = load_faces(root, layout="muct")
    turns = ["small-turn", "large-turn"]
    assert get_column(faces, "condition") == [
        *("gallery", *turns, "gallery", "gallery"),
        *("gallery", *turns, "tilt", "tilt"),
        *("new-light", *turns, "new-light", "new-light"),
    ]
    assert faces.stored.landmarks[0, [0, 1, 9, 14]].tolist() == [
        [36, 48],
        [92, 48],
        [64, 80],
        [64, 104],
    ]
    assert list_skipped(faces) == ["muct76-opencv.csv"]


def test_xm2vts_and_its_config(write_files):
    subjects = ["000", "001", "002"]
    names = [f"frontal/{p}/{p}_{s}_{n}" for p, s, n in itertools.product(subjects, "1234", "12")]
    names += [f"darkened/{p}/{p}_4_{light}" for p in subjects for light in ("l1", "l2", "r1", "r2")]
    root = write_files(*(f"{name}.ppm" for name in names))
    counts = load_faces(root, layout="xm2vts").table["condition"].value_counts().to_dict()
    assert counts == {"gallery": 12, "neutral": 12, "side-light": 12}
    for name in names[1:]:
        (root / f"{name}.pos").write_text("9 12 23 12\n")
    with pytest.raises(InputError, match=r"000_1_1\.ppm: the eye positions are missing"):
        load_faces(root, layout="xm2vts")
    (root / f"{names[0]}.pos").write_text("9 12 23 12")
    assert "side-light" in run_evaluate(
        root, "xm2vts", "split.people=2", "size=32", "wavelets=false"
    )


def test_frgc_and_its_config(write_files):
    shots = [
        (f"nd1S0{p}", f"nd1R{p}{n}", f"nd1/Fall2003/0{p}d{n}") for p in range(3) for n in range(7)
    ]
    root = write_files(*(f"{path}.JPG" for *_, path in shots), "nd1/Fall2003/other.jpg")
    landmarks = (
        '<LeftEyeCenter x="23" y="12"/><RightEyeCenter x="9" y="12"/>'
        '<Nose x="16" y="20"/><Mouth x="16" y="26"/>'
    )
    recordings = "".join(
        f'<Recording recording_id="{r}" subject_id="{s}">{landmarks * (r != "nd1R00")}</Recording>'
        for s, r, _ in shots
    )
    (root / "FRGC_2.0_Metadata.xml").write_text(f"<CoordinateData>{recordings}</CoordinateData>")
    signatures = "".join(
        f'<biometric-signature name="{s}"><presentation name="{r}" file-name="{path}.jpg"/>'
        "</biometric-signature>"
        for s, r, path in shots
    )
    (root / "FRGC_Exp_2.0.1_Target.xml").write_text(f'<set xmlns="urn:sigset">{signatures}</set>')
    faces = load_faces(root, layout="frgc")
    assert (len(faces), set(get_column(faces, "reye_x"))) == (20, {9})
    assert {"nd1/Fall2003/00d0.JPG", "nd1/Fall2003/other.jpg"} < set(list_skipped(faces))
    small = "people=3", "min_images=6", "draws=1", "sizes=[4,8]", "bands.cycles=[]"
    assert "weber,nda,8" in run_evaluate(root, "frgc", *small)


def test_frav2d_config(write_files):
    tests = ["neutral", "small-turn", "large-turn", "gestures", "occlusion", "top-light"]
    rows = [(f"{p}/{n}.png", p, c) for p in "abc" for n, c in enumerate(["gallery"] * 4 + tests)]
    root = write_files(*(row[0] for row in rows))
    (root / "manifest.csv").write_text(
        "\n".join(map(",".join, [("path", "subject", "condition"), *rows]))
    )
    results = run_evaluate(root, "frav2d", "size=32", "wavelets=false")
    assert all(f"fgpca,{test}," in results for test in tests)


def test_bob_lists(write_files):
    root = write_files(*(f"images/{subject}/{n}.pgm" for subject in "abc" for n in "12"))
    lists = {
        "train/for_background_model": "c/1.pgm,03\nc/2.pgm,03",
        "dev/for_enrolling": "a/1,01\nb/1,02",
        "dev/for_probing": "a/2.pgm,01\nb/2.pgm,02",
    }
    for name, rows in lists.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / f"{name}.csv").write_text(f"PATH,subject_id\n{rows}\n")
    faces = load_faces(root, layout="bob", root=root / "images")
    assert get_column(faces, "condition") == ["background"] * 2 + ["gallery"] * 2 + ["probe"] * 2
    assert faces.labels == ["03", "03", "01", "02", "01", "02"]


def test_inspect_lists_everything_and_exits_zero(write_files, capsys):
    root = write_files("ann/1.png", "ann/2.png", "bo/1.png", junk=["bo/2.png", "bo/Thumbs.db"])
    Image.open(root / "ann/1.png").save(root / "bo/copy.bmp")
    sheet = root.parent / "sheet.png"
    assert main(["inspect", str(root), "--json", "--sheet", str(sheet)]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["people"], summary["images"], summary["sizes"]) == (2, 4, {"32x32": 4})
    assert [entry["path"] for entry in summary["skipped"]] == ["bo/Thumbs.db", "bo/2.png"]
    assert summary["duplicates"] == [["ann/1.png", "bo/copy.bmp"]]
    with Image.open(sheet) as image:
        assert image.width == 4 * 128
    for name in ("ann", "bo"):
        shutil.rmtree(root / name)
    for path, message in ((root, "finds no images"), (root / "gone", "no such file")):
        assert main(["inspect", str(path)]) == 0
        assert message in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["_0", "-aligned", ".jpg", " (crop)"])
def test_lfw_file_names_may_have_a_suffix(write_files, suffix):
    root = write_files(f"Al_Gore/Al_Gore_0012{suffix}.png", "Al_Gore/Al_Gore_00013.png")
    faces = load_faces(root, layout="lfw", landmarks="none")
    assert (faces.labels, get_column(faces, "image")) == (["Al_Gore"], ["12"])
    with pytest.raises(InputError, match="image 12 of Al_Gore is there twice"):
        load_faces(write_files("Al_Gore/Al_Gore_0012_1.png"), layout="lfw", landmarks="none")
