"""The effect of one measure on the error, with another held fixed."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from relgraph.report.stats.noise import ALPHA
from relgraph.report.stats.selection import Floats

MIN_GRAPHS = 8
GRAPHS_PER_DEGREE = 6
MAX_DEGREE = 3


class Effect(NamedTuple):
    slope: float
    """Points of error for one standard deviation of the measure."""
    low: float
    high: float
    explained: float
    """The share of the remaining variance that a quadratic in the measure explains."""
    p_value: float
    """Of that quadratic, which also finds a U that has no slope."""


def effect(errors: Floats, measure: Floats, held: Floats | None = None) -> Effect | None:
    """None if the graphs are too few, or the measure does not vary apart from what is held.

    What is held enters as a polynomial in its logarithm, since a straight line would leave its
    curvature for the measure to explain.
    """
    if len(errors) < MIN_GRAPHS or np.ptp(measure) < 1e-9:
        return None
    fixed = np.ones((len(errors), 1))
    if held is not None and (levels := len(np.unique(held))) > 1:
        degree = min(MAX_DEGREE, levels - 1, len(errors) // GRAPHS_PER_DEGREE)
        fixed = np.vander(_standardised(np.log(held)), degree + 1)
    x = _standardised(measure)
    own, rest = _residuals(x, fixed), _residuals(errors, fixed)
    if own.var() < 1e-3 or rest.var() < 1e-18:
        return None

    design = np.column_stack([fixed, x])
    slope, misses = own @ rest / (own @ own), _residuals(errors, design)
    leverage = np.einsum("ij,ji->i", design, np.linalg.pinv(design))
    # HC3 errors (MacKinnon and White, 1985): extreme graphs are few, and often the noisiest.
    std_error = np.linalg.norm(own * misses / np.maximum(1 - leverage, 1e-6)) / (own @ own)
    margin = stats.t.isf(ALPHA / 2, len(errors) - design.shape[1]) * std_error

    curved = np.column_stack([design, x**2])
    rank = np.linalg.matrix_rank(curved)
    added, dof = rank - fixed.shape[1], len(errors) - rank
    explained = 1 - _residuals(errors, curved).var() / rest.var()
    p_value = stats.beta.sf(explained, added / 2, dof / 2)  # The F-test.
    return Effect(*map(float, (slope, slope - margin, slope + margin, explained, p_value)))


def quadratic_band(x: Floats, y: Floats, grid: Floats) -> tuple[Floats, Floats]:
    """A quadratic's values on the grid, and half the width of their pointwise 95% intervals."""
    design, at = (np.vander((values - x.mean()) / x.std(), 3) for values in (x, grid))
    inverse, dof = np.linalg.pinv(design), len(x) - 3
    variance = np.sum(_residuals(y, design) ** 2) / dof * np.sum((at @ inverse) ** 2, axis=1)
    return at @ inverse @ y, stats.t.isf(ALPHA / 2, dof) * np.sqrt(variance)


def holm(p_values: Floats) -> Floats:
    """Holm's (1979) adjustment for having made all these tests."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.asarray(np.minimum(adjusted, 1)[np.argsort(order)])


def _standardised(values: Floats) -> Floats:
    return np.asarray((values - values.mean()) / values.std(ddof=1))


def _residuals(values: Floats, design: Floats) -> Floats:
    return np.asarray(values - design @ np.linalg.lstsq(design, values)[0])
