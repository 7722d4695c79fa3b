"""Run the points of a config, and write their report. A run without `sweep` is one point."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from torchface.backend.distributed import SINGLE_PROCESS, DistributedContext, init_distributed
from torchface.config import Config, flatten_settings
from torchface.config.sweeps import (
    LOADING_KEYS,
    Point,
    expand_sweep,
    format_point,
    serialize_settings,
    sort_points,
)
from torchface.data import Faces
from torchface.data.names import resolve_unicode_path
from torchface.errors import InputError
from torchface.experiment.checkpoints import CheckpointStore, hash_settings
from torchface.experiment.loading import load_config_faces, load_config_model
from torchface.pipeline import ProjectionCache
from torchface.progress import track_progress
from torchface.report import record
from torchface.report.drawing import ChartRenderer
from torchface.report.output_directory import (
    CHECKPOINT_DIRECTORY,
    lock_output_directory,
    write_json,
)
from torchface.report.writer import collect_errors, write_report
from torchface.studies import STUDIES, StudyResult
from torchface.studies.rates import build_curve_tables
from torchface.studies.sweeps import ExperimentResult
from torchface.verifier import Verifier
from torchface.verifier.inputs import adapt_preparation, check_preparation


class FinishedPoint(NamedTuple):
    result: StudyResult
    checkpoint: Path | None = None
    is_resumed: bool = False


@contextmanager
def measure_time(timings: dict[str, float], phase: str) -> Iterator[None]:
    """Add the block's duration in seconds to `timings[phase]`."""
    start = time.perf_counter()
    yield
    timings[phase] = round(timings.get(phase, 0) + time.perf_counter() - start, 4)


def run_experiment(
    config: Config,
    default_name: str = "",
    on_message: Callable[[str], None] = lambda message: None,
    on_result: Callable[[ExperimentResult], None] = lambda experiment: None,
    faces: Faces | None = None,
    open_device: Callable[
        [str], AbstractContextManager[tuple[DistributedContext, torch.device]]
    ] = init_distributed,
) -> ExperimentResult | None:
    """Run the config's study at each point. Under `torchrun`, only rank 0 gets the result.

    Args:
        config: The settings. Files are written to `config.output`.
        default_name: Without `config.output`, files are written to `runs/<default_name>-<time>`.
            Without either, no file is written.
        on_message: Receives the instructions for resuming a sweep, when it starts.
        on_result: Receives the result as soon as it is computed, before any file is written.
        faces: Used in place of the images of `config.data`.
        open_device: Gives the process's rank and device, for `config.device`.
    """
    points = expand_sweep(config) if config.sweep else [Point(0, {}, config)]
    _check_swept_files(points)
    with open_device(config.device) as (context, device), ExitStack() as stack:
        output = store = None
        if context.rank == 0 and (config.output or default_name):
            output = stack.enter_context(
                lock_output_directory(config.output, default_name, is_sweep=bool(config.sweep))
            )
            renderer = stack.enter_context(closing(ChartRenderer(torch.get_num_threads())))
        if output and config.sweep:
            store = stack.enter_context(_open_store(output.path.absolute(), points, on_message))
        # The ranks shard a sweep's points, and otherwise the channels or sizes of the one point.
        runner = PointRunner(
            device, SINGLE_PROCESS if config.sweep else context, bool(config.sweep), faces
        )
        finished = _run_points(points, runner, store, context if config.sweep else SINGLE_PROCESS)
        if context.rank:
            return None

        with measure_time(runner.timings, "report"):
            experiment = _join_points(config, points, finished, runner.timings)
            # An unwritable stdout must not lose the files.
            with collect_errors(experiment.write_errors, "the printed results"):
                on_result(experiment)
            if output is None:
                return experiment
            experiment.output_directory = output.path
            checkpoints = [point.checkpoint for point in finished if point.checkpoint]
            write_report(output.staging_path, experiment, runner.faces, renderer, checkpoints)
        with collect_errors(experiment.write_errors, "timings.json"):
            write_json(output.staging_path / "timings.json", runner.timings)
    return experiment


class PointRunner:
    """Runs points in turn. Consecutive points share their faces and projections if they can."""

    faces: Faces  # of the latest point

    def __init__(
        self,
        device: torch.device,
        context: DistributedContext = SINGLE_PROCESS,
        caches_projections: bool = False,
        loaded_faces: Faces | None = None,
    ) -> None:
        self.loaded_faces = loaded_faces
        self.device, self.context, self.caches_projections = device, context, caches_projections
        self.timings = {"load": 0.0, "compute": 0.0}
        self._faces_key: object = None

    def run_point(self, config: Config, store: CheckpointStore | None = None) -> FinishedPoint:
        study = STUDIES[config.study]
        preparations = study.get_preparation(config), *study.get_views(config)
        faces_key = serialize_settings(config, LOADING_KEYS), preparations
        if faces_key != self._faces_key:
            self._cache = ProjectionCache() if self.caches_projections else None
        with measure_time(self.timings, "load"):
            model = load_config_model(config, self.device)
            if faces_key != self._faces_key:
                vars(self).pop("faces", None)  # so that memory never holds two data sets
                if self.loaded_faces is None:
                    self.faces = load_config_faces(config, self.device, model)
                else:
                    _check_loaded_faces(self.loaded_faces, config, model)
                    self.faces = self.loaded_faces
                self._faces_key = faces_key
        faces, metadata = self.faces, record.describe_run(config, self.faces, self.device)
        path = store.get_path(config, faces, metadata) if store else None
        if store and path and (result := store.load_result(path)):
            return FinishedPoint(result, path, is_resumed=True)

        with measure_time(self.timings, "compute"):
            result = study.run(faces, config, self.device, self.context, model, self._cache)
        with measure_time(self.timings, "report"):
            result.metadata, result.curves = metadata, build_curve_tables(result.trials)
            result.image_tables = record.build_image_tables(faces, result.folds, result.draws)
            result.notes = record.describe_data(config, faces, result.folds)
            if unused_count := len(faces) - result.image_tables["split"]["path"].nunique():
                result.notes.append(
                    f"{unused_count} image(s) are not used in this run. split.csv lists the rest."
                )
            if store and path:
                store.save_result(path, result, faces, config)
        return FinishedPoint(result, path)


def _check_loaded_faces(faces: Faces, config: Config, model: Verifier | None) -> None:
    """Refuse a caller's faces if the study or the model would have prepared them otherwise."""
    actual = faces.preparation
    if config.study == "image_size":
        raise InputError("study=image_size aligns images to its own canvas: set data.path")
    if model is None:
        expected = STUDIES[config.study].get_preparation(config)
    else:
        check_preparation(faces, expected := adapt_preparation(model.description.preparation, True))
        if actual.size != expected.size:
            raise InputError(f"the model has size={expected.size}, and these faces {actual.size}")
    if actual.equalize and not expected.equalize:
        raise InputError("this config takes faces from load_faces(..., equalize=False)")


def _run_points(
    points: list[Point],
    runner: PointRunner,
    store: CheckpointStore | None,
    context: DistributedContext,
) -> list[FinishedPoint]:
    """Run this rank's shard of the points, and gather all. Only rank 0 passes its `store`."""
    store, saved = context.gather_objects((store, store and store.list_settings_hashes()))[0]
    if store and not all(context.gather_objects(store.directory.is_dir())):
        raise InputError(f"output: every machine of a sweep must see {store.directory.parent}")
    # Points that differ only in keys that have no effect there are computed once.
    hashes = [hash_settings(point.config) for point in points]
    distinct = {hashes[point.number]: point for point in reversed(points)}
    grid = {key: [point.values[key] for point in points] for key in points[0].values}
    ordered = sort_points(distinct.values(), grid)
    # A shard is contiguous, since neighbours share work. Saved points are sharded separately.
    shard = []
    for is_saved in (True, False):
        group = [point for point in ordered if (hashes[point.number] in (saved or ())) == is_saved]
        shard += [group[index] for index in context.get_shard(len(group))]

    finished = {}
    for point in track_progress(shard, "Points") if grid else shard:
        try:
            finished[hashes[point.number]] = latest = runner.run_point(point.config, store)
        except InputError as error:
            if not grid:
                raise
            raise InputError(
                f"at the sweep's point {format_point(point.values)}: {error}"
            ) from None
        if grid:  # the scores of all points would not fit in memory
            latest.result.trials = {}
    for other_rank in context.gather_objects(finished):
        finished |= other_rank
    return [finished[key] for key in hashes]


def _join_points(
    config: Config, points: list[Point], finished: list[FinishedPoint], timings: dict[str, float]
) -> ExperimentResult:
    results = [point.result for point in finished]
    notes = list(dict.fromkeys(note for result in results for note in result.notes))
    if resumed_count := sum(point.is_resumed for point in finished):
        notes.append(f"Resumed: {resumed_count} of the {len(points)} points were finished before.")
    experiment = ExperimentResult(config, points, results, notes=notes, timings=timings)
    if config.sweep:
        experiment.conclusions = [STUDIES[config.study].select_points(experiment)]
    else:
        experiment.conclusions, experiment.findings = results[0].conclusions, results[0].findings
    return experiment


def _check_swept_files(points: list[Point]) -> None:
    """Report a missing file at once, and not after hours of other points."""
    for point in points:
        for key, value in flatten_settings(point.config.model_dump(exclude={"output"})):
            is_swept_path = key in point.values and isinstance(value, Path)
            if is_swept_path and not resolve_unicode_path(value).exists():
                raise InputError(f"sweep: {key}: no such file or directory: {value}")


@contextmanager
def _open_store(
    output_path: Path, points: list[Point], on_message: Callable[[str], None]
) -> Iterator[CheckpointStore]:
    """Open a sweep's checkpoints, and add the instructions for resuming to any exception."""
    store = CheckpointStore(output_path / CHECKPOINT_DIRECTORY)
    hashes = [hash_settings(point.config) for point in points]
    if (saved := store.list_settings_hashes()) and saved.isdisjoint(hashes):
        raise InputError(
            f"output: {output_path} holds a stopped sweep of other settings; choose another "
            "directory, or remove it"
        )
    store.directory.mkdir(exist_ok=True)
    instruction = f"run the same command with {shlex.quote(f'output={output_path}')}"
    # This is also given at the start, since SIGKILL leaves no time for it.
    on_message(f"A sweep of {len(points)} point(s). To resume it after a stop, {instruction}")
    try:
        yield store
    except BaseException as error:
        if (saved := store.list_settings_hashes()) or isinstance(error, KeyboardInterrupt):
            count = sum(key in saved for key in hashes)
            error.add_note(f"{count} of {len(points)} points are kept. To resume, {instruction}")
        with suppress(OSError):  # it is not empty
            store.directory.rmdir()
        raise
