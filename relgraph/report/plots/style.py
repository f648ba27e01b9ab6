"""What the figures share."""

import math
import textwrap
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from relgraph.common.errors import InputError
from relgraph.graphs.drawing import Picture
from relgraph.report.columns import label
from relgraph.report.scores import as_error, is_maximised, is_percent
from relgraph.report.sources.labels import shortened

# Okabe and Ito's colours, which stay apart under every common colour blindness.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#e69f00",
    "#cc79a7",
    "#56b4e9",
)
GREY, BLACK = "#8c8c8c", "#000000"
HEAT = "cividis"
MANY_MARKS = 500
"""Beyond this, marks are pixels even in a PDF, which would otherwise be slow to open."""
MAX_LABEL = 48
MAX_SHOWN = 12
"""Tasks or panels in one figure."""

Look = dict[str, Any]
"""Keyword arguments for matplotlib."""


class NothingToPlot(InputError):
    pass


def panels(
    count: int, size: tuple[float, float] = (5.2, 3.7), columns: int = 3, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """`size` is of one panel, in inches."""
    rows, columns = math.ceil(count / columns), min(count, columns)
    figure = Picture(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes in grid[count:]:
        axes.remove()
    for axes in grid[:count]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    return figure, grid[:count]


def as_text(name: str, width: int = MAX_LABEL) -> str:
    """A user's name as a label: never mathematics, nor hidden from a legend, nor too wide."""
    name = shortened(name)
    if len(name) > 2.5 * width:  # Names of tasks differ most at their ends.
        name = f"{name[:width]}…{name[-width:]}"
    lines = textwrap.wrap(name, width, break_on_hyphens=False)
    text = "\n".join(lines).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def error_label(score: str) -> str:
    """For its values as errors."""
    turned = f"{'100 ' * is_percent(score)}\N{MINUS SIGN} " if is_maximised(score) else ""
    return turned + _score_label(score)


def _score_label(score: str) -> str:
    return as_text(label(score)) + (" (%)" if is_percent(score) else "")


def score_axis(axes: Axes, side: str, score: str, prefix: str = "") -> None:
    """An axis along which errors were plotted reads as the score. Call it last."""
    axis = getattr(axes, f"{side}axis")
    axis.set_label_text(prefix + _score_label(score))
    if is_maximised(score):
        axis.set_major_formatter(FuncFormatter(lambda error, _: f"{as_error(error, score) + 0:g}"))
        axis.set_inverted(True)


def line_styles(count: int) -> list[Look]:
    """Colour is never the only difference between two lines."""
    colours = cycle((BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK))
    pairs = zip(colours, cycle("os^Dv<>PXh"), strict=False)
    return [{"color": c, "marker": m, "markersize": 4} for c, m in islice(pairs, count)]


def legend_below(figure: Figure, columns: int = 3) -> None:
    """Outside the panels, where it hides no data. Each label shows once."""
    handles = {
        name: handle
        for axes in figure.axes
        for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if handles:
        longest = max(len(line) for name in handles for line in name.splitlines())
        if longest > 22:
            columns = max(1, min(columns, int(figure.get_figwidth() / (0.075 * longest + 0.6))))
        # A legend takes at most a third of its figure.
        lines = math.ceil(len(handles) / columns) * max(name.count("\n") + 1 for name in handles)
        figure.set_figheight(max(figure.get_figheight(), 3 * (0.2 * lines + 0.15)))
        style = {"frameon": False, "fontsize": 9, "columnspacing": 1.2}
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=columns, **style)


def log_if_wide(axes: Axes, side: str, values: pd.Series, span: float = 8) -> None:
    """Values that span this factor get a logarithmic axis."""
    if not pd.api.types.is_numeric_dtype(values) or not (positive := values[values > 0]).size:
        return
    low, high = positive.min(), positive.max()
    if high < span * low:
        return
    axis, set_scale = getattr(axes, f"{side}axis"), getattr(axes, f"set_{side}scale")
    if values.min() > 0:
        set_scale("log")
        ticks = (1, 2, 5) if high < 30 * low else (1, 3) if high < 300 * low else (1,)
        axis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if high < 8 * low else ticks))
    else:  # A small validation split is often solved.
        set_scale("symlog", linthresh=10 ** np.ceil(np.log10(low)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
