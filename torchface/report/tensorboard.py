"""Write TensorBoard logs. The step of each curve is its x value, not a training step."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torchface.config import Config, dump_config, flatten_settings, serialize_config
from torchface.config.sweeps import format_cell, format_value
from torchface.data.names import escape_undecodable
from torchface.report.drawing import RenderedChart
from torchface.report.output_directory import format_point_directory, make_safe_names
from torchface.report.plots import Plot, Scalar
from torchface.studies.results import Tables, Trials
from torchface.studies.sweeps import ExperimentResult


def write_tensorboard(
    directory: Path,
    experiment: ExperimentResult,
    list_scalars: Callable[[Tables], Iterable[Scalar]],
    get_final_metrics: Callable[[Tables], dict[str, float]],
) -> None:
    """Log each point as a TensorBoard run, which is one row of the HParams table."""
    tags = {
        column: make_safe_names(
            name for table in experiment.tables.values() for name in table.get(column, ())
        )
        for column in ("method", "test")
    }
    # A column of the HParams table has one type.
    text_keys = {
        key
        for point in experiment.points
        for key, value in point.values.items()
        if isinstance(format_cell(value), str)
    }
    for point, result in zip(experiment.points, experiment.point_results, strict=True):
        tables = {
            name: table.assign(**{key: table[key].map(tags[key]) for key in tags if key in table})
            for name, table in (result.tables | result.curves).items()
        }
        swept_values = {
            key: format_value(value) if key in text_keys else format_cell(value)
            for key, value in point.values.items()
        }
        path = directory / format_point_directory(point.number) if point.values else directory
        with SummaryWriter(str(path), max_queue=10_000) as writer:
            _log_curves(writer, list_scalars(tables))
            for (method, test), folds in result.trials.items():
                _log_scores(writer, f"scores/{tags['test'][test]}/{tags['method'][method]}", folds)
            log_config(writer, point.config, get_final_metrics(tables), swept_values)


def write_figures(directory: Path, figures: Iterable[tuple[Plot, RenderedChart]]) -> None:
    """Log PNG files as they are: `add_image` would take pixels, and compress them again."""
    with SummaryWriter(str(directory)) as writer:
        for plot, chart in figures:
            width, height = Image.open(BytesIO(chart.png)).size
            image = Summary.Image(height=height, width=width, encoded_image_string=chart.png)
            _log_summary(writer, Summary(value=[{"tag": f"figures/{plot.name}", "image": image}]))


def log_config(
    writer: SummaryWriter,
    config: Config,
    metrics: dict[str, float],
    swept_values: dict[str, Any] | None = None,
) -> None:
    """Log `config` as text, and as the hyperparameters that gave `metrics`."""
    writer.add_text("config", textwrap.indent(dump_config(config), "    "))  # a code block
    settings = {
        key: ",".join(map(format_value, value)) if isinstance(value, list) else value
        for key, value in flatten_settings(serialize_config(config))
        if value not in (None, [])
    }
    hyperparameters = {
        escape_undecodable(key): escape_undecodable(value) if isinstance(value, str) else value
        for key, value in (settings | (swept_values or {})).items()
    }
    # The first summary declares the table's columns, and TensorBoard would use one run's
    # declaration for the whole log directory. Without any, it takes the columns of all runs.
    for summary in hparams(hyperparameters, metrics)[1:]:
        _log_summary(writer, summary)
    for name, value in metrics.items():
        writer.add_scalar(name, value)


def _log_summary(writer: SummaryWriter, summary: Any) -> None:
    assert writer.file_writer is not None
    writer.file_writer.add_summary(summary)


def _log_curves(writer: SummaryWriter, scalars: Iterable[Scalar]) -> None:
    layout: dict[str, dict[str, Any]] = defaultdict(dict)
    for chart, line, step, value in scalars:
        if math.isfinite(value):
            writer.add_scalar(f"{chart}/{line}", value, step)
            category, title = chart.split("/", 1)
            layout[category][title] = ["Multiline", [f"^{re.escape(chart)}/"]]
    writer.add_custom_scalars(layout)


def _log_scores(writer: SummaryWriter, tag: str, folds: list[Trials]) -> None:
    by_class = zip(*map(Trials.split_scores, folds), strict=True)
    for name, scores in zip(("mated", "non_mated"), map(torch.cat, by_class), strict=True):
        if len(scores):
            sample = scores[:: 1 + len(scores) // 2**20].numpy()  # the estimator copies its input
            bin_count = len(np.histogram_bin_edges(sample, "auto")) - 1
            writer.add_histogram(f"{tag}/{name}", scores, bins=bin_count)
