"""Does a result carry over: to another task, from an early epoch, from fewer graphs?"""

from itertools import islice

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from relgraph.common.arguments import public
from relgraph.report.columns import PLANE
from relgraph.report.graph_measures import SAME_MEASURE
from relgraph.report.results import Results, tasks_of
from relgraph.report.stats.noise import ALPHA
from relgraph.report.stats.selection import Floats
from relgraph.report.stats.sweet_spot import Box, as_good_as_best, bin_edges, binned_means
from relgraph.report.task import Task

MIN_GRAPHS = 5
DRAWS = 100
SAMPLE_SIZES = 10


@public
def task_correlations(results: Results) -> pd.DataFrame:
    """For each two tasks that share five graphs or more, how those graphs' errors correlate."""
    names = ["task", "other", "graphs", "pearson", "low", "high", "spearman"]
    tasks = {task.name: task.graphs for task in tasks_of(results) if len(task.graphs) >= MIN_GRAPHS}
    if len(tasks) < 2:
        return pd.DataFrame(columns=names)
    graphs, tables = pd.concat(tasks.values()).index.unique(), []
    errors, *measures = np.stack(
        [g[["error", *PLANE]].reindex(graphs).T for g in tasks.values()], 1
    )
    for number, task in enumerate(list(tasks)[:-1]):
        own, later = ~np.isnan(errors[number]), slice(number + 1, None)
        is_shared = ~np.isnan(errors[later, own])
        for values in measures:  # Two tables may use one name for different graphs.
            is_shared &= ~(np.abs(values[later, own] - values[number, own]) > 2 * SAME_MEASURE)
        # What is not shared ranks last, and is then masked.
        both = np.where(
            is_shared, np.broadcast_arrays(errors[number, own], errors[later, own]), np.inf
        )
        pearson, spearman = (
            _masked_correlations(x, is_shared) for x in (both, stats.rankdata(both, axis=2))
        )
        count = is_shared.sum(axis=1)
        with np.errstate(all="ignore"):
            z, margin = np.arctanh(pearson), stats.norm.isf(ALPHA / 2) / np.sqrt(count - 3)
        found = (
            task,
            list(tasks)[later],
            count,
            pearson,
            np.tanh(z - margin),
            np.tanh(z + margin),
            spearman,
        )
        tables.append(pd.DataFrame(dict(zip(names, found, strict=True)))[count >= MIN_GRAPHS])
    return pd.concat(tables).dropna(subset="pearson").reset_index(drop=True)


def _masked_correlations(both: Floats, mask: NDArray[np.bool_]) -> Floats:
    """Of each row of `both[0]` with that of `both[1]`. NaN where one of them is constant."""
    with np.errstate(all="ignore"):
        values = np.where(mask, both, 0)
        centred = mask * (values - values.sum(axis=2, keepdims=True) / mask.sum(axis=1)[:, None])
        norms = np.linalg.norm(centred, axis=2)
        correlations = centred.prod(axis=0).sum(axis=1) / norms.prod(axis=0)
    return np.where(norms.min(axis=0) > 1e-9, correlations.clip(-1, 1), np.nan)


@public
def epoch_correlations(results: Results) -> pd.DataFrame:
    """How the graphs' errors at each epoch, or step, correlate (Pearson) with the final ones."""
    rows = []
    for task in tasks_of(results):
        if len(task.graphs) < MIN_GRAPHS or len(task.mean_curves) < 2:
            continue
        final, curves = task.graphs["error"], task.mean_curves.reindex(columns=task.graphs.index)
        for epoch, errors in zip(curves.index, curves.to_numpy(float), strict=True):
            if (known := ~np.isnan(errors)).sum() >= MIN_GRAPHS:
                pearson = _correlation(errors[known], final.to_numpy()[known])
                rows.append((task.name, epoch, known.sum(), pearson))
    return pd.DataFrame(rows, columns=["task", "epoch", "graphs", "pearson"]).dropna()


@public
def sample_agreement(results: Results) -> pd.DataFrame:
    """How well random samples of the graphs find the sweet spot, in each task that has one.

    `overlap` is the median share, of the graphs in either box, that are in both; `low` and `high`
    are its quartiles. `pearson` is the median correlation of the sample's heat map with that of
    the other graphs, over the bins that both fill.
    """
    return first_agreements(results, None)


def first_agreements(results: Results, most: int | None) -> pd.DataFrame:
    each = islice(filter(None, map(_samples, tasks_of(results))), most)
    rows = [row for samples in each for row in samples]
    return pd.DataFrame(rows, columns=["task", "graphs", "low", "overlap", "high", "pearson"])


def _samples(task: Task) -> list[tuple[object, ...]]:
    graphs = task.placed
    if task.sweet_spot is None or len(graphs.drop_duplicates(PLANE)) < 2 * MIN_GRAPHS:
        return []
    points, means = graphs[PLANE].to_numpy(), graphs["error"].to_numpy()
    errors, edges = task.graph_errors.loc[graphs.index].to_numpy(float), bin_edges(points)
    inside = task.sweet_spot.holds(points)
    rng, rows = np.random.default_rng(0), []
    for size in np.unique(np.geomspace(MIN_GRAPHS, len(graphs), SAMPLE_SIZES).round().astype(int)):
        overlaps, correlations = [], []
        for _ in range(DRAWS):
            sample = rng.permutation(len(graphs)) < size
            found = Box.around(points[sample][as_good_as_best(errors[sample])]).holds(points)
            overlaps.append((found & inside).sum() / (found | inside).sum())
            own, rest = (binned_means(points[s], means[s], edges) for s in (sample, ~sample))
            both = ~np.isnan(own + rest)
            correlations.append(_correlation(own[both], rest[both]))
        quartiles = np.quantile(overlaps, [0.25, 0.5, 0.75])
        rows.append((task.name, size, *quartiles, pd.Series(correlations).dropna().median()))
    return rows


def _correlation(first: Floats, second: Floats) -> float:
    if len(first) < 3 or min(np.ptp(first), np.ptp(second)) < 1e-9:
        return np.nan
    return float(np.corrcoef(first, second)[0, 1])
