"""`WidthSearch` fits a model's widths to a budget, by choosing among the `searches`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from relgraph.config.schema import MAX_WIDTH, MatchConfig
from relgraph.fitting import searches
from relgraph.fitting.searches import Costs, Found, Goal, Widths
from relgraph.models.cost import count_cost, misfit
from relgraph.models.structures import Layer, Structure

SMALL_ROUNDS, LARGE_ROUNDS = 15, 9
LANES = 16, 8
"""Vector and matrix units take so many channels at once."""


@dataclass(frozen=True)
class WidthSearch:
    """A search moves each width from `start`, in steps that the model and its structure allow."""

    layers_at: Callable[[Widths], Sequence[Layer]]
    start: Widths
    multiples: Widths  # The model itself needs each width to be a multiple of its entry.
    structure: Structure
    match: MatchConfig
    upper: bool
    has_stem: bool = False  # Then the stem scales too, as the last of the widths.
    rounds: int = SMALL_ROUNDS
    is_dear: bool = False  # Counting is slow, so try as few widths as possible.

    @cached_property
    def steps(self) -> Widths:
        """Return each width's step. The searches see widths as counts of these steps."""

        def steps_for(multiple: int) -> Widths:
            return tuple(math.lcm(own, self.match.multiple, multiple) for own in self.multiples)

        multiple = self.structure.multiple
        if multiple > 1:
            # An inner width may be a half or a quarter, so test odd counts of ever larger steps.
            for steps in map(steps_for, (multiple, 2 * multiple, 4 * multiple)):
                pairs = zip(self.start, steps, strict=True)
                if self.allows(tuple(step * (width // step | 1) for width, step in pairs)):
                    return steps
        return steps_for(multiple)

    def allows(self, widths: Widths) -> bool:
        return not misfit(self.layers_at(widths), self.structure)

    def _widths(self, counts: Widths) -> Widths:
        return tuple(count * step for count, step in zip(counts, self.steps, strict=True))

    def counted(self, budgets: Mapping[str, int]) -> Found:
        """Fit costs that are counted from the layers."""

        @cache
        def costs(counts: Widths) -> Costs:
            layers = self.layers_at(self._widths(counts))
            return tuple(count_cost(layers, self.structure, budgets).values())

        goal = Goal(costs, tuple(budgets.values()), self.upper, self.match.tolerance)
        is_scaled = self.is_dear or len(set(self.steps)) > 1
        return self._search(goal, "scale" if is_scaled else self.match.method)

    def measured(
        self, cost: Callable[[Widths], int], budget: int, tolerance: float, is_noisy: bool
    ) -> Found:
        """Fit a cost that is measured. `cost` is called only for widths that can be built.

        Hardware pads channels, so time rises in stairs. If the model could be wider at no cost, or
        the budget lies between two stairs, the search is repeated in steps of whole vectors.
        """
        found = self._measured(cost, budget, tolerance, is_noisy)
        if not is_noisy or (found.met and cost(found.widths) == budget):  # The baseline itself.
            return found
        for lanes in LANES:
            steps = tuple(math.lcm(step, lanes) for step in self.steps)
            padded = tuple(w + -w % step for w, step in zip(found.widths, steps, strict=True))
            is_wider = sum(padded) > (1 + tolerance) * sum(found.widths) and self.allows(padded)
            is_free = is_wider and cost(padded) <= (1 + tolerance / 2) * budget
            if is_free or not found.met:
                coarser = replace(self, start=padded, multiples=steps)
                other = coarser._measured(cost, budget, tolerance, is_noisy)
                if is_free or other.met:
                    found = other
        return found

    def _measured(
        self, cost: Callable[[Widths], int], budget: int, tolerance: float, is_noisy: bool
    ) -> Found:
        def costs(counts: Widths) -> Costs:
            widths = self._widths(counts)
            return (cost(widths) if self.allows(widths) else 0,)

        goal = Goal(costs, (budget,), self.upper, tolerance, is_noisy=is_noisy)
        return self._search(goal, "scale")

    def _search(self, goal: Goal, method: str) -> Found:
        """Search for counts of steps, which `goal.costs` takes, and return them as widths."""
        most = MAX_WIDTH // max(self.steps)
        goal = replace(goal, max_width=most, allows=lambda n: self.allows(self._widths(n)))
        pairs = zip(self.start, self.steps, strict=True)
        start = tuple(max(1, round(width / step)) for width, step in pairs)
        found = self._by_method(goal, start, method)
        if self.match.nearest and len(goal.budgets) == 1 and not found.met:
            # The nearest widths keep their proportions, and may end on either side.
            found = Found(searches.scaled(goal, start, sided=False), "scale", met=False)
        return found._replace(widths=self._widths(found.widths))

    def _by_method(self, goal: Goal, start: Widths, method: str) -> Found:
        if not any(goal.gaps(start)):
            return Found(start, method, met=True)
        if method == "scale" and len(goal.budgets) == 1:
            counts = searches.scaled(goal, start, sided=not goal.is_noisy)
            return Found(counts, method, goal.is_met(counts, sided=not goal.is_noisy))
        try:
            counts, stalled = searches.stepwise(goal, start, self.rounds), False
        except searches.Stalled as stall:
            counts, stalled = stall.widths, True
        if len(goal.budgets) > 1:
            stages = len(start) - self.has_stem
            depths = [stage / max(1, stages - 1) for stage in range(stages)] + [0.0] * self.has_stem
            if len(set(depths)) > 1:
                counts = searches.tilted(goal, counts, depths)
            return searches.tighten(goal, counts, "tilt", sided=False)
        if method == "stepwise" and (stalled or goal.is_met(counts, sided=False)):
            return Found(counts, method, met=not stalled)
        return searches.tighten(goal, counts, "tight", sided=True)
