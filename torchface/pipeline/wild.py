"""`wild`: Gabor magnitudes and local binary patterns, pooled on a grid and around the landmarks.

A face's features are the mean of its own and its mirror image's. That is symmetric, so only the
viewer's left half is kept. Saved models depend on every constant here.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchface.backend.linalg import matmul
from torchface.backend.memory import split_chunks
from torchface.backend.threads import apply_in_chunks
from torchface.backend.tracing import get_constant, needs_grad
from torchface.data import FaceBatch
from torchface.data.detection.geometry import MIRRORED, TEMPLATE
from torchface.data.preparation import DETECTED
from torchface.image import lbp_histograms, resize
from torchface.image.tan_triggs import blur_gaussian
from torchface.pipeline.extractors import GaborExtractor

SIDE = 128
CENTRE = (SIDE - 1) / 2
DEFAULT_EYES = ((36, 48), (92, 48))  # for faces without landmarks
LANDMARK_TEMPLATE = tuple((float(z.real), float(z.imag)) for z in TEMPLATE)
PATCH_LANDMARKS = (0, 2, 3)  # of the five: the right eye, the nose and the mouth's right corner
LBP_SCALES = ((1, 0.5), (2, 0.8), (4, 1.5))  # each radius, and the sd of the blur before it
LBP_CELL = 4  # in pixels
CONTRAST_WIDTH, CONTRAST_FLOOR = 16, 0.01


class CellGrid(NamedTuple):
    """Overlapping pooling cells."""

    shape: tuple[int, int]  # rows and columns
    step: float  # in pixels
    block_shape: tuple[int, int]  # the cells that make one channel


# The cells over the left half of the face, and those of each patch.
LBP_GRIDS = CellGrid((12, 6), 10, (2, 3)), CellGrid((4, 6), 8, (2, 3))
GABOR_GRIDS = CellGrid((18, 9), 7, (3, 9)), CellGrid((6, 9), 5, (3, 9))


class WildExtractor(GaborExtractor):
    @property
    def samples_magnitudes(self) -> bool:
        return False

    def extract_features(self, batch: FaceBatch) -> Tensor:
        inputs = resize(batch.images, SIDE), _complete_landmarks(batch)
        if needs_grad(*self.parameters()):  # worker threads record no gradients
            return self._extract_symmetric(*inputs).transpose(0, 1)
        return apply_in_chunks(self._extract_symmetric, *inputs).transpose(0, 1)

    def _extract_symmetric(self, images: Tensor, landmarks: Tensor) -> Tensor:
        x, y = torch.stack([landmarks[:, index] for index in MIRRORED], 1).unbind(2)
        mirrored_landmarks, outputs = torch.stack([SIDE - 1 - x, y], 2), []
        for chunk in split_chunks(images.shape[0], 2**21, images.device, 2**25):
            original = self._extract_channels(images[chunk], landmarks[chunk])
            mirrored = self._extract_channels(images[chunk].flip(3), mirrored_landmarks[chunk])
            outputs.append((original + mirrored) / 2)
        return torch.cat(outputs)

    def _extract_channels(self, images: Tensor, landmarks: Tensor) -> Tensor:
        """`(B, channels, features)`."""
        histograms = (
            lbp_histograms(blur_gaussian(images, sd), radius, SIDE // LBP_CELL, self.lbp_tolerance)
            for radius, sd in LBP_SCALES
        )
        contrasts = (
            self._normalize_contrast(magnitudes)
            for _, magnitudes in self.iterate_responses(FaceBatch(images))
        )
        groups = [
            _CellPooling(landmarks, *LBP_GRIDS, LBP_CELL, (LBP_CELL - 1) / 2)(histograms),
            _CellPooling(landmarks, *GABOR_GRIDS, self.stride, 0)(contrasts),
        ]
        width = max(group.shape[2] for group in groups)
        features = torch.cat([pad(group, (0, width - group.shape[2])) for group in groups], 1)
        return features.clamp_min(1e-12).sqrt()  # the root stabilises the features' variances

    def _normalize_contrast(self, magnitudes: Tensor) -> Tensor:
        """A scale's magnitudes over their local root mean square: `(B, orientations, h, w)`."""
        side = magnitudes.shape[-1]
        positions = torch.arange(side, dtype=magnitudes.dtype, device=magnitudes.device)
        weights = _build_triangle_filters(positions, CONTRAST_WIDTH / self.stride, side)
        energy = matmul(matmul(magnitudes.square().mean(0), weights.mT).mT, weights.mT).mT
        return (magnitudes * (energy + CONTRAST_FLOOR**2).rsqrt()).transpose(0, 1)


def _build_triangle_filters(centres: Tensor, width: float, length: int) -> Tensor:
    """`(..., centres, length)` weights that sum to 1, and fall to 0 at `width` from each centre."""
    positions = torch.arange(length, dtype=centres.dtype, device=centres.device)
    distances = (positions - centres.clamp(0, length - 1)[..., None]).abs()
    weights = (1 - distances / max(1, width)).relu()
    return weights / weights.sum(-1, keepdim=True)


class _CellPooling:
    """Averages feature maps in the cells of the face's grid, and of each landmark's patch.

    A map has a value every `pitch` pixels, starting at the pixel `origin`.
    """

    def __init__(
        self,
        landmarks: Tensor,
        face_grid: CellGrid,
        patch_grid: CellGrid,
        pitch: int,
        origin: float,
    ) -> None:
        left_centre = CENTRE - face_grid.step * face_grid.shape[1] / 2, CENTRE
        face_centre = get_constant(left_centre, landmarks.dtype, landmarks.device)
        regions = [(face_centre.expand_as(landmarks[:, 0]), face_grid)]
        regions += [(landmarks[:, index], patch_grid) for index in PATCH_LANDMARKS]

        def build_filters(centre: Tensor, count: int, step: float) -> Tensor:
            offsets = (
                torch.arange(count, dtype=centre.dtype, device=centre.device) - (count - 1) / 2
            )
            positions = (centre[:, None] + step * offsets - origin) / pitch
            return _build_triangle_filters(positions, step / pitch, math.ceil(SIDE / pitch))

        self.grids = [grid for _, grid in regions]
        self.row_filters = [
            build_filters(xy[:, 1], grid.shape[0], grid.step) for xy, grid in regions
        ]
        self.column_filters = torch.cat(
            [build_filters(xy[:, 0], grid.shape[1], grid.step) for xy, grid in regions], 1
        )

    def __call__(self, all_maps: Iterable[Tensor]) -> Tensor:
        """`(B, blocks, features)` from several `(B, C, h, w)` maps."""
        return torch.cat([self._pool_maps(maps) for maps in all_maps], 2)

    def _pool_maps(self, maps: Tensor) -> Tensor:
        all_columns = matmul(self.column_filters, maps.flatten(1, 2).mT)  # (B, columns, C·h)
        by_region, blocks = all_columns.split([grid.shape[1] for grid in self.grids], 1), []
        for columns, row_filters, grid in zip(by_region, self.row_filters, self.grids, strict=True):
            cells = matmul(columns.unflatten(2, maps.shape[1:3]).flatten(1, 2), row_filters.mT)
            block_rows, block_columns = grid.block_shape
            cells = cells.unflatten(2, (-1, block_rows))
            cells = cells.unflatten(1, (-1, block_columns, maps.shape[1]))
            blocks.append(cells.permute(0, 1, 4, 2, 3, 5).flatten(3).flatten(1, 2))
        return torch.cat(blocks, 1)


def _complete_landmarks(batch: FaceBatch) -> Tensor:
    """`(B, 5, 2)` landmarks. Missing ones are the template's, placed by the eyes."""
    images = batch.images
    given = images.new_full((images.shape[0], 5, 2), torch.nan)
    if batch.landmarks is not None:
        given = torch.stack([batch.landmarks[:, index] for index in DETECTED], 1).to(images)
    default_eyes = get_constant(DEFAULT_EYES, images.dtype, images.device)
    right_eye, left_eye = given[:, :2].where(given[:, :2].isfinite(), default_eyes).split(1, 1)
    x_axis = left_eye - right_eye
    y_axis = torch.stack([-x_axis[..., 1], x_axis[..., 0]], 2)
    x, y = get_constant(LANDMARK_TEMPLATE, images.dtype, images.device).split(1, 1)
    return given.where(given.isfinite(), right_eye + x * x_axis + y * y_axis)
