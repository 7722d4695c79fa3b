"""The report of the frequency-tuning study: sensitivity curves, accuracies and sample stimuli."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchface.data import Faces
from torchface.report.drawing import Chart, Panel
from torchface.report.output_directory import make_safe_names
from torchface.report.plots import (
    MAX_LINES,
    Plot,
    Scalar,
    label_points,
    make_image_chart,
    make_line,
    make_panels,
    make_style,
    make_styles,
    make_ticks,
)
from torchface.studies.frequency_tuning import add_noise
from torchface.studies.results import StudyResult, Tables
from torchface.studies.sweeps import ExperimentResult

# In cycles per face, each with the opacity of its legend entry. Overlapping shades add up.
HUMAN_BANDS = {
    "human band (Keil et al.)": ((6.1, 24.5), 0.1),  # two octaves, around the mean log centre
    "range of human centres": ((10, 15), 0.19),
}
# An interval is shaded in the colour of its line, which here is visible only in the legend.
BAND_STYLE = {"color": "black", "linestyle": "-", "linewidth": 6, "solid_capstyle": "butt"}
HUMAN_BAND_CAPTION = (
    "The grey areas are the band that humans use: about two octaves wide, centred at 10 to 15 "
    "cycles per face (Näsänen, 1999, and others, as reviewed by Keil et al.). The noise bands here "
    "have equal RMS, not equal spectral density."
)


def select_terminal_tables(experiment: ExperimentResult) -> Tables:
    return {"Frequency tuning:": experiment.tables["tuning"]}


def list_scalars(tables: Tables) -> Iterator[Scalar]:
    """TensorBoard's steps are integers, so frequencies are in tenths."""
    for method, test, cycles, value, *_ in tables["sensitivity"].to_numpy():
        yield f"sensitivity_by_tenths_of_cycles_per_face/{test}", method, round(10 * cycles), value
    for method, test, cycles, level, rank1, _ in tables["results"].dropna().to_numpy():
        chart = f"rank1_by_tenths_of_cycles_per_face/{test}/{method}"
        yield chart, f"rms_{level:g}", round(10 * cycles), rank1


def get_final_metrics(tables: Tables) -> dict[str, float]:
    return {
        f"{column}/{row['test']}/{row['method']}": row[column]
        for row in tables["tuning"].dropna().to_dict("records")
        for column in ("center", "bandwidth")
    }


def plot_result(result: StudyResult, faces: Faces, config: Any, show_faces: bool) -> Iterator[Plot]:
    table = result.tables["sensitivity"]
    fitted = table.assign(line="Gaussian fit", sensitivity=table["fitted"], low=np.nan, high=np.nan)
    styles = {
        "measured": make_style(0, label="measured"),
        "Gaussian fit": make_style(1, label="Gaussian fit", marker=""),
    }
    yield from _plot_sensitivities(
        pd.concat([table.assign(line="measured"), fitted]), styles, table
    )
    yield from _plot_accuracies(result.tables["results"].dropna())
    if show_faces:
        yield _plot_stimuli(result, faces, config)


def plot_sweep(experiment: ExperimentResult) -> Iterator[Plot]:
    table = experiment.tables["sensitivity"]
    table = table[table["point"] < MAX_LINES]
    points = table.assign(line=table["point"].map(label_points(experiment)))
    yield from _plot_sensitivities(points, make_styles(points["line"]), table)


def _make_chart(panels: list[Panel], cycles: pd.Series, y_label: str) -> Chart:
    ticks = make_ticks(np.unique(cycles)[:: -(-cycles.nunique() // 5)])
    return Chart(panels, "noise frequency (cycles per face)", y_label, x_ticks=ticks)


def _plot_sensitivities(
    points: pd.DataFrame, styles: dict[str, Any], table: pd.DataFrame
) -> Iterator[Plot]:
    points = points.dropna(subset="sensitivity").assign(
        panel=lambda rows: rows["method"] + ", " + rows["test"],
        x=lambda rows: rows["cycles_per_face"],
        y=lambda rows: rows["sensitivity"],
    )
    panels = make_panels(points, styles, xscale="log")
    for panel, (_, rows) in zip(panels, points.groupby("panel", sort=False), strict=True):
        top = 1.08 * rows[["y", "high"]].max().max() or 1
        panel.options["ylim"] = 0, top
        for label, (edges, alpha) in HUMAN_BANDS.items():
            style = BAND_STYLE | {"label": label, "alpha": alpha}
            panel.lines.append(make_line(edges, [np.nan] * 2, style, interval=[(0, top)] * 2))
    if panels:
        caption = (
            "The reciprocal of the noise RMS that brings the rank-1 accuracy halfway to chance, "
            f"with 95% intervals from resampling subjects. {HUMAN_BAND_CAPTION}"
        )
        chart = _make_chart(panels, points["x"], "sensitivity (1 / RMS)")
        yield Plot("sensitivity", "Sensitivity to noise", caption, chart, table)


def _plot_accuracies(table: pd.DataFrame) -> Iterator[Plot]:
    names = make_safe_names(f"accuracy_{test}" for test in table["test"])
    styles = make_styles(f"RMS {level:g}" for level in np.unique(table["noise_rms"]))
    for test, rows in table.groupby("test", sort=False):
        # Skipped levels become NaN, which leaves gaps in the lines.
        grid = rows.pivot(index=["method", "noise_rms"], columns="cycles_per_face", values="rank1")
        points = grid.loc[rows["method"].unique()].melt(None, None, "x", "y", ignore_index=False)
        points = points.reset_index(names=["panel", "level"])
        points = points.assign(line=points["level"].map("RMS {:g}".format), y=100 * points["y"])
        panels = make_panels(points, styles, xscale="log", ylim=(-3, 103))
        yield Plot(
            names[f"accuracy_{test}"],
            f"Accuracy in noise: {test}",
            "One line for each noise level. Levels past a method's threshold are skipped.",
            _make_chart(panels, points["x"], "rank-1 accuracy (%)"),
            rows,
        )


def _plot_stimuli(result: StudyResult, faces: Faces, config: Any) -> Plot:
    rows = next(iter(result.folds[0].tests.values()))[:1]
    bands = result.tables["sensitivity"]["cycles_per_face"].unique()
    levels, face = (
        config.noise.levels[len(config.noise.levels) // 4 :: 2][:3],
        faces.stored.take(rows),
    )
    columns = {}
    for cycles in bands[:: -(-len(bands) // 5)]:
        stimuli = [
            add_noise(config, faces.preparation, cycles, level, face, torch.tensor(rows)).images
            for level in levels
        ]
        columns[f"{cycles:g}"] = torch.cat(stimuli, 2)[0].mean(0).numpy()
    caption = (
        "One probe, before illumination normalisation. The columns are noise frequencies in cycles "
        f"per face, and the rows have an RMS of {', '.join(map('{:g}'.format, levels))}."
    )
    table = faces.table[["path", "subject"]].iloc[rows]
    return Plot("stimuli", "Sample stimuli", caption, make_image_chart(columns), table)
