"""The models of one comparison, and their tuning."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from relgraph.common.arguments import public
from relgraph.report.columns import BASELINE, key_columns
from relgraph.report.comparison import Comparison
from relgraph.report.plots import style
from relgraph.report.plots.style import NothingToPlot, as_text, legend_below, panels
from relgraph.report.results import Results, comparison_of

MAX_RANKED, MAX_TUNED = 20, 7


@public
def plot_comparison(results: Results, comparison: str | None = None) -> Figure:
    """The twenty best models and the baselines in order, with intervals and single seeds."""
    chosen = comparison_of(results, comparison)
    if len(models := chosen.models) < 2:
        raise NothingToPlot(f"{chosen.name} has only one model")
    models = models[(np.arange(len(models)) < MAX_RANKED) | (models["role"] == BASELINE)]
    models, errors = models[: 2 * MAX_RANKED], {task.name: task.errors for task in chosen.tasks}
    names = [as_text(name, 44) for name in models.index]
    height = 1.2 + 0.3 * len(models) * (1 + 0.3 * any("\n" in name for name in names))
    figure, (axes,) = panels(1, (6.4, height))
    places, margins = np.arange(len(models)), models["high"] - models["error"]
    seeds = [errors[m.task].loc[m.graph].dropna() for m in models.itertuples()]
    rows = np.repeat(places + 0.2, list(map(len, seeds)))
    axes.scatter(np.concatenate(seeds), rows, 9, style.GREY, linewidths=0)
    axes.errorbar(models["error"], places, None, margins, "o", color=style.BLUE, ms=5, capsize=2)
    axes.set_yticks(places, names)
    axes.set(ylim=(len(models) - 0.4, -0.6), ylabel="model")
    if models["error"].min() >= 0:
        axes.set_xlim(left=max(0, axes.get_xlim()[0]))
    style.score_axis(axes, "x", chosen.error)
    axes.grid(axis="x", lw=0.4, alpha=0.5)
    axes.set_title(as_text(chosen.name), size=10)
    return figure


def _tuned_models(comparison: Comparison) -> list[tuple[str, pd.DataFrame, style.Look]]:
    if comparison.on_validation[0] not in comparison.trials:
        raise NothingToPlot(f"{comparison.name} has no finished trials of its own")
    models = list(comparison.trials.groupby("model", sort=False))[:MAX_TUNED]
    models.sort(key=lambda model: str(model[0]))  # So that each has its colour in the curves.
    # All models try the same points and often tie, so no marker may hide another.
    sizes = np.linspace(8, 4, len(models)) if len(models) > 1 else [5]
    looks = [
        x | {"markersize": s} for x, s in zip(style.line_styles(len(sizes)), sizes, strict=True)
    ]
    return [(as_text(n, 40), rows, look) for (n, rows), look in zip(models, looks, strict=True)]


@public
def plot_tuning(results: Results, comparison: str | None = None) -> Figure:
    """Each trial's validation error against each tuned key; for the seven best models."""
    chosen = comparison_of(results, comparison)
    models, keys = _tuned_models(chosen), key_columns(chosen.trials)[: style.MAX_SHOWN]
    score = chosen.on_validation[0]
    # One collapsed trial would flatten all others. The limit is Tukey's outer fence.
    scores, is_chosen = chosen.trials[score], chosen.trials["chosen"]
    low, high = scores.quantile([0.25, 0.75])
    is_shown = scores <= max(high + 3 * (high - low), scores[is_chosen].max())
    is_lost = (chosen.trials["status"] == "diverged") | (scores.notna() & ~is_shown)
    figure, grid = panels(len(keys), (4.0, 3.9) if len(keys) > 1 else (5.6, 4.2), sharey=True)
    for axes, key in zip(grid, keys, strict=True):
        for name, trials, look in models:
            trials = trials.dropna(subset=key)
            best, lost = trials[trials["chosen"]], trials[is_lost[trials.index]]
            shown = trials[score].where(is_shown)
            axes.plot(trials[key], shown, ls="", mfc="none", label=name, **look)
            filled: style.Look = look | {"markersize": 11, "alpha": 0.6, "ls": ""}
            axes.plot(best[key], best[score], **filled)
            top: style.Look = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            if len(lost):
                axes.plot(lost[key], np.ones(len(lost)), "x", color=look["color"], **top)
        style.log_if_wide(axes, "x", chosen.trials[key])
        axes.set_xlabel(key)
    style.log_if_wide(grid[0], "y", scores[is_shown])
    for axes in grid[::3]:
        style.score_axis(axes, "y", score)
    crosses = "; × diverged or far worse" if is_lost.any() else ""
    figure.suptitle(f"{as_text(chosen.name)} (filled: chosen{crosses})", size=10)
    legend_below(figure)
    return figure


@public
def plot_tuning_progress(results: Results, comparison: str | None = None) -> Figure:
    """The best validation error so far, as the mean and range over the repeats."""
    chosen = comparison_of(results, comparison)
    models, score = _tuned_models(chosen), chosen.on_validation[0]
    if "grid" in set(chosen.models["tune_scope"]):
        raise NothingToPlot("the points of a grid come in no order")
    figure, (axes,) = panels(1, (5.6, 4.2))
    shown = []
    for name, trials, look in models:
        best = trials.pivot(index="trial", columns="tune_repeat", values=score).cummin().ffill()
        shown.append(mean := best.mean(axis=1, skipna=False))
        every = max(1, len(best) // 12)
        axes.step(
            best.index, mean, where="post", lw=1.3, markevery=every, mfc="none", label=name, **look
        )
        band: style.Look = {"step": "post", "color": look["color"], "alpha": 0.15, "lw": 0}
        axes.fill_between(best.index, best.min(axis=1), best.max(axis=1), **band)
    style.log_if_wide(axes, "y", pd.concat(shown))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    axes.set_xlabel("trials")
    style.score_axis(axes, "y", score, "best ")
    axes.set_title(as_text(chosen.name), size=10)
    legend_below(figure, 2)
    return figure
