"""Random draws of subjects and images, and their separability with true and shuffled labels.

Samples are `(V, N, D)`: V variants of a set of N images. A variant is one draw, or its shuffle.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from torchface.backend.linalg import compute_gram
from torchface.backend.memory import split_chunks
from torchface.config import ImageSizeConfig
from torchface.data import Faces
from torchface.data.protocols import find_first_copies
from torchface.errors import InputError
from torchface.measures.information import Pairs
from torchface.measures.samples import Classes, centre_samples, project_to_span
from torchface.measures.scatter import Scatter, compute_within_contrasts

HELD_OUT_MEASURES = ("accuracy", "held-out")
MIN_CONTROL_IMAGES = 4  # for each subject, so that both halves have a within-class variance
CPU_CHUNK_BYTES = 2**23


class Draw(NamedTuple):
    rows: np.ndarray  # row indices of the faces
    subjects: np.ndarray  # the names that `labels` indexes
    labels: np.ndarray
    is_first_half: np.ndarray  # true for half of each subject's images
    permutation: np.ndarray  # shuffles the labels and halves, which keeps their counts


class Half(NamedTuple):
    """Half of each subject's images."""

    rows: Tensor
    classes: Classes


def make_draw(faces: Faces, config: ImageSizeConfig, draw_index: int) -> Draw:
    has_controls = (
        config.half or config.bands.cycles or set(HELD_OUT_MEASURES) & set(config.measures)
    )
    if has_controls and min(config.min_images, config.images or np.inf) < MIN_CONTROL_IMAGES:
        raise InputError(
            f"min_images={config.min_images} and images={config.images or 'null'}: the controls "
            f"need min_images and images of at least {MIN_CONTROL_IMAGES}"
        )
    rows = find_first_copies(faces)
    table = pd.DataFrame({"row": rows, "subject": faces.table["subject"].to_numpy()[rows]})
    min_images, counts = max(config.min_images, config.images or 0), table["subject"].value_counts()
    subjects = np.array(sorted(counts.index[counts >= min_images]), object)
    if len(subjects) < (min_subjects := config.people or 2):
        raise InputError(
            f"{faces.source} has {len(subjects)} subjects with at least {min_images} images, and "
            f"the study needs {min_subjects}: see the keys people, min_images and images"
        )
    generator = np.random.default_rng([config.seed, draw_index])
    subjects = np.sort(generator.choice(subjects, config.people or len(subjects), replace=False))
    table = (
        table[table["subject"].isin(subjects)]
        .sample(frac=1, random_state=generator)
        .groupby("subject")
        .head(config.images or len(table))
        .assign(is_first_half=lambda rows: rows.groupby("subject").cumcount() % 2 == 0)
        .sort_values("row")
    )
    counts = (table[table["is_first_half"]] if config.half else table)["subject"].value_counts()
    if "nda" in config.measures and config.neighbours > (limit := counts.sum() - counts.max()):
        raise InputError(
            f"neighbours is {config.neighbours}, but must be at most {limit}, the number of images "
            "of other subjects"
        )
    return Draw(
        table["row"].to_numpy(copy=True),
        subjects,
        np.searchsorted(subjects, table["subject"]),
        table["is_first_half"].to_numpy(),
        generator.permutation(len(table)),
    )


class DrawBatch:
    """Draws with equal class sizes, which are measured together.

    A variant is an ordering of a draw's images, by label and then by half, so all variants have
    the same label vector. `rows` are the sorted row indices of all faces in the study.
    """

    def __init__(self, draws: list[Draw], rows: np.ndarray, device: torch.device) -> None:
        self.draws = draws
        # Draws of all subjects hold the same images, which are reduced and measured only once.
        image_sets, first_draws, set_indices = np.unique(
            [draw.rows for draw in draws], return_index=True, return_inverse=True, axis=0
        )
        self.set_indices = set_indices.flatten()  # each draw's index in `image_sets`
        self.image_sets = torch.tensor(np.searchsorted(rows, image_sets), device=device)

        def make_variants(permutations: list[np.ndarray | slice]) -> Tensor:
            """Return `(draws, N)` indices into the concatenated image sets."""
            orders = [
                np.lexsort((~draw.is_first_half[permutation], draw.labels[permutation]))
                for draw, permutation in zip(draws, permutations, strict=True)
            ]
            offsets = image_sets.shape[1] * self.set_indices[:, None]
            return torch.tensor(np.stack(orders) + offsets, device=device)

        def make_classes(labels: np.ndarray) -> Classes:
            return Classes(labels, torch.empty(len(labels), 0, device=device))

        self.true_variants = make_variants([slice(None) for _ in draws])
        self.shuffled_variants = make_variants([draw.permutation for draw in draws])
        self.distinct_variants = self.true_variants[first_draws.tolist()]
        order = np.lexsort((~draws[0].is_first_half, draws[0].labels))
        labels, is_first_half = draws[0].labels[order], draws[0].is_first_half[order]
        self.classes = make_classes(labels)
        self.halves = [
            Half(torch.tensor(np.flatnonzero(mask), device=device), make_classes(labels[mask]))
            for mask in (is_first_half, ~is_first_half)
        ]

    def reduce_images(self, views: Sequence[Tensor]) -> Tensor:
        """Centre each image set of each view, and express it in its span: `(views, sets·N, D)`."""
        sets = [view.flatten(1)[indices] for view in views for indices in self.image_sets]
        chunks = split_chunks(len(sets), 8 * sets[0].numel(), sets[0].device, CPU_CHUNK_BYTES)
        reduced = [project_to_span(centre_samples(torch.stack(sets[chunk]))) for chunk in chunks]
        width = max(chunk.shape[2] for chunk in reduced)  # some have an extra column of zeros
        padded = [pad(chunk, (0, width - chunk.shape[2])) for chunk in reduced]
        return torch.cat(padded).view(len(views), -1, width)


def batch_draws(draws: list[Draw], rows: np.ndarray, device: torch.device) -> list[DrawBatch]:
    by_class_sizes: dict[bytes, list[Draw]] = {}
    for draw in draws:
        by_class_sizes.setdefault(np.bincount(draw.labels).tobytes(), []).append(draw)
    return [DrawBatch(group, rows, device) for group in by_class_sizes.values()]


def measure_variants(
    measure: Callable[[Tensor, Tensor], Tensor], samples: Tensor, variants: Tensor
) -> np.ndarray:
    """Return `(views, measures, variants, ...)` values for every variant of every view.

    `measure` receives chunks of `(V, N, D)` samples with their `(V,)` view indices, and returns
    `(measures, V, ...)` values.
    """
    orders = variants.repeat(len(samples), 1)
    views = torch.arange(len(orders), device=samples.device) // len(variants)
    bytes_each = 8 * variants.shape[1] * samples.shape[2]
    values = [
        measure(samples[views[chunk, None], orders[chunk]], views[chunk])
        for chunk in split_chunks(len(orders), bytes_each, samples.device, CPU_CHUNK_BYTES)
    ]
    return torch.cat(values, 1).unflatten(1, (len(samples), -1)).transpose(0, 1).numpy(force=True)


def compute_paper_measures(
    samples: Tensor,
    classes: Classes,
    feature_count: int,
    config: ImageSizeConfig,
    fixed_sigmas: dict[int, Tensor],
) -> dict[str, Tensor]:
    """Return `(V,)` values of `fld`, `nda`, the `rank` of S_W, and `mi` at each σ."""
    values: dict[str, Tensor] = {}
    if names := sorted({"fld", "nda"} & set(config.measures)):
        scatter = Scatter(samples, classes, config.shrinkage, feature_count)
        values = {
            name: scatter.compute_criterion(
                config.criterion, config.neighbours if name == "nda" else None
            )
            for name in names
        }
        unshrunk = Scatter(samples, classes, 0, feature_count) if config.shrinkage else scatter
        values["rank"] = unshrunk.whitener.any(-2).sum(-1, dtype=torch.float64)
    if "mi" in config.measures:
        pairs = Pairs(samples, classes)
        sigmas = {
            "mi": (default_sigma := pairs.compute_default_sigma()),
            **{f"mi-scaled-{factor:g}": factor * default_sigma for factor in config.sigma_factors},
            **{f"mi-fixed-{size}": sigma for size, sigma in fixed_sigmas.items()},
        }
        values.update(
            zip(sigmas, pairs.compute_information(torch.stack([*sigmas.values()])), strict=True)
        )
    return values


def compute_held_out_measures(samples: Tensor, halves: list[Half]) -> Tensor:
    """Return `(2, V, subjects)` values of `HELD_OUT_MEASURES`, by two-fold cross-validation.

    `accuracy` is that of the nearest class mean in the metric of S_W. `held-out` is Fisher's
    ratio along the direction fitted for the subject, with its sign: its mean is J1 for perfect
    directions, and zero for random labels.
    """
    correct_counts, ratios = [], []
    for train_half, test_half in (halves, halves[::-1]):
        train, test = (samples.index_select(1, half.rows) for half in (train_half, test_half))
        mean = train.mean(1, keepdim=True)
        train, test = train.sub_(mean), test.sub_(mean)
        contrasts = compute_within_contrasts(train, train_half.classes)
        means = train_half.classes.compute_means(train).mT
        # Without a ridge, the measures dip where D equals the rank. This ridge is independent of
        # D, so redundant pixels change nothing.
        ridge = contrasts.square().sum((1, 2), keepdim=True) / train.shape[1]
        ridge += 1e-12 * train.square().mean((1, 2), keepdim=True) + 1e-100
        directions = _solve_ridge(contrasts, ridge, means)
        projections, classes = test @ directions, test_half.classes
        nearest = (projections - (means * directions).sum(1, keepdim=True) / 2).argmax(2, True)
        is_correct = (nearest == classes.index[:, None]).double()
        correct_counts.append(classes.compute_means(is_correct)[..., 0] * classes.sizes)
        centres = classes.compute_means(projections)
        variance = (projections - centres[:, classes.index]).square().sum(1) / (
            test.shape[1] - len(classes)
        )
        offset = centres.diagonal(0, 1, 2) - projections.mean(1)
        ratios.append(offset * offset.abs() / variance.masked_fill(variance == 0, torch.inf))
    class_sizes = halves[0].classes.sizes + halves[1].classes.sizes
    return torch.stack(
        [(correct_counts[0] + correct_counts[1]) / class_sizes, (ratios[0] + ratios[1]) / 2]
    )


def _solve_ridge(rows: Tensor, ridge: Tensor, targets: Tensor) -> Tensor:
    """Compute `(rowsᵀ·rows + ridge)⁻¹·targets` through the smaller of the two Gram matrices."""
    is_wide = rows.shape[2] > rows.shape[1]
    gram = compute_gram(rows if is_wide else rows.mT)
    gram.diagonal(0, 1, 2).add_(ridge[:, 0])
    factor = torch.linalg.cholesky_ex(gram).L
    solution = solve_triangular(factor, rows @ targets if is_wide else targets, upper=False)
    solution = solve_triangular(factor.mT, solution, upper=True)
    return (targets - rows.mT @ solution) / ridge if is_wide else solution
