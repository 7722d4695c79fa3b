"""Describe a data set, including its errors, without raising them."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, PngImagePlugin

from torchface.config import Data, Preparation, Split
from torchface.data.copies import group_duplicates
from torchface.data.framing import Locator, resolve_preparation
from torchface.data.loading import find_marked_gallery, read_manifest
from torchface.data.manifest import Manifest
from torchface.data.preparation import Preprocessor
from torchface.data.protocols import find_split_errors
from torchface.errors import InputError
from torchface.files import write_atomically

SHEET_COLUMNS, MAX_SHEET_FACES, CAPTION_HEIGHT = 16, 400, 14
SOFTWARE = "torchface inspect"  # the PNG tag that marks a contact sheet as safe to overwrite


def inspect_data(data: Data, sheet: Path | None = None) -> dict[str, Any]:
    """Return counts, sizes, conditions, and every skipped file, duplicate and error.

    With `sheet`, also save a contact sheet of the prepared faces at that path.
    """
    if sheet is not None and sheet.exists() and not _is_sheet(sheet):
        raise InputError(f"--sheet: {sheet} exists, and is not an earlier sheet; name another file")
    try:
        manifest = read_manifest(data)
    except InputError as error:
        manifest = Manifest.from_records(data.path or "", [])
        manifest.errors.append(str(error))
    table, locator = manifest.table, Locator(manifest, data.detector_weights, torch.device("cpu"))
    try:
        requested = Preparation(landmarks=data.landmarks)
        preparation = resolve_preparation(requested, locator, find_marked_gallery(table))
        result = Preprocessor(locator, preparation, validate_only=False)
        originals, framing = result.process_images(), preparation.framing
    except InputError as error:  # the files can be described without a detector
        manifest.errors.append(str(error))
        result = Preprocessor(locator, Preparation(landmarks="none"), validate_only=False)
        originals, framing = result.process_images(), None
    paths, readable = result.paths, table[result.sizes[:, 0] > 0]
    unreadable = {row: reason for row, reason in result.errors.items() if not result.sizes[row, 0]}
    excluded = sorted(
        (paths[row], reason) for row, reason in (unreadable | result.failures).items()
    )
    sizes = Counter(f"{width}x{height}" for width, height in result.sizes.tolist() if width)
    image_counts = readable["subject"].value_counts().tolist()
    valid_rows = sorted(set(range(len(table))).difference(result.errors, result.failures))
    if sheet is not None and valid_rows:
        _draw_sheet(result, valid_rows[:: math.ceil(len(valid_rows) / MAX_SHEET_FACES)], sheet)
    return {
        "source": manifest.source,
        "people": len(image_counts),
        "images": len(readable),
        "images_per_person": [min(image_counts, default=0), max(image_counts, default=0)],
        "framing": framing,
        "sizes": dict(sizes.most_common()),
        "conditions": dict(sorted(Counter(readable.get("condition", ())).items())),
        "columns": list(table.columns),
        "skipped": [
            {"path": path, "reason": reason} for path, reason in manifest.skipped + excluded
        ],
        "duplicates": [table["path"].iloc[rows].tolist() for rows in group_duplicates(originals)],
        "faults": manifest.errors + find_split_errors(table, Split()),
        "notes": manifest.notes
        + manifest.warnings
        + [f"{paths[row]}: {remark}" for row, remark in sorted(result.remarks.items())],
    }


def _is_sheet(path: Path) -> bool:
    with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == SOFTWARE
    return False


def _draw_sheet(result: Preprocessor, rows: list[int], path: Path) -> None:
    side = result.preparation.size
    width = min(len(rows), SHEET_COLUMNS) * side
    sheet = Image.new(
        "RGB", (width, math.ceil(len(rows) / SHEET_COLUMNS) * (side + CAPTION_HEIGHT))
    )
    draw, (images, landmarks) = ImageDraw.Draw(sheet), result.faces
    assert landmarks is not None
    for index, row in enumerate(rows):
        left, top = index % SHEET_COLUMNS * side, index // SHEET_COLUMNS * (side + CAPTION_HEIGHT)
        sheet.paste(Image.fromarray(images[row, 0].numpy()), (left, top))
        draw.text((left + 2, top + side), result.paths[row][-22:], "white")
        for x, y in landmarks[row].tolist():
            if 0 <= x < side and 0 <= y < side:
                draw.circle((left + x, top + y), 2, "lime")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", SOFTWARE)
    with write_atomically(path) as temporary_path:
        sheet.save(temporary_path, "PNG", pnginfo=metadata)
