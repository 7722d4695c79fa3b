"""Write all output files of an experiment, with one self-contained HTML page."""

import base64
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torchface.config import dump_config
from torchface.data import Faces
from torchface.data.tables import write_table
from torchface.errors import InputError, format_exception, format_list
from torchface.report import frequency_tuning, image_size, record, verification
from torchface.report.drawing import ChartRenderer, RenderedChart
from torchface.report.latex import write_latex
from torchface.report.output_directory import format_point_directory, write_json, write_text
from torchface.report.plots import Plot, Scalar
from torchface.report.terminal import MAIN_COLUMNS, format_table
from torchface.studies.results import StudyResult, Tables
from torchface.studies.sweeps import ExperimentResult


class StudyReport(NamedTuple):
    """How to present the results of one value of the key `study`."""

    title: str
    findings_caption: str
    select_terminal_tables: Callable[[ExperimentResult], Tables]
    plot_result: Callable[[StudyResult, Faces, Any, bool], Iterable[Plot]]
    plot_sweep: Callable[[ExperimentResult], Iterable[Plot]]
    plot_overlays: Callable[[Tables], Iterable[Plot]]  # by the column `line`, to compare runs
    list_scalars: Callable[[Tables], Iterable[Scalar]]
    get_final_metrics: Callable[[Tables], dict[str, float]]


STUDY_REPORTS = {
    **{
        study: StudyReport(
            title,
            "Each line is a difference in EER, in percentage points, with its paired 95% interval. "
            "A claim holds if the whole interval is below zero, and does not hold if it is above.",
            verification.select_terminal_tables,
            verification.plot_result,
            verification.plot_sweep,
            verification.plot_rates,
            verification.list_scalars,
            verification.get_final_metrics,
        )
        for study, title in (
            ("verification", "Face verification"),
            ("wavelets", "Face verification with each Gabor wavelet"),
        )
    },
    "image_size": StudyReport(
        "Separability against image size",
        "Ratios are of the Weber-filtered to the unfiltered value.",
        image_size.select_terminal_tables,
        image_size.plot_result,
        image_size.plot_sweep,
        image_size.plot_overlays,
        image_size.list_scalars,
        image_size.get_final_metrics,
    ),
    "frequency_tuning": StudyReport(
        "Frequency tuning",
        "",  # it has no findings
        frequency_tuning.select_terminal_tables,
        frequency_tuning.plot_result,
        frequency_tuning.plot_sweep,
        lambda tables: (),  # `compare` rejects this study
        frequency_tuning.list_scalars,
        frequency_tuning.get_final_metrics,
    ),
}
PIXELS_PER_INCH = 150  # in the HTML page, where two figures fit side by side
MAX_HTML_ROWS = 2000  # of each table
# The title and caption of each table in the HTML page, in order.
TABLE_TITLES = {
    "best_points": ("The best points", "Each method's point with the lowest EER on chosen_on."),
    "summary": (
        "Results",
        "At the largest component count. Intervals come from resampling subjects.",
    ),
    "tuning": ("Frequency tuning", "Centres are in cycles per face, with 95% intervals."),
    "fits": ("Gaussian fits", "Rank-1 accuracy is without noise. Bandwidths are in octaves."),
    "peaks": ("The paper's peaks and their controls", "Sizes are in pixels."),
    "best": ("Held-out peaks", "For a peak, low and high are its 95% interval."),
    "comparisons": (
        "Paired differences",
        "The method's EER minus the other's, in percentage points. Holm's correction is over all "
        "rows, or in a sweep over those of one point.",
    ),
    "operating_points": ("FNMR at a target FMR", "Each threshold comes from that test's scores."),
    "splits": ("Each split", "The rates that were averaged."),
    "folds": ("Each fold", "Its threshold was chosen on subjects of the other folds."),
    "groups": ("Groups", "By the probe's group, at one threshold for all groups."),
    "worst_errors": ("Worst errors", "The lowest mated and the highest non-mated scores."),
    "results": ("All results", "The same as results.csv."),
}


@contextmanager
def collect_errors(errors: list[str], output_name: str) -> Iterator[None]:
    """Append an exception to `errors`, so that one failed output does not lose the others."""
    try:
        yield
    except Exception as error:
        errors.append(f"{output_name}: {format_exception(error)}")


def write_report(
    directory: Path,
    experiment: ExperimentResult,
    faces: Faces,
    renderer: ChartRenderer,
    checkpoints: Sequence[Path] = (),
) -> None:
    """Write every output file. Failures are appended to `experiment.write_errors`.

    A sweep passes the `checkpoints` of its points, which hold their score files.
    """
    config, errors = experiment.config, experiment.write_errors
    report, first_result = STUDY_REPORTS[config.study], experiment.point_results[0]
    show_faces = config.data.path is None if config.show_faces is None else config.show_faces
    plots: list[Plot] = []
    figure_errors: list[str] = []
    with collect_errors(figure_errors, "figures"):  # first, so that workers draw during the rest
        plots = submit_plots(
            directory / "figures",
            report.plot_sweep(experiment)
            if config.sweep
            else report.plot_result(first_result, faces, config, show_faces),
            renderer,
        )

    for name, table in experiment.tables.items():
        with collect_errors(errors, f"{name}.csv"):
            write_table(table, directory / f"{name}.csv")
    with collect_errors(errors, "the run's record"):
        _write_record(directory, experiment)
    with collect_errors(errors, "scores"):
        record.write_scores(directory / "scores", first_result.trials, faces, config)
        for point, checkpoint in zip(experiment.points, checkpoints, strict=False):
            _link_scores(checkpoint, directory / "scores" / format_point_directory(point.number))
    if errors and checkpoints:  # finishing the run would delete the checkpoints
        raise InputError(f"cannot write {'; '.join(errors)}")
    errors += figure_errors

    with collect_errors(errors, "latex"):
        write_latex(directory / "latex", experiment.tables, [*experiment.key_columns.values()])
    with collect_errors(errors, "tensorboard"):
        from torchface.report.tensorboard import write_figures, write_tensorboard

        write_tensorboard(
            directory / "tensorboard", experiment, report.list_scalars, report.get_final_metrics
        )
        write_figures(
            directory / "tensorboard", zip(plots, renderer.collect_charts(), strict=False)
        )
    figures: list[tuple[Plot, RenderedChart]] = []
    with collect_errors(errors, "figures"):
        figures = save_figures(directory / "figures", plots, renderer, experiment.notes)
    with collect_errors(errors, "report.html"):
        _write_experiment_html(directory, experiment, figures)


def _write_record(directory: Path, experiment: ExperimentResult) -> None:
    """A sweep's run.json has the first point's metadata, and whatever differs at each point."""
    results = experiment.point_results
    metadata = dict(results[0].metadata)
    findings: dict[str, Any] = {
        "summary": experiment.conclusions,
        "findings": [finding._asdict() for finding in experiment.findings],
    }
    for point, result in zip(experiment.points, results, strict=True):
        if point.values:
            label = {"point": point.number, "values": point.values}
            changes = {
                key: value for key, value in result.metadata.items() if value != metadata[key]
            }
            metadata.setdefault("points", []).append(label | changes)
            findings.setdefault("points", []).append(
                label
                | {
                    "summary": result.conclusions,
                    "findings": [f._asdict() for f in result.findings],
                }
            )
    image_tables = experiment.join_tables(result.image_tables for result in results)
    record.write_record(directory, experiment.config, metadata, image_tables)
    write_json(directory / "findings.json", findings)


def _link_scores(checkpoint: Path, directory: Path) -> None:
    """The checkpoint keeps its files until the run is complete. Hard links avoid a second copy."""
    for path in checkpoint.glob("scores/*"):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, directory / path.name)
        except OSError:
            shutil.copyfile(path, directory / path.name)


def submit_plots(directory: Path, plots: Iterable[Plot], renderer: ChartRenderer) -> list[Plot]:
    """Start to render each plot as soon as it is built, and save its data."""
    directory.mkdir()
    submitted = []
    for plot in plots:
        renderer.submit_chart(plot.chart)
        write_table(plot.data, directory / f"{plot.name}.csv")
        submitted.append(plot)
    return submitted


def save_figures(
    directory: Path, plots: list[Plot], renderer: ChartRenderer, notes: list[str]
) -> list[tuple[Plot, RenderedChart]]:
    """Save the figures of `submit_plots`, and add a note if a font is missing."""
    figures = list(zip(plots, renderer.collect_charts(), strict=False))
    for plot, chart in figures:
        (directory / f"{plot.name}.png").write_bytes(chart.png)
        (directory / f"{plot.name}.pdf").write_bytes(chart.pdf)
    if missing := sorted({glyph for _, chart in figures for glyph in chart.missing_glyphs}):
        notes.append(
            f"No installed font has a glyph for {format_list(missing)}, so the figures show code "
            f"points such as [U+{ord(missing[0]):04X}]. Install a font for that script: Noto Sans "
            "CJK for Chinese, Japanese and Korean (fonts-noto-cjk on Debian and Ubuntu), and "
            "another Noto font for the rest (fonts-noto-core)."
        )
    return figures


def _write_experiment_html(
    directory: Path, experiment: ExperimentResult, figures: list[tuple[Plot, RenderedChart]]
) -> None:
    config, tables = experiment.config, dict(experiment.tables)
    report, key_columns = STUDY_REPORTS[config.study], list(experiment.key_columns.values())
    title = report.title
    if config.sweep:
        title += f": a sweep of {', '.join(experiment.key_columns)}"
        for name in tables.keys() & {"summary", "best_points"}:
            tables[name] = tables[name].filter(["point", *key_columns, *MAIN_COLUMNS])
    sources = [
        "{images} images of {people} subjects from {data}.".format_map(result.metadata)
        for result in experiment.point_results
    ]
    if all(getattr(point.config, "protocol", None) == "strangers" for point in experiment.points):
        sources.append("Non-mated probes are of subjects who were neither enrolled nor fitted.")
    write_html(
        directory / "report.html",
        figures,
        title=title,
        notes=[*dict.fromkeys(sources), *experiment.notes],
        conclusions=experiment.conclusions,
        tables=format_sections(tables, TABLE_TITLES, key_columns),
        leading_table_count=2 if "best_points" in tables else 1,
        findings=experiment.findings,
        findings_caption=report.findings_caption,
        config=dump_config(config),
        metadata=experiment.point_results[0].metadata,
    )


def format_sections(
    tables: Tables, titles: Mapping[str, tuple[str, str]], key_columns: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Format the tables that are named in `titles`, each with its title and caption."""
    sections = []
    for name, (title, caption) in titles.items():
        if row_count := len(tables.get(name, ())):
            if row_count > MAX_HTML_ROWS:
                caption += f" The first {MAX_HTML_ROWS:,} rows of {name}.csv."
            cells = format_table(tables[name][:MAX_HTML_ROWS], key_columns)
            sections.append({"title": title, "caption": caption, "cells": cells})
    return sections


def write_html(path: Path, figures: list[tuple[Plot, RenderedChart]], **variables: Any) -> None:
    """Fill the template `report.html` with `figures` and its other `variables`."""
    import jinja2

    loader = jinja2.PackageLoader("torchface", "report")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    variables["figures"] = [
        {
            "title": plot.title,
            "caption": plot.caption,
            "png": base64.b64encode(chart.png).decode(),
            "width": round(PIXELS_PER_INCH * chart.width),
        }
        for plot, chart in figures
    ]
    write_text(path, template.render(variables))
