"""Each model across its budgets: its curve, its compute multiplier, and where curves cross."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from relgraph.report.columns import BASELINE, NO_WIDTHS, USERS_COST, budget_in_words, label
from relgraph.report.costs import cost_columns, like_with_like
from relgraph.report.sources.labels import shortened
from relgraph.report.stats.curves import (
    MIN_COSTS,
    Curve,
    NoCurve,
    crossings,
    exponent_interval,
    fit_curve,
    multiplier,
)
from relgraph.report.stats.pairs import MAX_MODELS_FOR_ALL_PAIRS
from relgraph.report.task import Task

CURVE_COLUMNS = ["model", "budgets", "cost_low", "cost_high", "floor", "exponent", "exponent_low"]
CURVE_COLUMNS += ["exponent_high", "baseline", "multiplier", "low", "high", "note"]
CROSSING_COLUMNS = ["cost", "below", "above", "is_clear"]


class Series(NamedTuple):
    name: str
    points: pd.DataFrame
    """A row for each budget, in the order of their `cost`."""
    curve: Curve | None
    note: str

    @property
    def is_dense(self) -> bool:
        return bool(self.points["role"].iloc[0] == BASELINE)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The models that were matched alike on one data set."""

    dataset: str
    metric: str
    device: str
    """The conditions of its budgets, if those were measured."""
    cost: str
    """The column that the curves are over."""
    tasks: list[Task]
    labels: Mapping[str, str]

    @property
    def name(self) -> str:
        matched = "" if self.cost in ("cost", self.metric) else f", matched in {label(self.metric)}"
        matched += f" (for {self.device})" if self.device else ""
        return f"{self.unit}{f' on {self.dataset}' if self.dataset else ''}{matched}"

    @property
    def error(self) -> str:
        return self.tasks[0].error

    @property
    def column(self) -> str:
        """What the cost is called in a results table."""
        if self.cost != "cost":
            return self.cost
        return "flops" if self.metric in ("both", "") else self.metric

    @property
    def unit(self) -> str:
        return label(self.column.removeprefix(USERS_COST))

    def in_words(self, amount: float) -> str:
        return budget_in_words(float(f"{amount:.3g}"), self.column.removeprefix(USERS_COST))

    @cached_property
    def points(self) -> pd.DataFrame:
        """A row for each model of each task, with its `model`'s name and its seeds' `scores`."""
        parts = [
            task.models.assign(
                task=task.name,
                scores=[row for _, row in task.errors.iterrows()],
                least_std=task.least_std,
                diverged=task.models.index.isin(task.diverged),
            )
            for task in self.tasks
        ]
        points = like_with_like(pd.concat(parts).reset_index())
        points = points[points["role"] != "unfitted"]
        families = points["family"].map(shortened)
        if families.nunique() < points["family"].nunique():
            families = points["family"]
        names = (families + " " + points["graph"]).str.strip()
        return points.assign(model=names.map(lambda name: self.labels.get(name, name)))

    @property
    def recorded(self) -> list[str]:
        """The costs that several models have."""
        return [name for name in cost_columns(self.points) if self.points[name].count() > 1]

    @cached_property
    def series(self) -> list[Series]:
        points = self.points.assign(cost=self.points[self.cost].astype(float))
        by_model = points[points["cost"] > 0].sort_values("cost").groupby("model")
        return [_series(name, own, number) for number, (name, own) in enumerate(by_model)]

    @property
    def has_curves(self) -> bool:
        """Whether any model has the budgets for one."""
        return bool(self.points.groupby("model")["budget"].nunique().max() >= MIN_COSTS)

    def baseline_of(self, own: Series) -> Series | None:
        """Its family's dense model. For such a one, the first of those that have a curve."""
        dense = [each for each in self.series if each.is_dense]
        if own.is_dense:
            return next((each for each in dense if each.curve), None)
        family = own.points["family"].iloc[0]
        return next((each for each in dense if each.points["family"].iloc[0] == family), None)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The highest multiplier first."""
        table = pd.DataFrame(map(self._row, self.series), columns=CURVE_COLUMNS)
        order = table["multiplier"].mask(table["model"] == table["baseline"], 1).astype(float)
        return table.loc[order.sort_values(ascending=False, kind="stable").index].set_index("model")

    def _row(self, own: Series) -> dict[str, Any]:
        costs, baseline = own.points["cost"], self.baseline_of(own)
        row = {"model": own.name, "budgets": costs.nunique(), "note": own.note}
        row |= {"cost_low": costs.min(), "cost_high": costs.max(), "baseline": ""}
        if not (curve := own.curve):
            return row
        row |= {"floor": curve.law.floor.item(), "exponent": curve.law.exponent.item()}
        row["exponent_low"], row["exponent_high"] = exponent_interval(curve)
        row["baseline"] = baseline.name if baseline else ""
        if baseline is own:
            return row
        if baseline and baseline.curve and (found := multiplier(curve, baseline.curve)):
            row["multiplier"], (row["low"], row["high"]) = found
            return row
        lack = "its baseline has no curve"
        if baseline and baseline.curve:
            is_ahead = own.points["error"].mean() < baseline.points["error"].mean()
            lack = f"its whole curve is {'better' if is_ahead else 'worse'} than its baseline's"
        return row | {"note": f"{own.note} No multiplier: {lack}.".strip()}

    @cached_property
    def crossings(self) -> pd.DataFrame:
        """`below` and `above` name the model that is ahead on that side of the `cost`."""
        rows = [
            (x.cost, *((b.name, a.name) if x.first_leads else (a.name, b.name)), x.is_clear)
            for a, b in self._pairs()
            if a.curve and b.curve
            for x in crossings(a.curve, b.curve)
        ]
        return pd.DataFrame(sorted(rows), columns=CROSSING_COLUMNS).astype({"is_clear": bool})

    def _pairs(self) -> Iterator[tuple[Series, Series]]:
        if len(self.series) <= MAX_MODELS_FOR_ALL_PAIRS:
            return itertools.combinations(self.series, 2)
        pairs = ((own, self.baseline_of(own)) for own in self.series)
        return ((own, other) for own, other in pairs if other and other is not own)


def _series(name: str, points: pd.DataFrame, number: int) -> Series:
    """Two budgets whose nearest widths are the same give one point."""
    if (points["widths"] == NO_WIDTHS).all():
        return Series(name, points, None, "It enters at its own cost.")
    if points["budget"].duplicated().any():
        return Series(name, points, None, "No curve: its tasks of one budget need a family each.")
    scores = pd.DataFrame(list(points["scores"])).groupby(points["cost"].to_numpy()).mean()
    costs = scores.index.to_numpy(float)
    try:
        curve = fit_curve(costs, scores.to_numpy(float), np.max(points["least_std"]), number)
    except NoCurve as reason:
        return Series(name, points, None, f"No curve: {reason}.")
    notes = {
        "The points cannot fix the floor, which is held at 0.": not curve.has_floor,
        "The points cannot bound the exponent.": np.isinf(exponent_interval(curve)[1]),
        "The points stray from the law, so its intervals are widened.": curve.is_bent,
        "With one seed, only the points' scatter tells the noise.": points["seeds"].max() == 1,
        "Seeds that diverged are left out.": points["diverged"].any(),
    }
    return Series(name, points, curve, " ".join(note for note, holds in notes.items() if holds))
