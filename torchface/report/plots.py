"""Build plots from tables: line styles, panels, image grids, and a metric against swept keys."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from torchface.config.sweeps import format_point, format_value
from torchface.report.drawing import Chart, Line, Panel
from torchface.report.output_directory import make_safe_names
from torchface.studies.sweeps import ExperimentResult

type Style = dict[str, Any]
type Scalar = tuple[str, str, int, float]  # chart, line, step and value, for TensorBoard

# Okabe and Ito's palette, which colour-blind readers can distinguish.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
# In greyscale, dashes and markers distinguish the lines. The three lengths are coprime.
DASHES = ("-", "--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)))
MARKERS = "os^Dvx+<>*ph"
MAX_LINES = 20  # more cannot be distinguished
MAX_INTERVAL_LINES = 5  # the intervals of more lines would hide them
MAX_SWEEP_LINES = 8  # beyond this, the other swept keys are averaged
MIN_LOG_RATIO = 20  # swept values that span this factor get a logarithmic axis
KEY_LABELS = {
    "methods": "method",
    "components": "requested PCA components",
    "size": "image size (pixels)",
    "light": "illumination normalisation",
    "seed": "random seed",
    "data.path": "data set",
    "data.max_light_angle": "largest illumination angle (degrees)",
    "split.gallery_size": "gallery images per subject",
    "split.people": "subjects",
    "bank.scales": "Gabor scales",
    "bank.orientations": "Gabor orientations",
    "bank.sigma": "Gabor envelope width σ (radians of the carrier)",
    "bank.max_frequency": "highest Gabor frequency (radians per pixel)",
    "bank.stride": "sampling stride (pixels)",
    "classifier.C": "SVM penalty C",
    "classifier.whiten": "whitening exponent",
    "classifier.class_weight": "SVM weight of the positive class",
    "people": "subjects",
    "images": "images per subject",
    "min_images": "minimum images per subject",
    "neighbours": "NDA neighbours",
    "shrinkage": "shrinkage of S_W",
    "smoothness": "Weber filter smoothness",
}


class Plot(NamedTuple):
    name: str  # of its files
    title: str
    caption: str
    chart: Chart
    data: pd.DataFrame  # saved as a CSV file


def make_style(index: int, **overrides: Any) -> Style:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": DASHES[index % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
        "markerfacecolor": "white" if index % 2 else COLOURS[index % len(COLOURS)],
        **overrides,
    }


def make_styles(names: Iterable[str], **overrides: Any) -> dict[str, Style]:
    """Give each name its own style and legend entry."""
    # Matplotlib omits a label that starts with an underscore from the legend.
    return {
        name: make_style(index, label=f" {name}" if name.startswith("_") else name, **overrides)
        for index, name in enumerate(dict.fromkeys(names))
    }


def make_line(x: Any, y: Any, style: Style, index: int = 0, interval: Any = None) -> Line:
    """Make a line with about ten markers, offset by `index`. `interval` has shape `(N, 2)`."""
    step = -(-len(x) // 10) if style.get("linestyle") != "none" else 1
    return Line(
        np.asarray(x),
        np.asarray(y),
        {"markevery": (index % step, step), **style},
        None if interval is None else np.asarray(interval).T,
    )


def make_panels(points: pd.DataFrame, styles: dict[str, Style], **options: Any) -> list[Panel]:
    """Group `points` by its columns `panel` and `line`, and plot `y` against `x`.

    The optional columns `low` and `high` are an interval, and `fold` splits a line into several
    curves. `options` are those of `Panel`.
    """
    keys = list(points.columns.intersection(["line", "fold"]))
    return [
        Panel(
            title,
            [
                make_line(
                    rows["x"],
                    rows["y"],
                    styles[rows["line"].iloc[0]],
                    index,
                    rows[["low", "high"]] if "low" in rows else None,
                )
                for index, (_, rows) in enumerate(panel_points.groupby(keys, sort=False))
            ],
            dict(options),
        )
        for title, panel_points in points.groupby("panel", sort=False)
    ]


def make_ticks(values: Iterable[float]) -> dict[float, str]:
    return {value: f"{value:g}" for value in values}


def tile_images(images: Tensor, column_count: int, signed: bool = False) -> np.ndarray:
    """Arrange `(N, H, W)` images in a grid, with each one scaled to [0, 1] separately."""
    tiles = images.numpy(force=True).astype(float)
    tiles = tiles if signed else tiles - tiles.min((1, 2), keepdims=True)
    tiles = tiles / np.maximum(abs(tiles).max((1, 2), keepdims=True), 1e-30)
    gap = max(1, tiles.shape[1] // 30)
    padding = (0, -len(tiles) % column_count), (0, gap), (0, gap)
    tiles = np.pad((tiles + 1) / 2 if signed else tiles, padding, constant_values=1)
    grid = tiles.reshape(-1, column_count, *tiles.shape[1:]).swapaxes(1, 2)
    return grid.reshape(grid.shape[0] * grid.shape[1], -1)[:-gap, :-gap]


def make_image_chart(images_by_title: dict[str, np.ndarray]) -> Chart:
    panels = [Panel(title, image=image) for title, image in images_by_title.items()]
    return Chart(panels, type="images")


def label_points(experiment: ExperimentResult) -> dict[int, str]:
    return {point.number: format_point(point.values) for point in experiment.points}


def plot_against_keys(
    experiment: ExperimentResult,
    table: pd.DataFrame,
    points: pd.DataFrame,
    title: str,
    caption: str,
    y_label: str,
) -> Iterator[Plot]:
    """Plot a metric against each swept key.

    `points` has the index of `table`, and the columns of `make_panels` other than `x`.
    """
    names = make_safe_names(f"sweep_{key}" for key in experiment.key_columns).values()
    for name, (key, column) in zip(names, experiment.key_columns.items(), strict=True):
        lines, averaged_columns = _assign_lines(experiment, table, points["line"], column)
        values = table[column].unique().tolist()
        is_numeric = all(type(value) in (int, float) for value in values)
        styles = make_styles(lines) if is_numeric else make_styles(lines, linestyle="none")
        x = table[column]
        if not is_numeric:  # the lines are side by side at each category
            x = x.map(values.index) + 0.5 * ((lines.map([*styles].index) + 0.5) / len(styles) - 0.5)
        rows, note = points.assign(line=lines, x=x), ""
        if averaged_columns:
            rows = rows.assign(low=rows["y"], high=rows["y"])
            note = f" Points are means over {', '.join(averaged_columns)}, with their range."
        elif "low" in rows and len(styles) <= MAX_INTERVAL_LINES:
            note = " With 95% intervals from resampling subjects."
        functions = {"y": "mean", "low": "min", "high": "max"} if note else {"y": "mean"}
        rows = rows.groupby(["panel", "line", "x"], sort=False, as_index=False).agg(functions)
        rows = rows.sort_values("x", kind="stable")
        chart = Chart([], KEY_LABELS.get(key, key.split(".")[-1].replace("_", " ")), y_label)
        options: dict[str, Any] = {"ylim": (0, None)} if "low" in points else {}
        has_one_panel = rows["panel"].nunique() == 1
        if is_numeric:
            chart.x_ticks = make_ticks(
                sorted(values)[:: -(-len(values) // (8 if has_one_panel else 3))]
            )
            options["xscale"] = (
                "log" if 0 < MIN_LOG_RATIO * min(values) <= max(values) else "linear"
            )
        else:  # names need the whole width
            chart.x_categories, chart.column_count = _format_categories(values), 1
            chart.panel_height = 0 if has_one_panel else 1.1
            options["xlim"] = -0.5, len(values) - 0.5
        chart.panels = make_panels(rows, styles, **options)
        yield Plot(name, f"{title} against {key}", caption + note, chart, table)


def _assign_lines(
    experiment: ExperimentResult, table: pd.DataFrame, lines: pd.Series, column: str
) -> tuple[pd.Series, list[str]]:
    """Return each row's line in the plot against `column`, and the columns that it averages."""
    # Methods or filters that are swept one at a time are on the axis, and not in the legend.
    if column in ("methods", "filters") and lines.groupby(table["point"]).nunique().max() == 1:
        lines = pd.Series("", table.index)
    groups = table.groupby([lines, table[column]], sort=False)
    other_columns = [
        other
        for other in experiment.key_columns.values()
        if other != column and groups[other].nunique().max() > 1
    ]
    if not other_columns:
        return lines, []
    settings = table[other_columns].rename(columns=lambda name: name.removeprefix("sweep."))
    labels = pd.Series(map(format_point, settings.to_dict("records")), table.index)
    if lines.nunique() > 1:
        labels = lines + ", " + labels
    return (labels, []) if labels.nunique() <= MAX_SWEEP_LINES else (lines, other_columns)


def _format_categories(values: list[Any]) -> list[str]:
    """Paths are shown relative to their common directory."""
    names = list(map(format_value, values))
    if not all(map(os.path.isabs, names)):
        return names
    common_directory = os.path.commonpath([Path(name).parent for name in names])
    return [os.path.relpath(name, common_directory) for name in names]
