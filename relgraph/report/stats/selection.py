"""The best of many graphs is partly the luckiest. These estimates allow for that."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import optimize, special, stats

from relgraph.common.problems import TIE_DECIMALS
from relgraph.report.stats.noise import ALPHA, Noise

Floats = NDArray[np.float64]


class HeldOut(NamedTuple):
    error: float
    graphs: int
    """How many had every seed, and so took part."""


def ranked(errors: Floats) -> NDArray[np.intp]:
    """Rows of models × seeds by their mean.

    Among equals the most variable comes first, as a test against it rules out the fewest.
    """
    if not len(errors):
        return np.arange(0)
    keys = -np.nanvar(errors, axis=1), np.nanmean(errors, axis=1)
    return np.lexsort(np.round(keys, TIE_DECIMALS))


def by_validation(scores: pd.DataFrame, diverged: Any) -> pd.Index:
    """The order of `common.scores.standing`, for a row of mean validation scores for each model."""
    score, loss = scores.to_numpy(float).T
    keys = loss, score.round(TIE_DECIMALS), np.asarray(diverged)
    return scores.index[np.lexsort(keys)]


def picks(errors: Floats) -> Floats:
    """For each seed, weights that choose the best graph on the other seeds. Ties share."""
    others = np.round(errors.sum(axis=-1, keepdims=True) - errors, TIE_DECIMALS)
    is_best = others == others.min(axis=-2, keepdims=True)
    return np.asarray(is_best / is_best.sum(axis=-2, keepdims=True))


def held_out(errors: pd.DataFrame, chosen_by: pd.DataFrame | None = None) -> HeldOut | None:
    """The mean over seeds of the error, on that seed, of the graph that the others pick."""
    complete = errors.dropna()
    if not len(complete) or complete.shape[1] < 2:
        return None
    basis = complete if chosen_by is None else chosen_by.reindex_like(complete)
    weighted = picks(basis.to_numpy(float)) * complete.to_numpy(float)
    return HeldOut(float(weighted.sum(axis=0).mean()), len(complete))


def against_baseline(
    graphs: pd.DataFrame, baseline: pd.Series, noise: Noise | None, candidates: int
) -> pd.DataFrame:
    """Dunnett's (1955) intervals: all cover the truth at once, so any may be picked afterwards."""
    difference, margin = graphs["error"] - baseline["error"], np.nan
    if noise:
        seeds = graphs["seeds"].value_counts()
        seeds.iloc[0] += candidates - len(graphs)
        critical = dunnett_critical(tuple(seeds.items()), int(baseline["seeds"]), noise.dof)
        margin = critical * np.sqrt(noise.of_mean(graphs) + noise.of_mean(baseline))
    return pd.DataFrame(
        {"difference": difference, "low": difference - margin, "high": difference + margin}
    )


@lru_cache
def dunnett_critical(groups: tuple[tuple[int, int], ...], baseline_seeds: int, dof: int) -> float:
    """The two-sided critical value, for `groups` of (seeds, how many graphs have that many).

    SciPy integrates over one dimension for each graph, which cannot serve thousands. Given the
    baseline's mean and the pooled deviation, the comparisons are independent: two suffice.
    """
    baseline, baseline_weights = special.roots_hermitenorm(96)
    quantiles, scale_weights = special.roots_sh_legendre(128)
    scale = np.sqrt(stats.chi2.ppf(quantiles, dof) / dof)[:, None]

    def coverage(critical: float) -> float:
        all_inside = 1.0
        for seeds, count in groups:
            shared = seeds / (seeds + baseline_seeds)
            low, high = (
                special.ndtr((np.sqrt(shared) * baseline + edge * scale) / np.sqrt(1 - shared))
                for edge in (-critical, critical)
            )
            all_inside = all_inside * (high - low) ** count
        return float(scale_weights @ all_inside @ baseline_weights / baseline_weights.sum())

    return float(optimize.brentq(lambda critical: coverage(critical) - (1 - ALPHA), 1, 1000))
