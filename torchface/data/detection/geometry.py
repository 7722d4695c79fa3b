"""A face's five landmarks, and the eye positions that they imply. Coordinates are x + iy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The mean detected landmarks of frontal faces whose true eye centres lie at 0 and 1, made
# symmetric. A detected face is thus aligned like one with given eyes. Saved models depend on it.
TEMPLATE = np.array([-0.028 - 0.05j, 1.028 - 0.05j, 0.5 + 0.55j, 0.047 + 1j, 0.953 + 1j])
FIT_WEIGHTS = np.array([1, 1, 0.3, 1, 1])  # the nose protrudes, so it moves when the head turns
MIRRORED = [1, 0, 2, 4, 3]  # the index of each landmark in the mirror image


class Face(NamedTuple):
    """A detected face, in the pixels of its image."""

    landmarks: np.ndarray  # (5,): right eye, left eye, nose, right and left mouth corner
    eyes: np.ndarray  # (2,): the positions to align by
    width: float  # of the bounding box


def fit_eyes(landmarks: np.ndarray) -> np.ndarray:
    """Fit the template to `(..., 5)` landmarks by a similarity, and return its `(..., 2)` eyes.

    For centred p and t, `a = Σ w·p·conj(t) / Σ w·|t|²` minimises `Σ w·|p − a·t|²`.
    """
    weights = FIT_WEIGHTS / FIT_WEIGHTS.sum()
    centroid = TEMPLATE @ weights
    offsets = TEMPLATE - centroid
    eye_vector = landmarks @ (weights * offsets.conj()) / (weights @ abs(offsets) ** 2)
    right_eye = landmarks @ weights - eye_vector * centroid
    return np.stack([right_eye, right_eye + eye_vector], -1)


def to_complex(coordinates: Tensor) -> np.ndarray:
    """Convert `(..., 2)` x and y to `(...)` complex numbers on the CPU."""
    return coordinates.numpy(force=True).astype(float) @ [1, 1j]


def to_coordinates(positions: np.ndarray) -> Tensor:
    """The inverse of `to_complex`."""
    return torch.from_numpy(np.stack([positions.real, positions.imag], -1))
