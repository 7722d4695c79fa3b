"""The report of the image-size study: figures 2 to 7 of Keil et al., with their controls."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchface.data import Faces
from torchface.image import resize
from torchface.report.drawing import Chart, Panel
from torchface.report.plots import (
    MAX_LINES,
    Plot,
    Scalar,
    Style,
    label_points,
    make_image_chart,
    make_panels,
    make_style,
    make_styles,
    make_ticks,
    plot_against_keys,
    tile_images,
)
from torchface.studies.image_size import CANVAS_SIZE, CanvasImages, compute_nyquist_frequency
from torchface.studies.peaks import FILTER_NAMES
from torchface.studies.results import StudyResult, Tables
from torchface.studies.sweeps import ExperimentResult

# Each measure's axis label, title and caption.
MEASURES = {
    "held-out": (
        "held-out Fisher ratio",
        "Fisher's ratio on held-out images",
        "Overfitting cannot raise it.",
    ),
    "accuracy": (
        "accuracy (fraction)",
        "Cross-validated accuracy",
        "Nearest class mean, with two folds.",
    ),
    "fld": ("FLD criterion", "Fisher's criterion", "As Keil et al.'s figure 5."),
    "nda": ("NDA criterion", "Non-parametric criterion", "As Keil et al.'s figure 6."),
    "mi": (
        "mutual information",
        "Quadratic mutual information",
        "As Keil et al.'s figure 7, with σ scaled to the data at each size.",
    ),
}
CONTROL_LABELS = {"value": "true labels", "shuffled": "shuffled labels", "half": "half the images"}
CONTROL_TAGS = {"value": "true_labels", "shuffled": "shuffled", "half": "half_the_images"}
SIZE_TICKS = (2, 4, 8, 12, 16, 22, 32, 48, 64, 100, 160, 256, 512)


def select_terminal_tables(experiment: ExperimentResult) -> Tables:
    """Return the tables to print, by title. A single run prints its conclusions instead."""
    titles = {"peaks": "The paper's peaks:", "best": "Held-out peaks:"}
    return {
        title: experiment.tables[name]
        for name, title in titles.items()
        if experiment.config.sweep and name in experiment.tables
    }


def list_scalars(tables: Tables) -> Iterator[Scalar]:
    for row in tables["results"].to_dict("records"):
        for column, tag in CONTROL_TAGS.items():
            yield f"{row['measure']}_by_side/{row['filter']}", tag, row["size"], row[column]
    for row in tables.get("bands", pd.DataFrame()).to_dict("records"):
        # TensorBoard's steps are integers.
        chart = f"{row['measure']}_by_tenths_of_cycles_per_face/{row['octaves']:g}_octaves"
        for column in ("value", "shuffled"):
            yield chart, CONTROL_TAGS[column], round(10 * row["cycles_per_face"]), row[column]


def get_final_metrics(tables: Tables) -> dict[str, float]:
    maxima = tables["results"].groupby(["measure", "filter"])["value"].max()
    return {
        f"highest/{measure}/{filter_name}": value
        for (measure, filter_name), value in maxima.items()
        if measure in MEASURES
    }


def plot_result(result: StudyResult, faces: Faces, config: Any, show_faces: bool) -> Iterator[Plot]:
    table, styles = result.tables["results"], make_styles(CONTROL_LABELS.values())
    for measure, rows in _split_measures(table):
        plot = _plot_measure(measure, rows, _melt_controls(rows), styles)
        if measure in ("fld", "nda"):
            rank_sizes = result.tables["peaks"].groupby("filter")["full_rank_size"].first()
            for panel, size in zip(plot.chart.panels, rank_sizes, strict=True):
                panel.x_markers = {"full within-class rank": size} if pd.notna(size) else {}
                if (rows["shuffled"] > 0).all() and config.criterion != "J2":
                    panel.options["yscale"] = "log"
        yield plot
    if len(rows := table[table["measure"].str.startswith("mi-")]):
        yield _plot_sigmas(rows)
    if "bands" in result.tables:
        yield _plot_bands(result.tables["bands"])
    if show_faces:
        yield from _plot_faces(faces, config, result.draws[0])


def plot_sweep(experiment: ExperimentResult) -> Iterator[Plot]:
    results = experiment.tables["results"]
    rows = results[results["measure"].isin(list(MEASURES))].dropna(subset="value")
    maxima = rows.loc[rows.groupby(["point", "filter", "measure"])["value"].idxmax()]
    points = pd.DataFrame(
        {
            "panel": maxima["measure"].map(lambda measure: MEASURES[measure][0]),
            "line": maxima["filter"].map(FILTER_NAMES),
            "y": maxima["value"],
        }
    )
    caption = "Each measure's maximum over the image sizes."
    yield from plot_against_keys(
        experiment, maxima, points, "Separability", caption, "maximum over sizes"
    )
    if len(experiment.points) <= MAX_LINES:
        lines = results["point"].map(label_points(experiment))
        yield from plot_overlays({"results": results.assign(line=lines)})


def plot_overlays(tables: Tables) -> Iterator[Plot]:
    """Plot each measure on the true labels, with a curve for each value of the column `line`."""
    styles = make_styles(tables["results"]["line"])
    for measure, rows in _split_measures(tables["results"]):
        yield _plot_measure(measure, rows, rows.assign(y=rows["value"]), styles)


def _split_measures(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    groups = dict(list(table.groupby("measure")))
    return ((measure, groups[measure]) for measure in MEASURES if measure in groups)


def _melt_controls(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each value and each control, with the columns `line` and `y`."""
    table = table.rename(columns=CONTROL_LABELS)
    labels = [label for label in CONTROL_LABELS.values() if label in table]
    return table.melt(table.columns.drop(labels), labels, "line", "y").dropna(subset="y")


def _make_size_chart(points: pd.DataFrame, styles: dict[str, Style], y_label: str) -> Chart:
    """Plot `y` against `size`, with a panel for each filter."""
    points = points.sort_values("filter", kind="stable")
    points = points.assign(panel=points["filter"].map(FILTER_NAMES), x=points["size"])
    sizes = points["size"]
    ticks = [size for size in SIZE_TICKS if sizes.min() <= size <= sizes.max()] or [sizes.min()]
    return Chart(
        make_panels(points, styles, xscale="log"),
        "image size (pixels)",
        y_label,
        x_ticks=make_ticks(ticks),
        top_label="Nyquist frequency (cycles per face)",
        top_ticks={size: f"{compute_nyquist_frequency(size):.1f}" for size in ticks},
        column_count=1,
        panel_height=1.4,
    )


def _plot_measure(
    measure: str, data: pd.DataFrame, points: pd.DataFrame, styles: dict[str, Style]
) -> Plot:
    y_label, title, caption = MEASURES[measure]
    chart = _make_size_chart(points, styles, y_label)
    return Plot(measure.replace("-", "_"), title, caption, chart, data)


def _plot_sigmas(table: pd.DataFrame) -> Plot:
    styles = {}
    for index, measure in enumerate(sorted(set(table["measure"]))):
        _, rule, value = measure.split("-", 2)
        label = f"σ of size {value}" if rule == "fixed" else f"{value} × each size's σ"
        styles[f"{measure} true labels"] = make_style(index, label=label)
        styles[f"{measure} shuffled labels"] = make_style(index, linewidth=0.4, markersize=2)
    points = _melt_controls(table.drop(columns="half"))
    points["line"] = points["measure"] + " " + points["line"]
    return Plot(
        "mi_by_sigma",
        "Mutual information at other σ",
        "With one size's σ used at every size, or a multiple of each size's own σ. Thin lines are "
        "shuffled labels.",
        _make_size_chart(points, styles, "mutual information"),
        table,
    )


def _plot_bands(table: pd.DataFrame) -> Plot:
    points = _melt_controls(table).sort_values(["measure", "octaves"], kind="stable")
    styles, panels = make_styles(CONTROL_LABELS.values()), list[Panel]()
    for measure, rows in points.groupby("measure"):
        rows = rows.assign(
            panel=rows["octaves"].map("{:g}-octave bands".format), x=rows["cycles_per_face"]
        )
        panels += (row_panels := make_panels(rows, styles, xscale="log"))
        row_panels[0].options["ylabel"] = MEASURES[measure][0]
    chart = Chart(
        panels,
        "centre (cycles per face)",
        x_ticks=make_ticks(table["cycles_per_face"].unique()[::2]),
        column_count=table["octaves"].nunique(),
    )
    return Plot("bands", "Frequency bands", "One band at a time, at one image size.", chart, table)


def _plot_faces(faces: Faces, config: Any, rows: np.ndarray) -> Iterator[Plot]:
    rows = rows[np.unique(faces.table["subject"].to_numpy()[rows], return_index=True)[1]][:8]
    canvas = CanvasImages(faces, rows, config, torch.device("cpu"))
    small = resize(canvas.images, 22).repeat_interleave(6, 2).repeat_interleave(6, 3)
    for name, title, figure_number, (images,) in (
        ("windowed", "Aligned and windowed", 2, canvas.resize_images([CANVAS_SIZE], "none")),
        ("weber", "Weber-filtered", 3, canvas.resize_images([100], "weber")),
        ("small", "At 22×22 pixels, without the window", 4, [small]),
    ):
        grid = tile_images(images[:, 0], min(4, len(rows)), signed=name == "weber")
        yield Plot(
            name,
            title,
            f"As Keil et al.'s figure {figure_number}.",
            make_image_chart({"": grid}),
            faces.table[["path", "subject"]].iloc[rows],
        )
