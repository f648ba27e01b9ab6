"""Whether results carry over between tasks, epochs and samples of graphs."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from relgraph.common.arguments import public
from relgraph.report.agreement import epoch_correlations, first_agreements, task_correlations
from relgraph.report.plots.style import (
    MAX_SHOWN,
    NothingToPlot,
    as_text,
    legend_below,
    line_styles,
    panels,
)
from relgraph.report.results import Results, tasks_of


@public
def plot_task_correlations(results: Results) -> Figure:
    """How the errors of the same graphs correlate between tasks; of the first twelve."""
    pairs = task_correlations(results)
    if pairs.empty:
        raise NothingToPlot("no two tasks share five graphs")
    paired = {*pairs["task"], *pairs["other"]}
    names = [name for name in results.tasks if name in paired][:MAX_SHOWN]
    matrix = pairs.pivot(index="other", columns="task", values="pearson")
    matrix = matrix.reindex(index=names[1:], columns=names[:-1])
    side = 2.6 + 0.55 * len(names)
    figure, (axes,) = panels(1, (side + 1, side - 0.4))
    image = axes.imshow(matrix, cmap="PuOr_r", vmin=-1, vmax=1, aspect="auto")
    for (row, column), value in np.ndenumerate(matrix):
        if not np.isnan(value):
            ink = "white" if abs(value) > 0.6 else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=9, color=ink)
    places, labels = range(len(names) - 1), [as_text(name, 30) for name in names]
    axes.set_xticks(places, labels[:-1], rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(places, labels[1:])
    axes.set(xlabel="task", ylabel="task")
    figure.colorbar(image, label="correlation of the graphs' errors", shrink=0.8)
    return figure


@public
def plot_epoch_correlations(results: Results) -> Figure:
    """How early the final ranking of the graphs shows; for the first twelve tasks."""
    table = epoch_correlations(results)
    if table.empty:
        raise NothingToPlot("no task has five graphs with errors at several epochs")
    figure, (axes,) = panels(1, (6.4, 4.4))
    _lines(axes, table, "epoch", "pearson")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    clock = " or ".join(sorted({task.clock for task in tasks_of(results)}))
    axes.set(xlabel=clock, ylabel="correlation with the final errors")
    legend_below(figure)
    return figure


@public
def plot_sample_agreement(results: Results) -> Figure:
    """How few graphs find the same sweet spot; for the first twelve tasks that have one."""
    table = first_agreements(results, MAX_SHOWN)
    if table.empty:
        raise NothingToPlot("no task has a sweet spot and ten graphs")
    figure, grid = panels(2, (4.0, 4.1))
    labels = {"overlap": "overlap with the sweet spot", "pearson": "correlation of the heat maps"}
    for axes, (column, name) in zip(grid, labels.items(), strict=True):
        _lines(axes, table, "graphs", column)
        axes.set_xlim(table["graphs"].min() / 1.2, table["graphs"].max() * 1.2)
        axes.set(xscale="log", xlabel="graphs sampled", ylabel=name)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        is_short = table["graphs"].max() < 100
        axes.xaxis.set_minor_formatter(NullFormatter())
        if is_short:
            axes.set_xticks([n for n in (5, 10, 20, 50) if n <= table["graphs"].max()])
    legend_below(figure)
    return figure


def _lines(axes: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    tasks = list(table.groupby("task", sort=False))[:MAX_SHOWN]
    for (name, rows), line in zip(tasks, line_styles(len(tasks)), strict=True):
        every = max(1, len(rows) // 10)
        axes.plot(rows[x], rows[y], lw=1.3, markevery=every, label=as_text(name, 40), **line)
    axes.set_ylim(top=1.03)
