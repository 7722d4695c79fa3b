"""The commands `inspect` and `metrics`, which examine a data set or a score file."""

import argparse

import pandas as pd

from torchface.commands import print_json
from torchface.config import Data, apply_overrides, validate_settings
from torchface.config.applicability import find_inapplicable_data_keys, reject_inapplicable_keys
from torchface.data.inspection import inspect_data
from torchface.errors import InputError, format_list
from torchface.report.terminal import format_table, print_table
from torchface.studies.metrics import measure_score_files

MAX_LISTED_LINES = 20  # of each list, without --json


def run_inspect(options: argparse.Namespace) -> int:
    overrides = [override.removeprefix("data.") for override in options.overrides]
    data = validate_settings(
        Data, apply_overrides({"path": options.path, "layout": options.layout}, overrides)
    )
    given_values = {key: getattr(data, key) for key in data.model_fields_set}
    reject_inapplicable_keys(given_values, find_inapplicable_data_keys(data))
    summary = inspect_data(data, options.sheet)
    if options.json:
        print_json(summary)
        return 0
    print(
        "{people} subjects, {images} images ({images_per_person[0]} to {images_per_person[1]} per "
        "subject)".format_map(summary),
        f"framing: {summary['framing'] or 'undecided'}",
        sep="\n",
    )
    for title, lines in {
        "sizes": [f"{size}: {count}" for size, count in summary["sizes"].items()],
        "conditions": [f"{name}: {count}" for name, count in summary["conditions"].items()],
        "skipped": [f"{entry['path']}: {entry['reason']}" for entry in summary["skipped"]],
        "duplicates": [" = ".join(paths) for paths in summary["duplicates"]],
        "errors": summary["faults"],
        "notes": summary["notes"],
    }.items():
        listing = format_list(lines, "\n  ", MAX_LISTED_LINES)
        hint = "; --json lists all" if len(lines) > MAX_LISTED_LINES else ""
        print(f"{title}:\n  {listing}{hint}" if lines else f"{title}: none")
    return 0


def run_metrics(options: argparse.Namespace) -> int:
    if invalid_rates := [rate for rate in options.fmr if not 0 < rate < 1]:
        raise InputError(f"--fmr takes fractions between 0 and 1, not {invalid_rates[0]:g}")
    metrics = measure_score_files(options.file, options.non_mated_file, options.fmr)
    if options.json:
        print_json(metrics)
        return 0
    operating_points, hint = metrics.pop("operating_points"), metrics.pop("hint", None)
    for rows in ([metrics], operating_points):
        print_table(format_table(pd.DataFrame(rows)))
    if hint:
        print(hint)
    return 0
