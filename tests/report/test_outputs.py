"""LaTeX tables, figures, score files and TensorBoard logs, with any method names."""

import os
import shutil
import subprocess
import sys
import unicodedata
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from sklearn.metrics import roc_auc_score, roc_curve
from support import CPU, run_verification, write_dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchface.commands.main import main
from torchface.config import VerificationConfig
from torchface.config.sweeps import Point
from torchface.experiment.loading import load_config_faces
from torchface.report import verification
from torchface.report.drawing import (
    STYLE,
    Chart,
    ChartRenderer,
    Panel,
    draw_chart,
    render_chart,
    wrap_labels,
)
from torchface.report.latex import escape_text, write_latex
from torchface.report.record import write_scores
from torchface.report.tensorboard import write_tensorboard
from torchface.report.terminal import format_cell
from torchface.studies import StudyResult
from torchface.studies.rates import build_curve_tables
from torchface.studies.sweeps import ExperimentResult

NAMES = [
    "_hidden", "[1] a&b 50% #2", "*{x}^2~$y$", r"\input{x}", "σ=2π, Ω", "Zoë-Łukasz--ß", "a/../b",
    "A/../B", "<a>|b", "脸" * 70, "ệ 😀 Ж", "a name that is far too long for any legend " * 3,
]  # fmt: skip


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_dataset(
        tmp_path_factory.mktemp("faces"), subject_count=8, images_per_subject=7, noise=1.8
    )


@pytest.fixture(scope="module")
def many_methods(manifest):
    """One method's results under each of the names."""
    result = run_verification(manifest, methods=["pca"], components=[4, 8], size=16)
    tables = {
        key: pd.concat(
            [result.tables[key].assign(method=name) for name in NAMES], ignore_index=True
        )
        for key in ("results", "summary")
    }
    trials = {(name, test): folds for name in NAMES for (_, test), folds in result.trials.items()}
    return StudyResult(tables, trials=trials)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a_b & 5% #1", r"a\_b \& 5\% \#1"),
        (r"\x{y}", r"\textbackslash{}x\{y\}"),
        ("[a]--*", "{[}a{]}-{}-{*}"),
        ("Λλµ", r"$\Lambda$$\lambda$$\mu$"),
        (unicodedata.normalize("NFD", "René"), r"Ren\'{e}"),
        ("Ж\0\n", "{[}U+0416{]}{[}U+0000{]} "),
    ],
)
def test_names_are_escaped(text, expected):
    assert escape_text(text) == expected


def test_a_papers_table_has_a_row_a_method_and_a_column_a_test(tmp_path):
    summary = pd.DataFrame(
        [("b_1", "lfw", 0.125, 0.1, 0.15, 0.875, 0.0042), ("a", "lfw", 0.5, 0.25, 0.75, 0.5, 0.01)],
        columns=["method", "test", "eer", "eer_low", "eer_high", "accuracy", "accuracy_se"],
    )
    write_latex(tmp_path / "latex", {"summary": summary})
    assert (tmp_path / "latex/eer.tex").read_text().splitlines()[5:9] == [
        r"method & lfw \\",
        r"\midrule",
        r"b\_1 & 12.50 (10.00--15.00) \\",
        r"a & 50.00 (25.00--75.00) \\",
    ]
    assert r"b\_1 & 87.50 $\pm$ 0.42 \\" in (tmp_path / "latex/accuracy.tex").read_text()


def test_the_best_eer_and_those_not_significantly_worse_are_marked(tmp_path):
    eers = {"x": [0.2, 0.1, 0.3], "y": [0.1, 0.4, 0.1], "untested": [0.1, 0.2, 0.3]}
    summary = pd.DataFrame(eers, index=[*"abc"]).melt(
        var_name="test", value_name="eer", ignore_index=False
    )
    comparisons = pd.DataFrame(
        {"test": [*"xxxyyy"], "method": [*"aabaab"], "other": [*"bccbcc"]}
    ).assign(p_value=0.001, p_holm=[0.06, 0.9, 0.04, 0.01, 1, 0.01])
    tables = {"summary": summary.reset_index(names="method"), "comparisons": comparisons}
    write_latex(tmp_path / "latex", tables)
    lines = (tmp_path / "latex/eer.tex").read_text().splitlines()
    assert lines[0].startswith("% Bold: the lowest EER")
    assert lines[-5:-2] == [
        r"a & \underline{20.00} & \textbf{10.00} & 10.00 \\",
        r"b & \textbf{10.00} & 40.00 & 20.00 \\",
        r"c & 30.00 & \textbf{10.00} & 30.00 \\",
    ]


def test_with_three_tests_intervals_have_their_own_row(tmp_path):
    rates = {"eer": [0.1, 0.2, 0.3], "eer_low": [0.05, 0.15, 0.25], "eer_high": [0.2, 0.3, 0.4]}
    summary = pd.DataFrame({"method": "m", "test": ["a", "b", "c"], **rates})
    write_latex(tmp_path / "latex", {"summary": summary})
    lines = (tmp_path / "latex/eer.tex").read_text().splitlines()
    assert lines[1] == r"\begin{tabular}{@{}lrrr@{}}"
    assert lines[7:9] == [
        r"m & 10.00 & 20.00 & 30.00 \\",
        r" & (5.00--20.00) & (15.00--30.00) & (25.00--40.00) \\",
    ]


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and poppler",
)
def test_the_tables_compile_and_print_the_names(many_methods, tmp_path):
    if not subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).stdout:
        pytest.skip("needs booktabs")
    write_latex(tmp_path / "latex", many_methods.tables)
    characters = "{}\n".join(
        escape_text(chr(code)) for code in [*range(0x500), *range(0x1E00, 0x2300)]
    )
    tables = "\n\n".join(rf"\input{{latex/{path.name}}}" for path in tmp_path.glob("latex/*"))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}"
        + f"\n\n{characters}\n"
        + r"\end{document}"
    )

    def run_program(*arguments):
        return subprocess.run(
            arguments, cwd=tmp_path, capture_output=True, check=True
        ).stdout.decode()

    run_program(
        "pdflatex", "-interaction=batchmode", "-halt-on-error", "-no-shell-escape", "paper.tex"
    )
    text = run_program("pdftotext", "paper.pdf", "-")
    assert all(name in text for name in (NAMES[1], r"\input{x}", "<a>|b", "σ=2π", "[U+0416]"))
    assert "Type 3" not in run_program("pdffonts", "paper.pdf")


def make_plots(result):
    tables = result.tables | build_curve_tables(result.trials)
    return {plot.name: plot for plot in verification.plot_rates(tables, "method")}


def test_twelve_methods_fit_a_column_and_differ_in_greyscale(many_methods):
    plots = make_plots(many_methods)
    with matplotlib.rc_context(STYLE):
        for name in ("eer_by_method", "det"):
            figure = draw_chart(plots[name].chart, missing_glyphs="脸😀")
            figure.set_dpi(STYLE["savefig.dpi"])
            bounds = figure.get_tightbbox(renderer := FigureCanvasAgg(figure).get_renderer())
            assert 0 <= bounds.x0 < bounds.x1 <= figure.get_figwidth() == 3.5
            assert 0 <= bounds.y0 < bounds.y1 <= figure.get_figheight()
            legend = figure.legends[0].get_window_extent(renderer)
            assert not any(legend.overlaps(axes.get_tightbbox(renderer)) for axes in figure.axes)
    lines = figure.legends[0].get_lines()
    assert len({(line.get_marker(), line.get_linestyle()) for line in lines}) == len(NAMES)


def test_shortened_labels_stay_different():
    labels = [f"{'脸' * 30}{middle}{'脸' * 30}" for middle in "aba"]
    first, second, third = wrap_labels(labels, "脸", 24)
    assert first == third != second


def test_an_installed_font_supplies_missing_glyphs(tmp_path, monkeypatch):
    font = TTFont(font_manager.findfont("DejaVu Sans Mono"))
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap |= {ord("측"): "A", ord("顶"): "B"}
    for name in font["name"].names:
        name.string = "TestFont" if name.nameID in (1, 4, 6, 16) else name.string
    font.save(path := str(tmp_path / "test.ttf"))
    font.close()
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [path])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    first, second = (render_chart(Chart([Panel(title)])) for title in "측顶")
    assert first.missing_glyphs == second.missing_glyphs == set()
    assert first.png != second.png
    assert b"TestFont" in first.pdf


def test_without_a_font_figures_show_code_points_and_a_note(
    manifest, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    assert render_chart(Chart([Panel("侧")])).png == render_chart(Chart([Panel("[U+4FA7]")])).png
    arguments = [f"data.path={manifest}", "size=16", "resamples=100", f"output={tmp_path}"]
    assert main(["evaluate", "quickstart", "methods=[{name: 侧光, base: pca}]", *arguments]) == 0
    assert "Noto Sans CJK" in capsys.readouterr().out
    assert "Noto Sans CJK" in (tmp_path / "report.html").read_text()


def test_workers_draw_the_same_figure_for_a_script_without_a_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys\n"
        "from torchface.report.drawing import Chart, ChartRenderer, Panel\n"
        "renderer = ChartRenderer(2)\n"
        "for title in 'abc': renderer.submit_chart(Chart([Panel(title)]))\n"
        "sys.stdout.buffer.write(list(renderer.collect_charts())[2].png)\n"
        "renderer.close()\n"
        "assert sys.platform != 'linux' or 'matplotlib' not in sys.modules\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    png = subprocess.check_output([sys.executable, script], env=environment)
    assert png == render_chart(Chart([Panel("c")])).png


@pytest.mark.skipif(sys.platform != "linux", reason="workers need fork")
def test_the_caller_draws_if_the_workers_fail(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", shutil.which("false"))
        patch.delitem(sys.modules, "matplotlib")
        renderer = ChartRenderer(2)
    with closing(renderer):
        renderer.submit_chart(chart := Chart([Panel("a")]))
        assert [rendered.png for rendered in renderer.collect_charts()] == [render_chart(chart).png]


def test_each_name_has_its_own_score_files_and_tags(many_methods, manifest, tmp_path):
    config = VerificationConfig(data={"path": manifest}, size=16, save_scores="bob")
    write_scores(tmp_path / "scores", many_methods.trials, load_config_faces(config, CPU), config)
    assert len({path.name.lower() for path in tmp_path.rglob("*.csv")}) == 2 * len(NAMES)
    assert {path.parent for path in tmp_path.rglob("*.csv")} == {tmp_path / "scores"}
    events = log_result(tmp_path / "logs", many_methods, config)
    tags = events.Tags()["scalars"]
    assert sum(tag.startswith("final_eer/") and tag.count("/") == 2 for tag in tags) == 24


def log_result(directory, result, config):
    experiment = ExperimentResult(config, [Point(0, {}, config)], [result])
    write_tensorboard(
        directory, experiment, verification.list_scalars, verification.get_final_metrics
    )
    return EventAccumulator(str(directory)).Reload()


def test_score_histograms_hold_all_folds(manifest, tmp_path):
    result = run_verification(
        manifest, methods=["pca"], size=16, protocol="strangers", tests="side-light"
    )
    events = log_result(tmp_path, result, VerificationConfig())
    (histogram,) = events.Histograms("scores/side-light/pca/mated")
    assert histogram.histogram_value.num == result.tables["summary"]["mated"].item()


def test_det_curves_and_all_summary_rates_are_logged(manifest, tmp_path):
    result = run_verification(manifest, methods=["pca"], size=16, threshold_from="side-light")
    result.curves = build_curve_tables(result.trials)
    events = log_result(tmp_path, result, VerificationConfig())
    row = result.tables["summary"].set_index("test").loc["large-turn"]
    for rate in ("eer", "rank1", "auc", "fmr", "fnmr", "hter"):
        assert events.Scalars(f"final_{rate}/large-turn/pca")[0].value == pytest.approx(row[rate])
    (trials,) = result.trials["pca", "large-turn"]
    fmr, true_match_rate, _ = roc_curve(trials.mated.flatten(), trials.scores.flatten())
    curve = {point.step: point.value for point in events.Scalars("det/large-turn/pca")}
    expected = {step: 1 - true_match_rate[fmr <= step / 10_000].max() for step in curve}
    assert curve == pytest.approx(expected)
    assert curve[1] > curve[5000]


@pytest.mark.parametrize(
    ("rate", "expected"), [(0, "0.00"), (-1e-17, "0.00"), (1.2e-5, "0.0012"), (0.125, "12.50")]
)
def test_only_a_zero_rate_reads_as_zero(rate, expected):
    assert format_cell("fmr", rate) == expected


def test_the_roc_pools_the_folds_of_pairs(manifest, tmp_path):
    pairs = [(a, b, shot) for a in range(5) for b in range(a, 5) for shot in range(1, 5)]
    rows = [f"p{a}/0.png,p{b}/{shot}.png,{int(a == b)}" for a, b, shot in pairs]
    (tmp_path / "pairs.csv").write_text("\n".join(["path1,path2,same", *rows]))
    results = run_verification(manifest, methods=["pca"], size=16, pairs=tmp_path / "pairs.csv")
    (folds,) = results.trials.values()
    folds.append(replace(folds[0], scores=folds[0].scores + 0.3))
    plots = make_plots(results)
    assert "cmc" not in plots
    fmr, true_match_rate = plots["roc"].data[["fmr", "true_match_rate"]].to_numpy().T
    same, scores = (np.concatenate([getattr(r, k) for r in folds]) for k in ("mated", "scores"))
    assert -np.diff(fmr) @ true_match_rate[1:] == pytest.approx(roc_auc_score(same, scores))
