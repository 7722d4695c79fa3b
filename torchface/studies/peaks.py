"""Interpret the peaks of the image-size study. A best size or band must pass the controls."""

from typing import Any

import numpy as np
import pandas as pd

from torchface.measures import draw_people
from torchface.studies.results import Finding

PEAK_TOLERANCE = 0.15  # peaks that differ by at most this fraction of the size coincide
MIN_SUBJECTS = 5
MIN_T_STATISTIC = 4.5  # standard errors above zero, which allows for testing dozens of sizes
MIN_DROP = 0.05  # both ends must lie this fraction below the peak, in 99% of the resamples
MIN_WEBER_RATIO = 1.05  # above this, the filter counts as raising a measure
MEASURE_NAMES = {"fld": "FLD", "nda": "NDA", "mi": "mutual information"}
FILTER_NAMES = {"none": "unfiltered", "weber": "Weber-filtered"}


def find_paper_peaks(results: pd.DataFrame, ranks: pd.DataFrame) -> pd.DataFrame:
    """Locate the peaks of the paper's curves and their controls. `follows` is the explanation."""
    rows = []
    curves = results[results["measure"].str.match("fld|nda|mi")].set_index("size")
    for (filter_name, measure), curve in curves.groupby(["filter", "measure"]):
        peak, shuffled_peak, half_peak = (
            curve[column].idxmax() if curve[column].notna().any() else np.nan
            for column in ("value", "shuffled", "half")
        )
        is_full_rank = (ranks["filter"] == filter_name) & (ranks["rank"] >= ranks["limit"])
        full_rank_size = ranks["size"][is_full_rank].min()
        is_near_shuffled, is_near_full_rank = (
            abs(size - peak) <= max(2, PEAK_TOLERANCE * peak)
            for size in (shuffled_peak, full_rank_size)
        )
        controls = [is_near_shuffled, is_near_full_rank, half_peak < (1 - PEAK_TOLERANCE) * peak]
        if peak in (curve.index.min(), curve.index.max()):
            follows = "no peak"
        elif measure in ("fld", "nda") and controls.count(True) >= 2:
            follows = "sample count"
        elif is_near_shuffled:
            follows = "shuffled labels"
        else:
            follows = "fixed sigma" if measure.startswith("mi-fixed") else "unexplained"
        rows.append((filter_name, measure, peak, shuffled_peak, half_peak, full_rank_size, follows))
    size_columns = ["peak", "shuffled_peak", "half_peak", "full_rank_size"]
    table = pd.DataFrame(rows, columns=["filter", "measure", *size_columns, "follows"])
    return table.astype(dict.fromkeys(size_columns, "Int64"))


def find_held_out_peaks(
    sizes: pd.DataFrame, bands: pd.DataFrame, resample_count: int, seed: int
) -> pd.DataFrame:
    """Locate the maximum of `held-out` over sizes and over bands, with a bootstrap interval."""
    return pd.DataFrame(
        {"sweep": sweep, "setting": setting}
        | _find_peak(pd.DataFrame(list(curve["by_subject"]), curve[axis]), resample_count, seed)
        for sweep, table, setting_column, axis in (
            ("size", sizes, "filter", "size"),
            ("band", bands, "octaves", "cycles_per_face"),
        )
        if "by_subject" in table
        for setting, curve in table[table["measure"] == "held-out"].groupby(setting_column)
    )


def _find_peak(by_subject: pd.DataFrame, resample_count: int, seed: int) -> dict[str, Any]:
    """`by_subject` has a column for each subject, and a row for each draw at each size or band."""
    by_subject = by_subject.groupby(level=0).mean()
    positions, values = by_subject.index.to_numpy(), by_subject.to_numpy()
    subject_count, best = values.shape[1], values.mean(1).argmax()
    if subject_count < MIN_SUBJECTS:
        return {"verdict": "too few people"}
    roots = np.sign(values[best]) * np.sqrt(abs(values[best]))
    if not roots.mean() > MIN_T_STATISTIC * roots.std(ddof=1) / np.sqrt(subject_count):
        return {"verdict": "no identity"}
    curves = draw_people(subject_count, resample_count, seed).numpy() @ values.T
    is_lower = ((1 - MIN_DROP) * curves[:, [best]] > curves).mean(0) >= 0.99
    if is_lower[0] and is_lower[-1]:
        low, high = np.quantile(positions[curves.argmax(1)], [0.025, 0.975], method="nearest")
        return {"verdict": "peak", "best": positions[best], "low": low, "high": high}
    return {"verdict": "no peak", "low": positions[~is_lower][0], "high": positions[~is_lower][-1]}


def describe_peaks(paper_peaks: pd.DataFrame, held_out_peaks: pd.DataFrame) -> list[str]:
    paper_rows = paper_peaks[paper_peaks["measure"].isin(list(MEASURE_NAMES))]
    lines = list(map(_describe_paper_peak, paper_rows.itertuples()))
    if len(sizes := paper_peaks["peak"][paper_peaks["follows"] == "fixed sigma"]):
        lines.append(
            f"With a fixed σ, mutual information peaks at sizes from {sizes.min()} to "
            f"{sizes.max()}. Distances grow with the size, so such a peak follows σ."
        )
    return lines + list(map(_describe_held_out_peak, held_out_peaks.itertuples()))


def _describe_paper_peak(row: Any) -> str:
    curve_name = f"{FILTER_NAMES[row.filter].capitalize()} {MEASURE_NAMES[row.measure]}"
    if row.follows == "no peak":
        return f"{curve_name} has no peak: it is highest at size {row.peak}, an end of the range."
    controls = {
        "shuffled labels peak at": row.shuffled_peak,
        "half the images peak at": row.half_peak,
        "S_W reaches its full rank at": None if row.measure == "mi" else row.full_rank_size,
    }
    evidence = ", ".join(f"{text} {size}" for text, size in controls.items() if pd.notna(size))
    explanation = {
        "sample count": "That peak follows the sample count, and is not an optimal size",
        "shuffled labels": "That peak appears without identity too, and is not an optimal size",
        "unexplained": "No control explains it, but only held-out images can confirm it",
    }[row.follows]
    return f"{curve_name} peaks at size {row.peak}. {explanation}: {evidence}."


def _describe_held_out_peak(row: Any) -> str:
    if row.sweep == "size":
        prefix, unit = f"On held-out {FILTER_NAMES[row.setting]} images", "pixels"
    else:
        prefix, unit = f"On held-out images in {row.setting:g}-octave bands", "cycles per face"
    if row.verdict == "too few people":
        return f"{prefix}, finding a best {row.sweep} requires at least {MIN_SUBJECTS} subjects."
    if row.verdict == "no identity":
        return f"{prefix}, no {row.sweep} separates the subjects beyond chance."
    interval = f"{row.low:g}" if row.low == row.high else f"{row.low:g} to {row.high:g}"
    if row.verdict == "peak":
        return f"{prefix}, the best {row.sweep} is {row.best:g} {unit} (95%: {interval})."
    return (
        f"{prefix}, there is no best {row.sweep}: separability is highest at {interval} {unit}, "
        "which includes an end of the range."
    )


def evaluate_weber_claim(results: pd.DataFrame) -> Finding:
    claim = "The Weber filter raises NDA and mutual information, but not FLD"
    curves = results.pivot(index="size", columns=["measure", "filter"], values="value")
    if any((measure, name) not in curves for measure in MEASURE_NAMES for name in FILTER_NAMES):
        return Finding(claim, "not tested", "It needs both filters, and fld, nda and mi.")
    lines, is_raised = [], {}
    for measure, name in MEASURE_NAMES.items():
        filtered, unfiltered = curves[measure, "weber"], curves[measure, "none"]
        median_ratio = (filtered / unfiltered).median()
        is_raised[measure] = median_ratio > MIN_WEBER_RATIO
        lines.append(
            f"{name}: the median ratio over the sizes is {median_ratio:.2f}, and the ratio of the "
            f"maxima {filtered.max() / unfiltered.max():.2f}, so "
            f"{'raised' if is_raised[measure] else 'not raised'}"
        )
    holds = is_raised == {"fld": False, "nda": True, "mi": True}
    return Finding(claim, "holds" if holds else "does not hold", "\n".join(lines))
