"""The best widths in a box around given ones.

Counting every point of the box would take hours for seven stages. But a layer joins two widths at
most, so a cost is a sum of terms in one or two of them. A few hundred counts therefore give the
cost of the whole box, and only the most promising points are counted again to be sure.
"""

from collections.abc import Mapping
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from relgraph.fitting.searches.goal import Goal, Widths

MAX_POINTS = 2_000_000
MAX_CANDIDATES = 300


def best_nearby(goal: Goal, centre: Widths, radius: int, *, sided: bool) -> Widths | None:
    """The allowed widths within `radius` of `centre` that miss the budgets least.

    With `sided`, only those on the wanted side count. Of equal ones, the nearest wins.
    """
    axes = _axes(centre, radius, goal.max_width)
    gaps = (_predict(goal, centre, axes) - goal.budgets) / goal.budgets
    misses = np.abs(gaps).max(axis=-1)
    if sided:
        misses[(gaps < 0 if goal.upper else gaps > 0).any(axis=-1)] = np.inf
    steps = np.ix_(*(np.abs(axis - width) for axis, width in zip(axes, centre, strict=True)))
    ranking = np.lexsort((np.ravel(sum(steps)), misses.ravel()))

    def qualifies(widths: Widths) -> bool:
        return goal.allows(widths) and (not sided or goal.on_wanted_side(widths))

    best = centre if qualifies(centre) else None
    for flat_index in ranking[:MAX_CANDIDATES]:
        point = np.unravel_index(flat_index, misses.shape)
        if misses[point] >= (np.inf if best is None else goal.miss(best)):
            break
        widths = tuple(int(axis[index]) for axis, index in zip(axes, point, strict=True))
        if qualifies(widths) and (best is None or goal.miss(widths) < goal.miss(best)):
            best = widths
    return best


def _axes(centre: Widths, radius: int, max_width: int) -> list[NDArray[np.int64]]:
    """The values that each width may take. The widest reach shrinks until the box is small."""
    radii = np.full(len(centre), radius)
    while np.prod(2.0 * radii + 1) > MAX_POINTS:
        radii[radii.argmax()] -= 1
    return [
        np.arange(max(1, width - reach), max(width, min(max_width, width + reach)) + 1)
        for width, reach in zip(centre, radii, strict=True)
    ]


def _predict(goal: Goal, centre: Widths, axes: list[NDArray[np.int64]]) -> NDArray[np.float64]:
    """The costs at every point of the box, with the metrics on the last axis."""
    base = np.array(goal.costs(centre), dtype=float)

    def change(moved: Mapping[int, int]) -> NDArray[np.float64]:
        widths = tuple(int(moved.get(stage, width)) for stage, width in enumerate(centre))
        return np.asarray(goal.costs(widths) - base)

    def interaction(moved: Mapping[int, int]) -> NDArray[np.float64]:
        return change(moved) - sum(change({stage: width}) for stage, width in moved.items())

    def spread(terms: list[NDArray[np.float64]], *stages: int) -> NDArray[np.float64]:
        shape = [len(axis) if stage in stages else 1 for stage, axis in enumerate(axes)]
        return np.reshape(terms, (*shape, len(base)))

    costs = np.tile(base, (*map(len, axes), 1))
    for i, axis in enumerate(axes):
        costs += spread([change({i: width}) for width in axis], i)
    for i, j in combinations(range(len(axes)), 2):
        corners = product(axes[i][[0, -1]], axes[j][[0, -1]])
        if any(interaction({i: a, j: b}).any() for a, b in corners):
            costs += spread([interaction({i: a, j: b}) for a, b in product(axes[i], axes[j])], i, j)
    return costs
