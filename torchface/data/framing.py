"""Decide whether a data set holds face crops or uncropped images, and locate each image's face."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchface.config import Landmarks, Preparation
from torchface.data.detection import search
from torchface.data.detection.geometry import TEMPLATE, Face
from torchface.data.detection.network import Network, load_network
from torchface.data.images import stack_planes
from torchface.data.manifest import EYES, MIN_UNCROPPED_SIDE, Manifest
from torchface.errors import AcquisitionError, InputError

# The face's width as a fraction of the image's shorter side. ORL's and Yale's crops start at 0.68,
# and portraits such as MUCT's end at 0.64.
TYPICAL_CROP_FRACTION, MIN_CROP_FRACTION = 0.67, 0.6
MIN_FULL_FRAME_SCORE = 0.95  # noise and blank images score up to 0.93 as a frame-filling face
MAX_CROP_ASPECT = 1.25  # width over height
SAMPLE_COUNT = 16  # gallery images that decide for the set; the others are checked against that
# The typical range of the midpoint between the eyes, as fractions of the width and the height.
MIN_MIDPOINT, MAX_MIDPOINT = (0.43, 0.2), (0.57, 0.58)
MIN_GROUP_SIZE, GROUP_SAMPLE_COUNT = 3, 8  # images of one size, whose landmarks are checked
# From the detected eyes, in eye distances. A tight crop that is enlarged by 1.25 gives 0.17, and
# by 1.5 gives 0.33. The stricter limit confirms nominal landmarks whose image size is unknown.
MAX_EYE_ERROR, STRICT_EYE_ERROR = 0.25, 0.13

# The face, or None if the whole image is the face, and how it was selected among several.
type Location = tuple[Face | None, str]

DOMINANT_WIDTH_RATIO = 1.5  # of the widest face to the next
MIN_WIDTH_RATIO = 0.5  # a face under this fraction of the widest is a bystander
# Offsets from the image centre, as fractions of the image size.
MAX_SUBJECT_OFFSET, MIN_BYSTANDER_OFFSET = 0.12, 0.2
MAX_NOMINAL_OFFSET = 0.75  # in eye distances
NOMINAL = "nominal landmarks"


@dataclass
class Locator:
    """Locates the faces in a manifest's images. It loads the detector only when it is needed."""

    manifest: Manifest
    weights: Path | None
    device: torch.device

    @property
    def network(self) -> Network:
        return load_network(self.weights, self.device)

    def detect_faces(self, images: Tensor) -> list[list[Face]]:
        return search.detect_faces(self.network, images.to(self.device))

    def locate_faces(self, images: Tensor, preparation: Preparation) -> list[Location | InputError]:
        """Return the location of each `(B, 1, H, W)` image's face, or why the image is unusable."""
        height, width = images.shape[2:]
        if preparation.landmarks == "detect":
            if preparation.detector == "single-look":
                return [self._locate_single_pass(image[None]) for image in images.to(self.device)]
            return [self._select_face(faces, height, width) for faces in self.detect_faces(images)]
        if preparation.crops_under is None or max(height, width) < preparation.crops_under:
            return [(None, "")] * len(images)
        return [_check_crop(fraction, width / height) for fraction in self.measure_faces(images)]

    def _locate_single_pass(self, image: Tensor) -> Location | InputError:
        try:
            return search.detect_single_pass(self.network, image), ""
        except AcquisitionError as error:
            return error

    def _select_face(self, faces: list[Face], height: int, width: int) -> Location | InputError:
        if (eyes := self.manifest.nominal_eyes.get((width, height))) is not None:
            return select_nominal_face(faces, eyes)
        if self.manifest.nominal_eyes:  # they refer to another size, but the subject is central
            face = select_central_face(faces, height, width)
            return (face, "") if face else AcquisitionError("no face found at the image centre")
        try:
            return select_subject(faces, height, width)
        except AcquisitionError as error:
            return error

    def measure_faces(self, images: Tensor) -> list[float]:
        """Return the widest face's fraction of each image's shorter side, or 0 without a face."""
        images, shorter_side = images.to(self.device), min(images.shape[2:])
        # The first stage suffices for crops, and the tightest lack the head that refinement needs.
        candidates = search.detect_candidates(self.network, images, search.FULL_FRAME_INPUT_SIDE)
        score, anchor = candidates.score.max(1, keepdim=True)
        widths = candidates.size[..., 0].gather(1, anchor).where(score >= MIN_FULL_FRAME_SCORE, 0)
        fractions = (widths[:, 0] / shorter_side).tolist()
        rows = [row for row, fraction in enumerate(fractions) if fraction < TYPICAL_CROP_FRACTION]
        for row, faces in zip(rows, self.detect_faces(images[rows]), strict=True):
            fractions[row] = max((face.width for face in faces), default=0) / shorter_side
        return fractions


def _check_crop(face_fraction: float, aspect: float) -> Location | InputError:
    if 0 < face_fraction < MIN_CROP_FRACTION:
        return InputError(
            "this is an uncropped image, but the gallery holds face crops. Crop it likewise, or "
            "enrol with data.landmarks=detect, which finds the face in both"
        )
    # The detector misses crops in deep shadow, so only an image of another shape is rejected.
    if not face_fraction and aspect > MAX_CROP_ASPECT:
        return AcquisitionError("no face found")
    return None, ""


def resolve_preparation(
    preparation: Preparation, locator: Locator, gallery: Sequence[int] | np.ndarray
) -> Preparation:
    """Resolve `landmarks="auto"` and the image size of nominal landmarks, from `gallery` rows."""
    manifest, landmarks, crops_under = locator.manifest, preparation.landmarks, None
    if landmarks == "given" or (landmarks == "auto" and EYES[0] in manifest.table):
        manifest.require_landmarks()
        landmarks = "given"
    elif landmarks == "auto":
        if _are_crops(locator, gallery, preparation.size):
            landmarks, crops_under = "none", manifest.crops_under or None
        else:
            landmarks = "detect"
    elif isinstance(landmarks, Landmarks) and landmarks.image_size is None:
        landmarks = _infer_image_size(landmarks, locator, gallery)
    else:
        crops_under = preparation.crops_under
    if landmarks == "detect" and manifest.nominal_eyes:
        _calibrate_nominal_eyes(locator, gallery)
    return preparation.model_copy(update={"landmarks": landmarks, "crops_under": crops_under})


def _read_samples(
    manifest: Manifest, rows: Sequence[int] | np.ndarray, count: int = SAMPLE_COUNT
) -> Iterator[tuple[int, Tensor]]:
    """Yield up to `count` evenly spaced `rows`, each with its `(1, 1, H, W)` image."""
    for index in np.linspace(0, len(rows) - 1, min(len(rows), count)).astype(int):
        with suppress(InputError):  # reported when all rows are read
            yield rows[index], stack_planes([manifest.read_row(rows[index])])


def _are_crops(locator: Locator, gallery: Sequence[int] | np.ndarray, face_size: int) -> bool:
    manifest, fractions = locator.manifest, []
    for _, image in _read_samples(manifest, gallery):
        if max(image.shape) >= manifest.crops_under:
            (fraction,) = locator.measure_faces(image)
            # An image of exactly the prepared size may be a face that filtering made undetectable.
            if fraction or image.shape[2:] != (face_size, face_size):
                fractions.append(fraction)
    detected = [fraction for fraction in fractions if fraction]
    if fractions and not detected:
        raise InputError(
            f"{manifest.source}: no face was found in {len(fractions)} of the gallery's images, so "
            "it is unclear what they are. If they are face crops, set data.landmarks=none"
        )
    return not detected or bool(
        min(detected) >= MIN_CROP_FRACTION and np.median(detected) >= TYPICAL_CROP_FRACTION
    )


def _calibrate_nominal_eyes(locator: Locator, gallery: Sequence[int] | np.ndarray) -> None:
    """Measure the nominal eyes of a resized or cropped edition of a data set with central faces."""
    nominal_eyes = locator.manifest.nominal_eyes
    detected: dict[tuple[int, int], list[np.ndarray]] = {}
    for _, image in _read_samples(locator.manifest, gallery):
        height, width = image.shape[2:]
        if face := select_central_face(locator.detect_faces(image)[0], height, width):
            detected.setdefault((width, height), []).append(face.eyes)
    for size, eyes in detected.items():
        median = np.median(np.real(eyes), 0) + 1j * np.median(np.imag(eyes), 0)
        is_known = (
            size in nominal_eyes and _measure_eye_error(nominal_eyes[size], median) <= MAX_EYE_ERROR
        )
        if len(eyes) >= MIN_GROUP_SIZE and not is_known:
            nominal_eyes[size] = median


def _infer_image_size(
    landmarks: Landmarks, locator: Locator, gallery: Sequence[int] | np.ndarray
) -> Landmarks:
    """Bind nominal landmarks to the most common image size, if they are plausible for it.

    They are plausible if the eyes are centred horizontally, or if the detector confirms them. This
    also protects the probes of older models, which record no size.
    """
    rows_by_size: dict[tuple[int, int], list[int]] = {}
    for row, image in _read_samples(locator.manifest, gallery):
        rows_by_size.setdefault((image.shape[3], image.shape[2]), []).append(row)
    if not rows_by_size:
        return landmarks
    (width, height), rows = max(rows_by_size.items(), key=lambda item: len(item[1]))
    eyes = np.array(sorted([landmarks.reye, landmarks.leye]))
    is_centred = MIN_MIDPOINT[0] <= (eyes[:, 0].mean() + 0.5) / width <= MAX_MIDPOINT[0]
    all_eyes = np.broadcast_to(eyes, (len(locator.manifest.table), 2, 2))
    if not is_centred and not _verify_eyes(locator, rows, all_eyes, STRICT_EYE_ERROR):
        raise InputError(
            f"{locator.manifest.source}: the nominal landmarks reye={landmarks.reye} and "
            f"leye={landmarks.leye} are off centre in images of {width}×{height}, so they seem to "
            "refer to another size. Resize the images to that size, or if the landmarks are "
            f"right, set data.landmarks.image_size=[{width},{height}]"
        )
    return landmarks.model_copy(update={"image_size": (width, height)})


def check_landmark_positions(locator: Locator, eyes: np.ndarray, sizes: np.ndarray) -> None:
    """Report `(N, 2, 2)` eyes that are in other units, or refer to images of another size.

    The detector is run only on groups of images in most of which the eyes are off centre.
    """
    advice = "They must be pixels of these images, not percentages or pixels of another size"
    for description, rows in _group_by_size(eyes, sizes):
        midpoint = np.median(eyes[rows].mean(1) / sizes[rows], 0)
        if ((midpoint < MIN_MIDPOINT) | (midpoint > MAX_MIDPOINT)).any():
            is_correct = _verify_eyes(locator, rows, eyes, MAX_EYE_ERROR)
            if is_correct is None:
                locator.manifest.warnings.append(
                    f"{description.capitalize()} are off centre, and the detector could not "
                    f"verify them. {advice}."
                )
            elif not is_correct:
                locator.manifest.errors.append(f"{description} miss the face. {advice}")


def _verify_eyes(
    locator: Locator, rows: Sequence[int] | np.ndarray, eyes: np.ndarray, tolerance: float
) -> bool | None:
    """Whether the detector confirms the eyes in at least half of a sample of `rows`.

    The result is None if the detector is unavailable or finds no face.
    """
    matches = []
    with suppress(InputError):
        for row, image in _read_samples(locator.manifest, rows, GROUP_SAMPLE_COUNT):
            if faces := locator.detect_faces(image)[0]:
                errors = [_measure_eye_error(eyes[row] @ [1, 1j], face.eyes) for face in faces]
                matches.append(min(errors) <= tolerance)
    return 2 * sum(matches) >= len(matches) if matches else None


def _measure_eye_error(eyes: np.ndarray, detected: np.ndarray) -> float:
    return abs(eyes - detected).mean() / abs(detected[1] - detected[0])


def _group_by_size(eyes: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the rows of each common image size, and then all others, each with a description."""
    remaining = (sizes.max(1) >= MIN_UNCROPPED_SIDE) & np.isfinite(eyes).all((1, 2))
    counts = Counter(map(tuple, sizes[remaining].tolist()))
    for (width, height), count in counts.items():
        if count >= MIN_GROUP_SIZE:
            mask = remaining & (sizes == (width, height)).all(1)
            remaining &= ~mask
            yield f"in the images of {width}×{height}, the landmarks", np.flatnonzero(mask)
    # One or two faces may well be off centre. So they are checked only if their size is an
    # exception in a larger set, or if the coordinates could be percentages.
    if remaining.any() and (
        counts.total() >= MIN_GROUP_SIZE
        or eyes[remaining].max() <= 100 < sizes[remaining].min() / 2
    ):
        yield "the landmarks", np.flatnonzero(remaining)


def select_subject(faces: list[Face], height: int, width: int) -> tuple[Face, str]:
    """Return the subject, and a description of the choice if there were several faces."""
    if not faces:
        raise AcquisitionError("no face found")
    largest, *others = faces = sorted(faces, key=lambda face: -face.width)
    if not others:
        return largest, ""

    def measure_offset(face: Face) -> float:
        centre = face.landmarks.mean()  # heads are often high in the image, so y counts half
        return math.hypot(centre.real / width - 0.5, (centre.imag / height - 0.5) / 2)

    nearest, *further = sorted(
        (face for face in faces if face.width >= MIN_WIDTH_RATIO * largest.width),
        key=measure_offset,
    )
    min_offset = max(MIN_BYSTANDER_OFFSET, 2.5 * measure_offset(nearest))
    is_central = measure_offset(nearest) < MAX_SUBJECT_OFFSET and all(
        measure_offset(face) > min_offset for face in further
    )
    is_dominant = largest.width >= DOMINANT_WIDTH_RATIO * others[0].width
    if is_dominant and (nearest is largest or not is_central):
        return largest, f"took the largest of {len(faces)} faces"
    if is_central and not is_dominant:
        return nearest, f"took the middle one of {len(faces)} faces"
    raise AcquisitionError(f"{len(faces)} faces found")


def select_central_face(faces: list[Face], height: int, width: int) -> Face | None:
    """Return the face nearest to the image centre, if its bounding box covers that."""
    offsets = [abs(face.landmarks.mean() - complex(width, height) / 2) for face in faces]
    index = np.argmin(offsets) if faces else None
    return faces[index] if index is not None and offsets[index] < faces[index].width / 2 else None


def select_nominal_face(faces: list[Face], nominal_eyes: np.ndarray) -> tuple[Face, str]:
    """Return the face at a data set's `(2,)` nominal eyes, or else the template placed there."""
    eye_vector = nominal_eyes[1] - nominal_eyes[0]
    nominal = Face(nominal_eyes[0] + TEMPLATE * eye_vector, nominal_eyes, 2 * abs(eye_vector))
    offsets = [abs((face.landmarks - nominal.landmarks).mean() / eye_vector) for face in faces]
    if min(offsets, default=math.inf) < MAX_NOMINAL_OFFSET:
        return faces[np.argmin(offsets)], ""
    return nominal, NOMINAL
