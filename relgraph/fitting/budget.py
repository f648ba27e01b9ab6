"""Where a budget comes from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from relgraph.common.torch_hooks import TORCH_HOOKS
from relgraph.config.schema import MatchConfig
from relgraph.models.cost import METRICS, Cost, count_cost, layers_of
from relgraph.models.spec import ModelSpec

TORCHVISION = "torchvision:"


class Budget(NamedTuple):
    amounts: Mapping[str, int]
    """By metric: `flops`, `params`, or both in that order."""
    origin: str


def metrics_of(metric: str) -> tuple[str, ...]:
    return ("flops", "params") if metric == "both" else (metric,)


def budget_from_cost(match: MatchConfig, cost: Cost, origin: str) -> Budget:
    return Budget({metric: cost[metric] for metric in metrics_of(match.metric)}, origin)


def own_budget(match: MatchConfig, start: ModelSpec) -> Budget | None:
    """The budget that `match` gives, or None if it names another config."""
    if match.target:
        numbers = zip(metrics_of(match.metric), (match.target, match.target_params), strict=False)
        return Budget(dict(numbers), "MATCH.TARGET")
    if match.baseline.lower().startswith(TORCHVISION):
        name = match.baseline[len(TORCHVISION) :]
        cost = TORCH_HOOKS["torchvision_cost"](name, start.image, start.classes)
        return budget_from_cost(match, cost, match.baseline)
    if match.baseline:
        return None
    return budget_from_cost(match, count_cost(layers_of(replace(start, wired=False))), "dense twin")


def in_words(amounts: Mapping[str, int]) -> str:
    return " and ".join(f"{amount:,} {METRICS[metric].unit}" for metric, amount in amounts.items())
