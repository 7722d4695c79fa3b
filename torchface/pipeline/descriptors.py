"""The extractors of Serrano et al., of `robust`, and of local binary patterns.

Saved models depend on every constant here. To change one, add a method or a file format.
"""

import copy
import math
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, layer_norm

from torchface.backend.threads import apply_in_chunks
from torchface.backend.tracing import get_constant
from torchface.data import FaceBatch
from torchface.errors import InputError
from torchface.image import lbp_histograms
from torchface.pipeline.extractors import FeatureExtractor, GaborExtractor

# The first 14 of `LANDMARKS` on a mean aligned face of 128×128.
FIDUCIAL_TEMPLATE = (
    (36, 48), (92, 48), (24, 49), (104, 49), (47, 50), (81, 50), (35, 32), (93, 32),
    (64, 48), (64, 77), (47, 81), (81, 81), (39, 105), (89, 105),
)  # fmt: skip
UPPER_LANDMARK_COUNT = 8  # the eyes and brows
LBP_RADIUS, LBP_CELLS = 2, 8

# Low frequencies tolerate pose but vary with the illumination, so `robust` weights them less.
SCALE_WEIGHTS = (1, 1, 1, 0.9, 0.75, 0.6, 0.45, 0.3)  # later scales have the last one
CONTRAST_WINDOW = 7  # in samples
CONTRAST_FLOOR = 0.01
BLOCKS_PER_SIDE = 4
# The zoom of each gallery copy, and its shifts along x and y as fractions of half the side.
WARPS = ((0.92, 3 / 64, 0), (0.92, -3 / 64, 0), (1.06, 0, 3 / 64), (1.06, 0, -3 / 64))


class Pixels(FeatureExtractor):
    def extract_features(self, batch: FaceBatch) -> Tensor:
        return batch.images.flatten(1)[None]


class ParallelGabor(GaborExtractor):
    """Each wavelet's full-size magnitude is a channel."""

    is_parallel = True

    def sample_responses(
        self, responses: Tensor, scales: range, landmarks: Tensor | None
    ) -> Tensor:
        return responses.flatten(2)


class DownsampledGabor(GaborExtractor):
    """Each strided response is standardised, and all are concatenated into one channel."""

    def sample_responses(
        self, responses: Tensor, scales: range, landmarks: Tensor | None
    ) -> Tensor:
        values = responses.transpose(0, 1).flatten(2)
        # `eps` keeps the rounding errors of a constant image from being scaled up.
        return layer_norm(values, values.shape[2:], eps=1e-10).flatten(1)[None]


class FiducialGabor(GaborExtractor):
    """All magnitudes at the pixels nearest to the landmarks, or to the template's."""

    landmark_count = len(FIDUCIAL_TEMPLATE)

    def build_upper_face_variant(self) -> Self:
        variant = copy.copy(self)  # with the same bank
        variant.landmark_count = UPPER_LANDMARK_COUNT
        return variant

    def sample_responses(
        self, responses: Tensor, scales: range, landmarks: Tensor | None
    ) -> Tensor:
        template = get_constant(FIDUCIAL_TEMPLATE, torch.long, responses.device)
        pixel_indices = []
        for axis, length in enumerate((responses.shape[3], responses.shape[2])):
            positions = template[: self.landmark_count, axis] * length / 128
            if landmarks is not None:
                given = landmarks[:, : self.landmark_count, axis]
                positions = torch.where(given.isnan(), positions, given)
            pixel_indices.append(positions.round().long().clamp(0, length - 1))
        x, y = pixel_indices
        face_indices = torch.arange(responses.shape[1], device=responses.device)[:, None]
        return responses[:, face_indices, y, x].transpose(0, 1).flatten(1)[None]


class RobustGabor(GaborExtractor):
    """Contrast-normalised magnitudes with a channel for each image block, and warped copies."""

    copy_count = 1 + len(WARPS)

    def sample_responses(
        self, responses: Tensor, scales: range, landmarks: Tensor | None
    ) -> Tensor:
        values = tuple(SCALE_WEIGHTS[min(scale, len(SCALE_WEIGHTS) - 1)] for scale in scales)
        weights = get_constant(values, responses.dtype, responses.device)
        by_face = responses.transpose(0, 1)
        return apply_in_chunks(partial(_extract_contrast_blocks, weights), by_face).transpose(0, 1)

    def augment_gallery(self, gallery: FaceBatch) -> FaceBatch:
        images = gallery.images
        axes = (
            (2 * torch.arange(length).to(images) + 1) / length - 1 for length in images.shape[2:]
        )
        y, x = torch.meshgrid(*axes, indexing="ij")
        copies = [images]
        for zoom, shift_x, shift_y in WARPS:  # the zoom is centred on the line of the eyes
            grid = torch.stack([x * zoom + shift_x, (y + 0.25) * zoom - 0.25 + shift_y], -1)
            grid = grid.expand(len(images), -1, -1, -1)
            copies.append(grid_sample(images, grid, padding_mode="border", align_corners=False))
        return FaceBatch(torch.cat(copies))


def _extract_contrast_blocks(scale_weights: Tensor, magnitudes: Tensor) -> Tensor:
    """`(B, blocks, features)` from `(B, scales·orientations, h, w)` magnitudes."""
    magnitudes = magnitudes.unflatten(1, (len(scale_weights), -1))
    # Illumination scales all orientations of a neighbourhood alike, so it cancels in the quotient.
    energy = avg_pool2d(
        magnitudes.square().mean(2),
        CONTRAST_WINDOW,
        stride=1,
        padding=CONTRAST_WINDOW // 2,
        count_include_pad=False,
    )
    contrast = magnitudes * (energy + CONTRAST_FLOOR**2).rsqrt().unsqueeze(2)
    contrast = (contrast - contrast.mean((2, 3, 4), keepdim=True)) * scale_weights.view(-1, 1, 1, 1)
    rows, columns = (_split_blocks(length) for length in contrast.shape[3:])
    return torch.stack([contrast[..., y, x] for y in rows for x in columns], 1).flatten(2)


def _split_blocks(length: int) -> list[slice]:
    """Equally long slices, which overlap slightly if `length` is no multiple of their count."""
    size = math.ceil(length / BLOCKS_PER_SIDE)
    starts = (block * (length - size) // (BLOCKS_PER_SIDE - 1) for block in range(BLOCKS_PER_SIDE))
    return [slice(start, start + size) for start in starts]


class PixelLBP(FeatureExtractor):
    """The concatenated LBP histograms of all cells (Ahonen, Hadid and Pietikäinen, 2006)."""

    def extract_features(self, batch: FaceBatch) -> Tensor:
        return _compute_histograms(batch.images, self.lbp_tolerance)[None]


class GaborLBP(GaborExtractor):
    """The LBP histograms of each wavelet's magnitude, as a channel (Zhang et al., 2005)."""

    is_parallel = True

    def sample_responses(
        self, responses: Tensor, scales: range, landmarks: Tensor | None
    ) -> Tensor:
        histograms = _compute_histograms(responses.flatten(0, 1)[:, None], self.lbp_tolerance)
        return histograms.unflatten(0, responses.shape[:2])


def _compute_histograms(images: Tensor, tolerance: float) -> Tensor:
    if (side := min(images.shape[2:])) < LBP_CELLS:
        raise InputError(
            f"LBP needs at least {LBP_CELLS} pixels a side, got {side}: raise size, or lower "
            "bank.stride"
        )
    return lbp_histograms(images, LBP_RADIUS, LBP_CELLS, tolerance).flatten(1)
