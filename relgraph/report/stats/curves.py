"""One model's score against its cost, as `E + A / cost^alpha`, and two such curves compared.

Intervals come from drawing the whole sweep anew, at the noise of its seeds, and fitting again.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from relgraph.report.stats.noise import ALPHA
from relgraph.report.stats.selection import Floats

MIN_COSTS, MIN_SPAN = 4, 2
DRAWS, SCORES = 1000, 16
EXPONENTS = 0.002, 4
COARSE, FINE = 120, 4000
"""The exponents that are tried for a draw, and for the points themselves."""

Interval = tuple[float, float]


class Laws(NamedTuple):
    """Many at once: each array is a column, with a row for each."""

    floor: Floats
    excess: Floats
    """Over the floor, at the cost `unit`."""
    exponent: Floats
    unit: float

    def score(self, costs: Floats) -> Floats:
        return np.asarray(self.floor + self.excess * (costs / self.unit) ** -self.exponent)

    def log_cost(self, scores: Floats) -> Floats:
        with np.errstate(all="ignore"):
            above = np.log((scores - self.floor) / self.excess)
        return np.asarray(np.log(self.unit) - above / self.exponent)


class Curve(NamedTuple):
    span: Floats
    """The lowest and the highest cost. Nothing is said beyond them."""
    law: Laws
    has_floor: bool
    """If not, the points cannot fix it, and it is held at 0."""
    draws: tuple[Laws, Laws]
    """With the floor held at 0 where its interval reaches that, and with a free floor."""
    is_bent: bool
    """Whether the points lie further from the law than their seeds explain."""

    def band(self, costs: Floats) -> Floats:
        return _hull([draws.score(costs) for draws in self.draws])


class NoCurve(Exception):
    """The message says why the points cannot fix one."""


def fit_curve(costs: Floats, scores: Floats, least_std: float = 0, seed: int = 0) -> Curve:
    """`scores` is costs × seeds, and may have gaps. A seed's variance goes as the score."""
    if len(costs) < MIN_COSTS:
        raise NoCurve(f"it has {len(costs)} different costs, and a curve needs {MIN_COSTS}")
    if costs.max() < MIN_SPAN * costs.min():
        raise NoCurve(f"its costs span less than a factor of {MIN_SPAN}")
    means, counts = np.nanmean(scores, axis=1), np.isfinite(scores).sum(axis=1)
    if means.min() <= 0:
        raise NoCurve("a power law needs an error that stays above 0")
    weights = counts / means
    free = _fitted(costs, means[None], weights, FINE, has_floor=True)
    centre = free.score(costs)[0]
    misfit, spare = float(weights @ (means - centre) ** 2), len(costs) - 3
    variance, shared, dof = _seed_noise((scores - means[:, None]) / np.sqrt(means)[:, None])
    variance = max(variance, least_std**2 / means.mean()) if dof else 0
    held = _fitted(costs, means[None], weights, FINE, has_floor=False)
    is_bent = _strays(misfit, spare, variance, dof)
    gained = float(weights @ (means - held.score(costs)[0]) ** 2) - misfit
    needs_floor = is_bent and _strays(gained, 1, variance, dof)
    if is_bent or not dof:
        variance, dof = misfit / spare, dof or spare

    rng = np.random.default_rng(seed)
    noise = np.sqrt(variance) * rng.normal(size=(DRAWS, len(costs)))
    noise += np.sqrt(shared) * rng.normal(size=(DRAWS, 1))
    noise *= np.sqrt(dof / rng.chisquare(dof, (DRAWS, 1)) / weights)
    log_costs = np.log(costs) - np.average(np.log(costs), weights=weights)
    if np.quantile((means + noise) @ (weights * log_costs), 1 - ALPHA / 2) >= 0:
        raise NoCurve("its score does not clearly improve with the cost")

    drawn = _fitted(costs, centre + noise, weights, COARSE, has_floor=True)
    span = np.array([costs.min(), costs.max()])
    if np.quantile(drawn.floor, ALPHA / 2) > 0:
        return Curve(span, free, True, (drawn, drawn), is_bent)
    draws = _fitted(costs, centre + noise, weights, COARSE, has_floor=False), drawn
    return Curve(span, free if needs_floor else held, needs_floor, draws, is_bent)


def _strays(misfit: float, spare: int, variance: float, dof: int) -> bool:
    return bool(variance and stats.f.sf(misfit / spare / variance, spare, dof) < ALPHA)


def _seed_noise(residuals: Floats) -> tuple[float, float, int]:
    """One run's variance, the part that a seed has at every cost, and the degrees of freedom."""
    if not (dof := int(np.isfinite(residuals).sum()) - len(residuals)):
        return 0, 0, 0
    variance, whole = np.nansum(residuals**2) / dof, np.nan_to_num(residuals)
    between = (whole.sum(axis=0) ** 2).sum() - (whole**2).sum()
    return float(variance), max(0, float(between) / dof / (len(residuals) - 1)), dof


def _fitted(costs: Floats, means: Floats, weights: Floats, tries: int, has_floor: bool) -> Laws:
    """By weighted least squares, which for each exponent are linear. `means` is draws × costs."""
    exponents, unit = np.geomspace(*EXPONENTS, tries), float(np.exp(np.log(costs).mean()))
    terms, shares = (costs / unit) ** -exponents[:, None], weights / weights.sum()
    mean, term = (means @ shares)[:, None], terms @ shares
    products, squares = (means * shares) @ terms.T, terms**2 @ shares
    excess = np.maximum(0, (products - mean * term) / (squares - term**2))
    floor = np.maximum(0, mean - excess * term) * has_floor
    excess = np.where(floor > 0, excess, products / squares)
    loss = floor * (floor - 2 * mean + 2 * excess * term) + excess * (
        excess * squares - 2 * products
    )
    best = loss.argmin(axis=1)[:, None]
    floor, excess = (np.take_along_axis(each, best, 1) for each in (floor, excess))
    return Laws(floor, excess, exponents[best], unit)


def _hull(each: list[Floats]) -> Floats:
    """Of the 95% intervals. So an interval allows for a floor that its curve holds at 0."""
    lows = [np.quantile(np.nan_to_num(x, nan=-np.inf), ALPHA / 2, 0, method="lower") for x in each]
    highs = [
        np.quantile(np.nan_to_num(x, nan=np.inf), 1 - ALPHA / 2, 0, method="higher") for x in each
    ]
    return np.array([np.min(lows, axis=0), np.max(highs, axis=0)])


def exponent_interval(curve: Curve) -> Interval:
    """Without an upper end where that is the largest exponent that is tried."""
    low, high = _hull([draws.exponent[:, 0] for draws in curve.draws])
    return float(low), float(high if high < 0.999 * EXPONENTS[1] else np.inf)


def multiplier(model: Curve, baseline: Curve) -> tuple[float, Interval] | None:
    """The baseline's cost over the model's, at the scores that both reach. None without any."""

    def logarithms(ours: Laws, theirs: Laws) -> Floats:
        own, other = ours.score(model.span), theirs.score(baseline.span)
        worst, best = np.minimum(own[:, 0], other[:, 0]), np.maximum(own[:, 1], other[:, 1])
        with np.errstate(all="ignore"):
            steps = (np.arange(SCORES) + 0.5) / SCORES
            scores = best[:, None] * (worst / best)[:, None] ** steps
            gains = (theirs.log_cost(scores) - ours.log_cost(scores)).mean(axis=1)
        return np.where(best < worst, gains, np.where(own[:, 0] < other[:, 0], np.inf, -np.inf))

    if not np.isfinite(estimate := logarithms(model.law, baseline.law)[0]):
        return None
    ends = _hull(list(map(logarithms, model.draws, baseline.draws)))
    with np.errstate(over="ignore"):
        low, high = np.exp([min(ends[0], estimate), max(ends[1], estimate)])
    return float(np.exp(estimate)), (float(low), float(high))


class Crossing(NamedTuple):
    cost: float
    first_leads: bool
    """Above that cost."""
    is_clear: bool
    """Whether each is ahead on its side by more than noise."""


def crossings(first: Curve, second: Curve) -> list[Crossing]:
    """Between the costs that both have."""
    low, high = max(first.span[0], second.span[0]), min(first.span[1], second.span[1])
    if low >= high:
        return []
    costs = np.geomspace(low, high, 200)
    gap = (first.law.score(costs) - second.law.score(costs))[0]
    if not len(places := np.flatnonzero((gap[:-1] < 0) != (gap[1:] < 0))):
        return []
    pairs = zip(first.draws, second.draws, strict=True)
    band = _hull([ours.score(costs) - theirs.score(costs) for ours, theirs in pairs])
    clear = [part.any() for part in np.split((band[0] > 0) | (band[1] < 0), places + 1)]
    return [
        Crossing(
            float(np.interp(0, *_rising(gap[place : place + 2], costs[place : place + 2]))),
            bool(gap[place + 1] < 0),
            bool(clear[number] and clear[number + 1]),
        )
        for number, place in enumerate(places)
    ]


def _rising(xs: Floats, ys: Floats) -> tuple[Floats, Floats]:
    return xs[xs.argsort()], ys[xs.argsort()]
