"""Differences between models whose noise need not be alike."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from relgraph.report.stats.noise import ALPHA
from relgraph.report.stats.selection import Floats

MAX_MODELS_FOR_ALL_PAIRS = 12
_MIN_VARIANCE = 1e-18


class Pairs(NamedTuple):
    a: NDArray[np.intp]
    b: NDArray[np.intp]
    tests: int
    """How many pairs might have been listed, for all of which the intervals must allow."""


def listed_pairs(models: int, baseline: int | None, dropped: int = 0) -> Pairs:
    """The models are in order, the best first. Others were `dropped` for their scores."""
    everyone = models + dropped
    if models <= MAX_MODELS_FOR_ALL_PAIRS:
        return Pairs(*np.triu_indices(models, 1), everyone * (everyone - 1) // 2)
    others = np.delete(np.arange(models), baseline or 0)
    # Any model might have been the leader.
    tests = everyone * (everyone - 1) // 2 if baseline is None else everyone - 1
    return Pairs(np.minimum(others, baseline or 0), np.maximum(others, baseline or 0), tests)


def mean_margins(stds: Floats, counts: Floats) -> Floats:
    """Half the width of each model's own t-interval. NaN where noise cannot be measured."""
    margins = special.stdtrit(counts - 1, 1 - ALPHA / 2) * stds / np.sqrt(counts)
    return np.where(stds**2 > _MIN_VARIANCE, margins, np.nan)


def pair_margins(stds: Floats, counts: Floats, pairs: Pairs) -> Floats:
    """Welch's intervals with Bonferroni's allowance, but with fewer degrees of freedom.

    With few seeds, Satterthwaite's are too many just when a noisy model happens to look steady,
    and among 30 such models, 9% of comparisons find a difference. So they are lowered halfway to
    those of the smaller sample, which are always safe.
    """
    (a, dof_a), (b, dof_b) = ((stds[i] ** 2 / counts[i], counts[i] - 1) for i in pairs[:2])
    variance = np.where(a + b > _MIN_VARIANCE, a + b, np.nan)
    dof = (variance**2 / (a**2 / dof_a + b**2 / dof_b) + np.minimum(dof_a, dof_b)) / 2
    return np.asarray(-special.stdtrit(dof, ALPHA / 2 / max(1, pairs.tests)) * np.sqrt(variance))


def paired_margin(differences: Floats, tests: int) -> float:
    """From the difference of two models on each test example."""
    critical = -special.stdtrit(len(differences) - 1, ALPHA / 2 / tests)
    return float(critical * differences.std(ddof=1) / np.sqrt(len(differences)))
