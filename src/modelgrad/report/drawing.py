"""Plots drawn with matplotlib in one style: as SVG for a page, or as a picture file."""

import io
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.figure
import matplotlib.style
import numpy as np
from jaxtyping import Int
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from modelgrad import storage
from modelgrad.report.content import Figure, Mark, Plot

# In points. The margins are fixed, since fitting them to the labels would double the time.
WIDTH, HEIGHT = 360, 200
LEFT, BOTTOM, RIGHT, TOP = 44, 20, 14, 14
MOST_POINTS = 1200
GREY = "#5b6675"
STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#c5ccd6",
    "axes.formatter.limits": (-3, 6),
    "axes.grid": True,
    "axes.labelcolor": GREY,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titley": 1.06,
    "axes.xmargin": 0.02,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.15,
    "grid.color": "#eceff3",
    "legend.frameon": False,
    "lines.linewidth": 1.7,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "xtick.bottom": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "ytick.left": False,
    "ytick.major.size": 1,
}
LINES: dict[str, dict] = {
    "line": {},
    "broad": {"linewidth": 4.5, "alpha": 0.6, "solid_capstyle": "round"},
    "dashed": {"linestyle": (0, (3, 2)), "linewidth": 1.4},
    "faint": {"linewidth": 1, "alpha": 0.55},
    "dots": {"linestyle": "", "marker": "o", "markeredgewidth": 0},
    "cross": {"linestyle": "", "marker": "X", "markersize": 11, "markeredgecolor": "white"},
}
# matplotlib's settings are global, so two threads must not swap them at once.
_DRAWING = threading.Lock()


def svg(plot: Plot, name: str) -> str:
    """What goes inside an <svg> of WIDTH by HEIGHT. The page writes the title and the key.

    The name keeps its ids apart from those of the page's other plots.
    """
    with _styled({"svg.hashsalt": name}):
        canvas = matplotlib.figure.Figure((WIDTH / 72, HEIGHT / 72), frameon=False)
        box = np.array([LEFT, BOTTOM, WIDTH - LEFT - RIGHT, HEIGHT - BOTTOM - TOP])
        _draw(plot, canvas.add_axes(tuple(box / [WIDTH, HEIGHT, WIDTH, HEIGHT])))
        canvas.savefig(text := io.StringIO(), format="svg")
    inside = text.getvalue().partition("</metadata>")[2].rpartition("</svg>")[0]
    return re.sub(r'(?<=<g) id="\w[\w.]*"|(?<=\n) +', "", inside)


def write_picture(path: storage.PathLike, *figures: Figure, across: int = 2) -> None:
    """Figures with their titles and key, as PNG, SVG or PDF by the file's ending."""
    plots = [plot for figure in figures for plot in figure.plots]
    across = min(across, len(plots))
    down = math.ceil(len(plots) / across)
    key: dict[str, Artist] = {}
    with _styled({"svg.hashsalt": "picture"}), storage.replacing(path) as scratch:
        size = (across * WIDTH / 72, (down * (HEIGHT + 40) + 30) / 72)
        canvas = matplotlib.figure.Figure(size, layout="constrained")
        for place, plot in enumerate(plots, 1):
            axes = canvas.add_subplot(down, across, place, title=plot.title, xlabel=plot.x_label)
            key |= _draw(plot, axes)
        if key:
            canvas.legend([*key.values()], [*key], loc="outside lower left", ncols=2 * across + 1)
        canvas.savefig(scratch, dpi=130)


@contextmanager
def _styled(extra: dict[str, str]) -> Iterator[None]:
    with _DRAWING, matplotlib.style.context(["default", STYLE, extra]):
        yield


def _draw(plot: Plot, axes: Axes) -> dict[str, Artist]:
    """Returns what was drawn for each label."""
    drawn = {mark.label: _mark(mark, axes) for mark in plot.marks}
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=3))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if plot.log_y:
        _decades(plot, axes)
    if plot.y_range:
        axes.set_ylim(*plot.y_range)
    if plot.equal_units:
        axes.set_aspect("equal", adjustable="datalim")
    if plot.x_names:
        axes.set_xticks(list(plot.x_names), list(plot.x_names.values()))
        axes.grid(False, axis="x")
    return {label: artist for label, artist in drawn.items() if label}


def _mark(mark: Mark, axes: Axes) -> Artist:
    x, y = np.asarray(mark.x, float), np.asarray(mark.y, float)
    if mark.kind == "level":
        return axes.axhline(float(y), color=mark.colour, linestyle=":", linewidth=1.2)
    kept = _thinned(y)
    x, y = x[kept], np.where(np.isfinite(y), y, np.nan)[..., kept]
    if mark.kind == "band":
        return axes.fill_between(x, y[0], y[1], color=mark.colour, alpha=0.18, linewidth=0)
    look = LINES[mark.kind]
    if mark.kind == "dots":
        look = look | {"markersize": 3.2, "alpha": 0.5} if len(x) > 60 else look
    elif len(x) == 1:
        look = {"marker": "o"} | look
    return axes.plot(x, y, color=mark.colour, **look)[0]


def _thinned(y: np.ndarray) -> Int[np.ndarray, " point"]:
    """About MOST_POINTS evenly spread points, and the gaps between lines."""
    points = y.shape[-1]
    spread = np.linspace(0, points - 1, min(points, MOST_POINTS)).round().astype(int)
    gaps = np.isnan(np.atleast_2d(y)).any(0)
    return np.union1d(spread, np.flatnonzero(gaps & ~np.roll(gaps, 1)))


def _decades(plot: Plot, axes: Axes) -> None:
    """A log axis of whole decades, with plain labels: typesetting powers is slow."""
    values = np.concatenate([np.ravel(mark.y) for mark in plot.marks]).astype(float)
    powers = np.log10(values[np.isfinite(values) & (values > 0)])
    if len(powers):
        axes.set_yscale("log")
        axes.set_ylim(10 ** np.floor(powers.min()), 10 ** (np.floor(powers.max()) + 1))
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())
