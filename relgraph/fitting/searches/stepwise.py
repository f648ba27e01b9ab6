"""The width search of "Graph Structure of Neural Networks", move for move."""

import math

from relgraph.fitting.searches.goal import Problem, Widths


class Stalled(Exception):
    """The first width cannot go on towards the budget."""

    def __init__(self, widths: Widths) -> None:
        self.widths = widths


def stepwise(problem: Problem, start: Widths, rounds: int) -> Widths:
    """Scale all widths `rounds` times, walk the first across the budget, then trim the others.

    Only the first budget counts. Each phase leaves widths that meet it exactly as they are.
    """
    widths = _scale(problem, start, rounds)
    widths = _walk(problem, widths)
    return _trim(problem, widths)


def _direction(problem: Problem, widths: Widths) -> int:
    """+1 below the budget, -1 above it, 0 on it."""
    cost, budget = problem.price(widths)[0], problem.budgets[0]
    return (cost < budget) - (cost > budget)


def _with_first(widths: Widths, first: int) -> Widths:
    first = max(1, first)
    return tuple(max(1, round(first * (width / widths[0]))) for width in widths)


def _scale(problem: Problem, widths: Widths, rounds: int) -> Widths:
    for _ in range(rounds):
        factor = round(math.sqrt(problem.budgets[0] / problem.price(widths)[0]), 2)
        widths = _with_first(widths, round(widths[0] * factor))
        if max(widths) > problem.max_width:
            raise Stalled(_with_first(widths, widths[0] * problem.max_width // max(widths)))
    return widths


def _walk(problem: Problem, widths: Widths) -> Widths:
    direction = _direction(problem, widths)
    if direction == 0:
        return widths
    while _direction(problem, widths) == direction:
        before, widths = widths, _with_first(widths, widths[0] + direction)
        if problem.price(widths)[0] == problem.price(before)[0] or max(widths) > problem.max_width:
            raise Stalled(before)

    unwanted = 1 if problem.upper else -1
    if _direction(problem, widths) != unwanted:
        return widths
    # Rounding can make one step back differ from the widths before the step.
    back = _with_first(widths, widths[0] - direction)
    return back if _direction(problem, back) != unwanted else before


def _trim(problem: Problem, widths: Widths) -> Widths:
    direction = _direction(problem, widths)
    for stage in range(1, len(widths)):
        for _ in range(round(widths[stage] / widths[0])):
            moved = (*widths[:stage], max(1, widths[stage] + direction), *widths[stage + 1 :])
            if _direction(problem, moved) == 0:
                return moved
            if _direction(problem, moved) != direction:
                break
            widths = moved
    return widths
