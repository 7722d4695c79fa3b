"""Score files as other tools write them are read correctly, or rejected."""

import json
import os
import subprocess
import sys

import numpy as np
import oracles
import pandas as pd
import pytest

from torchface import InputError
from torchface.commands.main import main
from torchface.data.external import read_score_list

SCORES = [0.9, -0.25, 1234.5, 0.125]


def format_lines(format_line):
    return "\n".join(format_line(number, score) for number, score in enumerate(SCORES, 1))


READABLE = {
    "numbered with commas": format_lines(lambda n, s: f"{n},{s}"),
    "numbered with tabs": format_lines(lambda n, s: f"{n}\t{s}"),
    "names first": format_lines(lambda n, s: f"ann ann/{n}.png {s}"),
    "label last": format_lines(lambda n, s: f"{s} 1"),
    "label after a comma": format_lines(lambda n, s: f"{s},1"),
    "comments": "# run 7\n" + format_lines(lambda n, s: f"{s}  # trial {n}"),
    "header": "score\n" + format_lines(lambda n, s: f"{s}"),
    "title and an empty row": 'A report\n""\n' + format_lines(lambda n, s: f"{s}"),
    "pandas index": ",score\n" + format_lines(lambda n, s: f"{n},{s}"),
    "decimal commas": format_lines(lambda n, s: f"{s}".replace(".", ",")),
    "numbered, decimal commas": format_lines(lambda n, s: f"{n};{s}".replace(".", ",")),
    "label first": format_lines(lambda n, s: f"1,{s}"),
    "label as a float": format_lines(lambda n, s: f"1.0e+00 {s}"),
    "label and quoted decimal commas": format_lines(lambda n, s: f'1,"{str(s).replace(".", ",")}"'),
    "label and decimal commas": format_lines(lambda n, s: f"1;{s}".replace(".", ",")),
    "header and a second measure": "time,score\n" + format_lines(lambda n, s: f"{n / 8},{s}"),
    "pandas series": ",0\n" + format_lines(lambda n, s: f"{n - 1},{s}"),
    "thousands": format_lines(lambda n, s: f"{s:,}"),
}
AMBIGUOUS = {
    "a table": "0.1 0.2\n0.3 0.4",
    "one line": "0.1,0.2,0.3",
    "numbered integer scores": "1,80\n2,75\n3,91",
    "label or integer part": "1,61\n1,55\n1,70",
    "negative label or integer part": "-1,61\n-1,55\n-1,70",
    "label or thousands": "1,612.34\n1,550.10\n1,703.00",
    "label or decimal": "61,1\n55,1\n70,1",
    "shuffled index or integer part": "2,91\n0,80\n3,75\n1,12",
    "subject ID or integer part": "1,9\n1,8\n1,7\n2,9\n2,5\n2,6\n5,4\n5,3",
    "unquoted decimal commas": "1,0,61\n1,0,9\n1,0,55",
    "both classes": "0.9 1\n0.1 0",
    "both classes under a header": "label,score\n1,61\n0,55",
    "both classes in words": "genuine 0.9\nimpostor 0.1",
    "four columns": "a a p1 0.9\nb a p1 0.1",
    "numbered percentages": "1 83.5%\n2 71.2%\n3 90.1%",
    "a title with a number": "Experiment 3\nann 0.8\nbo 0.7",
    "pandas' header": "0\n0.83\n0.71",
    "ragged": "0.1\n0.2\n3 0.3\n0.4",
    "a word": "0.1\nfailed\n0.3",
    "bob's CSV": "bio_ref_subject_id,probe_subject_id,score\na,a,0.5",
}


@pytest.mark.parametrize("form", READABLE)
def test_lists_that_can_be_read(form, tmp_path):
    (tmp_path / "a").write_text(READABLE[form])
    assert read_score_list(tmp_path / "a").tolist() == SCORES


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_lists_that_are_rejected(form, tmp_path):
    (tmp_path / "a").write_text(AMBIGUOUS[form])
    with pytest.raises(InputError):
        read_score_list(tmp_path / "a")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label,score\n1,61\n1,55", [61, 55]),
        ("label,score\n0,61\n0,55", [61, 55]),
        ("# score,label\n61,1\n55,1", [61, 55]),
        ("Index, Similarity\n1,61\n2,55", [61, 55]),
        ("id,value\n3,61\n7,55", [61, 55]),
        ("label,score\n1,612.34\n1,550.10", [612.34, 550.1]),
        ("0,612.34\n0,550.10", [612.34, 550.1]),
        ('"1","61"\n"1","55"', [61, 55]),
        ("1\t61\n1\t55", [61, 55]),
        ("label,score\n1,\n1,55", [np.nan, 55]),
        ("label;score;\n1;1\u00a0234,5;\n1;0,5;", [1234.5, 0.5]),
        ("score\n1,61\n1,55", [1.61, 1.55]),
        ("0,61\n0,55", [0.61, 0.55]),
        ("First run, impostors\n0,61\n0,55", [0.61, 0.55]),
    ],
)
def test_a_comma_between_digits(text, expected, tmp_path):
    (tmp_path / "a").write_text(text, "utf-8")
    np.testing.assert_array_equal(read_score_list(tmp_path / "a"), expected)


def test_failures_are_counted_and_distances_get_a_hint(tmp_path, capsys):
    rows = "a,a,0\nb,a,1\nb,b,0.2\na,b,2\nb,b,nan\na,b,\n"
    (tmp_path / "s.csv").write_text("bio_ref_subject_id,probe_subject_id,score\n" + rows)
    assert main(["metrics", str(tmp_path / "s.csv"), "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["eer"], metrics["mated"], metrics["failures_to_acquire"]) == (1, 2, 2)
    assert "distances" in metrics["hint"]


@pytest.mark.parametrize("mated_fraction", [0.02, 0.5])
@pytest.mark.slow
def test_20000_subjects_and_a_million_scores_take_under_1_5_gb(mated_fraction, tmp_path):
    rng = np.random.default_rng(0)
    probe_ids, is_mated = np.arange(10**6) % 20_000, rng.random(10**6) < mated_fraction
    reference_ids = np.where(
        is_mated, probe_ids, (probe_ids + rng.integers(1, 20_000, 10**6)) % 20_000
    )
    scores = rng.normal(2.0 * is_mated)
    table = {"bio_ref_subject_id": reference_ids, "probe_subject_id": probe_ids, "score": scores}
    pd.DataFrame(table).to_csv(tmp_path / "s.csv", index=False)
    # A small intermediate process, since a child's peak memory starts from its parent's size.
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)"
    command = [sys.executable, "-m", "torchface", "metrics", "s.csv", "--json"]
    process = subprocess.run(
        [sys.executable, "-c", f"{measure}[2].ru_maxrss)", *command],
        cwd=tmp_path, env=os.environ, capture_output=True, text=True, check=True,
    )  # fmt: skip
    output, kilobytes = process.stdout.rsplit(maxsplit=1)
    metrics = json.loads(output)
    assert metrics["eer"] == pytest.approx(oracles.compute_eer(scores[is_mated], scores[~is_mated]))
    assert metrics["eer_low"] < metrics["eer"] < metrics["eer_high"] < metrics["eer"] + 0.005
    assert int(kilobytes) * 1024 < 1.5e9


@pytest.mark.parametrize("text", ["1,\n1,\n1,\n", ";0\n;0\n"])
def test_labels_beside_empty_cells_are_not_read_as_scores(text, tmp_path):
    (path := tmp_path / "scores.csv").write_text(text)
    with pytest.raises(InputError, match="no scores"):
        read_score_list(path)
