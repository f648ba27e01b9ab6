"""Scores against costs."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from relgraph.common.arguments import public
from relgraph.report.columns import NO_WIDTHS, USERS_COST, cost_in_words, label
from relgraph.report.costs import on_the_front
from relgraph.report.gains import scalings_in, with_curves
from relgraph.report.plots import style
from relgraph.report.plots.style import NothingToPlot, as_text, legend_below, panels
from relgraph.report.results import Results
from relgraph.report.scaling import Scaling

MAX_CURVES = 7
MAX_PANELS = 6
ROOM = np.array([-0.3, 0.3])
_OWN_COST: style.Look = {"color": style.BLACK, "marker": "*", "markersize": 10}


def _looks(scalings: list[Scaling]) -> dict[str, style.Look]:
    """The same in every panel. The dense models come first, then those of the best scores."""
    points = pd.concat([scaling.points for scaling in scalings])
    is_own = points["widths"] == NO_WIDTHS
    ranked = points[~is_own].sort_values(["baseline", "error"], ascending=[False, True])
    names = sorted(ranked["model"].unique()[:MAX_CURVES])
    return dict(zip(names, style.line_styles(len(names)), strict=True))


def _mark_own_costs(axes: Axes, points: pd.DataFrame, cost: str) -> None:
    own = points[points["widths"] == NO_WIDTHS].dropna(subset=cost)[: style.MAX_SHOWN]
    for name, x, y in own[["model", cost, "error"]].itertuples(index=False):
        axes.plot(x, y, ls="", label="at its own cost", **_OWN_COST)
        shift = {"xytext": (-6, -9), "textcoords": "offset points"}
        axes.annotate(as_text(name, 30), (x, y), size=7, ha="right", **shift)  # type: ignore[arg-type]


def _cost_axis(axes: Axes, column: str) -> None:
    name = column.removeprefix(USERS_COST)
    axes.set(xscale="log", xlabel=as_text(label(name)))
    low, high = axes.get_xlim()
    steps = (1, 1.5, 2, 3, 5, 7) if high < 5 * low else (1, 2, 5) if high < 40 * low else (1, 3)
    axes.xaxis.set_major_locator(LogLocator(subs=steps if high < 400 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: cost_in_words(value, name)))
    axes.xaxis.set_minor_formatter(NullFormatter())


@public
def plot_scaling(results: Results, cost: str | None = None) -> Figure:
    """Means, and curves in 95% bands between each model's own costs; for seven models.

    By default, against the cost that was matched and against latency.
    """
    chosen = with_curves(results) if cost is None else scalings_in(results, cost)
    if not (chosen := [scaling for scaling in chosen if scaling.series][:MAX_PANELS]):
        raise NothingToPlot("no model has this cost at four budgets")
    figure, grid = panels(len(chosen), (5.2, 4.4), columns=2)
    looks = _looks(chosen)
    for axes, scaling in zip(grid, chosen, strict=True):
        for name, points, curve, _ in (own for own in scaling.series if own.name in looks):
            look, dashes = looks[name], "" if curve else ":"
            axes.plot(points["cost"], points["error"], ls=dashes, label=as_text(name, 40), **look)
            if curve:
                costs = np.geomspace(curve.span[0], curve.span[1], 50)
                axes.plot(costs, curve.law.score(costs)[0], color=look["color"], lw=1.3)
                axes.fill_between(costs, *curve.band(costs), color=look["color"], alpha=0.12, lw=0)
        _mark_own_costs(axes, scaling.points, scaling.cost)
        _cost_axis(axes, scaling.column)
        style.log_if_wide(axes, "y", scaling.points["error"], span=3)
        low, high = scaling.points["error"].agg(["min", "max"])
        if low > 0 and high > low:  # A band without bounds would flatten all else.
            axes.set_ylim(np.clip(axes.get_ylim(), *np.array([low, high]) * (high / low) ** ROOM))
        style.score_axis(axes, "y", scaling.error)
        axes.set_title(as_text(scaling.name), size=10)
    legend_below(figure, 3)
    return figure


@public
def plot_pareto(results: Results, cost: str | None = None) -> Figure:
    """Every model's mean against a cost, or against each recorded one, with the Pareto front."""
    shown = [
        (scaling, column)
        for scaling in scalings_in(results, cost)
        for column in scaling.recorded
        if column == scaling.cost or (cost is None and column != "tune_flops")
        if scaling.points[column].max() > 1.1 * scaling.points[column].min() or cost
    ][:MAX_PANELS]
    if not shown or (cost is None and max(len(scaling.points) for scaling, _ in shown) < 3):
        raise NothingToPlot("too few models differ in a cost")
    figure, grid = panels(len(shown), (3.7, 3.3) if len(shown) > 1 else (5.6, 4.4))
    looks = _looks([scaling for scaling, _ in shown])
    for axes, (scaling, column) in zip(grid, shown, strict=True):
        points = scaling.points.dropna(subset=column).astype({column: float}).sort_values(column)
        others = points[~points["model"].isin(looks) & (points["widths"] != NO_WIDTHS)]
        if len(others):
            is_many = len(others) > style.MANY_MARKS
            grey: style.Look = {"color": style.GREY, "ms": 3, "rasterized": is_many}
            axes.plot(others[column], others["error"], ".", label="others", **grey)
        for name, own in points[points["model"].isin(looks)].groupby("model"):
            axes.plot(own[column], own["error"], ls="", label=as_text(name, 40), **looks[name])
        front = points[on_the_front(points[column], points["error"])]
        edge = (
            np.r_[front[column], points[column].max()],
            front["error"].iloc[[*range(len(front)), -1]],
        )
        axes.step(*edge, where="post", color=style.GREY, lw=1, zorder=0, label="Pareto front")
        _mark_own_costs(axes, points, column)
        _cost_axis(axes, column)
        style.log_if_wide(axes, "y", points["error"], span=3)
        style.score_axis(axes, "y", scaling.error)
        if len({each.name for each, _ in shown}) > 1:
            axes.set_title(as_text(scaling.name, 36), size=9)
    legend_below(figure, 4)
    return figure
