"""Error against the structure of a task's graphs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, not_one_of
from relgraph.graphs.drawing import draw_ring
from relgraph.report.columns import PLAIN_MEASURES, PLANE, label
from relgraph.report.effects import measure_effects
from relgraph.report.graph_measures import graphs_of
from relgraph.report.plots import style
from relgraph.report.plots.style import NothingToPlot, as_text, error_label, legend_below, panels
from relgraph.report.results import Results, task_of
from relgraph.report.scores import with_unit
from relgraph.report.stats.noise import ALPHA
from relgraph.report.stats.regression import quadratic_band
from relgraph.report.stats.sweet_spot import bin_edges, binned_means
from relgraph.report.task import Task

MIN_GRAPHS = 4
MIN_VALUES_TO_FIT = 5


@public
def plot_sweet_spot(results: Results, task: str | None = None) -> Figure:
    """The mean error in bins of clustering and path length, with the sweet spot boxed."""
    chosen = task_of(results, task)
    if len(graphs := chosen.placed) < MIN_GRAPHS:
        raise NothingToPlot(f"{chosen.name} has fewer than {MIN_GRAPHS} graphs with measures")
    figure, (axes,) = panels(1, (5.4, 4.4))
    points = graphs[PLANE].to_numpy()
    (x, y), edges = points.T, bin_edges(points)
    means = binned_means(points, graphs["error"].to_numpy(), edges)
    mesh = axes.pcolormesh(*edges, means.T, cmap=f"{style.HEAT}_r")
    if chosen.noise and not chosen.sweet_spot:  # Mere noise should not fill the colour scale.
        middle = (np.nanmin(means) + np.nanmax(means)) / 2
        reach = 3 * chosen.noise.std / np.sqrt(graphs["seeds"].mean())
        mesh.set_clim(min(np.nanmin(means), middle - reach), max(np.nanmax(means), middle + reach))
    figure.colorbar(mesh, label=f"mean {error_label(chosen.error)}")
    if len(graphs) <= style.MANY_MARKS:
        axes.scatter(x, y, 11, "white", edgecolors="black", lw=0.5, zorder=3, label="a graph")
    if chosen.best is not None and chosen.best.name == graphs.index[0]:
        star: style.Look = {"marker": "*", "edgecolors": "black", "linewidths": 0.7, "zorder": 4}
        axes.scatter(x[0], y[0], 130, "white", label="best", **star)
    if box := chosen.sweet_spot:
        corner, far = np.array(box).T
        outline = Rectangle(corner, *(far - corner), fill=False, lw=2, color=style.VERMILION)
        outline.set(label="sweet spot", path_effects=[withStroke(linewidth=4, foreground="white")])
        axes.add_patch(outline)
    axes.use_sticky_edges = False
    axes.margins(0.03)
    axes.set(xlabel=label("clustering"), ylabel=label("path_length"))
    axes.set_title(as_text(chosen.name) + ("\n(no sweet spot)" if box is None else ""), size=10)
    legend_below(figure)
    return figure


@public
def plot_measures(
    results: Results, task: str | None = None, measures: Sequence[str] = ()
) -> Figure:
    """Error against each measure, with the baseline's band, and a quadratic where one holds."""
    chosen = task_of(results, task)
    names = [measures] if isinstance(measures, str) else list(measures or results.measures)
    known = list(dict.fromkeys((*results.measures, *PLAIN_MEASURES)))
    for name in (name for name in names if name not in known):
        raise InputError(f"{not_one_of(name, known)}; read_results(measures=...) adds others")
    names = [name for name in names if chosen.graphs[name].count() > 1]
    if not names:
        raise NothingToPlot(f"{chosen.name} has fewer than two graphs with these measures")
    figure, grid = panels(len(names), (4.0, 3.7) if len(names) > 1 else (5.2, 4), sharey=True)
    for axes, name in zip(grid, names, strict=True):
        _scatter(axes, chosen, name, _has_curve(results, chosen, name))
        _baseline_band(axes, chosen)
        axes.set_xlabel(label(name))
    for axes in grid[::3]:
        axes.set_ylabel(error_label(chosen.error))
    figure.suptitle(as_text(chosen.name), size=10)
    legend_below(figure, 3 if len(names) > 1 else 2)
    return figure


def _has_curve(results: Results, task: Task, measure: str) -> bool:
    """By the test that the table of effects gives."""
    measures = tuple(dict.fromkeys([*results.measures, measure]))
    effects = measure_effects(task, measures).set_index(["measure", "held_fixed"])["p_value"]
    return bool(effects.get((measure, "nothing"), 1) < ALPHA)


def _scatter(axes: Axes, task: Task, measure: str, has_curve: bool) -> None:
    graphs = task.graphs.dropna(subset=measure)
    x, y, stds = graphs[[measure, "error", "deviation"]].to_numpy(float).T
    many = len(x) > style.MANY_MARKS
    dots: style.Look = {"alpha": 0.35 if many else 0.85, "linewidths": 0, "rasterized": many}
    axes.scatter(x, y, 6 if many else 22, style.BLUE, label="a graph's mean", **dots)
    if not many:
        axes.vlines(x, y - stds, y + stds, style.BLUE, lw=0.7, alpha=0.5)
    if has_curve and len(np.unique(x)) >= MIN_VALUES_TO_FIT:
        grid = np.linspace(x.min(), x.max(), 100)
        curve, margin = quadratic_band(x, y, grid)
        axes.plot(grid, curve, color=style.VERMILION, lw=2, label="quadratic, 95% band")
        axes.fill_between(
            grid, curve - margin, curve + margin, color=style.VERMILION, alpha=0.2, lw=0
        )


def _baseline_band(axes: Axes, task: Task) -> None:
    if task.baseline is None:
        return
    error, margin = task.baseline["error"], task.intervals and task.intervals.baseline
    name = "baseline, 95% band" if margin else "baseline"
    axes.axhline(error, color=style.BLACK, ls="--", lw=1, label=name)
    if margin:
        axes.axhspan(error - margin, error + margin, color=style.GREY, alpha=0.2, lw=0, zorder=0)


@public
def plot_best_graphs(results: Results, task: str | None = None, count: int = 3) -> Figure:
    """The best graphs on rings. Where each block has its own graph, the first is drawn."""
    chosen = task_of(results, task)
    best = [
        (rank, name, model["error"], graphs[0])
        for rank, (name, model) in enumerate(chosen.graphs[:count].iterrows(), start=1)
        if (graphs := graphs_of(name, model, chosen.known_graphs))
    ]
    if not best:
        raise NothingToPlot(f"the edges of the best graphs of {chosen.name} are not known")
    figure, grid = panels(len(best), (3.2, 4.2))
    for axes, (rank, name, error, graph) in zip(grid, best, strict=True):
        draw_ring(axes, graph)
        axes.set_adjustable("datalim")  # Lets the layout make room for the titles.
        axes.autoscale()
        axes.set_title(
            f"{rank}. {as_text(name, 34)}: {with_unit(error, chosen.error)}\n{axes.get_title()}",
            size=9,
        )
    figure.suptitle(as_text(chosen.name, 34 * len(best)), size=10)
    return figure
