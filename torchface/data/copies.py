"""Detect duplicate images, also after recompression or resizing.

Images are compared as thumbnails with zero mean and unit variance. A duplicate differs a little
everywhere. Another capture by the same fixed camera may correlate as strongly, but differs where
the face is.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, layer_norm, normalize

from torchface.backend.linalg import matmul
from torchface.backend.memory import split_chunks
from torchface.image import resize

THUMBNAIL_SIDE = 32
# The minimum correlations of a duplicate's thumbnails with the original's.
IMAGE_CORRELATION = 0.998
STRICT_IMAGE_CORRELATION = 0.9999  # distinct captures by one fixed camera reach 0.9998
FACE_CORRELATION = 0.995  # distinct images of one subject reach 0.991
LOOSE_FACE_CORRELATION = 0.85  # only separates faces that are too small to show in the thumbnail
# No pixel of a duplicate's thumbnail differs by more than the first plus the second divided by the
# image's shorter side: resampling and JPEG blocks are more visible in a small image.
PIXEL_TOLERANCE, SMALL_IMAGE_TOLERANCE = 0.1, 14
CANDIDATE_COUNT = 4  # the earlier images that each image is compared with in full
COLUMN_STEP = 4096  # of the table of correlations
HASH_LENGTH = 128


def make_thumbnails(images: Tensor) -> Tensor:
    """Reduce `(B, 1, H, W)` floats to `(B, THUMBNAIL_SIDE²)`."""
    return resize(images, THUMBNAIL_SIDE).flatten(1)


def _standardize_thumbnails(thumbnails: Tensor) -> Tensor:
    return layer_norm(thumbnails, (THUMBNAIL_SIDE**2,), eps=1e-6)


def find_originals(
    content_hashes: np.ndarray, images: Tensor, shorter_sides: np.ndarray, faces: Tensor | None
) -> np.ndarray:
    """Return, for each row, the first row with the same image.

    `images` are thumbnails of the whole images, and `faces` those of the aligned faces, if there
    are any. A row whose shorter side is 0 is a duplicate of no other.
    """
    _, first_rows, inverse = np.unique(content_hashes, return_index=True, return_inverse=True)
    originals = np.where(shorter_sides > 0, first_rows[inverse], np.arange(len(images)))
    images = _standardize_thumbnails(images)
    images[shorter_sides == 0] = 0
    for row, earlier in _find_candidate_pairs(images):
        tolerance = PIXEL_TOLERANCE + SMALL_IMAGE_TOLERANCE / shorter_sides[[row, earlier]].min()
        if (
            originals[row] == row
            and (images[row] - images[earlier]).abs().max() <= tolerance
            and (images[row] * images[earlier]).mean() >= IMAGE_CORRELATION
            and (faces is None or _correlate_pair(faces[[row, earlier]]) >= LOOSE_FACE_CORRELATION)
        ):
            originals[row] = originals[earlier]
    return originals[originals]


def _correlate_pair(thumbnails: Tensor) -> Tensor:
    return _standardize_thumbnails(thumbnails).prod(0).mean()


def _find_candidate_pairs(thumbnails: Tensor) -> list[list[int]]:
    """Pair each row, in ascending order, with the earlier rows that are most similar at 8×8."""
    images, pairs = thumbnails.view(-1, 1, THUMBNAIL_SIDE, THUMBNAIL_SIDE), []
    coarse = normalize(avg_pool2d(images, 4).flatten(1))
    chunks = list(split_chunks(len(coarse), 4 * len(coarse), coarse.device, 2**25))
    # Each shape of a product retains memory, and growing shapes fragment the heap. For 100,000
    # images, either would take a gigabyte.
    for chunk in reversed(chunks):
        stop = math.ceil(chunk.stop / COLUMN_STEP) * COLUMN_STEP
        correlations = matmul(coarse[chunk], coarse[:stop].T).tril_(chunk.start - 1)
        values, earlier = correlations.topk(min(CANDIDATE_COUNT, chunk.stop))
        rows, ranks = (values > 0.99).nonzero(as_tuple=True)
        pairs += torch.stack([rows + chunk.start, earlier[rows, ranks]], 1).tolist()
    return sorted(pairs, key=lambda pair: pair[0])


def group_duplicates(originals: np.ndarray) -> list[np.ndarray]:
    """Return the groups of rows that have the same original."""
    rows = np.flatnonzero(np.bincount(originals)[originals] > 1)
    return [rows[originals[rows] == original] for original in np.unique(originals[rows])]


def compute_perceptual_hashes(images: Tensor, faces: Tensor) -> Tensor:
    """Return `(N, 2, HASH_LENGTH)` random projections of both thumbnails, which keep distances.

    A model stores these instead of its gallery's images.
    """
    # Saved models depend on these signs, and NumPy guarantees the stream of `RandomState`.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (THUMBNAIL_SIDE**2, HASH_LENGTH))
    projection = torch.from_numpy(signs / (THUMBNAIL_SIDE * HASH_LENGTH**0.5)).float()
    return torch.stack([matmul(_standardize_thumbnails(x), projection) for x in (images, faces)], 1)


def match_perceptual_hashes(hashes: Tensor, known: Tensor) -> np.ndarray:
    """Return a mask of the `hashes` that belong to a duplicate of a `known` image."""
    hashes, known = (x.double().transpose(0, 1) for x in (hashes, known))
    masks = []
    for chunk in split_chunks(hashes.shape[1], 16 * known.shape[1], known.device, 2**25):
        image, face = 1 - torch.cdist(hashes[:, chunk], known).square() / 2  # correlations
        is_similar = (image >= IMAGE_CORRELATION) & (face >= FACE_CORRELATION)
        # Detected landmarks jitter, so a duplicate of an uncropped image may give another face.
        is_identical = (image >= STRICT_IMAGE_CORRELATION) & (face >= LOOSE_FACE_CORRELATION)
        masks.append((is_similar | is_identical).any(1))
    return torch.cat(masks).numpy()
