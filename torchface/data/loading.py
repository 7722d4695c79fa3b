"""Read any source of faces into a manifest, and prepare a manifest's images as `Faces`."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from torchface.backend.devices import choose_device
from torchface.backend.precision import dequantize_images
from torchface.backend.threads import apply_in_chunks
from torchface.config import Data, Preparation, validate_settings
from torchface.config.applicability import find_inapplicable_data_keys, reject_inapplicable_keys
from torchface.config.methods import Frame
from torchface.config.schema import ARCFACE_SIZE
from torchface.data import copies, layouts
from torchface.data.faces import Faces
from torchface.data.framing import NOMINAL, Locator, resolve_preparation
from torchface.data.images import LUMA_WEIGHTS
from torchface.data.manifest import GALLERY, Manifest, build_memory_manifest
from torchface.data.names import resolve_unicode_path
from torchface.data.preparation import Preprocessor
from torchface.data.sample import load_sample_manifest
from torchface.data.tables import find_column, match_rows, parse_numbers, read_table
from torchface.errors import DataWarning, InputError, raise_input_errors
from torchface.image.equalize import equalize_levels


def load_faces(
    source: Any = None,
    labels: Sequence[Any] | None = None,
    *,
    eyes: Any = None,
    size: int | None = None,
    frame: Frame = "tight",
    mode: Literal["gray", "rgb"] = "gray",
    equalize: bool | None = None,
    device: str | torch.device = "auto",
    **data: Any,
) -> Faces:
    """Read, align and equalise faces. All errors are reported at once, as an `InputError`.

    Images without landmarks are resized if the gallery holds face crops. Otherwise the face is
    detected, and an image without one is listed in `failures`, with a `DataWarning`.

    Args:
        source: A manifest or a directory; a dataset of `(image, label)`; images (an array, a
            tensor, or a list of paths, arrays or PIL images); or None for the sample set.
        labels: The subject of each image. A missing label marks a background image.
        eyes: `(N, 2, 2)` eye positions for images or a dataset.
        size: The side of a prepared face. The default is 128, or 112 for `arcface`.
        frame: `tight`; `wide`, to include the chin, the ears and the hair; or `arcface`, the
            five-point template of face networks. Face crops are resized whole, so only `tight`
            is valid for them.
        mode: `gray`, or `rgb` for three colour channels.
        equalize: Equalise each channel's histogram. The default is true for `gray` only. A dim
            image of over 8 bits is stretched to the full range in either case.
        device: Where the face detector runs. The result is on the CPU.
        **data: A config's `data` keys, such as `layout="yaleb"` or `landmarks="none"`.

    Example:
        >>> load_faces().where(condition="gallery").images.shape
        torch.Size([160, 1, 128, 128])
    """
    is_path = source is None or isinstance(source, str | Path)
    if is_path and (labels is not None or eyes is not None):
        raise InputError("labels and eyes apply to images or a dataset, not to a path")
    if "path" in data and source is not None:
        raise InputError("give the source or path, not both")
    settings = validate_settings(Data, {"path": source if is_path else None, **data})
    inapplicable = find_inapplicable_data_keys(settings, in_memory=not is_path)
    if eyes is not None and settings.landmarks not in ("auto", "given"):
        inapplicable["eyes"] = f"with landmarks={data['landmarks']}"
    reject_inapplicable_keys({**data, "eyes": eyes is not None}, inapplicable)
    if size is None:
        size = ARCFACE_SIZE if frame == "arcface" else 128
    preparation = validate_settings(
        Preparation,
        {
            "size": size,
            "mode": mode,
            "equalize": mode == "gray" if equalize is None else equalize,
            "landmarks": settings.landmarks,
        },
    )
    manifest = read_manifest(settings) if is_path else build_memory_manifest(source, labels, eyes)
    weights = settings.detector_weights
    faces = prepare_faces(manifest, preparation, choose_device(device), weights, frame=frame)
    for note in manifest.warnings + faces.list_acquisition_notes():
        warnings.warn(note, DataWarning, stacklevel=2)
    return faces


def read_manifest(data: Data) -> Manifest:
    """Return the rows that `data` selects. Errors in them are collected, not raised."""
    data = data.model_copy(update={"path": data.path and resolve_unicode_path(data.path)})
    path, layout = data.path, data.layout or ("flat" if data.pattern else None)
    if path is None:
        manifest = load_sample_manifest()
    elif not path.exists():
        raise InputError(f"data.path: no such file or directory: {path}")
    elif layout and not path.is_dir():
        raise InputError(f"data.layout={layout} needs a directory, but {path} is a file")
    elif file := data.find_manifest_file():
        cells = read_table(file, ("path", "subject"))
        manifest = Manifest.from_table(file, cells, data.root or file.parent)
        if file.name == "manifest.csv" and data.root is None:
            layouts.report_unlisted_images(manifest, file.parent)
    else:
        manifest = layouts.READERS[layout or "folders"](path, data)

    table = manifest.table
    for name, values in data.keep.items():
        table = table[match_rows(table, name, values, "data.keep")]
    if data.max_light_angle is not None:
        columns = [find_column(table, n, "data.max_light_angle") for n in ("azimuth", "elevation")]
        angles, errors = parse_numbers(table[columns])
        manifest.errors += errors
        # The angle between the light source and the camera's axis.
        off_axis = np.degrees(np.arccos(np.cos(np.radians(angles.to_numpy())).prod(1)))
        table = table[off_axis <= data.max_light_angle]
    if excluded_count := len(manifest.table) - len(table):
        manifest.notes.append(f"The data settings exclude {excluded_count} images.")
    manifest.table = table
    if table.empty:
        example = "; it skipped {}: {}".format(*manifest.skipped[-1]) if manifest.skipped else ""
        manifest.errors.append(f"the layout {layout or 'folders'!r} finds no images{example}")
    if data.landmarks == "given" and path is not None:
        manifest.require_landmarks()  # also if a saved model's preparation is used
    return manifest


def find_marked_gallery(table: pd.DataFrame) -> np.ndarray:
    """Return the rows with the condition `gallery`, or all rows if there are none."""
    rows = np.flatnonzero(table["condition"] == GALLERY) if "condition" in table else np.empty(0)
    return rows if len(rows) else np.arange(len(table))


def prepare_faces(
    manifest: Manifest,
    preparation: Preparation,
    device: torch.device,
    detector_weights: Path | None = None,
    gallery: np.ndarray | None = None,
    frame: Frame | None = None,
    views: Sequence[Preparation] = (),
) -> Faces:
    """Read and prepare the manifest's images, or raise all its errors.

    Args:
        gallery: The rows that decide between face crops and uncropped images. By default, those
            with the condition `gallery`.
        frame: The frame that the user requested. None keeps the eye positions of `preparation`,
            as for the probes of a saved model.
        views: Further sizes, frames and modes in which to sample the same located faces.
    """
    table, locator = manifest.table, Locator(manifest, detector_weights, device)
    preparation = preparation if frame is None else preparation.apply_frame(frame)
    if not manifest.errors:
        rows = find_marked_gallery(table) if gallery is None else gallery
        preparation = resolve_preparation(preparation, locator, rows)
        if frame is None:
            _check_template_landmarks(preparation, manifest)
        else:
            preparation, *views = (
                _resolve_view(view, preparation, manifest) for view in (preparation, *views)
            )
    result = Preprocessor(locator, preparation, bool(manifest.errors), views)
    originals = result.process_images()
    raise_input_errors(manifest.source, manifest.errors)
    metadata = table.filter(["subject", "condition"]).to_numpy().tolist()
    digest = hashlib.sha256(result.content_hashes.tobytes() + repr(metadata).encode())
    digest.update(np.nan_to_num(manifest.get_landmarks()).tobytes())
    failed = sorted(result.failures)
    reasons = pd.array([result.failures[row] for row in failed], "string")
    remarks = [(result.paths[row], remark) for row, remark in sorted(result.remarks.items())]
    faces = Faces(
        source=manifest.source,
        table=table,
        stored=result.faces,
        content_hashes=result.content_hashes,
        preparation=preparation,
        digest=digest.hexdigest(),
        failures=table.iloc[failed].assign(reason=reasons),
        skipped=manifest.skipped,
        duplicates=[table["path"].iloc[r].tolist() for r in copies.group_duplicates(originals)],
        notes=manifest.notes + manifest.warnings,
        face_selections=[(path, remark) for path, remark in remarks if remark != NOMINAL],
        detector_weights=detector_weights,
        original_hashes=result.content_hashes[originals],
        perceptual_hashes=copies.compute_perceptual_hashes(
            result.thumbnails, result.face_thumbnails
        ),
        undetected_paths=[path for path, remark in remarks if remark == NOMINAL],
        has_dim_images=result.has_dim_images,
        views=result.outputs[1:],
    )
    return faces.select(np.setdiff1d(np.arange(len(table)), failed)) if failed else faces


def _find_template_landmarks(preparation: Preparation, manifest: Manifest) -> list[str]:
    """Return those of `preparation.template_landmarks` that the detector or the manifest gives."""
    names = list(preparation.template_landmarks or ())
    if preparation.landmarks == "given":
        return [name for name in names if f"{name}_x" in manifest.table]
    return names if preparation.landmarks == "detect" else names[:2]


def _check_template_landmarks(preparation: Preparation, manifest: Manifest) -> None:
    names = preparation.template_landmarks or ()
    if len(available := _find_template_landmarks(preparation, manifest)) < len(names):
        raise InputError(
            f"the gallery was aligned by the landmarks {', '.join(names)}, and these images have "
            f"only {', '.join(available)}: give all of them, or none, so that they are detected"
        )


def _resolve_view(view: Preparation, resolved: Preparation, manifest: Manifest) -> Preparation:
    """Return `view` with the landmark source of `resolved`, and the landmarks that it provides."""
    if view.frame != "tight" and resolved.landmarks == "none":
        raise InputError(
            f"frame has no effect on face crops, which are resized whole: frame={view.frame} needs "
            "landmarks, or data.landmarks=detect"
        )
    update = {"landmarks": resolved.landmarks, "crops_under": resolved.crops_under}
    names = _find_template_landmarks(view := view.model_copy(update=update), manifest)
    if {"rmouth", "lmouth", "mouth"} <= set(names):  # the centre only stands in for the corners
        names.remove("mouth")
    return view.model_copy(update={"template_landmarks": tuple(names) or None})


def select_view(faces: Faces, preparation: Preparation) -> Faces:
    """Return the view that is sampled like `preparation`, or else the main view.

    A colour view becomes grey if `preparation` is grey.
    """
    for view, stored in faces.views:
        if view.sampling == preparation.sampling:
            return replace(faces, preparation=view, stored=stored, views=[])
    if (faces.preparation.mode, preparation.mode) != ("rgb", "gray"):
        return faces
    weights = torch.from_numpy(LUMA_WEIGHTS)[:, None, None]
    images = apply_in_chunks(
        lambda chunk: (dequantize_images(chunk) * weights).sum(1, keepdim=True), faces.stored.images
    )
    grey = faces.preparation.model_copy(update={"mode": "gray"})
    return replace(faces, preparation=grey, stored=faces.stored._replace(images=images))


def equalize_faces(faces: Faces) -> Faces:
    """Return the faces as they would have been loaded with `equalize`."""
    if faces.preparation.equalize:
        return faces
    levels = apply_in_chunks(lambda images: equalize_levels(255 * images), faces.stored.images)
    preparation = faces.preparation.model_copy(update={"equalize": True})
    return replace(faces, stored=faces.stored._replace(images=levels), preparation=preparation)
