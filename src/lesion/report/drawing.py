"""What all figures share."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from lesion.core.requests import Floats
from lesion.core.text import printable

BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#666666"
MARKS = {
    "modular": ("o", BLUE),
    "specific": ("P", BLUE),
    "boundary": ("D", GREEN),
    "inconclusive": ("s", ORANGE),
    "entangled": ("^", RED),
    "within_null": ("v", GREY),
    "uninformative": ("x", GREY),
}
PAGE_WIDTH, MOST_NUMBERS = 10.0, 200
"""Inches, and cells of a heatmap that get their number written in."""
MOST_LINES = 5
"""Of labels stacked over one point."""
WIDER_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "PingFang SC", "Microsoft YaHei", "Noto Sans Devanagari")


@cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in WIDER_FONTS if name in installed), "sans-serif"]


@contextmanager
def styled() -> Iterator[None]:
    style: Any = {
        "font.family": _fonts(),
        "font.size": 8.5,
        "text.parse_math": False,  # an axis may be called $x$
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titley": 1.0,
        "axes.titlesize": 9.5,
        "legend.fontsize": 7.5,
        "legend.framealpha": 0.6,
        "lines.markersize": 5,
        "svg.fonttype": "none",  # the browser shapes Arabic and finds Chinese glyphs
        "svg.hashsalt": "lesion",
        "pdf.fonttype": 42,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def rendered(figure: Figure, kind: str) -> bytes:
    stream = BytesIO()
    unstamped = {"svg": {"Date": None, "Creator": None, "Format": None, "Type": None}, "pdf": {"CreationDate": None}}
    with styled():
        figure.savefig(stream, format=kind, metadata=unstamped.get(kind), dpi=150)
    return stream.getvalue()


def panels(
    titles: Sequence[str], width: float, height: float, left: float = 0.7, bottom: float = 0.55
) -> tuple[Figure, list[Any]]:
    """Plots of this size in inches. Margins are set outright, since automatic layout draws everything twice."""
    right, top = 0.35, 0.35
    cell_width, cell_height = left + width + right, bottom + height + top
    columns = max(1, min(len(titles), int(PAGE_WIDTH // cell_width)))
    rows = -(-len(titles) // columns)
    figure, plots = Figure((columns * cell_width, rows * cell_height)), []
    for index, title in enumerate(titles):
        x, y = index % columns * cell_width + left, (rows - 1 - index // columns) * cell_height + bottom
        box = np.array([x, y, width, height]) / np.tile(figure.get_size_inches(), 2)
        plots.append(figure.add_axes(tuple(box), title=short(title, 70)))
        plots[-1].locator_params(nbins=5)
    return figure, plots


def short(label: str, most: int = 24) -> str:
    return printable(label if len(label) <= most else label[: most - 1] + "…")


def errors(values: Sequence[float], bounds: Sequence[tuple[float, float]]) -> tuple[Floats, Floats]:
    """As `errorbar` takes them."""
    return np.array(values), np.abs(np.array(bounds).T - values)


def label_points(plot: Any, points: Mapping[str, tuple[float, float]]) -> None:
    """A label that would cover another moves up. Call it last, since it needs the plot's limits."""
    size = 8.5 if len(points) < 12 else 6
    plot.autoscale_view()
    taken: list[Bbox] = []
    for label, point in sorted(points.items(), key=lambda each: -each[1][0]):
        x, y = plot.transData.transform(point) * 72 / plot.figure.dpi
        lifts = [4 + line * (size + 1) for line in range(MOST_LINES)]
        boxes = {lift: Bbox.from_bounds(x + 4, y + lift, 0.6 * size * len(short(label)), size) for lift in lifts}
        lift = next((lift for lift, box in boxes.items() if not box.count_overlaps(taken)), lifts[0])
        taken.append(boxes[lift])
        leader = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "relpos": (0, 0)} if lift > lifts[0] else None
        plot.annotate(short(label), point, (4, lift), textcoords="offset points", fontsize=size, arrowprops=leader)


def heatmap(
    plot: Any, values: Floats, rows: Sequence[str], columns: Sequence[str], numbers: bool = True, top: float = 1e-9
) -> None:
    """`top` is the least value that gets the darkest colour."""
    top = max(top, float(np.nanmax(values)))
    image = plot.imshow(values, cmap="Blues", vmin=0, vmax=top, aspect="auto", interpolation="none")
    step = 1 + len(columns) // 33
    upright = (
        sum(len(column) + 1 for column in columns[::step]) > 14 * plot.get_position().width * plot.figure.get_figwidth()
    )
    plot.set_xticks(range(0, len(columns), step), map(short, columns[::step]), rotation=90 if upright else 0)
    plot.set_yticks(range(len(rows)), map(short, rows))
    plot.tick_params(length=0)
    if numbers and values.size <= MOST_NUMBERS:
        for (row, column), value in np.ndenumerate(values):
            if np.isfinite(value):
                plot.text(
                    column,
                    row,
                    f"{value:z.2f}",
                    ha="center",
                    va="center",
                    size=7.5,
                    color="white" if value > 0.6 * top else "black",
                )
    else:
        plot.figure.colorbar(image, ax=plot, fraction=0.04, pad=0.02)
