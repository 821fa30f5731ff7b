"""Line charts, as SVG for the page and as pictures of their own."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from memdet.data.annotations.drawing import font_for

PALETTE = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0891b2", "#db2777", "#a16207", "#65a30d", "#64748b", "#dc2626")
INK, MUTED, GRID = "#111827", "#6b7280", "#e5e7eb"
MOST_POINTS = 400
MOST_MARKED_POINTS = 30
PNG_DPI = 150
STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.sans-serif": ["Segoe UI", "Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "axes.edgecolor": GRID,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "text.usetex": False,
    "text.parse_math": False,  # a class name may have dollar signs
}


@dataclass(frozen=True)
class Line:
    """One curve of a chart. Its points map x to y."""

    label: str
    colour: str
    points: Mapping[float, float] | Mapping[int, float]
    dashed: bool = False
    filled: bool = False
    peaks: bool = False  # thin a long line to its maxima, not its means


@dataclass(frozen=True)
class Chart:
    """A line chart. It is false if none of its lines has a point."""

    name: str  # of its PNG file
    title: str
    lines: Sequence[Line]
    x_label: str = "step"
    y_label: str = ""
    y_top: float | None = None
    logarithmic: bool = False
    mark_x: float | None = None  # where a dotted vertical line stands
    note: str = ""
    steps_per_epoch: float | None = None  # with it, epochs stand below the chart and steps above

    @property
    def legend(self) -> list[Line]:
        return [line for line in self.lines if line.points]

    def __bool__(self) -> bool:
        return bool(self.legend)

    @cached_property
    def source(self) -> str:
        """An SVG, as a data URI. The page adds the title and the legend, so that the browser draws class names."""
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            figure = Figure(figsize=(5.4, 2.9))
            height = 0.68 if self.steps_per_epoch else 0.8  # a second axis takes room at the top
            self._draw(figure.add_axes((0.12, 0.16, 0.85, height)))
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", transparent=True, metadata={"Creator": None, "Date": None})
        return data_uri("image/svg+xml", svg.getvalue())

    def picture(self) -> Image.Image:
        """The chart with its title and its legend."""
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            figure = Figure(figsize=(6.4, 4), dpi=PNG_DPI)
            axes = figure.add_axes((0.1, 0.12, 0.87, 0.7))
            self._draw(axes)
            figure.suptitle(self.title, x=0.1, y=0.97, ha="left", color=INK, size=11, weight="bold")
            if len(self.legend) > 1:
                _add_legend(axes, [line.label for line in self.legend])
            png = io.BytesIO()
            figure.savefig(png, format="png", bbox_inches="tight", facecolor="white", pil_kwargs={"compress_level": 0})
        return Image.open(png).convert("RGB")

    def _draw(self, axes: Axes) -> None:
        steps_per_unit = self.steps_per_epoch or 1
        x_label = "epoch" if self.steps_per_epoch else self.x_label
        axes.set(xlabel=x_label, ylabel=self.y_label)
        for line in self.legend:
            _plot(axes, line, steps_per_unit)
        if self.mark_x is not None:
            axes.axvline(self.mark_x / steps_per_unit, color=MUTED, linewidth=1, linestyle=":")
        _scale_y(axes, self.y_top, self.logarithmic)

        if self.x_label in ("step", "minutes"):
            axes.set_xlim(left=0)
        else:  # a recall or a threshold
            axes.set_xlim(0, 1)
        _, right = axes.get_xlim()
        _set_ticks(axes.xaxis, whole_numbers=x_label == "step" or right > 2)
        if self.steps_per_epoch:
            _add_step_axis(axes, self.steps_per_epoch)


def data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _plot(axes: Axes, line: Line, x_unit: float) -> None:
    x = np.array(list(line.points)) / x_unit
    y = np.array(list(line.points.values()), dtype=float)
    if len(x) > MOST_POINTS:  # each run of neighbours becomes one point
        starts = np.linspace(0, len(x), MOST_POINTS, endpoint=False).astype(int)
        counts = np.diff(starts, append=len(x))
        x = np.add.reduceat(x, starts) / counts
        if line.peaks:
            y = np.maximum.reduceat(y, starts)
        else:
            y = np.add.reduceat(y, starts) / counts

    linestyle, marker = "-", ""
    if line.dashed:
        linestyle = "--"
    elif len(x) <= MOST_MARKED_POINTS:
        marker = "o"
    axes.plot(x, y, color=line.colour, linewidth=1.5, linestyle=linestyle, marker=marker, markersize=3)
    if line.filled:
        axes.fill_between(x, y, color=line.colour, alpha=0.15, linewidth=0)


def _scale_y(axes: Axes, y_top: float | None, logarithmic: bool) -> None:
    if logarithmic:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        ticks_in_a_decade = (1, 2, 5) if high < 1000 * low else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=ticks_in_a_decade))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if y_top:
            axes.set_ylim(0, 1.02 * y_top)
        else:
            axes.set_ylim(0, 1.08 * axes.dataLim.y1 or 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
    axes.yaxis.set_tick_params(which="both", length=0)


def _add_step_axis(axes: Axes, steps_per_epoch: float) -> None:
    """Show the steps along the top of a chart whose own axis has epochs."""
    conversions = (lambda epochs: np.multiply(epochs, steps_per_epoch), lambda steps: np.divide(steps, steps_per_epoch))
    step_axes = axes.secondary_xaxis("top", functions=conversions)
    step_axes.set_xlabel("step")
    _set_ticks(step_axes.xaxis, whole_numbers=True)


def _set_ticks(axis: Axis, whole_numbers: bool) -> None:
    axis.set_major_locator(MaxNLocator(6, integer=whole_numbers, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_tick_params(which="both", length=0)


def _add_legend(axes: Axes, labels: Sequence[str]) -> None:
    # The labels are put in afterwards: matplotlib would leave out one that begins with an underscore.
    handles = axes.lines[: len(labels)]
    blanks = [" "] * len(labels)
    legend = axes.legend(handles, blanks, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        font, drawable = font_for(label)
        text.set_text(drawable)
        if font:
            text.set_fontproperties(FontProperties(fname=font, size=text.get_fontsize()))
