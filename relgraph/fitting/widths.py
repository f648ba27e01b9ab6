"""Fits any widths to a budget, given what they cost."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from relgraph.config.schema import MAX_WIDTH, MatchConfig
from relgraph.fitting.searches import Costs, Found, Goal, Widths, search
from relgraph.models.cost import count_cost, misfit
from relgraph.models.structures import Layer, Structure

SMALL_ROUNDS, LARGE_ROUNDS = 15, 9
LANES = 16, 8
"""Channels that a vector or matrix unit takes at once."""


@dataclass(frozen=True)
class WidthSearch:
    layers_at: Callable[[Widths], Sequence[Layer]]
    start: Widths
    """With a stem that scales too, as the last."""
    multiples: Widths
    """What the model itself needs of each."""
    structure: Structure
    match: MatchConfig
    upper: bool
    has_stem: bool = False
    rounds: int = SMALL_ROUNDS
    is_dear: bool = False
    """Whether to count as few widths as can be."""

    @cached_property
    def steps(self) -> Widths:
        """The searches count in these. A bottleneck's quarter needs four times a structure's."""
        each = [
            tuple(
                math.lcm(own, self.match.multiple, times * self.structure.multiple)
                for own in self.multiples
            )
            for times in (1, 2, 4)
        ]
        for steps in each if self.structure.multiple > 1 else ():
            odd = (
                step * (width // step | 1) for width, step in zip(self.start, steps, strict=True)
            )
            if self.allows(tuple(odd)):
                return steps
        return each[0]

    def allows(self, widths: Widths) -> bool:
        return not misfit(self.layers_at(widths), self.structure)

    def _widths(self, counts: Widths) -> Widths:
        return tuple(count * step for count, step in zip(counts, self.steps, strict=True))

    def counted(self, budgets: Mapping[str, int]) -> Found:
        @cache
        def costs(counts: Widths) -> Costs:
            layers = self.layers_at(self._widths(counts))
            return tuple(count_cost(layers, self.structure, budgets).values())

        is_scaled = self.is_dear or len(set(self.steps)) > 1
        method = "scale" if is_scaled else self.match.method
        return self._search(costs, tuple(budgets.values()), method, self.match.tolerance, False)

    def measured(
        self, cost: Callable[[Widths], int], budget: int, tolerance: float, is_noisy: bool
    ) -> Found:
        """`cost` is asked only for widths that can be built.

        Hardware pads channels, so a time rises in stairs. A model at a stair's narrow end would
        be handicapped, and one between two would miss, so their searches go on in whole vectors.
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
                found = other if is_free or other.met else found
        return found

    def _measured(
        self, cost: Callable[[Widths], int], budget: int, tolerance: float, is_noisy: bool
    ) -> Found:
        def costs(counts: Widths) -> Costs:
            return (cost(widths) if self.allows(widths := self._widths(counts)) else 0,)

        return self._search(costs, (budget,), "scale", tolerance, is_noisy)

    def _search(
        self,
        costs: Callable[[Widths], Costs],
        budgets: Costs,
        method: str,
        tolerance: float,
        is_noisy: bool,
    ) -> Found:
        stages = len(self.start) - self.has_stem
        depths = [stage / max(1, stages - 1) for stage in range(stages)] + [0.0] * self.has_stem
        goal = Goal(
            costs,
            budgets,
            self.upper,
            max_width=MAX_WIDTH // max(self.steps),
            allows=lambda counts: self.allows(self._widths(counts)),
            is_noisy=is_noisy,
        )
        first = tuple(
            max(1, round(w / step)) for w, step in zip(self.start, self.steps, strict=True)
        )
        found = search(
            goal,
            first,
            method=method,
            tolerance=tolerance,
            rounds=self.rounds,
            depths=depths,
            nearest=self.match.nearest,
        )
        return found._replace(widths=self._widths(found.widths))
