"""Tell whether a face crop shows a face, by its distance from a space of eigenfaces.

A method's scores cannot tell that: all images of noise, for example, have similar embeddings.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchface.backend.precision import dequantize_images
from torchface.data import FaceBatch
from torchface.errors import InputError
from torchface.image import resize
from torchface.image.tan_triggs import blur_gaussian
from torchface.learn.fitted import Fitted

EIGENFACE_SIDE = 16
EIGENFACE_COUNT, FOLD_COUNT = 12, 5
# Of the energy to the median face's. Noise, textures and gradients reach about 0.3; 1% of faces lie
# under 0.5, and fewer under 0.4.
MIN_PAIR_RATIO, MIN_IMAGE_RATIO = 0.5, 0.4
MIN_COHORT_ENERGY = 0.3  # faces have a median of 0.45 to 0.65. Other cohorts define no face space


def compute_thumbnails(faces: FaceBatch) -> Tensor:
    """`(N, 256)` high-pass filtered thumbnails of unit length, on the host."""
    chunks = (dequantize_images(chunk).float() for chunk in faces.images.detach().split(1024))
    images = torch.cat([resize(chunk.mean(1, keepdim=True), EIGENFACE_SIDE) for chunk in chunks])
    return normalize((images - blur_gaussian(images, 1)).flatten(1)).cpu()


class FaceSpace(Fitted):
    """The eigenfaces (Turk and Pentland, 1991) of a cohort's thumbnails."""

    eigenfaces: Tensor
    median_energy: Tensor  # that a held-out face has in their span

    def __init__(self) -> None:
        super().__init__("eigenfaces", "median_energy")

    def fit(self, thumbnails: Tensor, subjects: Tensor) -> None:
        thumbnails, folds = thumbnails.cpu(), subjects.unique(return_inverse=True)[1] % FOLD_COUNT
        held_out_energies = [
            _measure_energy(thumbnails[folds == fold], _fit_eigenfaces(thumbnails[folds != fold]))
            for fold in folds.unique()
        ]
        median_energy = torch.cat(held_out_energies).median()
        results = _fit_eigenfaces(thumbnails), median_energy
        self._store_fit(
            *(result.to(self.eigenfaces.device) for result in results), dtype=torch.float32
        )

    def check_faces(self, faces: Sequence[FaceBatch]) -> None:
        """Refuse a pair of images, or one subject's images, that are unlike the cohort's faces."""
        thumbnails = torch.cat([compute_thumbnails(batch) for batch in faces])
        ratios = _measure_energy(thumbnails, self.eigenfaces) / self.median_energy.cpu()
        is_unlike = (
            ratios.mean() < MIN_PAIR_RATIO if len(faces) == 2 else ratios.max() < MIN_IMAGE_RATIO
        )
        if is_unlike and self.median_energy >= MIN_COHORT_ENERGY:
            raise InputError("no face found: these images are unlike those of the model's cohort")


def _fit_eigenfaces(thumbnails: Tensor) -> Tensor:
    mirrored = thumbnails.unflatten(1, (EIGENFACE_SIDE, -1)).flip(2).flatten(1)
    samples = torch.cat([thumbnails, mirrored]).double()
    return torch.linalg.eigh(samples.T @ samples).eigenvectors[:, -EIGENFACE_COUNT:].T


def _measure_energy(thumbnails: Tensor, eigenfaces: Tensor) -> Tensor:
    return (thumbnails.double() @ eigenfaces.cpu().double().T).square().sum(1)
