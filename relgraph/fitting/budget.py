"""A budget, and costs in words."""

from collections.abc import Mapping
from typing import NamedTuple

from relgraph.models.cost import MEASURES, METRICS

MAX_GAP = 0.05
"""Costs that differ by more are not called equal."""


class Budget(NamedTuple):
    amounts: Mapping[str, int]
    """By metric: one, or `flops` and `params` in that order."""
    origin: str


def metrics_of(metric: str) -> tuple[str, ...]:
    return ("flops", "params") if metric == "both" else (metric,)


def in_words(amounts: Mapping[str, int]) -> str:
    return " and ".join(
        f"{amount / 1e6:.4g} ms"
        if metric == "latency"
        else f"{amount:,} {(METRICS.get(metric) or MEASURES[metric]).unit}"
        for metric, amount in amounts.items()
    )
