"""A score as a floor and a power law in each size, fitted as Hoffmann et al. (2022) fit it."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, not_one_of
from relgraph.report.stats.curves import Interval
from relgraph.report.stats.noise import ALPHA
from relgraph.report.stats.selection import Floats

log = logging.getLogger(__name__)

DELTA = 1e-3
MAX_ROWS, MAX_SIZES = 100_000, 4
_STARTS = (0.1, 0.5, 0.9), (0.1, 0.4, 1.2)
"""The floor as a share of the lowest score, and each exponent."""


@dataclass(frozen=True)
class ScalingLaw:
    """`floor + Σ coefficients[size] / size ** exponents[size]`, with 95% bootstrap intervals."""

    floor: float
    exponents: Mapping[str, float]
    coefficients: Mapping[str, float]
    floor_interval: Interval
    exponent_intervals: Mapping[str, Interval]
    ranges: Mapping[str, Interval]
    """The sizes that it was fitted on."""
    notes: tuple[str, ...]
    """What the points could not fix."""

    def predict(self, table: pd.DataFrame) -> pd.Series:
        """The score for each row. A size beyond its range is logged."""
        total = pd.Series(self.floor, table.index)
        for name, (low, high) in self.ranges.items():
            sizes = _positive(table, name)
            if beyond := int(((sizes < low) | (sizes > high)).sum()):
                log.warning("%d row(s) extrapolate %s beyond %.4g to %.4g", beyond, name, low, high)
            total += self.coefficients[name] / sizes ** self.exponents[name]
        return total


@public
def scaling_law(
    table: pd.DataFrame, score: str, sizes: Sequence[str], *, draws: int = 200
) -> ScalingLaw:
    """Fit the column `score` to the columns `sizes`, by a Huber loss on logarithms.

    The intervals are from so many resamplings of the rows.
    """
    names = [sizes] if isinstance(sizes, str) else list(dict.fromkeys(sizes))
    if not 0 < len(names) <= MAX_SIZES or len(table) > MAX_ROWS or draws < 40:
        raise InputError(
            f"give 1 to {MAX_SIZES} sizes, up to {MAX_ROWS:,} rows, and at least 40 draws"
        )
    scores = np.log(_positive(table, score))
    values = np.column_stack([_positive(table, name) for name in names])
    centre = np.log(values).mean(axis=0)
    logs = np.log(values) - centre
    _check_enough(logs, names)

    def fitted(has_floor: bool) -> tuple[Floats, Floats]:
        starts = _starts(scores, len(names), has_floor)
        best = min((_solved(start, logs, scores) for start in starts), key=lambda found: found.fun)
        rows = np.random.default_rng(0).integers(len(scores), size=(draws, len(scores)))
        return best.x, np.array([_solved(best.x, logs[r], scores[r]).x for r in rows])

    (best, drawn), notes, count = fitted(has_floor=True), [], len(names)
    floor, floors = float(np.exp(best[-1])), _interval(np.exp(drawn[:, -1]))
    ends = [_interval(column) for column in drawn[:, :count].T]
    if floors[0] < 0.01 * np.exp(scores.min()):
        notes.append("The points cannot fix the floor, so it is held at 0.")
        (best, drawn), floor, floors = fitted(has_floor=False), 0.0, (0.0, floors[1])
        held = (_interval(column) for column in drawn[:, :count].T)
        ends = [(min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(ends, held, strict=True)]
    exponents, heights = best[:count], best[count : 2 * count]
    notes += [
        f"The points cannot fix the exponent of {name}."
        for name, exponent, (low, high) in zip(names, exponents, ends, strict=True)
        if low <= 0 or high - low > 2 * exponent
    ]
    for note in notes:
        log.warning("%s", note)

    def named(each: object) -> dict:  # type: ignore[type-arg]
        return dict(zip(names, each, strict=True))  # type: ignore[call-overload]

    return ScalingLaw(
        floor,
        named(exponents.tolist()),
        named(np.exp(heights + exponents * centre).tolist()),
        floors,
        named(ends),
        named((float(column.min()), float(column.max())) for column in values.T),
        tuple(notes),
    )


def _positive(table: pd.DataFrame, name: str) -> Floats:
    if name not in table:
        raise InputError(f"the column {not_one_of(str(name), map(str, table.columns))}")
    values = pd.to_numeric(table[name], errors="coerce").to_numpy(float, na_value=np.nan)
    if len(bad := np.flatnonzero(~(np.isfinite(values) & (values > 0)))):
        row, cell = table.index[bad[0]], table[name].iloc[bad[0]]
        raise InputError(f"{name} must be a number above 0, unlike {cell!r} in row {row}")
    return np.asarray(values)


def _check_enough(logs: Floats, names: list[str]) -> None:
    if (points := len(np.unique(logs, axis=0))) < (needed := 2 * len(names) + 2):
        raise InputError(f"{points} different points cannot fix this law; it needs {needed}")
    for name, column in zip(names, logs.T, strict=True):
        if len(np.unique(column)) < 3:
            raise InputError(f"{name} needs at least three different values")
    if len(names) > 1 and np.linalg.eigvalsh(np.corrcoef(logs.T))[0] < 1e-4:
        raise InputError(
            f"{' and '.join(names)} grow together, so their parts cannot be told apart"
        )


def _starts(scores: Floats, count: int, has_floor: bool) -> list[Floats]:
    """The exponents, the logarithm of each term at the middle size, and that of the floor."""
    lowest, middle = np.exp([scores.min(), scores.mean()])
    return [
        np.r_[each, [np.log((middle - floor) / count)] * count, np.log([floor][: bool(floor)])]
        for floor in (lowest * np.array(_STARTS[0]) if has_floor else [0])
        for each in itertools.product(_STARTS[1], repeat=count)
    ]


def _solved(start: Floats, logs: Floats, scores: Floats) -> optimize.OptimizeResult:
    count = logs.shape[1]

    def loss(numbers: Floats) -> tuple[float, Floats]:
        terms = np.tile(numbers[count:], (len(logs), 1))
        terms[:, :count] -= numbers[:count] * logs
        total = np.logaddexp.reduce(terms, axis=1)
        slopes = np.exp(terms - total[:, None]) * np.clip(total - scores, -DELTA, DELTA)[:, None]
        gradient = np.r_[-(slopes[:, :count] * logs).sum(axis=0), slopes.sum(axis=0)]
        return special.huber(DELTA, total - scores).sum() / DELTA, gradient / DELTA

    # The loss is nearly piecewise linear, and the usual tolerances stop far from its least.
    options = {"ftol": 1e-14, "gtol": 1e-9, "maxiter": 1000}
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)


def _interval(values: Floats) -> Interval:
    low, high = np.quantile(values, [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)
