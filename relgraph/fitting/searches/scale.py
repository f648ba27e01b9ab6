"""Scales widths by one factor, in a dozen counts: for costs that are dear, or widths that differ
in how finely they move."""

import math
from collections.abc import Callable

from relgraph.fitting.searches.goal import Goal, Widths

BISECTIONS = 20
CLOSE_ENOUGH = 0.25
"""As a share of the tolerance."""
NEIGHBOURS = 6
FINE = 12
"""A width of so many steps moves finely enough for a noisy cost."""


def scaled(goal: Goal, start: Widths, tolerance: float, *, sided: bool) -> Widths:
    """All widths in proportion. While that leaves a gap, the coarsest stays, and the rest go on.

    It stays at its nearer value, or else at the other: a rank makes even a fine width's cost jump.
    """
    found: list[Widths] = []
    for is_farther in (False, True):
        widths, free = start, set(range(len(start)))
        while free:
            found += (around := _around(goal, _path(widths, free, goal.max_width), tolerance))
            if goal.miss(best := _best(goal, found, sided)) <= CLOSE_ENOUGH * tolerance:
                break
            nearer = _best(goal, around, sided=False)
            widths = next((w for w in around if is_farther and w != nearer), nearer)
            free.remove(coarsest := min(free, key=widths.__getitem__))
            if goal.is_noisy and (len(around) == 1 or not 1 < widths[coarsest] < FINE):
                break  # The rest would only chase the noise, and bend the model.
        if goal.is_noisy or goal.miss(best) <= tolerance:
            break
    return best


def _path(start: Widths, free: set[int], most: int) -> Callable[[float], Widths]:
    def at(doublings: float) -> Widths:
        moved = (min(most, max(1, round(width * 2**doublings))) for width in start)
        return tuple(new if i in free else start[i] for i, new in enumerate(moved))

    return at


def _best(goal: Goal, found: list[Widths], sided: bool) -> Widths:
    return min(
        found,
        key=lambda w: (not goal.allows(w), sided and not goal.on_wanted_side(w), goal.miss(w)),
    )


def _around(goal: Goal, at: Callable[[float], Widths], tolerance: float) -> list[Widths]:
    """The widths on either side of the budget, or at the end of the path."""

    def is_low(place: float) -> bool:
        return goal.gaps(at(place))[0] < 0 or not goal.allows(at(place))

    # The first step would meet the budget if the cost were linear in the widths.
    ratio = max(1 + goal.gaps(at(0))[0], 1 / 4)
    step = math.copysign(min(1, max(0.05, abs(math.log2(ratio)))), 1 if is_low(0) else -1)
    near, far = 0.0, step
    while is_low(far) == is_low(0):
        is_stuck = at(far) == at(near) or 0 < goal.costs(at(far))[0] == goal.costs(at(near))[0]
        if is_stuck and abs(step) == 1:
            return [at(near)]
        step = max(-1, min(1, 2 * step))
        near, far = far, far + step
    low, high = sorted((near, far))
    for _ in range(BISECTIONS):
        if max(goal.miss(at(low)), goal.miss(at(high))) <= CLOSE_ENOUGH * tolerance:
            break
        middle = (low + high) / 2
        low, high = (middle, high) if is_low(middle) else (low, middle)
    found = [at(low), at(high)]
    # A time need not rise with the widths: those beside a jump may lie nearer.
    beside = (high + side * count / 20 for count in range(1, NEIGHBOURS) for side in (1, -1))
    for place in beside if goal.is_noisy else ():
        if min(map(goal.miss, found)) > tolerance / 2:
            found.append(at(place))
    return found
