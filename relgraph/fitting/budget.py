"""Where a budget comes from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from relgraph.config.schema import MatchConfig
from relgraph.models.cost import Cost, layers_of, price
from relgraph.models.spec import ModelSpec

TORCHVISION = "torchvision:"
UNITS = {"flops": "FLOPs", "params": "parameters"}


class Budget(NamedTuple):
    amounts: Mapping[str, int]
    """By metric: `flops`, `params`, or both in that order."""
    origin: str


def metrics_of(match: MatchConfig) -> tuple[str, ...]:
    return tuple(UNITS) if match.metric == "both" else (match.metric,)


def budget_from_cost(match: MatchConfig, cost: Cost, origin: str) -> Budget:
    return Budget({metric: getattr(cost, metric) for metric in metrics_of(match)}, origin)


def own_budget(match: MatchConfig, start: ModelSpec) -> Budget | None:
    """The budget that `match` gives, or None if it names another config."""
    if match.target:
        numbers = zip(metrics_of(match), (match.target, match.target_params), strict=False)
        return Budget(dict(numbers), "MATCH.TARGET")
    if match.baseline.lower().startswith(TORCHVISION):
        from relgraph.nn.audit import torchvision_cost

        cost = torchvision_cost(match.baseline[len(TORCHVISION) :], start.image, start.classes)
        return budget_from_cost(match, cost, match.baseline)
    if match.baseline:
        return None
    return budget_from_cost(match, price(layers_of(replace(start, wired=False))), "dense twin")


def in_words(amounts: Mapping[str, int]) -> str:
    return " and ".join(f"{amount:,} {UNITS[metric]}" for metric, amount in amounts.items())
