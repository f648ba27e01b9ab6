"""What each model costs, whatever was matched, and which models no other outdoes."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from relgraph.report.columns import COSTS, MEASURED, USERS_COST

SLOWER = 1.1
"""Smaller ratios of two times come and go."""


def cost_columns(columns: Iterable[str]) -> list[str]:
    return [*COSTS, *(name for name in columns if name.startswith(USERS_COST))]


def like_with_like(models: pd.DataFrame) -> pd.DataFrame:
    """Without what was measured under other conditions than the commonest."""
    conditions = models["measured_on"]
    usual = conditions[conditions != ""].mode()
    unlike = ~conditions.isin(["", *usual[:1]])
    measured = [*MEASURED, *cost_columns(models)[len(COSTS) :]]
    return models.assign(
        **{name: models[name].astype(float).mask(unlike) for name in measured},
        measured_on=conditions.mask(unlike, ""),
        is_unlike=unlike,
    )


def faster_than_the_first(models: pd.DataFrame) -> pd.Series:
    """The first one's latency over theirs, for those where that is more than noise."""
    latency, noise = models["latency"], models["latency_noise"].fillna(0)
    ratios = latency.iloc[0] / latency
    return ratios[ratios > np.maximum(SLOWER, 1 + noise + noise.iloc[0])].sort_values()


def on_the_front(costs: pd.Series, errors: pd.Series) -> pd.Series:
    """Whether no other is as good in both, and better in one."""
    points = pd.DataFrame({"cost": costs.astype(float), "error": errors.astype(float).round(8)})
    distinct = points.dropna().drop_duplicates().sort_values(["cost", "error"])
    front = distinct[distinct["error"] < distinct["error"].cummin().shift(fill_value=np.inf)]
    is_on = pd.MultiIndex.from_frame(points).isin(pd.MultiIndex.from_frame(front))
    return pd.Series(is_on, costs.index)
