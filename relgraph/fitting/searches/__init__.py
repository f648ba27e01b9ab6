"""Chooses among the searches, and judges what they find."""

from collections.abc import Sequence
from typing import NamedTuple

from relgraph.fitting.searches.goal import Goal, Widths
from relgraph.fitting.searches.nearby import best_nearby
from relgraph.fitting.searches.scale import scaled
from relgraph.fitting.searches.stepwise import Stalled, stepwise
from relgraph.fitting.searches.tilt import tilted

TIGHT_RADIUS = 3
MAX_TIGHT_MOVES = 8


class Found(NamedTuple):
    """The best that a search could do; `met` says whether that is good enough."""

    widths: Widths
    method: str
    met: bool


def search(
    goal: Goal,
    start: Widths,
    *,
    method: str,
    tolerance: float,
    rounds: int,
    depths: Sequence[float],
    nearest: bool = False,
) -> Found:
    """Fit `start` to the budgets. `rounds` is for `stepwise`, `depths` for `tilted`.

    With `nearest`, one that misses keeps the proportions, and may end on either side.
    """
    if not any(goal.gaps(start)):
        return Found(start, method, met=True)
    is_single = len(goal.budgets) == 1
    if method == "scale" and is_single:
        widths = scaled(goal, start, tolerance, sided=not goal.is_noisy)
        met = goal.miss(widths) <= tolerance and (goal.is_noisy or goal.on_wanted_side(widths))
        found = Found(widths, method, met)
    else:
        found = _stepwise_first(goal, start, method, tolerance, rounds, depths)
    if nearest and is_single and not found.met:
        return Found(scaled(goal, start, tolerance, sided=False), "scale", met=False)
    return found


def _stepwise_first(
    goal: Goal, start: Widths, method: str, tolerance: float, rounds: int, depths: Sequence[float]
) -> Found:
    try:
        widths, stalled = stepwise(goal, start, rounds), False
    except Stalled as stall:
        widths, stalled = stall.widths, True

    if len(goal.budgets) > 1:
        if len(set(depths)) > 1:
            widths = tilted(goal, widths, depths)
        return _tighten(goal, widths, "tilt", tolerance, sided=False)
    if method == "stepwise" and (stalled or goal.miss(widths) <= tolerance):
        return Found(widths, "stepwise", met=not stalled)
    return _tighten(goal, widths, "tight", tolerance, sided=True)


def _tighten(goal: Goal, widths: Widths, method: str, tolerance: float, *, sided: bool) -> Found:
    """Search around the widths, and again around the result while that misses the tolerance."""
    met = False
    for _ in range(MAX_TIGHT_MOVES):
        best = best_nearby(goal, widths, TIGHT_RADIUS, sided=sided) or widths
        met = goal.miss(best) <= tolerance and (not sided or goal.on_wanted_side(best))
        settled, widths = best == widths, best
        if met or settled:
            break
    return Found(widths, method, met)
