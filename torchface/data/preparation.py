"""Decode, align and equalise a manifest's images, in parallel and in bounded memory.

Only the detector runs on the device. A GPU rounds interpolated pixels differently, which
equalisation turns into whole grey levels, so a model's scores would depend on where it was trained.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from torchface.backend.devices import prefers_few_launches
from torchface.backend.threads import map_in_threads
from torchface.config import Landmarks, Preparation
from torchface.config.schema import ARCFACE_SIZE, ARCFACE_TEMPLATE
from torchface.data import copies
from torchface.data.detection.geometry import to_coordinates
from torchface.data.faces import FaceBatch
from torchface.data.framing import Locator, check_landmark_positions
from torchface.data.images import estimate_white_level, stack_planes
from torchface.data.manifest import BACKGROUND, GALLERY, LANDMARKS
from torchface.data.names import find_spelling_errors
from torchface.errors import AcquisitionError, InputError
from torchface.image import align_eyes, align_points, resize
from torchface.image.align import Eyes, get_default_eyes
from torchface.image.equalize import equalize_levels
from torchface.progress import track_progress

BATCH_PIXELS = 2**21
TASK_ROWS = 56
GPU_BATCH_FACTOR = 4  # for detection on a GPU: of the rows, and its square of the pixels
MAX_IN_MEMORY_BYTES = 2**29  # more prepared faces than this are stored in a temporary file
# A blank image, in grey levels: the range of its thumbnail without hot pixels, and its noise.
MAX_BLANK_RANGE, MAX_BLANK_STD = 3, 8
# The indices of the detector's five landmarks.
DETECTED = [LANDMARKS.index(name) for name in ("reye", "leye", "nose", "rmouth", "lmouth")]


class Preprocessor:
    """Reads the images of `locator.manifest`, and adds their errors to it.

    `preparation` must be resolved. Each of the `views` samples the same located faces in another
    size, frame or mode. With `validate_only`, no face is located or stored.

    Attributes:
        faces: The prepared faces.
        outputs: `preparation` and each of the `views`, with its faces.
        sizes: `(N, 2)` widths and heights, or 0 for a file that could not be read.
        eyes: `(N, 2, 2)` positions that each image is aligned by, or NaN.
        errors: By row, why an image is invalid.
        failures: By row, why no face was acquired.
        remarks: By row, how the face was selected.
    """

    def __init__(
        self,
        locator: Locator,
        preparation: Preparation,
        validate_only: bool,
        views: Sequence[Preparation] = (),
    ) -> None:
        self.locator, self.manifest = locator, locator.manifest
        self.preparation, self.validate_only = preparation, validate_only
        self.paths = self.manifest.table["path"].tolist()
        row_count = len(self.paths)
        self.landmarks = self.manifest.get_landmarks()
        if preparation.landmarks not in ("auto", "given"):
            self.landmarks[:] = np.nan
        self.required_size = None
        if isinstance(nominal := preparation.landmarks, Landmarks):
            self.landmarks[:, :2] = sorted([nominal.reye, nominal.leye])
            self.landmarks[:, -1] = nominal.mouth or np.nan
            self.required_size = nominal.image_size
        self.eyes = self.landmarks[:, :2].copy()
        # Each row's left, top, right and bottom landmark coordinate, or NaN without landmarks.
        self.bounds = np.hstack([f.reduce(self.landmarks, 1) for f in (np.fmin, np.fmax)]).tolist()
        is_on_gpu = preparation.landmarks == "detect" and prefers_few_launches(locator.device)
        self.batch_factor = GPU_BATCH_FACTOR if is_on_gpu else 1

        stored_count = 0 if validate_only else row_count
        self.outputs = [
            (view, _allocate_faces(view, stored_count)) for view in (preparation, *views)
        ]
        self.faces = self.outputs[0][1]
        self.content_hashes = np.zeros(row_count, np.int64)
        self.sizes = np.zeros((row_count, 2), int)
        self.thumbnails, self.face_thumbnails = torch.zeros(2, row_count, copies.THUMBNAIL_SIDE**2)
        self.has_dim_images = False
        self.errors: dict[int, str] = {}
        self.failures: dict[int, str] = {}
        self.remarks: dict[int, str] = {}

    def process_images(self) -> np.ndarray:
        """Fill the attributes. Return, for each row, the first row with the same image."""
        manifest, table, rows = self.manifest, self.manifest.table, range(len(self.paths))
        is_detected = self.preparation.landmarks == "detect"
        if is_detected and not self.validate_only:
            _ = self.locator.network  # load it once, before the threads start
        task_rows = TASK_ROWS * self.batch_factor
        tasks = [rows[start : start + task_rows] for start in rows[::task_rows]]
        list(track_progress(map_in_threads(self._process_rows, tasks), "Loading faces", len(tasks)))
        manifest.errors += [
            f"{table.index[row]}: {self.errors[row]}" for row in sorted(self.errors)
        ]
        for column in table.columns.intersection(["subject", "condition"]):
            manifest.errors += find_spelling_errors(table[column].unique().tolist())
        if not is_detected and not manifest.errors:
            check_landmark_positions(self.locator, self.eyes, self.sizes)
        return self._check_duplicates()

    def _check_duplicates(self) -> np.ndarray:
        manifest, table, shorter_sides = self.manifest, self.manifest.table, self.sizes.min(1)
        shorter_sides[list(self.failures)] = 0  # two blank images are failures, and not duplicates
        is_aligned = not self.validate_only and self.preparation.landmarks != "none"
        faces = self.face_thumbnails if is_aligned else None
        originals = copies.find_originals(
            self.content_hashes, self.thumbnails, shorter_sides, faces
        )
        for rows in copies.group_duplicates(originals):
            group = table.iloc[rows]
            message = f"{' and '.join(group.index)} are the same image"
            if (
                "condition" in group
                and group["condition"].isin([GALLERY, BACKGROUND]).nunique() > 1
            ):
                manifest.errors.append(f"{message}, in the gallery and among the probes")
            elif group["subject"].nunique() > 1:
                messages = manifest.notes if manifest.is_benchmark else manifest.errors
                messages.append(f"{message}, filed under different subjects")
        return originals

    def _process_rows(self, rows: range) -> None:
        """Process the rows in batches of one shape. Threads may call this with distinct rows."""
        batches: dict[object, dict[int, np.ndarray]] = defaultdict(dict)
        pixel_count = 0
        for row in rows:
            try:
                plane = self._read_plane(row)
                batches[plane.shape, plane.dtype][row] = plane
                pixel_count += plane.size
            except InputError as error:
                self._reject_row(row, error)
            if pixel_count >= BATCH_PIXELS * self.batch_factor**2 or row == rows[-1]:
                while batches:
                    self._process_batch(batches.popitem()[1])
                pixel_count = 0

    def _reject_row(self, row: int, error: InputError) -> None:
        (self.failures if isinstance(error, AcquisitionError) else self.errors)[row] = str(error)

    def _read_plane(self, row: int) -> np.ndarray:
        plane = self.manifest.reader(self.paths[row])
        height, width = plane.shape
        self.sizes[row] = width, height
        self.content_hashes[row] = (
            xxh3_64_intdigest(np.ascontiguousarray(plane).data, width) - 2**63
        )
        if self.required_size and self.required_size != (width, height):
            raise InputError(
                f"the image size is {width}×{height}, but the nominal landmarks refer to "
                f"{self.required_size[0]}×{self.required_size[1]}. Resize the image to that, or "
                "train with eye positions for each image or with data.landmarks=detect"
            )
        left, top, right, bottom = self.bounds[row]  # comparisons with NaN are false
        if left < -0.5 or top < -0.5 or right > width - 0.5 or bottom > height - 0.5:
            raise InputError(f"a landmark lies outside the {width}×{height} image")
        if math.dist(*self.eyes[row].tolist()) < 2:
            raise InputError("the eyes are under 2 pixels apart; give landmarks in pixels")
        return self._stretch_levels(plane)

    def _read_colour_images(self, rows: list[int]) -> Tensor:
        """`(B, 3, H, W)` floats from 0 to 255. A grey image has three equal channels."""
        images = []
        for row in rows:
            pixels = np.atleast_3d(
                self._stretch_levels(self.manifest.reader(self.paths[row], True))
            )
            images.append(stack_planes([pixels])[0, 0].permute(2, 0, 1).expand(3, -1, -1))
        return torch.stack(images)

    def _stretch_levels(self, plane: np.ndarray) -> np.ndarray:
        if (white_level := estimate_white_level(plane)) < 1:
            self.has_dim_images = True
            if self.preparation.equalize or self.preparation.stretch:
                return np.minimum(plane / white_level, 1)
        return plane

    def _process_batch(self, planes: dict[int, np.ndarray]) -> None:
        rows, images = list(planes), stack_planes(list(planes.values()))
        self.thumbnails.numpy()[rows] = thumbnails = copies.make_thumbnails(images).numpy()
        if self.validate_only:
            return
        may_be_blank = (thumbnails.std(1) <= MAX_BLANK_STD) & (not self.manifest.is_benchmark)
        acquired = []
        for index, location in enumerate(self.locator.locate_faces(images, self.preparation)):
            row = rows[index]
            if may_be_blank[index] and _is_blank(planes[row], thumbnails[index]):
                self.failures[row] = "no face found: the image is blank"
            elif isinstance(location, InputError):
                self._reject_row(row, location)
            else:
                acquired.append(index)
                face, remark = location
                if remark:
                    self.remarks[row] = remark
                if face:
                    self.eyes[row] = to_coordinates(face.eyes).numpy()
                    self.landmarks[row, DETECTED] = to_coordinates(face.landmarks).numpy()
                    self.landmarks[row, -1] = self.landmarks[row, DETECTED[3:]].mean(0)  # the mouth
        if acquired:
            images = images if len(acquired) == len(rows) else images[acquired]
            self._store_faces(images, [rows[index] for index in acquired])

    def _store_faces(self, images: Tensor, rows: list[int]) -> None:
        """Align or resize the grey images, and store the faces and their landmarks."""
        sources, landmarks = {"gray": images}, torch.from_numpy(self.landmarks[rows])
        if any(preparation.mode == "rgb" for preparation, _ in self.outputs):
            sources["rgb"] = self._read_colour_images(rows)
        for preparation, stored in self.outputs:
            size, eyes = preparation.size, torch.from_numpy(self.eyes[rows])
            if eyes.isnan().any():
                faces = resize(sources[preparation.mode], size)
            else:
                target = preparation.eyes or get_default_eyes(size)
                if preparation.template_landmarks:
                    eyes = _fit_template(self.landmarks[rows], preparation, target)
                faces = align_eyes(sources[preparation.mode], eyes, size, target)
                assert stored.landmarks is not None
                stored.landmarks.numpy()[rows] = align_points(landmarks, eyes, target).numpy()
            if stored is self.faces:
                grey = faces if preparation.mode == "gray" else faces.mean(1, keepdim=True)
                self.face_thumbnails.numpy()[rows] = copies.make_thumbnails(grey).numpy()
            faces = equalize_levels(faces) if preparation.equalize else faces / 255
            stored.images.numpy()[rows] = faces.numpy()


def _fit_template(landmarks: np.ndarray, preparation: Preparation, target: Eyes) -> Tensor:
    """The `(B, 2, 2)` points that the least-squares similarity to the template maps to `target`.

    As in InsightFace, the error is measured in the template. NaN landmarks are left out.
    """
    names = preparation.template_landmarks or ()
    source = landmarks[:, [LANDMARKS.index(name) for name in names]] @ [1, 1j]
    template = np.array([ARCFACE_TEMPLATE[name] for name in names]) @ [1, 1j]
    template = np.where(np.isnan(source), np.nan, template * preparation.size / ARCFACE_SIZE)
    source_mean, template_mean = (np.nanmean(x, 1, keepdims=True) for x in (source, template))
    source, template = source - source_mean, template - template_mean
    scale = np.nansum(template * source.conj(), 1) / np.nansum(abs(source) ** 2, 1)
    points = source_mean + (np.array(target) @ [1, 1j] - template_mean) / scale[:, None]
    return torch.view_as_real(torch.from_numpy(points))


def _is_blank(plane: np.ndarray, thumbnail: np.ndarray) -> bool:
    """Whether the image is constant apart from sensor noise, which equalisation would amplify."""
    white_level = estimate_white_level(plane)
    low, high = np.quantile(thumbnail, [0.01, 0.99])
    pixel_std = plane.std() * (1 if plane.dtype == np.uint8 else 255)
    return bool(
        high - low < MAX_BLANK_RANGE * white_level
        and max(pixel_std, thumbnail.std()) < MAX_BLANK_STD * white_level
    )


def _allocate_faces(preparation: Preparation, count: int) -> FaceBatch:
    shape = count, 1 if preparation.mode == "gray" else 3, preparation.size, preparation.size
    pixels = _allocate_array(shape, np.uint8 if preparation.equalize else np.float32)
    landmarks = torch.full((count, len(LANDMARKS), 2), math.nan, dtype=torch.float32)
    return FaceBatch(torch.from_numpy(pixels), landmarks)


def _allocate_array(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    if math.prod(shape) * np.dtype(dtype).itemsize <= MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)
