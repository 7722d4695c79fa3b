"""The commands `evaluate` and `compare`."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import torch

from torchface.commands import print_json
from torchface.experiment.runner import run_experiment
from torchface.report.comparison import format_comparison, read_runs, write_comparison
from torchface.report.drawing import ChartRenderer
from torchface.report.output_directory import lock_output_directory
from torchface.report.terminal import format_table, print_table, show_progress
from torchface.report.writer import STUDY_REPORTS
from torchface.studies import compare_runs
from torchface.studies.sweeps import ExperimentResult


def run_evaluate(options: argparse.Namespace) -> int:
    with show_progress():
        experiment = run_experiment(
            options.settings,
            Path(options.config).stem,
            on_message=lambda message: print(message, file=sys.stderr),
            on_result=_print_results,
        )
    if experiment:
        directory = experiment.output_directory
        timings = ", ".join(f"{phase} {value:.1f} s" for phase, value in experiment.timings.items())
        print("", *experiment.notes, f"Time:   {timings}", sep="\n")
        experiment.raise_write_errors()
        print(
            f"Report: {directory}/report.html",
            f"Curves: tensorboard --logdir {directory}",
            sep="\n",
        )
    return 0


def _print_results(experiment: ExperimentResult) -> None:
    tables = STUDY_REPORTS[experiment.config.study].select_terminal_tables(experiment)
    for title, table in tables.items():
        print_table(format_table(table, experiment.key_columns.values()), title)
    verdicts = [
        f"{claim}: {verdict}"
        for claim, verdict, _ in experiment.findings
        if verdict != "not tested"
    ]
    print("".join(f"- {line}\n" for line in experiment.conclusions + verdicts), end="", flush=True)


def run_compare(options: argparse.Namespace) -> int:
    with closing(ChartRenderer(torch.get_num_threads())) as renderer:
        runs = read_runs(options.runs)
        with lock_output_directory(options.output, "compare") as output:
            comparison = compare_runs(runs)
            notes = write_comparison(output.staging_path, comparison, runs[0].study, renderer)
    if options.json:
        print_json(
            {
                "runs": [run.name for run in runs],
                "settings": comparison.settings,
                "data": comparison.data,
                "results": comparison.results.to_dict("records"),
                "differences": comparison.differences.to_dict("records"),
                "notes": comparison.notes + notes,
                "report": str(output.path / "report.html"),
            }
        )
        return 0
    sections, conclusions = format_comparison(comparison)
    for section in sections:
        print_table(section["cells"], f"{section['title']}. {section['caption']}".strip())
    lines = [f"- {line}" for line in conclusions + notes]
    print(*lines, "", f"Report: {output.path / 'report.html'}", sep="\n")
    return 0
