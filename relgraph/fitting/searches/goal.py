"""What a search is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass

Widths = tuple[int, ...]
Costs = tuple[int, ...]


@dataclass(frozen=True)
class Goal:
    """Find widths whose costs meet the budgets: one for a single metric, or two for both."""

    costs: Callable[[Widths], Costs]
    budgets: Costs
    upper: bool = True
    """Keep the cost at or above the budget; otherwise at or below."""
    max_width: int = 100_000
    allows: Callable[[Widths], bool] = lambda widths: True
    """Whether a model of these widths can be built. Any widths can be counted."""
    is_noisy: bool = False
    """Then either side of the budget will do."""

    def gaps(self, widths: Widths) -> tuple[float, ...]:
        """The signed distance from each budget, relative to it."""
        pairs = zip(self.costs(widths), self.budgets, strict=True)
        return tuple((cost - budget) / budget for cost, budget in pairs)

    def miss(self, widths: Widths) -> float:
        return max(map(abs, self.gaps(widths)))

    def on_wanted_side(self, widths: Widths) -> bool:
        return all(gap >= 0 if self.upper else gap <= 0 for gap in self.gaps(widths))
