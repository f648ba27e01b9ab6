"""The searches, on cost functions simple enough to solve by hand or by brute force."""

from itertools import pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relgraph.fitting.searches import Goal, Stalled, best_nearby, stepwise


def chained(widths):
    """Like a ResNet's cost: neighbours multiply, and unequal ones pay for a shortcut."""
    return (sum(a * b * (9 + (a != b)) + 7 * b * b for a, b in pairwise((5, *widths))),)


@pytest.mark.parametrize(("upper", "width"), [(True, 32), (False, 31)])
def test_stepwise_ends_on_the_wanted_side(upper, width):
    goal = Goal(lambda widths: (widths[0] ** 2,), (1000,), upper)
    assert stepwise(goal, (8,), rounds=15) == (width,)


def test_stepwise_trims_later_stages_by_at_most_their_ratio():
    # (11, 33) costs 143; the second width may fall round(33 / 11) = 3 times, to a cost of 140.
    goal = Goal(lambda widths: (10 * widths[0] + widths[1],), (131,))
    assert stepwise(goal, (10, 30), rounds=0) == (11, 30)


@pytest.mark.parametrize("costs", [lambda widths: (500,), lambda widths: (500 + widths[0],)])
def test_stepwise_stalls_where_the_cost_cannot_come_down(costs):
    with pytest.raises(Stalled):
        stepwise(Goal(costs, (100,)), (8,), rounds=15)


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=3).map(tuple),
    st.floats(0.8, 1.2),
    st.booleans(),
)
def test_the_nearby_search_equals_brute_force(centre, factor, upper):
    goal = Goal(chained, (round(chained(centre)[0] * factor),), upper)
    box = product(*(range(max(1, width - 3), width + 4) for width in centre))
    misses = [goal.miss(widths) for widths in box if goal.on_wanted_side(widths)]
    best = best_nearby(goal, centre, 3, sided=True)
    assert (best and goal.miss(best)) == min(misses, default=None)


def test_the_nearby_search_trusts_only_real_costs():
    goal = Goal(lambda widths: (widths[0] * widths[1] * widths[2],), (1100,))
    assert goal.on_wanted_side(best_nearby(goal, (10, 10, 10), 3, sided=True))
