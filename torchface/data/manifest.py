"""The common form of every source of faces: a table with one row per image."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from torchface.data.images import read_image, to_plane
from torchface.data.names import clean_name, escape_undecodable, normalize_labels
from torchface.data.tables import parse_numbers
from torchface.errors import InputError

# `r` is the subject's right, which is the viewer's left. `fgpca` uses the first 14.
LANDMARKS = (
    "reye", "leye", "reye_outer", "leye_outer", "reye_inner", "leye_inner", "rbrow", "lbrow",
    "bridge", "nose", "rnostril", "lnostril", "rmouth", "lmouth", "mouth",
)  # fmt: skip
COORDINATES = [f"{name}_{axis}" for name in LANDMARKS for axis in "xy"]
EYES = COORDINATES[:4]
GALLERY, BACKGROUND, PROBE = "gallery", "background", "probe"
MIN_UNCROPPED_SIDE = 128  # the longer side; a smaller image has no room around the face

# The gradients of one image's colour planes correlate by more, and those of two images by less.
MIN_CHANNEL_CORRELATION = 0.7


@dataclass
class Manifest:
    """The images of a data set, before they are read.

    Attributes:
        table: `path`, `subject` and other columns. The index identifies a row in messages.
        reader: Returns the image at a row's `path`. It has the arguments of `read_image`.
        skipped: The files that are excluded, each with the reason.
        warnings: Notes that `load_faces` also issues as a `DataWarning`.
        crops_under: An image with both sides under this is known to be a face crop.
        nominal_eyes: For a set in which the subject's face is always at the centre: the `(2,)` mean
            eye positions as x + iy, by the `(width, height)` of the images that they refer to.
        is_benchmark: Whether the set must be used as published, including its known errors.
    """

    source: str
    table: pd.DataFrame
    reader: Callable[..., np.ndarray]
    skipped: list[tuple[str, str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    crops_under: int = MIN_UNCROPPED_SIDE
    nominal_eyes: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)
    is_benchmark: bool = False

    @classmethod
    def from_records(
        cls,
        source: str | Path,
        records: Iterable[dict[str, Any]],
        skipped: Iterable[tuple[str, str]] = (),
        reader: Callable[..., np.ndarray] | None = None,
    ) -> "Manifest":
        """Build a manifest of files below the directory `source`, or of a `reader`'s images."""
        rows, read = list(records), reader or partial(_read_file, source)
        raw_paths = {escape_undecodable(row["path"]): row["path"] for row in rows}
        for row in rows:
            row.update({k: escape_undecodable(v) for k, v in row.items() if isinstance(v, str)})
            row["subject"] = clean_name(row["subject"])
        table = pd.DataFrame(rows or {"path": [], "subject": []})
        table = table.fillna({name: "" for name in table if name not in COORDINATES})
        manifest = cls(
            escape_undecodable(str(source)),
            table.set_axis(table["path"].to_numpy()),
            lambda path, keeps_colour=False: read(raw_paths[path], keeps_colour),
            [(escape_undecodable(path), reason) for path, reason in skipped],
        )
        manifest._check_landmarks()
        return manifest

    @classmethod
    def from_table(cls, source: Path, table: pd.DataFrame, root: Path) -> "Manifest":
        """Build a manifest from the cells of a CSV file, whose paths are relative to `root`."""
        # right_eye_x, righteyex and reyex all become reye_x.
        pattern = r"^(?:(r)ight|(l)eft)_?(?=eye)|(?<=eye|ose|uth)(?=[xy]$)"
        table = table.rename(columns=partial(re.sub, pattern, lambda m: m[1] or m[2] or "_"))
        table = table.assign(
            path=clean_paths(table["path"]), subject=table["subject"].map(clean_name)
        )
        if "condition" in table:
            conditions = table["condition"].map(clean_name)
            lowered = conditions.str.lower()
            table["condition"] = lowered.where(lowered.isin([GALLERY, BACKGROUND]), conditions)
        errors: list[str] = []
        if columns := [name for name in COORDINATES if name in table]:
            table[columns], errors = parse_numbers(table[columns])
        elif any(re.search(r"eye.*[xy]$", name) for name in table):
            errors.append(f"eye positions must be in columns named {', '.join(EYES)}")
        table.index = [
            f"{row} ({path})" if isinstance(row, str) else f"row {row} ({path})"
            for row, path in table["path"].items()
        ]
        reader = partial(_read_file, root)
        manifest = cls(escape_undecodable(str(source)), table, reader, errors=errors)
        for column in table.columns.intersection(["path", "subject", "condition"]):
            manifest._add_errors(table[column] == "", f"{column} is empty")
        manifest._check_landmarks()
        return manifest

    def read_row(self, row: int) -> np.ndarray:
        """Read the grey plane of the image at this position."""
        return self.reader(self.table["path"].iat[row])

    def get_landmarks(self) -> np.ndarray:
        """Return `(rows, 15, 2)` coordinates, with NaN for those that are not given."""
        values = self.table.reindex(columns=COORDINATES).to_numpy(float, copy=True)
        return values.reshape(len(self.table), len(LANDMARKS), 2)

    def require_landmarks(self) -> None:
        """Add an error if there are no eye positions, unless an earlier error may be the cause."""
        if EYES[0] not in self.table and not self.errors:
            self.errors.append(
                f"data.landmarks=given needs eye positions (the columns {', '.join(EYES)}), and "
                "there are none. Use auto, or none to resize the whole images"
            )

    def _add_errors(self, mask: Any, message: str) -> None:
        self.errors += [f"{row}: {message}" for row in self.table.index[np.asarray(mask)]]

    def _check_landmarks(self) -> None:
        """Report incomplete landmarks, and rename those that are named from the viewer's side."""
        if not (columns := [name for name in COORDINATES if name in self.table]):
            return
        required = dict.fromkeys([*EYES, *(name[:-1] + axis for name in columns for axis in "xy")])
        if missing := [name for name in required if name not in columns]:
            self.errors.append(f"landmarks need the columns {', '.join(missing)} too")
            self.table = self.table.drop(columns=columns)
            return
        landmarks = self.get_landmarks()
        self._add_errors(np.isinf(landmarks).any((1, 2)), "a landmark is infinite")
        is_blank = np.isnan(landmarks)
        lacks_eyes = is_blank[:, :2].any((1, 2))
        self._add_errors(lacks_eyes, "the eye positions are missing")
        is_incomplete = (is_blank.any(2) != is_blank.all(2)).any(1)
        self._add_errors(is_incomplete & ~lacks_eyes, "a landmark lacks x or y")
        sides = _compute_handedness(np.where(np.isinf(landmarks), np.nan, landmarks))
        is_from_viewer = np.nansum(sides) < 0
        self._add_errors(
            sides == (1 if is_from_viewer else -1),
            "the eyes are named the other way round than in most rows. If the image is upside "
            "down, rotate it or give mouth_x and mouth_y",
        )
        if is_from_viewer:
            opposite = {"r": "l", "l": "r"}
            names = {name: opposite.get(name[0], name[0]) + name[1:] for name in columns}
            self.table = self.table.rename(columns=names)
            self.notes.append("Left and right are named from the viewer's side, and were swapped.")


def _compute_handedness(landmarks: np.ndarray) -> np.ndarray:
    """Return 1 where `reye` is the subject's right eye, -1 where it is the left, else 0 or NaN.

    The nose and the mouth decide this for any rotation of the image. Without them, the face is
    assumed to be upright, and eyes that lie above each other give no information.
    """
    positions = landmarks[..., 0] + 1j * landmarks[..., 1]
    eye_vector = positions[:, 1] - positions[:, 0]
    lower_face = positions[:, LANDMARKS.index("nose") :] - positions[:, :1]
    cross_product = np.nansum((lower_face * eye_vector.conj()[:, None]).imag, 1)
    upright_side = np.where(abs(eye_vector.real) > abs(eye_vector.imag), eye_vector.real, 0)
    return np.sign(np.where(cross_product != 0, cross_product, upright_side))


def _read_file(root: str | Path, path: str, keeps_colour: bool = False) -> np.ndarray:
    # pathlib takes ten times as long.
    return read_image(os.path.join(root, path), keeps_colour)  # noqa: PTH118


def clean_paths(paths: pd.Series) -> pd.Series:
    return paths.str.replace("\\", "/", regex=False).str.removeprefix("./")


def _is_colour_image(pixels: np.ndarray | torch.Tensor) -> bool:
    """Whether a 3-D array is one colour image, and not a batch of grey ones."""
    if pixels.shape[2] <= 4 or len(pixels) not in (3, 4):
        return pixels.shape[2] <= 4
    planes = pixels.detach() if isinstance(pixels, torch.Tensor) else torch.tensor(pixels.copy())
    correlations = planes[:3].cpu().float().diff().flatten(1).corrcoef()
    return bool(correlations.min() > MIN_CHANNEL_CORRELATION)


def to_image_sequence(source: Any, count: int | None = None) -> Any:
    """Return the images as a sequence that is indexed by position.

    A single image becomes a batch of one. A 3-D array of length `count` is always a batch.
    """
    if isinstance(source, str | Path | Image.Image):
        return [source]
    if isinstance(source, pd.DataFrame | dict | set):
        raise InputError(f"expected images or a dataset, got a {type(source).__name__}")
    if isinstance(source, np.ndarray | torch.Tensor) and source.ndim > 1:
        is_colour = source.ndim == 3 and count != len(source) and _is_colour_image(source)
        return source[None] if source.ndim == 2 or is_colour else source
    needs_list = isinstance(source, pd.Series | pd.Index | np.ndarray | IterableDataset)
    return list(source) if needs_list or not hasattr(source, "__len__") else source


def build_memory_manifest(source: Any, labels: Any = None, eyes: Any = None) -> Manifest:
    """Build a manifest of images or a dataset. A missing label gives the subject ""."""
    indices = [x.index for x in (source, labels, eyes) if isinstance(x, pd.Series | pd.DataFrame)]
    for index in indices[1:]:
        has_same_rows = len(index) == len(indices[0]) and indices[0].isin(index).all()
        if has_same_rows and not index.equals(indices[0]):
            raise InputError("the pandas columns hold the same rows in different orders")
    names = None if labels is None else normalize_labels(labels)
    source = to_image_sequence(source, None if names is None else len(names))
    has_labels = len(source) > 0 and isinstance(source[0], tuple)
    if names is None:
        names = _read_dataset_labels(source) if has_labels else [None] * len(source)
    if len(names) != len(source):
        raise InputError(f"there are {len(source)} images but {len(names)} labels")
    row_by_path, records = {}, []
    for row, name in enumerate(names):
        is_file = isinstance(source, list | tuple) and isinstance(source[row], str | Path)
        row_by_path[path := str(source[row]) if is_file else f"image {row}"] = row
        records.append({"path": path, "subject": "" if name is None else str(name)})
    if eyes is not None:
        coordinates = torch.as_tensor(eyes if torch.is_tensor(eyes) else np.array(eyes, float))
        if coordinates.numel() != 4 * len(records):
            raise InputError(
                f"expected eyes of shape ({len(records)}, 2, 2), got {tuple(coordinates.shape)}"
            )
        for record, values in zip(records, coordinates.reshape(-1, 4).tolist(), strict=True):
            record.update(zip(EYES, values, strict=True))

    def read_plane(path: str, keeps_colour: bool = False) -> np.ndarray:
        item = source[row_by_path[path]]
        return to_plane(item[0] if has_labels else item, keeps_colour)

    return Manifest.from_records("the images", records, reader=read_plane)


def _read_dataset_labels(dataset: Any) -> list[Any]:
    """Return each image's label, or the label's name if the dataset has `classes`."""
    if type(dataset) is Subset:
        labels = _read_dataset_labels(dataset.dataset)
        return [labels[int(row)] for row in dataset.indices]
    if type(dataset) is ConcatDataset:  # each member numbers its classes from 0
        return [label for member in dataset.datasets for label in _read_dataset_labels(member)]
    transform, targets = getattr(dataset, "target_transform", None), None
    if type(dataset).__module__ == "torchvision.datasets.folder":
        targets = [target for _, target in dataset.samples]  # avoids decoding every image twice
        labels = normalize_labels(map(transform, targets) if transform else targets)
    else:
        labels = normalize_labels([dataset[row][1] for row in range(len(dataset))])
    if (classes := getattr(dataset, "classes", None)) is None or (transform and labels != targets):
        return labels
    names: dict[Any, Any] = dict(enumerate(normalize_labels(classes)))
    return list(map(names.get, labels)) if set(labels) <= {*names, None} else labels
