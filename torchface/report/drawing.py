"""Charts as plain data, and their rendering with Matplotlib, in worker processes if possible.

A chart has the width of a journal's column, so its text is printed at the size set here. Lengths
are in inches. Workers import this module, so it imports neither torch nor pandas, and it imports
Matplotlib only to draw.
"""

from __future__ import annotations

import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from multiprocessing import get_context
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Both come with Matplotlib. STIX matches a journal's Times, and is faster to embed.
FONT_FAMILIES = ["STIXGeneral", "DejaVu Sans"]
FONT_SIZE = 8
LINE_SPACING = 1.1  # the font's own spacing would exceed the margins
LINE_HEIGHT = 1.2 * FONT_SIZE / 72
COLUMN_WIDTH = 3.5
MAX_COLUMN_PANELS = 12  # a chart with more panels has the width of the page
MAX_WORKERS = 12  # a report has about this many figures
STYLE: dict[Any, Any] = {
    "font.family": FONT_FAMILIES,
    "font.size": FONT_SIZE,
    "text.parse_math": False,  # names may contain dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType: publishers reject the default, Type 3
    "axes.titlesize": FONT_SIZE,
    "axes.titlepad": 4,
    "axes.labelpad": 2,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.7,
    **{f"{axis}tick.major.{name}": 2 for axis in "xy" for name in ("size", "pad")},
    "savefig.dpi": 200,
}


class Line(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    style: dict[str, Any]  # keyword arguments of `Axes.plot`; a `label` adds a legend entry
    interval: np.ndarray | None = None  # (2, N) bounds of the measured quantity


@dataclass
class Panel:
    title: str = ""
    lines: list[Line] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of `Axes.set`
    image: np.ndarray | None = None
    x_markers: dict[str, float] = field(default_factory=dict)  # vertical lines, by legend label


@dataclass
class Chart:
    panels: list[Panel]
    x_label: str = ""
    y_label: str = ""
    type: Literal["lines", "heatmaps", "images"] = "lines"
    x_ticks: Mapping[float, str] = field(default_factory=dict)  # by default, a few integers
    y_ticks: Mapping[float, str] = field(default_factory=dict)
    x_categories: Sequence[str] = ()  # names at 0, 1, 2, …, in place of numeric ticks
    y_categories: Sequence[str] = ()
    top_label: str = ""  # of a second x axis, or of a heatmap's colour bar
    top_ticks: Mapping[float, str] = field(default_factory=dict)
    column_count: int = 0  # 0 chooses from the panel count
    panel_height: float = 0


class RenderedChart(NamedTuple):
    png: bytes
    pdf: bytes
    width: float
    missing_glyphs: set[str]  # the characters that no installed font has


class ChartRenderer:
    """Renders charts on `worker_count` cores, while the caller does other work.

    Forking the caller is unsafe with CUDA and threads, and `multiprocessing`'s other start methods
    import the caller's main script again. So a new interpreter is started at once, imports
    Matplotlib while the study runs, and forks the workers. It exits when its stdin closes, even
    if the caller is killed.

    The caller draws the charts itself if it has one core, if it has already imported Matplotlib
    (a small job would wait for the new interpreter), or if that interpreter fails.
    """

    def __init__(self, worker_count: int) -> None:
        self._charts, self._rendered = list[Chart](), list[RenderedChart]()
        self._process: Any = None
        if worker_count > 1 and sys.platform == "linux" and "matplotlib" not in sys.modules:
            code = f"import {__name__} as m; m.serve_charts({min(worker_count, MAX_WORKERS)})"
            with suppress(OSError):
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", code],
                    env=os.environ | {"PYTHONPATH": ":".join(sys.path), "OMP_NUM_THREADS": "1"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    process_group=0,  # Ctrl-C reaches only the caller, which then calls `close`
                )

    def submit_chart(self, chart: Chart) -> None:
        self._charts.append(chart)
        if self._process:
            with suppress(OSError):
                pickle.dump(chart, self._process.stdin)
                self._process.stdin.flush()

    def collect_charts(self) -> Iterator[RenderedChart]:
        """Yield the submitted charts in order, each as soon as it is ready. Each is drawn once."""
        yield from self._rendered
        for chart in self._charts[len(self._rendered) :]:
            self._rendered.append(self._receive_chart() or render_chart(chart))
            yield self._rendered[-1]

    def _receive_chart(self) -> RenderedChart | None:
        if self._process:
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                self._process.stdin.close()
                return pickle.load(self._process.stdout)
        self.close()  # after a failure, later output may not be the next chart
        return None

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(BrokenPipeError), self._process:  # close the pipes, and wait
                self._process = None


def serve_charts(worker_count: int) -> None:
    """Render the pickled charts on stdin to stdout. This is `ChartRenderer`'s subprocess."""
    gc.disable()  # the process is short-lived
    render_chart(Chart([Panel("warm-up μ")]))  # load the backends and fonts once, before the fork
    with ProcessPoolExecutor(worker_count, get_context("fork")) as pool:
        futures = []
        with suppress(EOFError):
            while True:
                futures.append(pool.submit(render_chart, pickle.load(sys.stdin.buffer)))
        for future in futures:
            pickle.dump(future.result(), sys.stdout.buffer)
            sys.stdout.flush()


def render_chart(chart: Chart) -> RenderedChart:
    import matplotlib

    texts = [chart.x_label, *chart.x_categories, *chart.y_categories]
    for panel in chart.panels:
        texts += [panel.title, *(line.style.get("label", "") for line in panel.lines)]
    families, missing_glyphs = find_fonts("".join(texts))
    png, pdf = BytesIO(), BytesIO()
    with matplotlib.rc_context(STYLE | {"font.family": families}):
        figure = (
            _draw_images(chart) if chart.type == "images" else draw_chart(chart, missing_glyphs)
        )
        figure.savefig(png, format="png", pil_kwargs={"compress_level": 3})
        figure.savefig(pdf, format="pdf", dpi=300)
    return RenderedChart(png.getvalue(), pdf.getvalue(), figure.get_figwidth(), missing_glyphs)


def find_fonts(text: str) -> tuple[list[str], set[str]]:
    """Return the font families that `text` needs, and the characters that no installed font has."""
    from matplotlib import font_manager
    from matplotlib.ft2font import FT2Font

    families, missing = list(FONT_FAMILIES), set(map(ord, "".join(text.split())))
    for family in FONT_FAMILIES:
        missing -= font_manager.get_font(font_manager.findfont(family)).get_charmap().keys()
    # Not Matplotlib's cached list, which lacks the fonts that were installed after its first run.
    paths = font_manager.findSystemFonts() if missing else []
    for path in sorted(paths, key=lambda path: ("Regular" not in path, path)):
        with suppress(OSError, RuntimeError):  # a damaged font
            if missing and (font := FT2Font(path)).scalable and missing & font.get_charmap().keys():
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= font.get_charmap().keys()
    return families, set(map(chr, missing))


def wrap_labels(
    labels: Iterable[str], missing_glyphs: Collection[str], width: int, max_lines: int = 2
) -> list[str]:
    """Fit labels into `max_lines` of `width` characters, and keep different labels different.

    A missing glyph becomes its code point, and a label that is too long loses its middle.
    """
    code_points = {ord(character): f"[U+{ord(character):04X}]" for character in missing_glyphs}
    wrapped_labels, first_labels = [], dict[str, str]()
    for number, label in enumerate(labels, 1):
        text = label.translate(code_points)
        # A CJK character is over twice as wide as a letter.
        is_wide = any(unicodedata.east_asian_width(character) in "WF" for character in text)
        line_width = 2 * width // 5 if is_wide else width
        if len(text) > (max_length := max_lines * line_width):
            text = f"{text[: max_length // 2 - 1]}…{text[-(max_length // 2) :]}"
        if first_labels.setdefault(text, label) != label:
            text = text.replace("…", f"…#{number}…", 1)
        if len(lines := textwrap.wrap(text, line_width)) > max_lines:
            line_width = -(-len(text) // max_lines)
            lines = [text[start : start + line_width] for start in range(0, len(text), line_width)]
        wrapped_labels.append("\n".join(lines))
    return wrapped_labels


def _measure_width(labels: Iterable[str]) -> float:
    """Return the width of the longest line of any label."""
    from matplotlib.backends.backend_agg import RendererAgg
    from matplotlib.font_manager import FontProperties

    font, dpi = FontProperties(size=FONT_SIZE), STYLE["savefig.dpi"]
    measure = RendererAgg(1, 1, dpi).get_text_width_height_descent
    widths = [measure(line, font, False)[0] for label in labels for line in label.splitlines()]
    return max(widths, default=0) / dpi


def _count_lines(labels: Iterable[str]) -> int:
    return max((len(label.splitlines()) for label in labels), default=0)


def draw_chart(chart: Chart, missing_glyphs: Collection[str] = ()) -> Figure:
    """Lay out the panels, with one legend below them.

    The margins are computed here, since Matplotlib's layout engines take longer than the drawing.
    """
    from matplotlib.figure import Figure

    panel_count = len(chart.panels)
    is_page_wide = panel_count > MAX_COLUMN_PANELS and not chart.column_count
    column_count = chart.column_count or (4 if is_page_wide else min(2, panel_count))
    row_count = -(-panel_count // column_count)
    width = 2 * COLUMN_WIDTH if is_page_wide else COLUMN_WIDTH
    titles = wrap_labels(
        (panel.title for panel in chart.panels), missing_glyphs, 52 // min(2, column_count)
    )
    x_names = wrap_labels(chart.x_categories, missing_glyphs, 26, max_lines=1)
    y_names = wrap_labels(chart.y_categories, missing_glyphs, 26, max_lines=3)
    are_names_rotated = (_measure_width(x_names) + 0.05) * len(x_names) > 0.8 * width

    left = _measure_width(y_names) + 0.12 if y_names else 0.56 if column_count == 1 else 0.47
    right = 0.6 if chart.type == "heatmaps" else 0.1
    title_offset = 0.33 if chart.top_ticks else 0
    top = title_offset + 0.08 + LINE_HEIGHT * _count_lines(titles)
    bottom = 0.36 + (_measure_width(x_names) if are_names_rotated else 0)
    panel_height = max(
        chart.panel_height or (1.9 if column_count == 1 else 1.15),
        len(y_names) * (0.06 + 0.12 * _count_lines(y_names)),
    )
    column_gap, row_gap = 0.34, top + bottom - 0.13
    panel_width = (width - left - right - (column_count - 1) * column_gap) / column_count

    figure = Figure((width, 1))
    for index, (panel, title) in enumerate(zip(chart.panels, titles, strict=True)):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.set_title(title, y=1 + title_offset / panel_height, linespacing=LINE_SPACING)
        axes.set_ylabel(chart.y_label if index % column_count == 0 else "")
        axes.yaxis.set_label_coords((0.15 - left) / panel_width, 0.5)
        axes.xaxis.set_label_coords(0.5, 0)  # a fixed position skips the measuring of the ticks
        _draw_panel(axes, panel, chart)
        if x_names:
            axes.set_xticks(range(len(x_names)), x_names, rotation=90 if are_names_rotated else 0)
        if y_names:
            axes.set_yticks(range(len(y_names)), y_names, linespacing=LINE_SPACING)
            axes.grid(False, axis="y")
    bottom += (legend_height := _add_legend(figure, missing_glyphs))
    height = top + row_count * panel_height + (row_count - 1) * row_gap + bottom
    figure.set_figheight(height)
    figure.supxlabel(
        wrap_labels([chart.x_label], missing_glyphs, 60, max_lines=1)[0],
        x=(left + width - right) / 2 / width,
        y=(legend_height + 0.05) / height,
        size=FONT_SIZE,
    )
    figure.subplots_adjust(
        *(left / width, bottom / height, 1 - right / width, 1 - top / height),
        wspace=column_gap / panel_width,
        hspace=row_gap / panel_height,
    )
    return figure


def _draw_panel(axes: Axes, panel: Panel, chart: Chart) -> None:
    for x, y, style, interval in panel.lines:
        axes.plot(x, y, **style)
        if interval is None:
            continue
        if chart.y_categories:
            axes.hlines(y, *interval, color=style["color"])
        elif len(x) == 1 or style["linestyle"] == "none":
            axes.vlines(x, *interval, color=style["color"])
        else:
            axes.fill_between(x, *interval, color=style["color"], alpha=0.1, linewidth=0)
    for label, position in panel.x_markers.items():
        axes.axvline(position, color="black", linestyle=":", label=label)
    if panel.image is not None:
        _draw_heatmap(axes, panel.image, chart.top_label)
    if panel.options.get("ylim") == (0, None):  # leave a margin above, in proportion to the axis
        axes.update_datalim([(0, 0)], updatex=False)
    axes.set(**panel.options)
    axes.minorticks_off()
    if chart.x_ticks:
        axes.set_xticks(list(chart.x_ticks), chart.x_ticks.values())
    elif not chart.y_categories:
        axes.locator_params("x", nbins=4, integer=True, min_n_ticks=1)
    if chart.y_ticks:
        axes.set_yticks(list(chart.y_ticks), chart.y_ticks.values())
    elif axes.get_yscale() == "log":
        axes.yaxis.set_major_formatter("{x:g}")
    if chart.top_ticks:
        top_axes = axes.secondary_xaxis("top", xlabel=chart.top_label)
        top_axes.set_xticks(list(chart.top_ticks), chart.top_ticks.values())
        top_axes.minorticks_off()


def _draw_heatmap(axes: Axes, values: np.ndarray, label: str) -> None:
    image = axes.imshow(values, cmap="Blues", aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if value > 0.4 * values.min() + 0.6 * values.max() else "black"
        axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=colour)
    axes.grid(False)
    bar_axes = axes.inset_axes((1.03, 0, 0.04, 1))
    axes.figure.colorbar(image, bar_axes, label=label)
    bar_axes.locator_params("y", nbins=4)


def _add_legend(figure: Figure, missing_glyphs: Collection[str]) -> float:
    """Add the labelled lines of all panels to one legend, and return its height."""
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if not (labels := wrap_labels(handles, missing_glyphs, 52)):
        return 0
    max_columns = max(1, int(figure.get_figwidth() / (_measure_width(labels) + 0.5)))
    row_count = -(-len(labels) // max_columns)
    legend = figure.legend(
        handles.values(), labels, loc="lower center", ncols=-(-len(labels) // row_count),
        handlelength=2.8, handletextpad=0.5, columnspacing=1, labelspacing=0.3, borderaxespad=0,
    )  # fmt: skip
    for text in legend.get_texts():
        text.set_linespacing(LINE_SPACING)
    return 0.06 + LINE_HEIGHT * (1.15 * row_count + "".join(labels).count("\n"))


def _draw_images(chart: Chart) -> Figure:
    """Draw the panels' greyscale images side by side."""
    from matplotlib.figure import Figure

    images = {panel.title: np.asarray(panel.image) for panel in chart.panels}
    ratios = [image.shape[1] / image.shape[0] for image in images.values()]
    height, top = min(2.5, 0.96 * COLUMN_WIDTH / sum(ratios)), 0.2 if any(images) else 0
    figure = Figure((COLUMN_WIDTH, height + top + 0.02))
    figure.subplots_adjust(0.01, 0.01, 0.99, height / (height + top), wspace=0.04)
    grid = figure.subplots(1, len(images), squeeze=False, width_ratios=ratios)
    for axes, (title, image) in zip(grid[0], images.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="antialiased")
        axes.set_title(title)
        axes.set_axis_off()
    return figure
