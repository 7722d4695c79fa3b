"""Keil et al.: class separability against image size and frequency band, with controls."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, product
from operator import call
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchface import image
from torchface.backend.devices import prefers_few_launches
from torchface.backend.distributed import SINGLE_PROCESS, DistributedContext
from torchface.backend.memory import get_free_bytes, require_memory, split_chunks
from torchface.backend.threads import can_use_threads, get_worker_count, map_in_threads
from torchface.config import ImageSizeConfig, Landmarks, Preparation
from torchface.data import Faces
from torchface.data.sample import NOMINAL_LANDMARKS
from torchface.errors import InputError
from torchface.image.align import KEIL_EYES
from torchface.image.weber import filter_weber_batches
from torchface.measures import default_sigma
from torchface.measures.samples import Classes, centre_samples, project_to_span
from torchface.progress import track_progress
from torchface.studies import peaks, separability
from torchface.studies.results import StudyResult
from torchface.studies.separability import HELD_OUT_MEASURES, DrawBatch, measure_variants

type Rows = list[dict[str, Any]]

CANVAS_SIZE, FACE_WIDTH = 160, 100  # pixels, as in the paper
DEFAULT_MOUTH = (80.0, 115.0)  # on the canvas, for faces whose only landmarks are the eyes


def get_canvas_preparation(config: ImageSizeConfig) -> Preparation:
    landmarks = config.data.landmarks
    if config.data.path is None and landmarks in ("auto", "given"):
        landmarks = Landmarks.model_validate(NOMINAL_LANDMARKS)
    return Preparation(size=CANVAS_SIZE, eyes=KEIL_EYES, equalize=False, landmarks=landmarks)


def compute_nyquist_frequency(size: Any) -> Any:
    """Return the highest frequency of an image of `size` pixels, in cycles per face."""
    return size / 2 * FACE_WIDTH / CANVAS_SIZE


class CanvasImages:
    """Some `rows` of faces on the paper's canvas, windowed at any size or in any band."""

    def __init__(
        self, faces: Faces, rows: np.ndarray, config: ImageSizeConfig, device: torch.device
    ) -> None:
        self.config = config
        self.images, landmarks = faces.stored.take(rows, device)
        assert landmarks is not None
        mouths = landmarks[:, -1].where(
            landmarks[:, -1].isfinite(), landmarks.new_tensor(DEFAULT_MOUTH)
        )
        noses = image.estimate_nose(landmarks.new_tensor(KEIL_EYES), mouths)
        self.noses = noses.where(landmarks[:, 0].isfinite(), (CANVAS_SIZE - 1) / 2)
        self.chunks = list(split_chunks(len(rows), 4 * CANVAS_SIZE**2, device, 2**26))
        self.resize_inputs = (
            self._apply_window(self.images, slice(None)) if config.order == "paper" else self.images
        )

    def resize_images(self, sizes: Sequence[int], filter_name: str) -> list[Tensor]:
        """Return the windowed images at each size, under the filter `none` or `weber`."""
        by_chunk = []
        for chunk in self.chunks:
            batches = [image.resize(self.resize_inputs[chunk], size) for size in sizes]
            if filter_name == "weber" and batches:
                batches = filter_weber_batches(batches, self.config.smoothness)
            if self.config.order == "window_last":
                batches = [self._apply_window(batch, chunk) for batch in batches]
            by_chunk.append(batches)
        return [torch.cat(chunks) for chunks in zip(*by_chunk, strict=True)]

    def filter_band(self, cycles_per_face: float, octaves: float) -> Tensor:
        cycles_per_image, outputs = cycles_per_face * CANVAS_SIZE / FACE_WIDTH, []
        for chunk in self.chunks:
            images = image.resize(self.images[chunk], self.config.bands.size)
            outputs.append(
                self._apply_window(image.band_pass(images, cycles_per_image, octaves), chunk)
            )
        return torch.cat(outputs)

    def _apply_window(self, images: Tensor, chunk: slice) -> Tensor:
        if self.config.window == "none":
            return images
        centres = (self.noses[chunk] + 0.5) * (images.shape[-1] / CANVAS_SIZE) - 0.5
        return image.blackman_harris(images, centres, self.config.window == "radial")


@torch.no_grad()
def study_image_size(
    faces: Faces,
    config: ImageSizeConfig,
    device: torch.device,
    context: DistributedContext = SINGLE_PROCESS,
) -> StudyResult:
    """Measure every size and band. `faces` must be prepared with `get_canvas_preparation`."""
    study = _ImageSizeStudy(faces, config, device)
    shard = slice(context.rank, None, context.world_size)
    local_sizes = config.sizes[::-1][shard]  # the largest first, so that threads finish together
    local_bands = list(product(config.bands.octaves, config.bands.cycles))[shard]
    groups = [local_sizes] if prefers_few_launches(device) else [[size] for size in local_sizes]
    jobs = [
        *(partial(study.measure_band, *band) for band in local_bands),
        *(partial(study.measure_sizes, group) for group in groups),
    ]
    completions = map_in_threads(call, jobs, study.can_use_threads)
    list(track_progress(completions, "Measuring", len(jobs)))
    sizes, bands = (
        pd.DataFrame(chain.from_iterable(context.gather_objects(rows)))
        for rows in (study.size_rows, study.band_rows)
    )

    results = _average_draws(sizes[sizes["measure"] != "rank"], ["filter", "measure", "size"])
    results["cycles_per_face"] = compute_nyquist_frequency(results["size"])
    ranks = (
        sizes[sizes["measure"] == "rank"]
        .groupby(["filter", "size"], as_index=False)
        .agg(rank=("value", "mean"), limit=("max_rank", "mean"))
    )
    tables = {
        "results": results,
        "ranks": ranks,
        "bands": (
            _average_draws(bands, ["octaves", "measure", "cycles_per_face"])
            if len(bands)
            else bands
        ),
        "peaks": peaks.find_paper_peaks(results, ranks),
        "best": peaks.find_held_out_peaks(sizes, bands, config.resamples, config.seed),
    }
    conclusions = peaks.describe_peaks(tables["peaks"], tables["best"])
    if faces.preparation.landmarks == "none":
        conclusions.append(
            "These faces have no landmarks, so each whole image is the canvas, and cycles per face "
            f"assume a face width of {FACE_WIDTH / CANVAS_SIZE:.1%} of the image. Set "
            "data.landmarks to align them."
        )
    return StudyResult(
        {name: table for name, table in tables.items() if len(table)},
        [peaks.evaluate_weber_claim(results)],
        conclusions,
        draws=[draw.rows for draw in study.draws],
    )


def _average_draws(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    means = {name: (name, "mean") for name in ("value", "shuffled", "half") if name in rows}
    return rows.groupby(keys, as_index=False).agg(**means, value_sd=("value", "std"))


class _ImageSizeStudy:
    def __init__(self, faces: Faces, config: ImageSizeConfig, device: torch.device) -> None:
        self.config = config
        self.draws = [separability.make_draw(faces, config, index) for index in range(config.draws)]
        rows, bands = np.unique(np.concatenate([draw.rows for draw in self.draws])), config.bands
        if max(bands.cycles, default=0) > (limit := compute_nyquist_frequency(bands.size)):
            raise InputError(
                f"bands.cycles includes {max(bands.cycles):g}, but bands.size={bands.size} holds "
                f"at most {limit:g} cycles per face"
            )
        pixel_count = max(*config.sizes, bands.size if bands.cycles else 0) ** 2
        job_bytes = 32 * len(rows) * pixel_count + 64 * min(len(rows), pixel_count) ** 2
        require_memory(
            job_bytes + 8 * len(rows) * CANVAS_SIZE**2, device, "reduce people, images or sizes"
        )
        self.canvas = CanvasImages(faces, rows, config, device)
        self.batches = separability.batch_draws(self.draws, rows, device)
        self.can_use_threads = can_use_threads(self.canvas.images) and (
            job_bytes * get_worker_count() < get_free_bytes(device)
        )
        self.size_rows: Rows = []
        self.band_rows: Rows = []
        # The first draw's σ under each filter at a few sizes, each of which is used at every size.
        indices, labels = np.searchsorted(rows, self.draws[0].rows), self.draws[0].labels
        self.fixed_sigmas = {
            size: default_sigma(
                torch.stack(views).flatten(2)[:, indices], torch.tensor(labels)
            ).double()
            for size, views in self._make_views(
                config.fixed_sigma_sizes if "mi" in config.measures else []
            )
        }

    def _make_views(self, sizes: list[int]) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
        """Yield each size with its views: the faces under each of `config.filters`."""
        by_filter = [self.canvas.resize_images(sizes, name) for name in self.config.filters]
        return zip(sizes, zip(*by_filter, strict=True), strict=True)

    def measure_sizes(self, sizes: list[int]) -> None:
        requested = set(self.config.measures)
        for (size, views), batch in product(self._make_views(sizes), self.batches):
            samples, rows = batch.reduce_images(views), []
            if requested - set(HELD_OUT_MEASURES):
                rows += self._measure_paper_criteria(batch, samples, size)
            if requested & set(HELD_OUT_MEASURES):
                rows += [r for r in _measure_held_out(batch, samples) if r["measure"] in requested]
            self.size_rows += [
                {
                    "filter": self.config.filters[row.pop("view")],
                    "size": size,
                    "max_rank": len(batch.classes.other_indices),  # of S_W: N − classes
                    **row,
                }
                for row in rows
            ]

    def measure_band(self, octaves: float, cycles_per_face: float) -> None:
        images = self.canvas.filter_band(cycles_per_face, octaves)
        self.band_rows += [
            {"octaves": octaves, "cycles_per_face": cycles_per_face, **row}
            for batch in self.batches
            for row in _measure_held_out(batch, batch.reduce_images([images]))
        ]

    def _measure_paper_criteria(self, batch: DrawBatch, samples: Tensor, size: int) -> Rows:
        """Return a row for each view, measure and draw, with the values of its controls."""
        names: list[str] = []

        def measure_chunk(classes: Classes, chunk: Tensor, views: Tensor) -> Tensor:
            sigmas = {key: by_view[views] for key, by_view in self.fixed_sigmas.items()}
            values = separability.compute_paper_measures(
                chunk, classes, size**2, self.config, sigmas
            )
            names[:] = values
            return torch.stack([*values.values()])

        variants = torch.cat([batch.distinct_variants, batch.shuffled_variants])
        values = measure_variants(partial(measure_chunk, batch.classes), samples, variants)
        true, shuffled = values[..., batch.set_indices], values[..., len(batch.distinct_variants) :]
        half = np.full_like(true, np.nan)
        if self.config.half:
            rows, classes = batch.halves[0]
            half = measure_variants(
                lambda chunk, views: measure_chunk(
                    classes, project_to_span(centre_samples(chunk)), views
                ),
                samples,
                batch.true_variants[:, rows],
            )
        return [
            {
                "view": index[0],
                "measure": names[index[1]],
                "value": value,
                "shuffled": shuffled[index],
                "half": half[index],
            }
            for index, value in np.ndenumerate(true)
        ]


def _measure_held_out(batch: DrawBatch, samples: Tensor) -> Rows:
    values = measure_variants(
        lambda chunk, _: separability.compute_held_out_measures(chunk, batch.halves),
        samples,
        torch.cat([batch.true_variants, batch.shuffled_variants]),
    )
    true, shuffled = np.split(values, 2, axis=2)
    return [
        {
            "view": view,
            "measure": HELD_OUT_MEASURES[measure],
            "value": true[view, measure, draw].mean(),
            "shuffled": shuffled[view, measure, draw].mean(),
            "by_subject": dict(
                zip(batch.draws[draw].subjects, true[view, measure, draw], strict=True)
            ),
        }
        for view, measure, draw in np.ndindex(true.shape[:3])
    ]
