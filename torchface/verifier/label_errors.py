"""Find mislabelled images from the similarities among a set's faces.

Similarities are standardised so that a typical image's nearest neighbour among other subjects has
0, and among its own subject 1. The limits below were chosen on ORL, MUCT and Georgia Tech,
where they find about 85% of inserted errors, and warn of 1% to 15% of correct galleries.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchface.backend.linalg import compute_leading_eigenpairs, matmul
from torchface.backend.memory import split_chunks
from torchface.data import FaceBatch, Faces
from torchface.errors import DataWarning
from torchface.image import GaborBank, align_eyes
from torchface.learn import PCA
from torchface.learn.pca import compute_whitening_scale
from torchface.measures.samples import centre_gram
from torchface.pipeline.descriptors import RobustGabor
from torchface.pipeline.labels import UNLABELLED, SubjectLabels

DESCRIPTOR_WIDTH = 48  # in pixels
COMPONENT_COUNT, WHITENING = 200, 0.5
MAX_SAMPLE_COUNT = 1000  # of the images that the PCA and the non-mated quantile are estimated on
MIN_SUBJECT_COUNT = 4
MIN_RANK_1 = 0.8  # a less accurate descriptor cannot tell a label error from its own errors
MISLABELLED_SIMILARITY, MISLABELLED_MARGIN = 0.6, 0.4  # to another subject, and over the labelled
DUPLICATE_SIMILARITY = 0.35  # mutual, and the median over each subject's images
MIXED_SIMILARITY, MIXED_QUANTILE = 0.1, 0.88  # between two clusters: the highest, and the mean


class LabelErrors(NamedTuple):
    """Pairs of image rows that are evidence of each type of error."""

    mislabelled: list[tuple[int, int]]  # an image, and one of the other subject that it shows
    duplicates: list[tuple[int, int]]  # images of two subjects that are the same person
    mixed: list[tuple[int, int]]  # images of one subject that show two persons


def report_label_errors(
    batch: FaceBatch, faces: Faces | None, names: Sequence[Any], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Warn of each label error, and return two masks of images.

    The first has all subjects that are confused, whose SVMs are unreliable. The second has only the
    mislabelled images and the second name of each duplicate subject.
    """
    subjects = SubjectLabels.from_names(names, []).indices
    eyes = None if faces is None else faces.preparation.eyes
    errors = find_label_errors(_compute_descriptors(batch, device, eyes), subjects)
    paths = (
        [f"image {row}" for row in range(len(names))] if faces is None else [*faces.table["path"]]
    )
    confused = errors.mislabelled + errors.duplicates
    messages = [
        f"{paths[row]} is labelled {names[row]}, but seems to show {names[other_row]}. The image "
        "may be mislabelled, or one subject may have two names. Thresholds are set without these "
        "comparisons, and do not hold for the two until their labels are corrected."
        for row, other_row in confused
    ]
    messages += [
        f"The images of {names[row]} seem to show two different subjects, as in {paths[row]} and "
        f"{paths[other_row]}. If they do, give each its own name."
        for row, other_row in errors.mixed
    ]
    for message in messages:
        warnings.warn(message, DataWarning, stacklevel=3)
    is_wrong = torch.isin(subjects, subjects[[row for _, row in errors.duplicates]])
    is_wrong[[row for row, _ in errors.mislabelled]] = True
    return torch.isin(subjects, subjects[[row for pair in confused for row in pair]]), is_wrong


@torch.no_grad()
def _compute_descriptors(faces: FaceBatch, device: torch.device, eyes: Any = None) -> Tensor:
    """`(N, D)` mirror-invariant descriptors, which do not depend on the model's method.

    Faces with their `eyes` at other positions are cropped to the tight frame, without background.
    """
    extractor = RobustGabor(GaborBank(sigma=1.3 * math.pi), stride=4, image_width=DESCRIPTOR_WIDTH)
    descriptors = []
    for chunk in split_chunks(len(faces.images), 2**17, device, 2**25):
        grey = faces.take(chunk, device).images.float().mean(1, keepdim=True)
        if eyes:
            grey = align_eyes(grey, torch.tensor(eyes).expand(len(grey), 2, 2), DESCRIPTOR_WIDTH)
        images = extractor.resize_faces(FaceBatch(grey)).images
        features = extractor(FaceBatch(images)) + extractor(FaceBatch(images.flip(3)))
        descriptors.append(features.transpose(0, 1).flatten(1))
    return torch.cat(descriptors)


@torch.no_grad()
def find_label_errors(descriptors: Tensor, subjects: Tensor) -> LabelErrors:
    """The errors among `(N,)` subject indices on the host, given `(N, D)` descriptors."""
    errors, rows = LabelErrors([], [], []), (subjects != UNLABELLED).nonzero()[:, 0]
    _, subjects, image_counts = subjects[rows].unique(True, True, True)
    if len(image_counts) < MIN_SUBJECT_COUNT:
        return errors
    sample = slice(None, None, math.ceil(len(rows) / MAX_SAMPLE_COUNT))
    embeddings = _embed_descriptors(descriptors[rows.to(descriptors.device)], sample)

    def compare_images(first: Tensor | slice, second: Tensor | slice) -> Tensor:
        return matmul(embeddings[first], embeddings[second].mT)

    def find_nearest_pair(first: Tensor, second: Tensor) -> tuple[int, int]:
        row, column = divmod(int(compare_images(first, second).argmax()), len(second))
        return int(rows[first[row]]), int(rows[second[column]])

    nearest = embeddings.new_full((len(rows), len(image_counts)), -math.inf)  # by image and subject
    for chunk in split_chunks(len(rows), 4 * len(rows), embeddings.device, 2**26):
        similarities = compare_images(chunk, slice(None))
        similarities.diagonal(chunk.start).fill_(-math.inf)
        nearest[chunk].scatter_reduce_(1, subjects.expand_as(similarities), similarities, "amax")
    mated = nearest.gather(1, subjects[:, None])[:, 0]
    non_mated, other_subjects = nearest.scatter_(1, subjects[:, None], -math.inf).max(1)
    has_mate = mated.isfinite()
    if (mated > non_mated)[has_mate].double().mean() < MIN_RANK_1:
        return errors
    zero, one = non_mated.median(), mated[has_mate].median() if has_mate.any() else 1
    mated, non_mated, nearest = ((x - zero) / (one - zero) for x in (mated, non_mated, nearest))

    subject_rows = subjects.argsort(stable=True).split(image_counts.tolist())
    medians = torch.stack([nearest[image_rows].median(0).values for image_rows in subject_rows])
    mutual = medians.minimum(medians.T)
    is_duplicate = (mutual > DUPLICATE_SIMILARITY) & _find_outliers(mutual)
    for first, second in is_duplicate.triu().nonzero().tolist():
        errors.duplicates.append(find_nearest_pair(subject_rows[first], subject_rows[second]))
    is_mislabelled = (non_mated > MISLABELLED_SIMILARITY) & (non_mated > mated + MISLABELLED_MARGIN)
    is_mislabelled &= _find_outliers(non_mated - mated) & ~is_duplicate[subjects, other_subjects]
    # The clearest cases come first, since a mislabelled image makes its neighbours seem so too.
    for row in (mated - non_mated).argsort():
        if is_mislabelled[row]:
            pair = find_nearest_pair(row[None], subject_rows[int(other_subjects[row])])
            if pair[1] not in dict(errors.mislabelled):
                errors.mislabelled.append(pair)

    sample_similarities = compare_images(sample, sample)[subjects[sample, None] != subjects[sample]]
    min_cluster_size = image_counts.median().clamp(2, 3)  # two images often differ by pose alone
    for image_rows in (image_rows for image_rows in subject_rows if len(image_rows) >= 4):
        first, second = _split_cluster(image_rows, compare_images(image_rows, image_rows))
        if min(len(first), len(second)) < min_cluster_size:
            continue
        between = compare_images(first, second)
        is_far = (between.max() - zero) / (one - zero) < MIXED_SIMILARITY
        if is_far and (sample_similarities < between.mean()).double().mean() < MIXED_QUANTILE:
            errors.mixed.append((int(rows[first[0]]), int(rows[second[0]])))
    return errors


def _find_outliers(values: Tensor) -> Tensor:
    """The finite values above the expected maximum of a normal sample with their median and MAD."""
    if not len(finite := values[values.isfinite()]):
        return values.isfinite()
    centre = finite.median()
    deviation = 1.4826 * (finite - centre).abs().median()
    return values.isfinite() & (values > centre + deviation * math.sqrt(2 * math.log(len(finite))))


def _embed_descriptors(descriptors: Tensor, sample: slice) -> Tensor:
    """Partly whitened unit vectors, on the host."""
    pca = PCA(COMPONENT_COUNT).fit(descriptors[sample].float())
    scale = compute_whitening_scale(pca.explained_variance, WHITENING)
    return normalize(pca(descriptors.float()) * scale).cpu()


def _split_cluster(rows: Tensor, similarities: Tensor) -> tuple[Tensor, Tensor]:
    """The `rows` on either side of their first principal component."""
    is_first = compute_leading_eigenpairs(centre_gram(similarities), 1)[1][:, 0] > 0
    return rows[is_first], rows[~is_first]
