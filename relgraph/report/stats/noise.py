"""How much a run's error owes to its seed."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from relgraph.common.errors import InputError

ALPHA = 0.05
POWER = 0.8
MIN_MODELS_TO_PAIR = 5
"""Pairing costs degrees of freedom, which fewer models cannot spare."""
_MIN_STD = 1e-9


class Noise(NamedTuple):
    std: float
    """Of one run's error, pooled over the models."""
    dof: int
    evenness: float
    """Box's (1954) factor on degrees of freedom: 1 if all models are equally noisy, else less."""
    variances: pd.Series
    """By model: its own variance where that is above the pooled one, which protects a comparison
    from a model that leads only because it is erratic."""

    def of_mean(self, models: pd.DataFrame | pd.Series) -> pd.Series | float:
        """The variance of the mean of each of these models, or of this one."""
        names = models.name if isinstance(models, pd.Series) else models.index
        return self.variances.loc[names] / models["seeds"]


class Spread(NamedTuple):
    p_value: float
    """Of the F-test that all models have the same expected error."""
    noise_share: float
    """How much of the variance between the models' means the seeds alone would cause."""


def seed_noise(errors: pd.DataFrame, *, paired: bool = True, floor: float = 0) -> Noise | None:
    """From models × seeds. None without a repeated run, or without any variation or `floor`.

    A seed fixes the order of the data for every model. Where all models have all seeds, what a
    seed does to all alike cancels in a comparison, and `paired` leaves it out.
    """
    residuals = errors.sub(errors.mean(axis=1), axis=0)
    dofs = errors.count(axis=1) - 1.0
    if paired and len(errors) >= MIN_MODELS_TO_PAIR and errors.notna().all(axis=None):
        residuals -= residuals.mean()
        dofs *= 1 - 1 / len(errors)
    squares, dof = (residuals**2).sum(axis=1), round(dofs.sum())
    if not dof or (std := math.sqrt(squares.sum() / dof)) < _MIN_STD:
        return Noise(floor, dof, 1, pd.Series(floor**2, errors.index)) if dof and floor else None
    own = squares / dofs.where(dofs > 0)
    fourth_power = (own**2 / (1 + 2 / dofs)).mean()  # Without the bias of a squared estimate.
    evenness = min(1.0, max(1 / len(errors), own.mean() ** 2 / fourth_power))
    return Noise(std := max(std, floor), dof, evenness, np.fmax(own, std**2))


def spread_between(errors: pd.DataFrame) -> Spread | None:
    if len(errors) < 2 or (noise := seed_noise(errors)) is None:
        return None
    means, seeds = errors.mean(axis=1), errors.count(axis=1)
    between = (seeds * (means - np.average(means, weights=seeds)) ** 2).sum() / (len(errors) - 1)
    dofs = max(1.0, noise.evenness * (len(errors) - 1)), noise.evenness * noise.dof
    p_value = stats.f.sf(between / noise.std**2, *dofs)
    from_seeds = noise.std**2 * (1 / seeds).mean()
    return Spread(float(p_value), float(from_seeds / max(means.var(), from_seeds)))


def seeds_needed(difference: float, deviation: float) -> int:
    """How many seeds each of two models needs to show a true `difference` 4 times in 5.

    The test is a two-sided t-test at 5%, and `deviation` is that of one run's error.
    """
    if not (0 < abs(difference) < math.inf and 0 < deviation < math.inf):
        raise InputError("the difference and the deviation must be finite, and more than 0")
    size = abs(difference) / deviation
    # The normal approximation is a lower bound, and within three seeds.
    seeds = max(2, int(2 * (stats.norm.ppf([1 - ALPHA / 2, POWER]).sum() / size) ** 2))
    while seeds < 10**6:
        dof = 2 * seeds - 2
        if not stats.nct.sf(stats.t.isf(ALPHA / 2, dof), dof, size * math.sqrt(seeds / 2)) < POWER:
            break
        seeds += 1
    return seeds
