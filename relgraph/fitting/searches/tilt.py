"""Meets a FLOP and a parameter budget together, by tilting the ratios between stages.

Early stages work on large feature maps and late ones on small maps, so moving width from late
stages to early ones buys FLOPs with few parameters.
"""

import math
from collections.abc import Callable, Sequence

from relgraph.fitting.searches.goal import Goal, Widths

MAX_TILT = math.log(8)
MAX_SCALE = math.log(64)
BISECTIONS = 14


def tilted(goal: Goal, start: Widths, depths: Sequence[float]) -> Widths:
    """Widths near the point where both budgets are met.

    `depths` places each width between the input (0) and the output (1).
    """

    def widths_at(scale: float, tilt: float) -> Widths:
        return tuple(
            min(max(1, round(width * math.exp(scale + tilt * (depth - 0.5)))), goal.max_width)
            for width, depth in zip(start, depths, strict=True)
        )

    def meeting_flops(tilt: float) -> Widths:
        scale = _root(lambda scale: goal.gaps(widths_at(scale, tilt))[0], MAX_SCALE)
        return widths_at(scale, tilt)

    def excess_params(tilt: float) -> float:
        flops_gap, params_gap = goal.gaps(meeting_flops(tilt))
        return params_gap - flops_gap

    return meeting_flops(_root(excess_params, MAX_TILT))


def _root(rising: Callable[[float], float], reach: float) -> float:
    """Where a rising step function crosses zero, or the end of [-reach, reach] nearest to it."""
    low, high = -reach, reach
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if rising(middle) < 0:
            low = middle
        else:
            high = middle
    return (low + high) / 2
