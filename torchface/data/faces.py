"""Prepared faces and their metadata."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchface.backend.precision import dequantize_images
from torchface.config import Preparation
from torchface.errors import InputError, format_list


class FaceBatch(NamedTuple):
    """The input of a feature extractor."""

    images: Tensor  # (B, C, H, W), floats in [0, 1] or uint8
    landmarks: Tensor | None = None  # (B, 15, 2) in the pixels of these images, NaN where unknown

    def select(self, rows: Any) -> "FaceBatch":
        """Return these rows, in the stored dtype."""
        landmarks = None if self.landmarks is None else self.landmarks[rows]
        return FaceBatch(self.images[rows], landmarks)

    def to(self, device: torch.device | None) -> "FaceBatch":
        images = self.images.to(device)
        landmarks = None if self.landmarks is None else self.landmarks.to(images.device)
        return FaceBatch(images, landmarks)

    def take(self, rows: Any, device: torch.device | None = None) -> "FaceBatch":
        """Return these rows as floats on `device`."""
        images, landmarks = self.select(rows).to(device)
        return FaceBatch(dequantize_images(images), landmarks)


@dataclass(repr=False)
class Faces(Dataset[tuple[Tensor, str]]):
    """The result of `load_faces`, and a map-style dataset of `(image, label)`.

    Attributes:
        table: One row per face, with `path`, `subject` and the source's other columns.
        content_hashes: `(N,)` int64 hashes of the source images' pixels.
        digest: A SHA-256 of the pixels, names, conditions and landmarks.
        failures: The rows of the failures to acquire, with the `reason`.
        skipped: The files that were excluded, each with the reason.
        duplicates: Groups of paths that hold the same image.
        face_selections: The images with several faces, each with how its subject was selected.
        original_hashes: `(N,)` content hashes of each image's first occurrence.
        perceptual_hashes: By these a saved model recognises duplicates of its gallery.
        undetected_paths: The images that got the data set's nominal landmarks.
        has_dim_images: Whether any loaded image has over 8 bits and uses only the low ones. Only
            then does `preparation.stretch` change the pixels. `select` keeps the value.
        views: The same faces in other sizes, frames or modes, for the methods that take those.
    """

    source: str
    table: pd.DataFrame
    stored: FaceBatch
    content_hashes: np.ndarray
    preparation: Preparation
    digest: str
    failures: pd.DataFrame
    skipped: list[tuple[str, str]] = field(default_factory=list)
    duplicates: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    face_selections: list[tuple[str, str]] = field(default_factory=list)
    detector_weights: Path | None = None
    original_hashes: np.ndarray | None = None
    perceptual_hashes: Tensor | None = None
    undetected_paths: list[str] = field(default_factory=list)
    has_dim_images: bool = False
    views: list[tuple[Preparation, FaceBatch]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        """Return a `(C, size, size)` face in [0, 1] and its subject. `select` takes several."""
        row = range(len(self))[operator.index(index)]
        # Indexing by a list makes a copy, which a transform may overwrite.
        return self.stored.take([row]).images[0], self.table["subject"].iat[row]

    def __repr__(self) -> str:
        counts = f"{len(self)} images of {len(set(self.labels))} subjects"
        return f"<Faces: {counts} from {self.source}: {self.preparation.framing}>"

    def list_acquisition_notes(self) -> list[str]:
        """Describe the failures to acquire, and the images whose face was not found uniquely."""
        notes = []
        if failure_count := len(self.failures):
            total = failure_count + len(self)
            reasons = format_list(self.failures["path"] + ": " + self.failures["reason"], "; ")
            notes.append(
                f"Failures to acquire: {failure_count} of {total} images "
                f"({failure_count / total:.2%}) are excluded: {reasons}."
            )
        if subjects := sorted(set(self.failures["subject"]) - {*self.labels, ""}):
            notes.append(f"No face was acquired for the subject(s) {', '.join(subjects)}.")
        if self.face_selections:
            selections = format_list([": ".join(pair) for pair in self.face_selections], "; ")
            notes.append(f"{len(self.face_selections)} image(s) show several faces: {selections}.")
        if self.undetected_paths:
            notes.append(
                f"No face was found in {len(self.undetected_paths)} image(s), which are aligned by "
                f"the data set's nominal landmarks: {format_list(self.undetected_paths)}."
            )
        return notes

    @property
    def images(self) -> Tensor:
        """`(N, C, size, size)` floats in [0, 1], with 1 channel, or 3 for `mode="rgb"`."""
        return self.stored.take(slice(None)).images

    @property
    def labels(self) -> list[str]:
        return self.table["subject"].tolist()

    @property
    def image_ids(self) -> np.ndarray:
        """`(N,)` integers that are equal for duplicates of one image."""
        return self.content_hashes if self.original_hashes is None else self.original_hashes

    def select(self, rows: Sequence[int] | Sequence[bool] | np.ndarray | pd.Series) -> "Faces":
        """Return the faces at these positions, or where this mask is true."""
        indices, hashes = np.arange(len(self))[np.asarray(rows)], self.perceptual_hashes
        return replace(
            self,
            table=self.table.iloc[indices],
            stored=self.stored.select(indices),
            views=[(preparation, batch.select(indices)) for preparation, batch in self.views],
            content_hashes=self.content_hashes[indices],
            original_hashes=self.image_ids[indices],
            perceptual_hashes=None if hashes is None else hashes[indices],
        )

    def where(self, **columns: str) -> "Faces":
        """Return the faces with these values, as in `faces.where(condition="gallery")`."""
        mask = (self.table[list(columns)] == pd.Series(columns)).all(axis=1)
        if not mask.any():
            raise InputError(f"{self.source} has no image with {columns}")
        return self.select(mask)
