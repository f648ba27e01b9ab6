"""Does a result carry over: to another task, from an early epoch, from fewer graphs?"""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from relgraph.common.arguments import public
from relgraph.report.columns import PLANE
from relgraph.report.graph_measures import SAME_MEASURE
from relgraph.report.results import Results, tasks_of
from relgraph.report.stats.selection import Floats
from relgraph.report.stats.sweet_spot import Box, as_good_as_best, bin_edges, binned_means
from relgraph.report.task import Task

MIN_GRAPHS = 5
DRAWS = 100
SAMPLE_SIZES = 10


@public
def task_correlations(results: Results) -> pd.DataFrame:
    """For each two tasks that share five graphs or more, how those graphs' errors correlate."""
    rows = []
    tasks = [task for task in tasks_of(results) if len(task.graphs) >= MIN_GRAPHS]
    for task, other in combinations(tasks, 2):
        ours, theirs = task.graphs.align(other.graphs, join="inner", axis=0)
        # Two tables may use one name for different graphs.
        is_same = ~((ours[PLANE] - theirs[PLANE]).abs() > 2 * SAME_MEASURE).any(axis=1)
        errors = ours["error"][is_same].to_numpy(), theirs["error"][is_same].to_numpy()
        if is_same.sum() >= MIN_GRAPHS and not np.isnan(_correlation(*errors)):
            pearson = stats.pearsonr(*errors)
            found = pearson.statistic, *pearson.confidence_interval(), stats.spearmanr(*errors)[0]
            rows.append((task.name, other.name, is_same.sum(), *found))
    names = ["task", "other", "graphs", "pearson", "low", "high", "spearman"]
    return pd.DataFrame(rows, columns=names)


@public
def epoch_correlations(results: Results) -> pd.DataFrame:
    """How the graphs' errors at each epoch correlate (Pearson) with their final errors."""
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
    rows = [row for task in tasks_of(results) for row in _samples(task)]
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
