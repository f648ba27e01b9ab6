"""The width search of "Graph Structure of Neural Networks", move for move."""

import math

from relgraph.fitting.searches.goal import Goal, Widths


class Stalled(Exception):
    """The first width cannot go on towards the budget."""

    def __init__(self, widths: Widths) -> None:
        self.widths = widths


def stepwise(goal: Goal, start: Widths, rounds: int) -> Widths:
    """Scale all widths `rounds` times, walk the first across the budget, then trim the others.

    Only the first budget counts. Each phase leaves widths that meet it exactly as they are.
    """
    widths = _scale(goal, start, rounds)
    widths = _walk(goal, widths)
    return _trim(goal, widths)


def _direction(goal: Goal, widths: Widths) -> int:
    """+1 below the budget, -1 above it, 0 on it."""
    cost, budget = goal.costs(widths)[0], goal.budgets[0]
    return (cost < budget) - (cost > budget)


def _with_first(widths: Widths, first: int) -> Widths:
    first = max(1, first)
    return tuple(max(1, round(first * (width / widths[0]))) for width in widths)


def _scale(goal: Goal, widths: Widths, rounds: int) -> Widths:
    for _ in range(rounds):
        factor = round(math.sqrt(goal.budgets[0] / goal.costs(widths)[0]), 2)
        widths = _with_first(widths, round(widths[0] * factor))
        if max(widths) > goal.max_width:
            raise Stalled(_with_first(widths, widths[0] * goal.max_width // max(widths)))
    return widths


def _walk(goal: Goal, widths: Widths) -> Widths:
    direction = _direction(goal, widths)
    if direction == 0:
        return widths
    while _direction(goal, widths) == direction:
        before, widths = widths, _with_first(widths, widths[0] + direction)
        if goal.costs(widths)[0] == goal.costs(before)[0] or max(widths) > goal.max_width:
            raise Stalled(before)

    unwanted = 1 if goal.upper else -1
    if _direction(goal, widths) != unwanted:
        return widths
    # Rounding can make one step back differ from the widths before the step.
    back = _with_first(widths, widths[0] - direction)
    return back if _direction(goal, back) != unwanted else before


def _trim(goal: Goal, widths: Widths) -> Widths:
    direction = _direction(goal, widths)
    for stage in range(1, len(widths)):
        for _ in range(round(widths[stage] / widths[0])):
            moved = (*widths[:stage], max(1, widths[stage] + direction), *widths[stage + 1 :])
            if _direction(goal, moved) == 0:
                return moved
            if _direction(goal, moved) != direction:
                break
            widths = moved
    return widths
