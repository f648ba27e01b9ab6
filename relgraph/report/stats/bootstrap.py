"""Intervals by a parametric bootstrap.

Resampling three or five seeds gives intervals that are far too narrow. So whole sweeps are drawn
anew from the noise that all models show together, and the choice of a graph is made again in each.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from relgraph.report.stats.noise import ALPHA, Noise
from relgraph.report.stats.selection import Floats, picks

DRAWS = 2000
MAX_CONTENDERS = 1000
"""Worse graphs than these are too seldom picked to widen the interval."""


class Intervals(NamedTuple):
    """Half widths at 95%. None where the estimate itself does not exist."""

    baseline: float | None
    held_out: float | None
    held_out_gain: float | None


def bootstrap(graph_errors: pd.DataFrame, baseline_seeds: int, noise: Noise) -> Intervals:
    rng = np.random.default_rng(0)
    # The deviation is itself an estimate. This factor studentises each draw.
    scale = noise.std * np.sqrt(noise.dof / rng.chisquare(noise.dof, DRAWS))
    baseline = rng.normal(size=DRAWS) / np.sqrt(baseline_seeds) if baseline_seeds else None
    held_out = _held_out_misses(graph_errors.dropna().to_numpy(float) / noise.std, rng)
    gain = None if baseline is None or held_out is None else baseline - held_out
    return Intervals(
        *(
            None if misses is None else float(np.quantile(np.abs(scale * misses), 1 - ALPHA))
            for misses in (baseline, held_out, gain)
        )
    )


def _held_out_misses(errors: Floats, rng: np.random.Generator) -> Floats | None:
    """By how much the held-out error misses the true error of its picks, in deviations."""
    graphs, seeds = errors.shape
    if not graphs or seeds < 2:
        return None
    # Observed means spread more than true ones, so they are shrunk to the true variance.
    means = np.sort(errors.mean(axis=1))
    real_share = max(0.0, 1 - 1 / (seeds * means.var(ddof=1) + 1e-12)) if graphs > 1 else 0.0
    truth = np.sqrt(real_share) * means[:MAX_CONTENDERS, None]
    misses = []
    for _ in range(DRAWS // 200):
        luck = rng.normal(size=(200, len(truth), seeds))
        misses.append((picks(truth + luck) * luck).sum(axis=1).mean(axis=1))
    return np.concatenate(misses)
