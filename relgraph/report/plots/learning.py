"""Errors over the epochs."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from relgraph.common.arguments import public
from relgraph.report.columns import STRUCTURE
from relgraph.report.plots import style
from relgraph.report.plots.style import NothingToPlot, as_text, legend_below, panels
from relgraph.report.results import Results, task_of

MAX_RIVALS = 5


@public
def plot_learning_curves(results: Results, task: str | None = None) -> Figure:
    """Mean curves of the baseline and the best graph, in bands of a deviation over the seeds.

    The five best structures are drawn too. The second panel enlarges the last third.
    """
    chosen = task_of(results, task)
    rivals = chosen.models.index[chosen.models["role"] == STRUCTURE][:MAX_RIVALS]
    curves = chosen.mean_curves.reindex(columns=[*chosen.compared_errors.index, *rivals])
    curves = curves.dropna(how="all")
    if len(curves) < 2:
        raise NothingToPlot(f"{chosen.name} has errors for fewer than two epochs")
    curves.index = curves.index.astype(int)
    parts = [curves] + ([curves[-len(curves) // 3 :]] if len(curves) >= 6 else [])
    figure, grid = panels(len(parts), (4.0, 3.7) if len(parts) > 1 else (5.2, 4))
    lines: dict[Any, tuple[str, style.Look]] = {}
    if chosen.baseline is not None:
        lines[chosen.baseline.name] = "baseline", {"color": style.BLACK, "ls": "--", "lw": 1.4}
    for name in chosen.graphs.index[:1]:
        best = "best: " if len(chosen.graphs) > 1 else ""
        lines[name] = best + as_text(name, 30), {"color": style.BLUE, "lw": 1.4}
    for name, look in zip(rivals, style.line_styles(len(rivals) + 1)[1:], strict=True):
        lines[name] = as_text(name, 30), look | {"lw": 0.9}
    for axes, part in zip(grid, parts, strict=True):
        if len(chosen.graphs) > 1:
            graphs = part[chosen.graphs.index].dropna(how="all")
            edges = graphs.agg(["min", "max"], axis=1).to_numpy(float)
            axes.plot(graphs.index, edges, color=style.SKY, lw=0.8, ls=":")
            axes.lines[-1].set_label("range of the graphs")
        for name, (text, look) in lines.items():
            mean = part[name].dropna()
            std = chosen.curve_stds[name].reindex(mean.index)
            axes.plot(mean, label=text, markevery=max(1, len(part) // 5), **look)
            band: style.Look = {"color": look["color"], "alpha": 0.15, "lw": 0}
            axes.fill_between(mean.index, mean - std, mean + std, **band)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        axes.set_xlabel(chosen.clock)
        style.score_axis(axes, "y", chosen.error)
    for axes in grid[1:]:
        axes.set_ylabel("")
    figure.suptitle(as_text(chosen.name), size=10)
    legend_below(figure, 3 if len(parts) > 1 else 2)
    return figure
