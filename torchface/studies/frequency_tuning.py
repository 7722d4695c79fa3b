"""Noise masking: the spatial frequencies that each method relies on, in cycles per face."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchface import measures
from torchface.backend.linalg import matmul
from torchface.backend.memory import split_chunks
from torchface.config import FrequencyTuningConfig, Preparation, resolve_methods
from torchface.config.schema import ARCFACE_SIZE, ARCFACE_TEMPLATE
from torchface.data import FaceBatch, Faces, protocols
from torchface.data.loading import equalize_faces
from torchface.errors import InputError
from torchface.image import band_pass, equalize
from torchface.image.align import get_default_eyes
from torchface.image.windows import build_dct_matrix
from torchface.pipeline import (
    FacePipeline,
    ProbeSet,
    SubjectLabels,
    build_pipelines,
    fit_pipelines,
    score_probes,
)
from torchface.progress import track_progress
from torchface.studies.results import StudyResult
from torchface.studies.verification import get_component_counts, group_methods

DEFAULT_CYCLES = (2, 2.8, 4, 5.7, 8, 11.3, 16, 22.6, 32)
SCORE_BYTES = 2**26  # of score tables at a time on a CPU
# Higher levels are skipped once this fraction of the resamples has reached its threshold too.
MIN_REACHED_FRACTION = 0.975
MIN_MARGIN_OVER_CHANCE = 0.1  # of the lower confidence limit of the clean rank-1 accuracy
MIN_PEAK_RATIO = 1.25  # of the highest to the lowest sensitivity
MIN_BANDS = 5  # the Gaussian has four parameters
MIN_R_SQUARED = 0.8
TUNING_COLUMNS = ["method", "test", "shape", "center", "center_low", "center_high", "bandwidth"]
FIT_COLUMNS = ["method", "test", "rank1", "r_squared", "bandwidth_low", "bandwidth_high", "reason"]


def get_face_width(preparation: Preparation) -> float:
    """Return two eye distances, in the pixels of a prepared face."""
    if preparation.frame == "arcface":
        eye_distance = math.dist(ARCFACE_TEMPLATE["reye"], ARCFACE_TEMPLATE["leye"])
        return 2 * eye_distance * preparation.size / ARCFACE_SIZE
    return 2 * math.dist(*(preparation.eyes or get_default_eyes(preparation.size)))


def select_bands(config: FrequencyTuningConfig, face_width: float) -> list[float]:
    """Return the centre frequencies. A band's upper edge must not exceed the Nyquist limit."""
    max_center = face_width / 2 / 2 ** (config.noise.octaves / 2)
    centers = config.noise.cycles or [c for c in DEFAULT_CYCLES if c <= max_center] or [2]
    if centers[-1] > max_center:
        raise InputError(
            f"noise.cycles: the band at {centers[-1]:g} exceeds the Nyquist limit of "
            f"{face_width / 2:.4g} cycles per face; with noise.octaves={config.noise.octaves:g}, "
            f"expected centres up to {math.floor(10 * max_center) / 10:g}, or a larger size"
        )
    return centers


def _hash_integers(values: Any) -> Any:
    """Mix 32-bit integers. No product overflows int64, so every device gives the same bits."""
    for _ in range(2):
        values = ((values >> 16) ^ values) * 0x45D9F3B & 0xFFFFFFFF
    return (values >> 16) ^ values


def generate_noise(rows: Tensor, side: int, cycles: float, octaves: float, seed: int) -> Tensor:
    """`(B, 1, side, side)` Gaussian noise of unit RMS, in a band at `cycles` per image width.

    `torch.randn` differs between devices and batch sizes. Here each DCT coefficient of the white
    noise is a hash of the seed, the face's row and the coefficient's indices. So a face's noise is
    also the same pattern at every `side`.
    """
    count = min(side, math.ceil(2 * cycles * 2 ** (octaves / 2)))  # the others are filtered out
    indices = torch.arange(count, device=rows.device)
    face_keys = _hash_integers(rows ^ _hash_integers(seed + 1))[:, None, None, None]
    bits = _hash_integers(
        face_keys + _hash_integers((indices[:, None] << 16) + indices) & 2**32 - 1
    )
    coefficients = torch.special.ndtri(((bits >> 9) + 0.5) / 2**23)
    dct = build_dct_matrix(count, side, coefficients)
    noise = band_pass(matmul(matmul(coefficients, dct).mT, dct), cycles, octaves)
    return noise * noise.square().mean((2, 3), keepdim=True).rsqrt()


def add_noise(
    config: FrequencyTuningConfig,
    preparation: Preparation,
    cycles_per_face: float,
    level: float,
    batch: FaceBatch,
    rows: Tensor,
) -> FaceBatch:
    """Add the same noise to each channel of unequalised faces, clip, and apply `preparation`."""
    images, side = batch.images, preparation.size
    if level:
        cycles = cycles_per_face * side / get_face_width(preparation)
        noise = generate_noise(rows, side, cycles, config.noise.octaves, config.seed)
        images = images.add(noise, alpha=level).clamp_(0, 1)
    return batch._replace(images=equalize(images) if preparation.equalize else images)


def compute_sensitivities(
    accuracies: Tensor, clean: Tensor, chance: float, levels: Sequence[float]
) -> Tensor:
    """The reciprocal of the level at which `(..., levels)` accuracies first fall halfway to chance.

    `clean` is `(..., 1)`. The level is interpolated in its logarithm, and is at least the lowest
    one. The result is 0 if no level reaches the criterion.
    """
    excess = accuracies - (clean + chance) / 2
    is_reached = excess <= 1e-12  # a tie must not depend on rounding
    after = is_reached.byte().argmax(-1, keepdim=True)
    before, log_levels = (after - 1).clamp_min(0), excess.new_tensor(levels).log()
    high, low = excess.gather(-1, before), excess.gather(-1, after)
    weight = (high / (high - low)).where(after > 0, 0)
    log_threshold = torch.lerp(log_levels[before], log_levels[after], weight)[..., 0]
    return (-log_threshold).exp().where(is_reached.any(-1), 0)


def fit_gaussians(x: Tensor, curves: Tensor, min_width: float) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a Gaussian plus a constant, both non-negative, to `(N, bands)` curves by least squares.

    Returns each centre (within the increasing `x`), full width at half maximum (from `min_width`
    to twice the range of `x`) and fitted curve. The amplitude and the constant have a closed form,
    so only the centre and the log width are searched, on a grid that shrinks around the best point.
    """
    lower = x.new_tensor([x[0], math.log(min_width)])
    upper = x.new_tensor([x[-1], math.log(2 * (x[-1] - x[0]))])
    steps, y = torch.linspace(-0.5, 0.5, 17, dtype=x.dtype), curves[:, None]
    offsets = torch.cartesian_prod(steps, steps) * (upper - lower)
    best = ((lower + upper) / 2).expand(len(curves), 2)
    for iteration in range(6):
        grid = (best[:, None] + offsets / 3**iteration).clamp(lower, upper)
        gaussians = (-4 * ((x - grid[..., :1]) / grid[..., 1:].exp()).square()).exp2()
        mean = gaussians.mean(2, keepdim=True)
        constant = y.mean(2, keepdim=True) - mean * _regress_on_basis(y, gaussians - mean)
        constant = constant.clamp_min(0)
        fitted = constant + gaussians * _regress_on_basis(y - constant, gaussians)
        indices = torch.arange(len(curves)), (fitted - y).square().sum(2).argmin(1)
        best = grid[indices]
    return best[:, 0], best[:, 1].exp(), fitted[indices]


def _regress_on_basis(y: Tensor, basis: Tensor) -> Tensor:
    """The non-negative least-squares coefficient of `basis`, along the last dimension."""
    ratio = (y * basis).sum(2, keepdim=True) / basis.square().sum(2, keepdim=True).clamp_min(1e-300)
    return ratio.clamp_min(0)


class TuningCurve(NamedTuple):
    """One method on one test. Index 0 is the measurement, and the bootstrap resamples follow."""

    clean: Tensor  # (1 + resamples,) rank-1 accuracies
    chance: float
    sensitivities: Tensor  # (1 + resamples, bands)


def _is_near_chance(clean: Tensor, chance: float) -> Tensor:
    return measures.percentile_interval(clean[..., 1:])[0] < chance + MIN_MARGIN_OVER_CHANCE


def describe_curve(
    curve: TuningCurve, bands: Sequence[float], config: FrequencyTuningConfig
) -> dict[str, Any]:
    """Return the curve's `shape`, with its fit or with the `reason` why it has no centre."""
    measured, min_level = curve.sensitivities[0], config.noise.levels[0]
    peak, is_near_chance = float(measured.max()), _is_near_chance(curve.clean, curve.chance)
    for applies, shape, reason in (
        (is_near_chance, "undetermined", "the clean accuracy is near chance"),
        (peak == 0, "undetermined", "no value of noise.levels reaches a threshold"),
        (math.isclose(peak, 1 / min_level), "undetermined", "it needs lower noise.levels"),
        (len(bands) < MIN_BANDS, "undetermined", f"there are fewer than {MIN_BANDS} bands"),
        (peak < MIN_PEAK_RATIO * measured.min(), "undetermined", "the sensitivity curve is flat"),
        (measured[0] == peak, "low-pass", "its sensitivity is highest in the lowest band"),
        (measured[-1] == peak, "high-pass", "its sensitivity is highest in the highest band"),
    ):
        if applies:
            return {"shape": shape, "reason": reason}
    # Even a method that uses one frequency alone is masked over the half width of the noise.
    x, min_width = measured.new_tensor(bands).log2(), config.noise.octaves / 2
    fits = (fit_gaussians(x, chunk, min_width) for chunk in curve.sensitivities.split(64))
    centers, widths, fitted = map(torch.cat, zip(*fits, strict=True))
    r_squared = float(1 - (fitted[0] - measured).square().mean() / measured.var(correction=0))
    if r_squared < MIN_R_SQUARED or not x[0] + 1e-9 < centers[0] < x[-1] - 1e-9:
        reason = "no Gaussian with its centre among the bands describes the curve"
        return {"shape": "undetermined", "reason": reason, "r_squared": r_squared}
    description = {"shape": "band-pass", "r_squared": r_squared, "fitted": fitted[0].numpy()}
    for name, values in (("center", centers.exp2()), ("bandwidth", widths)):
        low, high = map(float, measures.percentile_interval(values[1:]))
        description |= {name: float(values[0]), f"{name}_low": low, f"{name}_high": high}
    return description


class _MaskingTest:
    """The probes of one test, for fitted pipelines that take the same faces.

    `stored` holds those faces on the pipelines' device, before any equalisation.
    """

    def __init__(
        self,
        pipelines: Sequence[FacePipeline],
        faces: Faces,
        stored: FaceBatch,
        rows: np.ndarray,
        subjects: list[str],
        config: FrequencyTuningConfig,
    ) -> None:
        self.pipelines, self.stored, self.config = pipelines, stored, config
        self.transform = partial(add_noise, config, faces.preparation)
        self.chance, device = 1 / len(subjects), stored.images.device
        labels = SubjectLabels.from_names(faces.table["subject"].iloc[rows].tolist(), subjects)
        self.rows, mated = torch.tensor(rows).to(device), labels.is_member.T.flatten()
        self.trial_indices = [mask.nonzero()[:, 0].to(device) for mask in (mated, ~mated)]
        # Only the subjects with probes are resampled. The first draw takes each of them once.
        present, self.subject_indices = labels.indices.unique(return_inverse=True)
        draws = measures.draw_people(len(present), config.resamples, config.seed)
        self.draws = torch.cat([torch.ones_like(draws[:1]), draws]).T  # (subjects, 1 + resamples)
        self.results: list[tuple[Any, ...]] = []  # method index, cycles, level, rank-1 and EER

    def measure_level(self, level: float, methods_by_band: dict[float, list[int]]) -> Tensor:
        """Return `(methods of all bands, 1 + resamples)` accuracies, and add rows to `results`.

        The host waits for the device only after all the bands are scored.
        """
        tables = []
        for cycles, indices in methods_by_band.items():
            probe_set = ProbeSet(self.stored, self.rows, partial(self.transform, cycles, level))
            pipelines = [self.pipelines[index] for index in indices]
            tables += [
                s.fused for s in score_probes(pipelines, [probe_set], [False] * len(indices))
            ]
        scores = torch.cat(tables)
        keys = [(index, cycles) for cycles, indices in methods_by_band.items() for index in indices]
        if len(invalid := scores.isnan().flatten(1).any(1).nonzero()):
            name = self.pipelines[keys[int(invalid[0])][0]].matcher.settings.method_name
            raise InputError(f"the method {name} gives NaN scores at a noise RMS of {level:g}")
        mated, non_mated = (scores.flatten(1)[:, indices] for indices in self.trial_indices)
        groups = torch.zeros_like(self.trial_indices[0]), torch.zeros_like(self.trial_indices[1])
        eers = measures.resampled_eer(mated, non_mated, *groups, scores.new_ones(1, 1))
        # As in `measures.rank1`, a tie for the highest score counts as a random choice.
        hits = (mated == scores.amax(2)).double() / (scores == mated[..., None]).sum(2)
        subject_hits = self.draws.new_zeros(len(hits), len(self.draws))
        subject_hits.index_add_(1, self.subject_indices, hits.cpu())
        probe_counts = self.subject_indices.bincount().double()
        accuracies = (subject_hits @ self.draws) / (probe_counts @ self.draws)
        for key, rank1, eer in zip(keys, accuracies[:, 0].tolist(), eers.tolist(), strict=True):
            self.results.append((*key, level, rank1, *eer))
        return accuracies

    def measure_curves(self, bands: Sequence[float]) -> list[TuningCurve]:
        """Raise the level in each band, until each method's threshold is known."""
        method_count, levels = len(self.pipelines), self.config.noise.levels
        clean = self.measure_level(0.0, {math.nan: [*range(method_count)]})
        # (bands, methods, 1 + resamples, levels). A skipped level counts as chance.
        accuracies = clean.new_full((len(bands), *clean.shape, len(levels)), self.chance)
        is_usable = ~_is_near_chance(clean, self.chance)
        is_active, sensitivities = is_usable.repeat(len(bands), 1), accuracies[..., 0]
        band_bytes = 16 * method_count * sum(map(len, self.trial_indices))
        chunks = list(split_chunks(len(bands), band_bytes, self.rows.device, SCORE_BYTES))
        for index, level in enumerate(track_progress(levels, "Noise levels")):
            for chunk in chunks:
                methods_by_band = {
                    cycles: mask.nonzero()[:, 0].tolist()
                    for cycles, mask in zip(bands[chunk], is_active[chunk], strict=True)
                    if mask.any()
                }
                if methods_by_band:
                    measured = self.measure_level(level, methods_by_band)
                    accuracies[chunk, ..., index][is_active[chunk]] = measured
            sensitivities = compute_sensitivities(
                accuracies[..., : index + 1], clean[..., None], self.chance, levels[: index + 1]
            )
            is_reached = (sensitivities > 0).double()
            is_active &= (is_reached[..., 0] == 0) | (is_reached.mean(2) < MIN_REACHED_FRACTION)
        sensitivities[:, ~is_usable] = torch.nan
        return [
            TuningCurve(clean[index], self.chance, sensitivities[:, index].T)
            for index in range(method_count)
        ]


@torch.no_grad()
def study_frequency_tuning(
    faces: Faces, config: FrequencyTuningConfig, device: torch.device
) -> StudyResult:
    """Fit each method once on the clean gallery, and mask its probes."""
    if faces.preparation.equalize:
        raise InputError(
            "study=frequency_tuning adds its noise before equalisation, and needs faces from "
            "load_faces(..., equalize=False)"
        )
    (fold,) = protocols.make_folds(faces, config.split, config.seed, config.tests, False)
    methods = resolve_methods(config)
    groups = group_methods(faces, config, methods, fold.gallery)
    bands = select_bands(config, min(get_face_width(group.faces.preparation) for group in groups))
    names = faces.table["subject"].iloc[fold.gallery].tolist()
    labels = SubjectLabels.from_names(names, fold.subjects)
    curves, results = {}, defaultdict(list)
    for group in groups:
        method_faces = equalize_faces(group.faces) if group.equalizes else group.faces
        stored = group.faces.stored.to(device)
        pipelines = build_pipelines(group.methods, get_component_counts(config), group.custom)
        gallery = method_faces.stored.select(fold.gallery)
        fit_pipelines([pipeline.to(device) for pipeline in pipelines], gallery, labels)
        for test_name, rows in fold.tests.items():
            test = _MaskingTest(pipelines, method_faces, stored, rows, fold.subjects, config)
            for method, curve in zip(group.methods, test.measure_curves(bands), strict=True):
                curves[method.method, test_name] = curve
            for index, *values in test.results:
                results[group.methods[index].method, test_name].append(values)
    keys = product((method.method for method in methods), fold.tests)
    result = _build_result({key: (curves[key], results[key]) for key in keys}, bands, config)
    if faces.preparation.landmarks == "none":
        result.conclusions.append(
            "The faces have no landmarks, so a face (two eye distances) is assumed to span "
            f"{get_face_width(faces.preparation) / faces.preparation.size:.1%} of the image's "
            "width. Nominal positions in data.landmarks replace this assumption."
        )
    result.folds = [fold]
    return result


def _build_result(
    measurements: dict[tuple[str, str], tuple[TuningCurve, list[Any]]],
    bands: Sequence[float],
    config: FrequencyTuningConfig,
) -> StudyResult:
    results, descriptions, sensitivity_tables = [], [], []
    for (method, test), (curve, rows) in measurements.items():
        # The clean row comes first, and has no frequency.
        results += [(method, test, *row) for row in (rows[0], *sorted(rows[1:]))]
        key, description = {"method": method, "test": test}, describe_curve(curve, bands, config)
        descriptions.append(key | description | {"rank1": float(curve.clean[0])})
        low, high = measures.percentile_interval(curve.sensitivities[1:].T)
        columns = {
            "cycles_per_face": np.array(bands, float),
            "sensitivity": curve.sensitivities[0].numpy(),
            "low": low.numpy(),
            "high": high.numpy(),
            "fitted": description.get("fitted", math.nan),
        }
        sensitivity_tables.append(pd.DataFrame(key | columns))
    result_columns = ["method", "test", "cycles_per_face", "noise_rms", "rank1", "eer"]
    tables = {
        "results": pd.DataFrame(results, columns=result_columns),
        "tuning": pd.DataFrame(descriptions, columns=TUNING_COLUMNS),
        "fits": pd.DataFrame(descriptions, columns=FIT_COLUMNS),
        "sensitivity": pd.concat(sensitivity_tables, ignore_index=True),
    }
    conclusions = [
        "{method} on {test} has no centre: {reason}.".format_map(description)
        for description in descriptions
        if "reason" in description
    ]
    conclusions.append(
        "Centres are in cycles per face, and bandwidths in octaves. Humans use a band about 2 "
        "octaves wide, centred at 10 to 15 cycles per face (as reviewed by Keil et al.). The noise "
        "bands here have equal RMS, not equal spectral density, so the comparison is approximate."
    )
    return StudyResult(tables, conclusions=conclusions)


def reject_comparison(runs: object, comparison: object) -> None:
    raise InputError(
        "compare does not take runs of study=frequency_tuning; list the methods in one run, or "
        "sweep the keys that differ"
    )
