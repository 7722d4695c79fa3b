"""The report of the verification and wavelet studies, with the figures of Serrano et al."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchface.data import Faces
from torchface.image import GaborBank
from torchface.learn.pca import fit_pca
from torchface.pipeline.factory import build_paper_bank
from torchface.report.drawing import Chart, Panel
from torchface.report.plots import (
    MAX_INTERVAL_LINES,
    MAX_LINES,
    Plot,
    Scalar,
    Style,
    label_points,
    make_image_chart,
    make_line,
    make_panels,
    make_style,
    make_styles,
    make_ticks,
    plot_against_keys,
    tile_images,
)
from torchface.report.terminal import MAIN_COLUMNS
from torchface.studies.results import StudyResult, Tables
from torchface.studies.sweeps import ExperimentResult

DET_TICKS = (0.001, 0.01, 0.05, 0.2, 0.5)
DET_LIMITS = -3.5, 0.1  # standard normal deviates
DET_STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)  # false matches in 10,000
FINAL_METRICS = (
    "eer", "hter", "accuracy", "rank1", "auc", "fmr", "fnmr", "fmr_strangers", "fmr_enrolled",
    "fpir", "fnir",
)  # fmt: skip
MAX_EIGENFACE_IMAGES = 500
WAVELET_AXES = {"nu": "frequency index ν", "mu": "orientation index μ"}
GUIDE_STYLE = {"color": "0.6", "linewidth": 0.5}


def select_terminal_tables(experiment: ExperimentResult) -> Tables:
    """Return the tables to print, by title."""
    tables, columns = experiment.tables, ["point", *experiment.key_columns.values(), *MAIN_COLUMNS]
    selected = {"": tables["summary"].filter(columns)}
    if "best_points" in tables:
        selected["The best points:"] = tables["best_points"].filter(columns)
    if "fused" in tables and not experiment.config.sweep:
        best = tables["results"].sort_values("eer", kind="stable").groupby("test").head(1)
        selected["The best single wavelet of each test:"] = best.drop(
            columns=["mated", "non_mated"]
        )
    if "groups" in tables and not experiment.config.sweep:
        selected["By group:"] = tables["groups"]
    return selected


def list_scalars(tables: Tables) -> Iterator[Scalar]:
    for row in tables.get("fused", tables["results"]).itertuples():
        yield f"eer_by_components/{row.test}", row.method, row.components, row.eer
    if "nu" in (wavelets := tables.get("wavelets", tables["results"])):
        for row in wavelets.itertuples():
            yield f"eer_by_nu/{row.test}", f"mu={row.mu}", row.nu, row.eer
            yield f"eer_by_mu/{row.test}", f"nu={row.nu}", row.mu, row.eer
    if "det" in tables:
        for (test, method), rows in tables["det"].groupby(["test", "method"], sort=False):
            # Each fold's lowest FNMR among the thresholds that meet each FMR.
            meets_fmr = rows[["fmr"]].to_numpy() <= np.divide(DET_STEPS, 10_000)
            fnmrs = pd.DataFrame(np.where(meets_fmr, rows[["fnmr"]], 1), rows["round"], DET_STEPS)
            for step, fnmr in fnmrs.groupby("round").min().mean().items():
                yield f"det/{test}", method, step, fnmr


def get_final_metrics(tables: Tables) -> dict[str, float]:
    rows = tables["summary"].to_dict("records")
    return {
        f"final_{rate}/{row['test']}/{row['method']}": row[rate]
        for rate in FINAL_METRICS
        for row in rows
        if pd.notna(row.get(rate))
    } | {
        f"failures_to_acquire/{row['test']}": row["failures_to_acquire"]
        for row in rows
        if "failures_to_acquire" in row
    }


def plot_result(result: StudyResult, faces: Faces, config: Any, show_faces: bool) -> Iterator[Plot]:
    tables = result.tables | result.curves
    if "fused" in tables:  # the wavelet study's main table has a row for each wavelet
        tables["wavelets"] = tables.pop("results")
    yield from plot_rates(tables, "method")
    if "wavelets" in tables:
        yield from _plot_wavelets(tables["wavelets"])
    if "mirror_pairs" in tables:
        yield _plot_mirror_pairs(tables["mirror_pairs"])
    yield _plot_bank(bank := build_paper_bank(config.bank))
    if show_faces:
        yield from _plot_faces(result.folds[0].gallery, faces, bank)


def plot_sweep(experiment: ExperimentResult) -> Iterator[Plot]:
    tables, summary = experiment.tables, experiment.tables["summary"]
    points = _get_eer_points(summary, "method")
    yield from plot_against_keys(
        experiment, summary, points, "EER", "At the largest component count.", "EER (%)"
    )
    lines = summary[["point", "method"]].drop_duplicates()
    if len(lines) > MAX_LINES:
        lines = tables.get("best_points", lines)[["point", "method"]].drop_duplicates()
    if len(lines) <= MAX_LINES:
        lines["line"] = lines["point"].map(label_points(experiment))
        if summary.groupby("point")["method"].nunique().max() > 1:
            lines["line"] = lines["method"] + ", " + lines["line"]
        curves = experiment.join_tables(result.curves for result in experiment.point_results)
        curves |= {"summary": summary, "results": tables.get("fused", tables["results"])}
        yield from plot_rates({name: table.merge(lines) for name, table in curves.items()})


def plot_rates(tables: Tables, line_column: str = "line") -> Iterator[Plot]:
    """Plot `summary` and the available curves, with a line for each value of `line_column`."""
    styles = make_styles(tables["summary"][line_column])
    if len(styles) > 1:
        yield _plot_methods(tables["summary"], line_column)
    for name, plot_curves in {
        "results": _plot_components,
        "det": _plot_det,
        "roc": _plot_roc,
        "cmc": _plot_cmc,
        "identification": _plot_identification,
    }.items():
        if len(tables.get(name, ())):
            yield plot_curves(tables[name], line_column, styles)


def _get_points(table: pd.DataFrame, line_column: str, **columns: Any) -> pd.DataFrame:
    """Return the input of `make_panels`, with a panel for each test."""
    return pd.DataFrame({"panel": table["test"], "line": table[line_column], **columns})


def _get_eer_points(table: pd.DataFrame, line_column: str) -> pd.DataFrame:
    y, low, high = (100 * table[column] for column in ("eer", "eer_low", "eer_high"))
    return _get_points(table, line_column, y=y, low=low, high=high)


def _plot_methods(summary: pd.DataFrame, line_column: str) -> Plot:
    names = summary[line_column].unique().tolist()
    styles = make_styles(summary["test"], linestyle="none")
    points = _get_eer_points(summary, line_column)
    points = points.assign(
        panel="",
        line=summary["test"],
        x=points["y"],
        y=points["line"].map(names.index)
        + (summary["test"].map([*styles].index) + 1) / (len(styles) + 1)
        - 0.5,
    )
    right = 1.05 * np.nanmax([*points["high"], 0.01])
    (panel,) = make_panels(points, styles, xlim=(0, right), ylim=(len(names) - 0.5, -0.5))
    if len(styles) > 1:  # separate the methods
        boundaries = np.arange(len(names) - 1) + 0.5
        panel.lines += [make_line([0, right], [y, y], GUIDE_STYLE) for y in boundaries]
    height = len(names) * (0.06 + 0.075 * len(styles))
    return Plot(
        "eer_by_method",
        "EER of each method",
        "At the largest component count. Bars are 95% intervals from resampling subjects.",
        Chart([panel], "EER (%)", y_categories=names, panel_height=height),
        summary,
    )


def _plot_components(table: pd.DataFrame, line_column: str, styles: dict[str, Style]) -> Plot:
    points = _get_eer_points(table, line_column).assign(x=table["components"])
    caption = "As Serrano et al.'s figures 4 and 5."
    if len(styles) <= MAX_INTERVAL_LINES:
        caption += " With 95% intervals from resampling subjects."
    else:
        points = points.drop(columns=["low", "high"])
    chart = Chart(make_panels(points, styles, ylim=(0, None)), "PCA components", "EER (%)")
    return Plot("eer_by_components", "EER against PCA components", caption, chart, table)


def _compute_deviates(rates: Any) -> np.ndarray:
    return torch.special.ndtri(torch.tensor(np.clip(np.asarray(rates), 1e-6, 1 - 1e-6))).numpy()


def _make_step_styles(styles: dict[str, Style]) -> dict[str, Style]:
    """Space the markers evenly along each curve, with a different offset for each line."""
    return {
        name: style | {"drawstyle": "steps-pre", "markevery": (0.2 * (0.37 * index % 1), 0.2)}
        for index, (name, style) in enumerate(styles.items())
    }


def _plot_det(table: pd.DataFrame, line_column: str, styles: dict[str, Style]) -> Plot:
    x, y = _compute_deviates(table["fmr"]), _compute_deviates(table["fnmr"])
    points = _get_points(table, line_column, x=x, y=y, fold=table["round"])
    panels = make_panels(points, _make_step_styles(styles), xlim=DET_LIMITS, ylim=DET_LIMITS)
    for panel in panels:
        panel.lines.append(make_line(DET_LIMITS, DET_LIMITS, GUIDE_STYLE))
    ticks = {float(_compute_deviates(rate)): f"{100 * rate:g}" for rate in DET_TICKS}
    return Plot(
        "det",
        "Detection error trade-off",
        "At the largest component count, with a curve for each of the first three folds. The "
        "curve of a method with almost no errors lies outside the axes.",
        Chart(panels, "FMR (%)", "FNMR (%)", x_ticks=ticks, y_ticks=ticks),
        table,
    )


def _plot_roc(table: pd.DataFrame, line_column: str, styles: dict[str, Style]) -> Plot:
    x, y = 100 * table["fmr"], 100 * table["true_match_rate"]
    points = _get_points(table, line_column, x=x, y=y)
    panels = make_panels(points, _make_step_styles(styles), xlim=(-1, 101), ylim=(0, 101))
    return Plot(
        "roc",
        "Receiver operating characteristic",
        "At the largest component count, with the pairs of all folds pooled.",
        Chart(panels, "FMR (%)", "true match rate (%)", x_ticks=make_ticks(range(0, 101, 20))),
        table,
    )


def _plot_identification(table: pd.DataFrame, line_column: str, styles: dict[str, Style]) -> Plot:
    from_zero = np.log10(1 + 100 * table["fpir"])  # logarithmic, but defined at 0
    points = _get_points(table, line_column, x=from_zero, y=100 * table["fnir"])
    ticks = {float(np.log10(1 + rate)): str(rate) for rate in (0, 1, 10, 100)}
    return Plot(
        "identification",
        "Open-set identification",
        "The fraction of enrolled subjects' probes that are not identified, against the fraction "
        "of non-enrolled subjects' probes that are.",
        Chart(make_panels(points, styles, ylim=(0, None)), "FPIR (%)", "FNIR (%)", x_ticks=ticks),
        table,
    )


def _plot_cmc(table: pd.DataFrame, line_column: str, styles: dict[str, Style]) -> Plot:
    points = _get_points(table, line_column, x=table["rank"], y=100 * table["identified"])
    ticks = make_ticks([1, *range(5, table["rank"].max() - 1, 5), table["rank"].max()])
    panels = make_panels(points, styles, ylim=(min(points["y"].min(), 98) - 1, 100.5))
    return Plot(
        "cmc",
        "Cumulative match characteristic",
        "The fraction of probes whose subject is among the first candidates.",
        Chart(panels, "rank", "identification rate (%)", x_ticks=ticks),
        table,
    )


def _plot_wavelets(table: pd.DataFrame) -> Iterator[Plot]:
    ticks = {column: make_ticks(table[column].unique()) for column in WAVELET_AXES}
    for name, x, line, caption in (
        ("frequency", "nu", "mu", "figure 6. The frequency falls as ν rises."),
        ("orientation", "mu", "nu", "figures 7 and 8. μ = 0 has vertical stripes, 4 horizontal."),
    ):
        symbol = WAVELET_AXES[line][-1]
        styles = {value: make_style(value, label=f"{symbol}={value}") for value in set(table[line])}
        points = _get_points(table, line, x=table[x], y=100 * table["eer"])
        panels = make_panels(points, styles, ylim=(0, None))
        yield Plot(
            f"eer_by_{name}",
            f"EER of each wavelet, by {name}",
            f"As Serrano et al.'s {caption}",
            Chart(panels, WAVELET_AXES[x], "EER (%)", x_ticks=ticks[x]),
            table,
        )
    chart = Chart(
        [
            Panel(test, image=100 * rows.pivot(index="nu", columns="mu", values="eer").to_numpy())
            for test, rows in table.groupby("test", sort=False)
        ],
        WAVELET_AXES["mu"],
        WAVELET_AXES["nu"],
        type="heatmaps",
        x_ticks=ticks["mu"],
        y_ticks=ticks["nu"],
        top_label="EER (%)",
        column_count=1,
        panel_height=0.95,
    )
    yield Plot("wavelet_map", "EER of the 40 wavelets", "Lighter is better.", chart, table)


def _plot_mirror_pairs(table: pd.DataFrame) -> Plot:
    styles: Any = {
        mu: make_style(mu - 1, linestyle="none", label=f"μ={mu} and {8 - mu}") for mu in (1, 2, 3)
    }
    y, low, high = (100 * table[column] for column in ("difference", "low", "high"))
    x = table["nu"] + (table["mu"] - 2) / 5
    panels = make_panels(_get_points(table, "mu", x=x, y=y, low=low, high=high), styles)
    for panel in panels:
        panel.lines.insert(0, make_line([-0.4, 4.4], [0, 0], {"color": "black", "linewidth": 0.6}))
    return Plot(
        "mirror_pairs",
        "Mirrored orientations",
        "EER(μ) − EER(8 − μ), in percentage points, with paired 95% intervals. By chance alone, "
        "one interval in twenty excludes zero.",
        Chart(panels, WAVELET_AXES["nu"], "ΔEER (% points)", x_ticks=make_ticks(range(5))),
        table,
    )


def _plot_bank(bank: GaborBank) -> Plot:
    kernels = bank.kernels(size := 129)
    spectra = torch.fft.fft2(kernels).abs()
    images = {
        "real parts: ν down, μ across": tile_images(
            kernels.real[:, 32:-32, 32:-32], bank.orientations, signed=True
        ),
        "Fourier plane": tile_images(torch.fft.fftshift(spectra.amax(0))[None], 1),
    }
    # The peak of each wavelet's spectrum, in cycles per pixel.
    y, x = np.fft.fftfreq(size)[np.stack(np.divmod(spectra.flatten(1).argmax(1).numpy(), size))]
    nu, mu = np.divmod(np.arange(len(kernels)), bank.orientations)
    return Plot(
        "filter_bank",
        "Gabor filter bank",
        "As Serrano et al.'s figure 1: their bank, with any keys that the config sets under bank.",
        make_image_chart(images),
        pd.DataFrame({"nu": nu, "mu": mu, "peak_frequency_x": x, "peak_frequency_y": y}),
    )


def _plot_faces(gallery_rows: np.ndarray, faces: Faces, bank: GaborBank) -> Iterator[Plot]:
    rows = gallery_rows[:MAX_EIGENFACE_IMAGES] if len(gallery_rows) else np.arange(1)
    images, names = faces.stored.take(rows).images, faces.table[["path", "subject"]].iloc[rows]
    images = images.mean(1, keepdim=True)  # the faces of a colour method
    chart = make_image_chart(
        {
            "input": tile_images(images[0], 1),
            "magnitudes": tile_images(bank(images[:1])[0], bank.orientations),
        }
    )
    yield Plot("responses", "Sample responses", "ν runs down, and μ across.", chart, names[:1])
    if len(images) > 1:
        components = fit_pca(images.flatten(1), 16).components.unflatten(1, images.shape[2:])
        chart = make_image_chart({"": tile_images(components, 8, signed=True)})
        caption = f"The first principal components of {len(images)} gallery images."
        yield Plot("eigenfaces", "Eigenfaces", caption, chart, names)
