"""The studies. Each takes prepared faces and a config, and returns a `StudyResult`.

To add one, write its module and its config class, and add an entry to `STUDIES` here and to
`STUDY_REPORTS` in `torchface.report.writer`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchface.config import (
    Config,
    FrequencyTuningConfig,
    ImageSizeConfig,
    Preparation,
    VerificationConfig,
    resolve_methods,
)
from torchface.config.schema import get_method_preparation
from torchface.data import protocols
from torchface.data.copies import THUMBNAIL_SIDE
from torchface.data.manifest import Manifest
from torchface.errors import InputError
from torchface.studies import comparison, frequency_tuning, sweeps
from torchface.studies.comparison import Comparison, SavedRun
from torchface.studies.image_size import get_canvas_preparation, study_image_size
from torchface.studies.results import StudyResult
from torchface.studies.sweeps import ExperimentResult
from torchface.studies.verification import study_verification

__all__ = ["STUDIES", "StudyResult", "compare_runs", "study_image_size", "study_verification"]


class Study(NamedTuple):
    """Everything that the experiment runner needs to know about one value of the key `study`."""

    config_class: type[Config]
    get_preparation: Callable[[Any], Preparation]
    # The manifest rows that are fitted. Loading decides the framing from these, never from probes.
    find_gallery_rows: Callable[[Any, Manifest], np.ndarray | None]
    run: Callable[..., StudyResult]  # (faces, config, device, context, model, projection cache)
    select_points: Callable[[ExperimentResult], str]  # of a sweep; returns a note on selection bias
    compare: Callable[[Sequence[SavedRun], Comparison], None]
    get_views: Callable[[Any], list[Preparation]] = lambda config: []  # see `Faces.views`


def _list_preparations(config: VerificationConfig, may_equalize: bool = True) -> list[Preparation]:
    """One for each size, frame and mode. It equalises if all of its methods do."""
    preparations: dict[object, Preparation] = {}
    for method in resolve_methods(config):
        if method.reads_faces:
            preparation = get_method_preparation(config, method)
            preparation.equalize &= may_equalize
            if preparation.sampling not in preparations or not preparation.equalize:
                preparations[preparation.sampling] = preparation
    # Methods from files need the images only to find duplicates and failures to acquire.
    thumbnails = Preparation(size=THUMBNAIL_SIDE, landmarks=config.data.landmarks)
    return list(preparations.values()) or [thumbnails]


def _find_gallery_rows(config: VerificationConfig, manifest: Manifest) -> np.ndarray | None:
    """Errors in `config.split` are added to `manifest.errors`, so that all are raised together."""
    if config.pairs:
        return protocols.find_unpaired_rows(manifest.table, config.pairs)
    if config.is_lfw or manifest.table.empty:
        return None
    manifest.errors += protocols.find_split_errors(manifest.table, config.split)
    return protocols.find_gallery_rows(manifest.table, config.split, config.seed)


STUDIES = {
    **dict.fromkeys(
        ("verification", "wavelets"),
        Study(
            config_class=VerificationConfig,
            get_preparation=lambda config: _list_preparations(config)[0],
            get_views=lambda config: _list_preparations(config)[1:],
            find_gallery_rows=_find_gallery_rows,
            run=study_verification,
            select_points=sweeps.select_lowest_eer,
            compare=comparison.compare_error_rates,
        ),
    ),
    "image_size": Study(
        config_class=ImageSizeConfig,
        get_preparation=get_canvas_preparation,
        find_gallery_rows=lambda config, manifest: None,
        run=lambda faces, config, device, context, model, cache: study_image_size(
            faces, config, device, context
        ),
        select_points=lambda experiment: sweeps.SEPARABILITY_BIAS_NOTE,
        compare=comparison.compare_separability,
    ),
    "frequency_tuning": Study(
        config_class=FrequencyTuningConfig,
        # The noise is added before equalisation.
        get_preparation=lambda config: _list_preparations(config, may_equalize=False)[0],
        get_views=lambda config: _list_preparations(config, may_equalize=False)[1:],
        find_gallery_rows=_find_gallery_rows,
        run=lambda faces, config, device, context, model, cache: (
            frequency_tuning.study_frequency_tuning(faces, config, device)
        ),
        select_points=lambda experiment: "Tuning curves have no order, so no point is the best.",
        compare=frequency_tuning.reject_comparison,
    ),
}


def compare_runs(runs: Sequence[SavedRun]) -> Comparison:
    """Compare finished runs, whose studies must measure the same quantity."""
    compare = STUDIES[runs[0].study].compare
    for run in runs:
        if STUDIES[run.study].compare is not compare:
            raise InputError(
                f"{runs[0].name} and {run.name} are not comparable: the studies {runs[0].study} "
                f"and {run.study} measure different quantities"
            )
    compare(runs, result := comparison.compare_inputs(runs))
    return result
