"""Families against each other, and graphs against their controls."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from relgraph.common.arguments import public
from relgraph.report.columns import NO_WIDTHS, cost_in_words, label
from relgraph.report.effects import ALL_GRAPHS, controls_table
from relgraph.report.family_ranking import fair_errors, family_table
from relgraph.report.plots import style
from relgraph.report.plots.style import NothingToPlot, as_text, error_label, legend_below, panels
from relgraph.report.results import Results, score_of, task_of, tasks_of
from relgraph.report.scores import is_maximised, is_percent

MAX_TICKS, MAX_EDFS = 9, 4
MAX_CONTROLLED_GRAPHS = 20


@public
def plot_budgets(results: Results) -> Figure:
    """Error against budget, with one deviation over the seeds. Of the twelve best lines."""
    table = family_table(results).loc[lambda rows: rows["widths"] != NO_WIDTHS].copy()
    if table["task"].nunique() < 2:
        raise NothingToPlot("fewer than two tasks state a budget")
    # The best of many is another graph at each budget, but one line.
    table["line"] = table["model"].where(table["model"] == table["graph"], "best, held out")
    table["error"] = fair_errors(table)
    best = table.groupby(["family", "line"])["error"].min().sort_values()[: style.MAX_SHOWN]
    table = table[table.set_index(["family", "line"]).index.isin(best.index)]
    groups = list(table.groupby(["dataset", "metric"]))[: style.MAX_SHOWN]
    looks = _looks(table[["family", "line"]].drop_duplicates())
    figure, grid = panels(len(groups), (6.4, 4.4), columns=2)
    for axes, ((dataset, metric), rows) in zip(grid, groups, strict=True):
        series = rows.groupby(["family", "line"], sort=False)
        shifts = np.linspace(0.98, 1.02, series.ngroups)  # So that no bar hides another.
        for shift, ((family, name), points) in zip(shifts, series, strict=True):
            look: style.Look = looks[family, name] | {"lw": 1.3, "elinewidth": 0.7}
            x, y, bars = points[["budget", "error", "deviation"]].to_numpy(float).T
            axes.errorbar(x * shift, y, bars, label=as_text(f"{family}, {name}", 40), **look)
        _budget_axis(axes, rows["budget"].unique(), "flops" if metric == "both" else metric)
        style.score_axis(axes, "y", score_of(results))
        axes.set_title(as_text(dataset), size=10)
    legend_below(figure, 2)
    return figure


def _looks(lines: pd.DataFrame) -> dict[tuple[str, str], style.Look]:
    """A colour for each family and a marker for each model, as one budget shows no dashes."""
    families, models = (pd.factorize(lines[column])[0] for column in lines)
    styles, looks = style.line_styles(len(lines)), {}
    for (family, name), f, m in zip(lines.to_numpy(), families, models, strict=True):
        colour = styles[f if families.any() else m]["color"]
        looks[family, name] = styles[m if models.any() else f] | {
            "color": colour,
            "mfc": "white" if name == "dense" else colour,
            "ls": "--" if name == "dense" else ("-.", "-", ":")[m % 3],
        }
    return looks


def _budget_axis(axes: Axes, budgets: pd.Series, metric: str) -> None:
    axes.set(xscale="log", xlabel="budget" + (f" ({as_text(label(metric))})" if metric else ""))
    low, high = axes.get_xlim()
    ticks: list[float] = []
    for budget in sorted(map(float, budgets)):
        if not ticks or budget > ticks[-1] * (high / low) ** (1 / MAX_TICKS):
            ticks.append(budget)
    axes.set_xticks(ticks)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: cost_in_words(value, metric)))


@public
def plot_distributions(results: Results) -> Figure:
    """The share of a task's models below each error: its EDF (Radosavovic et al., 2019).

    Four tasks of a data set and budget share a panel. With one graph, its runs make the steps.
    """
    groups: dict[object, list[tuple[str, pd.Series, float | None]]] = {}
    for task in tasks_of(results):
        errors = (
            task.graphs["error"] if len(task.graphs) > 1 else task.graph_errors.stack().dropna()
        )
        if len(errors) > 1:
            first = task.graphs.iloc[0]
            cost = (first["dataset"], first["metric"], first["budget"])
            baseline = None if task.baseline is None else task.baseline["error"]
            name = task.name + (" (runs)" if len(task.graphs) == 1 else "")
            key = task.name if pd.isna(first["budget"]) else cost
            groups.setdefault(key, []).append((name, errors, baseline))
    if not groups:
        raise NothingToPlot("no task has two graphs, or two runs of one")
    shown = list(groups.values())[: style.MAX_SHOWN]
    figure, grid = panels(len(shown), (3.5, 3.3) if len(shown) > 1 else (5.2, 4), sharey=True)
    for axes, tasks in zip(grid, (each[:MAX_EDFS] for each in shown), strict=True):
        for (name, errors, baseline), line in zip(
            tasks, style.line_styles(len(tasks)), strict=True
        ):
            steps = np.sort(errors.to_numpy(float))
            x, y = np.r_[steps[0], steps], np.linspace(0, 1, len(steps) + 1)
            marks = slice(1, None, max(1, len(steps) // 8))
            axes.step(x, y, where="post", markevery=marks, label=as_text(name, 38), **line)
            if baseline is not None:
                axes.axvline(baseline, color=line["color"], ls="--", lw=1)
        axes.set_xlabel(error_label(score_of(results)))
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=8)
    for axes in grid[::3]:
        axes.set_ylabel("share at or below this error")
    figure.supxlabel("dashed: the task's baseline", size=9)
    return figure


@public
def plot_controls(results: Results, task: str | None = None) -> Figure:
    """Each graph's error minus its controls', with intervals; for the twenty best graphs."""
    table, chosen = controls_table(results, task), task_of(results, task)
    if table.empty:
        raise NothingToPlot(f"{chosen.name} has no graph with a finished control")
    names = [name for name in (ALL_GRAPHS, *chosen.graphs.index) if name in set(table["graph"])]
    names = names[: MAX_CONTROLLED_GRAPHS + 1]
    kinds = table.groupby("control")
    width = 2.6 / kinds.ngroups + 2.4
    figure, grid = panels(kinds.ngroups, (width, 1.4 + 0.24 * len(names)), sharey=True)
    for axes, (control, rows) in zip(grid, kinds, strict=True):
        rows = rows.drop_duplicates("graph").set_index("graph").reindex(names)
        margins = rows["high"] - rows["difference"]
        axes.errorbar(
            rows["difference"], range(len(names)), None, margins, "o", color=style.BLUE, ms=4
        )
        axes.axvline(0, color=style.BLACK, lw=0.8)
        sides = ("graph", control)[:: -1 if is_maximised(chosen.error) else 1]
        axes.set_xlabel(" minus ".join(sides) + (" (points)" if is_percent(chosen.error) else ""))
    grid[0].set_yticks(range(len(names)), [as_text(name, 40) for name in names], size=8)
    grid[0].set(ylim=(len(names) - 0.5, -0.5), ylabel="graph")
    figure.suptitle(as_text(chosen.name), size=10)
    return figure
