"""Validate the inputs of a Verifier: settings, labels and names, and images as prepared faces."""

import difflib
import math
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchface.backend.precision import dequantize_images
from torchface.config import MethodConfig, Preparation, Variant, validate_settings
from torchface.config.applicability import reject_inapplicable_variant_keys
from torchface.config.methods import PRESETS, compose_method, get_variant_settings
from torchface.config.schema import DEFAULT_COMPONENTS
from torchface.data import FaceBatch, Faces
from torchface.data.loading import prepare_faces
from torchface.data.manifest import build_memory_manifest
from torchface.data.names import (
    escape_undecodable,
    find_spelling_errors,
    get_name_key,
    normalize_labels,
)
from torchface.errors import AcquisitionError, DataWarning, InputError, raise_input_errors
from torchface.image.checks import OVERSHOOT, check_images

UNIT_RANGE = (0.0, 1.0)
BLANK_CONTRAST = 1e-4  # a face whose range is under this fraction of its values is constant

PixelRange = tuple[float, float]


def is_float_batch(source: Any) -> bool:
    """Whether `source` is a float tensor or array, which counts as prepared faces."""
    if isinstance(source, Tensor):
        return source.is_floating_point()
    return isinstance(source, np.ndarray) and source.dtype.kind == "f"


def to_face_batch(source: Any) -> FaceBatch:
    images = source if isinstance(source, Tensor) else torch.tensor(np.ascontiguousarray(source))
    return FaceBatch(check_images(images[:, None] if images.ndim == 3 else images))


def prepare_images(
    source: Any,
    preparation: Preparation,
    device: torch.device,
    detector_weights: Path | None,
    labels: Any = None,
    eyes: Any = None,
) -> Faces:
    """Prepare paths, PIL images, uint8 arrays or a dataset. A failure to acquire is an error."""
    manifest = build_memory_manifest(source, labels, eyes)
    faces = prepare_faces(manifest, preparation, device, detector_weights)
    if len(failures := faces.failures):
        raise AcquisitionError("; ".join(failures["path"] + ": " + failures["reason"]))
    for path, choice in faces.face_selections:
        warnings.warn(f"{path}: {choice}", DataWarning, stacklevel=2)
    return faces


def adapt_preparation(preparation: Preparation | None, has_eyes: bool) -> Preparation:
    """A model's preparation for new images, whose eyes are given or else detected."""
    if preparation is None:
        raise InputError(
            "this model was fitted on prepared float faces, so it cannot prepare images: give it "
            "float faces too, or fit it on the result of load_faces"
        )
    if preparation.landmarks not in ("given", "detect"):
        return preparation
    return preparation.model_copy(update={"landmarks": "given" if has_eyes else "detect"})


def check_preparation(faces: Faces, expected: Preparation) -> None:
    """Refuse faces that were loaded otherwise than the gallery."""

    def describe_preparation(preparation: Preparation) -> str:
        aligned = (
            "aligned"
            if preparation.frame == "tight"
            else f"aligned in the {preparation.frame} frame"
        )
        if preparation.template_landmarks:
            aligned += f" by {'/'.join(preparation.template_landmarks)}"
        steps = ["resized" if preparation.landmarks == "none" else aligned]
        if preparation.mode == "rgb":
            steps.append("in colour")
        steps.append("equalised" if preparation.equalize else "not equalised")
        if faces.has_dim_images and not preparation.equalize:
            steps.append("stretched to the full range" if preparation.stretch else "not stretched")
        return ", ".join(steps)

    gallery, probes = describe_preparation(expected), describe_preparation(faces.preparation)
    if probes != gallery:
        raise InputError(
            f"the gallery was {gallery}; these faces are {probes}. Load them with the gallery's "
            "landmarks, frame, mode and equalize, or pass the images themselves"
        )


def measure_pixel_range(gallery: FaceBatch) -> PixelRange:
    """A typical face's lowest and highest value, or (0, 1) if that is the faces' scale."""
    if not gallery.images.is_floating_point():
        return UNIT_RANGE
    low, high = (values.median() for values in gallery.images.flatten(1).aminmax(dim=1))
    return UNIT_RANGE if _has_range(low, high, UNIT_RANGE) else (float(low), float(high))


def inspect_pixels(images: Tensor, expected: PixelRange | None) -> tuple[Tensor, Tensor]:
    """Which faces are blank, and whether all are finite and on the `expected` scale.

    Both results are tensors, so that a GPU need not wait.
    """
    pixels = images.detach().flatten(1)
    lows, highs = dequantize_images(pixels.amin(1)), dequantize_images(pixels.amax(1))
    is_blank = highs - lows <= BLANK_CONTRAST * torch.maximum(-lows, highs)
    low, high = lows.amin(0), highs.amax(0)
    is_valid = high - low < math.inf
    if expected is not None:
        is_valid = is_valid & (_has_range(low, high, expected) | is_blank.all())
    return is_blank, is_valid


def _has_range(low: Tensor, high: Tensor, expected: PixelRange) -> Tensor:
    is_visible = high > 1.01 / 255  # faces under one grey level were divided by 255 twice
    if expected == UNIT_RANGE:
        return (low >= -OVERSHOOT) & (high <= 1 + OVERSHOOT) & is_visible
    width = expected[1] - expected[0]  # the limits of this scale are unknown
    is_within = (low >= expected[0] - 4 * width) & (high <= expected[1] + 4 * width)
    return is_within & (high - low >= width / 50) & ~((low >= 0) & (high <= 1) & is_visible)


def check_pixels(images: Tensor, expected: PixelRange | None) -> Tensor:
    """Refuse faces that are not finite or not on the `expected` scale, and mark the blank ones."""
    is_blank, is_valid = inspect_pixels(images, expected)
    if is_valid:
        return is_blank
    low, high = (float(dequantize_images(value)) for value in images.detach().aminmax())
    if expected is None or not math.isfinite(low + high):
        raise InputError("a face has NaN or infinite pixels")
    raise InputError(
        f"these faces range from {low:.3g} to {high:.3g}, and the gallery's from about "
        f"{expected[0]:.3g} to {expected[1]:.3g}: scale them alike"
    )


def resolve_method(
    method: str | dict[str, Any] | MethodConfig, stages: dict[str, Any]
) -> MethodConfig:
    """The `method`, with those `stages` changed that are not None or empty."""
    stages = {key: value for key, value in stages.items() if value not in (None, {})}
    if isinstance(method, MethodConfig):
        if keys := [key for key, value in stages.items() if value != getattr(method, key)]:
            raise InputError(f"{keys[0]} cannot be given beside a MethodConfig, which sets it")
        return method
    if isinstance(method, str) and method not in PRESETS:
        compose_method(method, method)  # raises an error that lists the presets
    values: dict[str, Any] = (
        {"name": method, "base": method} if isinstance(method, str) else dict(method)
    )
    for key, value in stages.items():
        values[key] = values.get(key, {}) | value if isinstance(value, dict) else value
    variant = validate_settings(Variant, values)
    settings = compose_method(variant.name, variant.base, get_variant_settings(variant))
    if settings.frame or settings.source or settings.scores:
        raise InputError(
            "frame, scores and a mapping under features apply only in a config: pass frame to "
            "load_faces, and a module to Verifier as features=ModuleFeatures(module, ...)"
        )
    reject_inapplicable_variant_keys(variant, settings)
    return settings


def resolve_components(components: Any, method: MethodConfig) -> int | None:
    """The component count, or None for the gallery's rank."""
    if components in (None, "all"):
        return DEFAULT_COMPONENTS if components is None else None
    if isinstance(components, bool) or not isinstance(components, Integral) or int(components) < 1:
        raise InputError(f"components must be a positive integer or 'all', not {components!r}")
    if method.subspace == "none":
        raise InputError(f"components={components} has no effect with subspace='none'")
    return int(components)


def resolve_labels(labels: Any, faces: Faces | None, image_count: int) -> list[Any]:
    """Each image's subject, as all integers or all text, with None for a background image."""
    names: list[Any] = []
    if labels is not None:
        names = normalize_labels(labels)
    elif faces is not None and any(faces.labels):
        names = [name or None for name in faces.labels]
    if len(names) != image_count or "" in names:
        raise InputError(f"expected a label for each of the {image_count} images")
    if any(isinstance(name, str) for name in names):
        names = [None if name is None else str(name) for name in names]
    raise_input_errors("labels", find_spelling_errors(name for name in names if name is not None))
    return names


def select_enrolled(names: list[Any], enrol: bool | Collection[Any]) -> list[Any]:
    subjects = sorted(set(names) - {None})
    if isinstance(enrol, bool):
        return subjects if enrol else []
    requested = set(map(str, normalize_labels([enrol] if isinstance(enrol, str) else list(enrol))))
    if missing := sorted(requested - set(map(str, subjects))):
        raise InputError(f"enrol: no image shows {missing[0]!r}")
    return [name for name in subjects if str(name) in requested]


def find_column(name: Any, enrolled_names: Sequence[Any]) -> int:
    names = [unicodedata.normalize("NFC", str(subject)) for subject in enrolled_names]
    name = name.item() if hasattr(name, "item") else name
    if (name := unicodedata.normalize("NFC", escape_undecodable(str(name)))) not in names:
        names_by_key = {get_name_key(subject): subject for subject in names}
        keys = difflib.get_close_matches(get_name_key(name), names_by_key, 1)
        suggestion = f"; did you mean {names_by_key[keys[0]]!r}?" if keys else ""
        raise InputError(f"{name!r} is not among the {len(names)} enrolled subjects{suggestion}")
    return names.index(name)


def check_threshold(threshold: float) -> float:
    if not math.isfinite(threshold):
        raise InputError(f"threshold must be a finite number, not {threshold}")
    return float(threshold)
