"""Read a directory into a manifest. `READERS` has a function for each value of `data.layout`."""

import math
import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePath, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from torchface.config import Data
from torchface.data.images import SUFFIXES
from torchface.data.manifest import BACKGROUND, EYES, GALLERY, PROBE, Manifest, clean_paths
from torchface.data.names import clean_name, escape_undecodable
from torchface.data.tables import check_file_size, parse_numbers, read_table, read_text
from torchface.errors import InputError, format_list, raise_input_errors

type Record = dict[str, Any]
# The files below a directory, and the entries that were skipped, each with the reason.
type Listing = tuple[list[PurePosixPath], list[tuple[str, str]]]

UNSUPPORTED_SUFFIXES = {
    ".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw",
}  # fmt: skip
DEFAULT_PATTERN = r"(?P<subject>.+)[_.\- ][^_.\- ]+"
AMBIENT_REASON = "an ambient-light frame, which shows no lit face"
YALE_VARIANTS = (
    "centerlight|glasses|happy|leftlight|noglasses|normal|rightlight|sad|sleepy|surprised|wink"
)
YALE_B_GALLERY_ANGLES = {(0, 0), (5, 10), (-5, 10), (5, -10)}
YALE_B_FRAME_WIDTH = 640  # of its uncropped images. Its crops and ORL's are smaller
# Where the detector finds the eyes on average in the published images, as x + iy.
LFW_SIZE, LFW_EYES = (250, 250), np.array([104.8 + 115.3j, 145.7 + 115.3j])
MUCT_LANDMARKS = {"reye": 31, "leye": 36, "mouth": 66, "nose": 67}
FRGC_LANDMARKS = {
    "RightEyeCenter": "reye",
    "LeftEyeCenter": "leye",
    "Nose": "nose",
    "Mouth": "mouth",
}
BOB_LISTS = {
    "for_background_model.csv": BACKGROUND,
    "for_enrolling.csv": GALLERY,
    "for_probing.csv": PROBE,
}


def list_files(root: Path) -> Listing:
    """List the files below `root` in natural order, except hidden and unreadable ones."""
    files, skipped, visited = [], [], set()

    def skip_unreadable(error: OSError) -> None:
        directory = Path(error.filename).relative_to(root).as_posix()
        skipped.append((f"{directory}/", f"cannot be read: {error.strerror}"))

    for directory, children, names in os.walk(root, onerror=skip_unreadable, followlinks=True):
        relative = PurePosixPath(Path(directory).relative_to(root).as_posix())
        real_path = os.path.realpath(directory)
        reasons = {
            "hidden": relative.name.startswith((".", "__MACOSX")),
            "a link to a directory that was already read": real_path in visited,
            "the output of a run": relative.name and {"run.json", "config.yaml"} <= set(names),
        }
        if reason := next((reason for reason, applies in reasons.items() if applies), None):
            skipped.append((f"{relative}/", reason))
            children.clear()
            continue
        visited.add(real_path)
        children.sort()
        files += [relative / name for name in names if not name.startswith(".")]
        skipped += [(str(relative / n), "hidden") for n in sorted(names) if n.startswith(".")]
    return sorted(files, key=_make_natural_key), skipped


def _make_natural_key(path: PurePosixPath) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)


def _build_manifest(
    root: Path,
    parse_path: Callable[[PurePosixPath], Record | str],
    listing: Listing | None = None,
    any_suffix: bool = False,
) -> Manifest:
    """`parse_path` returns an image's columns, or the reason to skip it."""
    (files, skipped), records = listing or list_files(root), []
    for path in files:
        is_image = any_suffix or path.suffix.lower() in SUFFIXES
        record = parse_path(path) if is_image else "not an image, by its suffix"
        if isinstance(record, str):
            skipped.append((str(path), record))
        else:
            records.append({"path": str(path), **record})
    manifest = Manifest.from_records(root, records, skipped)
    if unsupported := [str(path) for path in files if path.suffix.lower() in UNSUPPORTED_SUFFIXES]:
        paths = escape_undecodable(format_list(unsupported))
        manifest.warnings.append(f"Images in an unsupported format are excluded: {paths}.")
    return manifest


def report_unlisted_images(manifest: Manifest, directory: Path) -> None:
    """Add the images in `directory` that its manifest.csv does not list to the skipped files."""

    def normalize_path(path: object) -> str:
        return clean_name(os.path.normpath(os.path.join(directory, str(path))))  # noqa: PTH118

    listed = set(map(normalize_path, manifest.table["path"].tolist()))
    if unlisted := [
        escape_undecodable(str(path))
        for path in list_files(directory)[0]
        if path.suffix.lower() in SUFFIXES and normalize_path(path) not in listed
    ]:
        manifest.skipped += [(path, "not in manifest.csv") for path in unlisted]
        manifest.warnings.append(
            f"manifest.csv lacks {len(unlisted)} image(s): {format_list(unlisted)}."
        )


def read_subject_directories(root: Path, data: Data) -> Manifest:
    """An image's directory names its subject, and the directories above are its `group`."""

    def parse_path(path: PurePosixPath) -> Record | str:
        if len(path.parts) == 1:
            return "not in a subject's directory (see data.layout=flat)"
        group = {"group": str(path.parent.parent)} if len(path.parts) > 2 else {}
        record = {"subject": path.parent.name, **group}
        return AMBIENT_REASON if path.stem.endswith("_Ambient") else record

    manifest = _build_manifest(root, parse_path)
    by_depth = {path.count("/"): path.rpartition("/")[0] for path in manifest.table["path"]}
    if len(by_depth) > 1:
        manifest.errors.append(
            f"there are images in {by_depth[min(by_depth)]}/ and deeper, in "
            f"{by_depth[max(by_depth)]}/, which may be a subject or a subdirectory of one. Say "
            "which with data.pattern: '(?P<subject>[^/]+)/.*' for the outer directories, or "
            "'(?P<subject>.+)/.*' for the inner"
        )
    elif "group" in manifest.table:
        manifest.notes.append("The innermost directories are subjects, and the outer ones groups.")
        # train/anna and test/anna are one subject, while women/01 and men/01 are two.
        groups = manifest.table.groupby("subject")["group"].unique()
        if len(ambiguous := groups[groups.map(len) > 1]):
            parents = " and ".join(f"{group or '.'}/" for group in ambiguous.iloc[0][:2])
            manifest.errors.append(
                f"a directory named {ambiguous.index[0]} is in both {parents}, and may be one "
                "subject or two. Say which with data.layout=flat and data.pattern: "
                "'(?P<group>.+)/(?P<subject>[^/]+)/.*' for one, or '(?P<subject>.+)/.*' for two"
            )
    return manifest


def read_flat(root: Path, data: Data) -> Manifest:
    """The pattern's named groups become columns. With a `/` it matches the path, else the name."""
    try:
        pattern = re.compile(data.pattern or DEFAULT_PATTERN)
    except re.error as error:
        raise InputError(f"data.pattern is not a regular expression: {error}") from None
    if "subject" not in pattern.groupindex or "path" in pattern.groupindex:
        raise InputError("data.pattern needs a group (?P<subject>...), and none named path")

    def parse_path(path: PurePosixPath) -> Record | str:
        name = unicodedata.normalize("NFC", str(path) if "/" in pattern.pattern else path.name)
        match = pattern.fullmatch(name.removesuffix(path.suffix))
        if not match and data.pattern:  # the user's pattern may include the suffix
            match = pattern.fullmatch(name)
        return match.groupdict("") if match else f"the name does not match {pattern.pattern}"

    manifest = _build_manifest(root, parse_path)
    if not data.pattern and len(manifest.table):
        # The subject of Ann_Lee_01 is Ann_Lee, while that of ann_2024-02-07 is ann.
        subjects = manifest.table["subject"].drop_duplicates()
        prefixes = subjects.str.replace(r"(?<=.)[_.\- ].*", "", regex=True)
        if 1 < prefixes.nunique() < len(subjects):
            prefix = prefixes[prefixes.duplicated()].iloc[0]
            manifest.errors.append(
                f"{' and '.join(subjects[prefixes == prefix][:2])} may be two subjects, or both "
                f"{prefix}. Say which with data.pattern: '(?P<subject>[^_]+)_.*' ends a name at "
                "its first underscore, and '(?P<subject>.+)_.*' at its last"
            )
    return manifest


def make_orl_record(path: PurePath) -> Record:
    condition = GALLERY if int(path.stem) <= 4 else PROBE
    return {"subject": path.parent.name, "condition": condition, "image": str(int(path.stem))}


def read_orl(root: Path, data: Data) -> Manifest:
    def parse_path(path: PurePosixPath) -> Record | str:
        is_valid = re.fullmatch(r"s\d+/\d+", f"{path.parent.name}/{path.stem}")
        return make_orl_record(path) if is_valid else "not named as s<subject>/<image>"

    return replace(_build_manifest(root, parse_path), crops_under=YALE_B_FRAME_WIDTH)


def read_yale(root: Path, data: Data) -> Manifest:
    def parse_path(path: PurePosixPath) -> Record | str:
        match = re.fullmatch(
            rf"(subject\d+)(?:\.({YALE_VARIANTS}))?(\.(?:gif|pgm|png|jpg))?", path.name.lower()
        )
        if not match or not (match[2] or match[3]):
            return "not named as subject<number>.<variant>"
        # The published set has the centerlight image of subject01 as subject01.gif.
        return {"subject": match[1], "variant": match[2] or "centerlight"}

    return _build_manifest(root, parse_path, any_suffix=True)


def _classify_illumination(azimuth: int, elevation: int) -> str:
    """Return the first condition of Extended Yale B that applies to a light source's angles."""
    conditions = {
        GALLERY: (azimuth, elevation) in YALE_B_GALLERY_ANGLES,
        "top-light": elevation >= 45 and abs(azimuth) <= 35,
        "mild-light": abs(azimuth) < 50,
        "side-light": abs(azimuth) <= 70,
        "grazing-light": abs(azimuth) <= 95,
    }
    return next((name for name, applies in conditions.items() if applies), "back-light")


def read_yale_b(root: Path, data: Data) -> Manifest:
    def parse_path(path: PurePosixPath) -> Record | str:
        if path.stem.endswith("_Ambient"):
            return AMBIENT_REASON
        if not (match := re.fullmatch(r"(yaleB\d+)_P(\d+)A([+-]\d+)E([+-]\d+)", path.stem)):
            return "not named as yaleB<subject>_P<pose>A<azimuth>E<elevation>"
        pose, azimuth, elevation = map(int, match.groups()[1:])
        return {
            "subject": match[1],
            "condition": f"pose-{match[2]}" if pose else _classify_illumination(azimuth, elevation),
            "azimuth": str(azimuth),
            "elevation": str(elevation),
        }

    return replace(_build_manifest(root, parse_path), crops_under=YALE_B_FRAME_WIDTH)


def _find_file(root: Path, files: list[PurePosixPath], name: str) -> Path:
    """Return the first of `files` with this name, ignoring case."""
    if not (matches := [path for path in files if path.name.lower() == name.lower()]):
        raise InputError(f"{root} holds no {name}")
    return root / matches[0]


def read_muct(root: Path, data: Data) -> Manifest:
    files, skipped = list_files(root)
    landmarks_path = _find_file(root, files, "muct76-opencv.csv")
    columns = {f"{a}{n}": f"{name}_{a}" for name, n in MUCT_LANDMARKS.items() for a in "xy"}
    cells = read_table(landmarks_path, ("name", *columns))
    values, errors = parse_numbers(cells[list(columns)].rename(columns=columns))
    raise_input_errors(landmarks_path, errors)
    records = values.where(values != 0).to_dict("records")  # 0 marks an occluded landmark
    landmarks = dict(zip(cells["name"], records, strict=True))
    illuminations: dict[str, set[str]] = {}
    for name in landmarks:
        illuminations.setdefault(name[1:4], set()).add(name[4:5])

    def parse_path(path: PurePosixPath) -> Record | str:
        match = re.fullmatch(r"i(\d{3})([q-z])([a-e])-([fm])([gn])", path.stem)
        if not match or path.stem not in landmarks:
            return "no row of muct76-opencv.csv"
        if any(math.isnan(landmarks[path.stem][name]) for name in EYES):
            return "an eye is hidden"
        subject, illumination, camera, sex, glasses = match.groups()
        # The condition of a frontal image, by the rank of its illumination among the subject's.
        frontal = [GALLERY, GALLERY if camera == "a" else "tilt", "new-light"]
        rank = min(2, sorted(illuminations[subject]).index(illumination))
        return {
            "subject": subject,
            "condition": {"b": "small-turn", "c": "large-turn"}.get(camera, frontal[rank]),
            "light": illumination,
            "camera": camera,
            "sex": sex,
            "glasses": glasses,
            **landmarks[path.stem],
        }

    manifest = _build_manifest(root, parse_path, (files, skipped))
    manifest.skipped += [
        (name, "has landmarks but no image")
        for name in sorted(landmarks.keys() - {path.stem for path in files})
        if not name.startswith("ir")  # mirror images, which are not distributed
    ]
    return manifest


def read_xm2vts(root: Path, data: Data) -> Manifest:
    files, skipped = list_files(root)
    eye_files = {path.stem: root / path for path in files if path.suffix.lower() == ".pos"}

    def parse_path(path: PurePosixPath) -> Record | str:
        if not (match := re.fullmatch(r"(\d+)_(\d)_([12]|[lr][12])", path.stem)):
            return "not named as <subject>_<session>_<shot>"
        frontal = GALLERY if int(match[2]) <= 2 else "neutral"
        condition = frontal if match[3].isdigit() else "side-light"
        record: Record = {"subject": match[1], "condition": condition, "session": match[2]}
        if file := eye_files.get(path.stem):
            try:
                record.update(zip(EYES, map(float, read_text(file).split()[:4]), strict=True))
            except ValueError:
                raise InputError(f"{file} must hold the four coordinates of the eyes") from None
        return record

    images = [path for path in files if path.suffix.lower() != ".pos"]
    return _build_manifest(root, parse_path, (images, skipped))


def read_lfw(root: Path, data: Data) -> Manifest:
    """Read `Name/Name_0001.jpg`. Preprocessed editions add a suffix, as in `Name_0001_0.png`."""

    def parse_path(path: PurePosixPath) -> Record | str:
        match = re.fullmatch(rf"{re.escape(path.parent.name)}_(\d{{4}})(\D.*)?", path.stem)
        if not match:
            return "not named as in LFW: Name/Name_0001.jpg"
        return {"subject": path.parent.name, "image": str(int(match[1]))}

    manifest = _build_manifest(root, parse_path)
    table = manifest.table
    if len(repeated := table[table.filter(["subject", "image"]).duplicated(keep=False)]):
        manifest.errors.append(
            f"image {repeated['image'].iloc[0]} of {repeated['subject'].iloc[0]} is there twice "
            f"(first as {repeated['path'].iloc[0]}), as with two editions of LFW or several crops "
            "of an image: data.path must hold one of them"
        )
    # An edition of any size may be uncropped, so the detector always decides.
    return replace(manifest, crops_under=0, nominal_eyes={LFW_SIZE: LFW_EYES}, is_benchmark=True)


def _read_elements(path: Path, tag: str) -> list[ElementTree.Element]:
    check_file_size(path)
    try:
        return ElementTree.parse(path).findall(f".//{{*}}{tag}")
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}") from None


def _read_frgc_landmarks(path: Path) -> dict[str, Record]:
    recordings = _read_elements(path, "Recording")
    try:
        return {
            recording.attrib["recording_id"]: {
                f"{name}_{axis}": float(element.attrib[axis])
                for tag, name in FRGC_LANDMARKS.items()
                if (element := recording.find(f"{{*}}{tag}")) is not None
                for axis in "xy"
            }
            for recording in recordings
        }
    except (KeyError, ValueError) as error:
        raise InputError(f"{path}: a Recording has a missing or bad attribute: {error}") from None


def read_frgc(root: Path, data: Data) -> Manifest:
    """Read the images of the signature sets, wherever they are below `root`."""
    files, skipped = list_files(root)
    by_name = {path.name.lower(): path for path in reversed(files)}  # .jpg and .JPG are mixed
    landmarks = _read_frgc_landmarks(_find_file(root, files, "FRGC_2.0_Metadata.xml"))
    records: dict[PurePosixPath, Record] = {}
    for signature_set in data.signatures or [_find_file(root, files, "FRGC_Exp_2.0.1_Target.xml")]:
        for signature in _read_elements(signature_set, "biometric-signature"):
            for presentation in signature.iterfind(".//{*}presentation"):
                listed_path = PurePosixPath(presentation.get("file-name", "").replace("\\", "/"))
                path = by_name.get(listed_path.name.lower(), listed_path)
                record = {
                    "path": str(path),
                    "subject": signature.get("name", ""),
                    "list": signature_set.stem,
                }
                records.setdefault(path, record | landmarks.get(presentation.get("name", ""), {}))
    usable = {path: record for path, record in records.items() if set(EYES) <= record.keys()}
    skipped += [(str(p), "no eye positions in the metadata") for p in records if p not in usable]
    skipped += [(str(path), "in no signature set") for path in files if path not in records]
    return Manifest.from_records(root, usable.values(), skipped)


def read_bob(root: Path, data: Data) -> Manifest:
    """Read one protocol's lists: those in `root`, or else those in `root/dev`."""
    tables, image_root = [], data.root or root
    for name, condition in BOB_LISTS.items():
        directories = [root, root / "dev"]
        if condition == BACKGROUND:
            directories += [root / "train", root.parent / "train"]
        if paths := [directory / name for directory in directories if (directory / name).is_file()]:
            table = read_table(paths[0], ("path", "subject_id"))
            table.index = [f"{name}, row {row}" for row in table.index]
            tables.append(table.assign(subject=table["subject_id"], condition=condition))
        elif condition != BACKGROUND:
            raise InputError(f"{root} holds no {name}, nor does its subdirectory dev")
    table = pd.concat(tables).fillna("")

    def add_suffix(path: str) -> str:  # bob's lists often omit it
        candidates = (path + suffix for suffix in ("", *sorted(SUFFIXES)))
        return next((name for name in candidates if (image_root / name).is_file()), path)

    table["path"] = clean_paths(table["path"]).map(add_suffix)
    manifest = Manifest.from_table(root, table, image_root)
    if (root / "eval").is_dir():
        manifest.notes.append("The lists in dev were read. For those in eval, name that directory.")
    return manifest


READERS: dict[str, Callable[[Path, Data], Manifest]] = {
    "folders": read_subject_directories,
    "flat": read_flat,
    "orl": read_orl,
    "yale": read_yale,
    "yaleb": read_yale_b,
    "muct": read_muct,
    "xm2vts": read_xm2vts,
    "frgc": read_frgc,
    "bob": read_bob,
    "lfw": read_lfw,
}
