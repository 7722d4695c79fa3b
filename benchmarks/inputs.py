"""Faces for the benchmarks: from a manifest if one is given, or else blends of the sample set."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from torchface import load_faces
from torchface.config import Preparation
from torchface.data import FaceBatch, Faces
from torchface.image import align_eyes, equalize

PAPER_SUBJECT_COUNT = 109
GALLERY_IMAGES_PER_SUBJECT = 4
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def generate_faces(subject_count: int, images_per_subject: int = 15) -> Faces:
    """Blend three sample subjects into each new one, and add alignment jitter and pixel noise."""
    torch.manual_seed(0)
    sample = load_faces(equalize=False)
    sample = sample.select(~sample.table["subject"].isin(["s8", "s9"]))  # these have 9 images
    sources = sample.images.view(38, 10, 128, 128)
    pixels = torch.empty(subject_count, images_per_subject, 1, 128, 128, dtype=torch.uint8)
    for subject_pixels in pixels:
        logits = torch.nn.functional.interpolate(3 * torch.randn(1, 3, 4, 4), 128, mode="bilinear")
        layers = sources[torch.randperm(38)[:3], torch.randint(10, (images_per_subject, 3))]
        blend = (layers * logits.softmax(1)).sum(1, keepdim=True)
        eyes = torch.tensor([[36.0, 48], [92, 48]]) + torch.randn(images_per_subject, 2, 2)
        noisy = align_eyes(blend, eyes) + 0.01 * torch.randn_like(blend)
        subject_pixels[:] = (255 * equalize(noisy)).round()
    rows = np.arange(subject_count * images_per_subject)
    subject_indices, image_indices = divmod(rows, images_per_subject)
    table = pd.DataFrame({"path": rows.astype(str), "subject": subject_indices.astype(str)})
    table["condition"] = [
        "gallery" if index < GALLERY_IMAGES_PER_SUBJECT else f"test{index % 4}"
        for index in image_indices
    ]
    return Faces(
        source="generated",
        table=table,
        stored=FaceBatch(pixels.flatten(0, 1)),
        content_hashes=rows,
        preparation=Preparation(),
        digest="",
        failures=table[:0],
    )


@cache
def get_paper_manifest(manifest: Path | None) -> Path:
    """Return `manifest`, or write 109 subjects with 4 gallery images and 11 probes each."""
    if manifest:
        return manifest
    faces, directory = generate_faces(PAPER_SUBJECT_COUNT), Path(TEMPORARY_DIRECTORY.name)
    table = faces.table.assign(path=faces.table["path"] + ".jpg")
    for path, pixels in zip(table["path"], faces.stored.images, strict=True):
        Image.fromarray(pixels[0].numpy()).resize((256, 256)).save(directory / path, quality=90)
    table = table.assign(reye_x=88, reye_y=100, leye_x=168, leye_y=100)
    table.to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


@cache
def load_paper_faces(manifest: Path | None) -> Faces:
    return load_faces(get_paper_manifest(manifest))
