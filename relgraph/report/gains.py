"""How the gain scales, and what it costs: as tables, as data and in words."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, not_one_of
from relgraph.report.answers import stacked
from relgraph.report.caveats import examples
from relgraph.report.columns import USERS_COST, label
from relgraph.report.costs import cost_columns, on_the_front
from relgraph.report.results import Results, scalings_of
from relgraph.report.scaling import CROSSING_COLUMNS, CURVE_COLUMNS, Scaling
from relgraph.report.scores import as_error

_OF_A_POINT = ["model", "task", "budget", "error", "deviation", "seeds"]
MAX_NAMED = 5


def scalings_in(results: Results, cost: str | None) -> list[Scaling]:
    """None stands for the cost that was matched."""
    known = {name.removeprefix(USERS_COST): name for name in cost_columns(results.runs)}
    if cost is not None and cost not in known:
        raise InputError(f"the cost {not_one_of(cost, known)}")
    return scalings_of(results, known[cost] if cost else "cost")


@public
def scaling_table(results: Results, cost: str | None = None) -> pd.DataFrame:
    """Each model's curve over its budgets, and its compute multiplier from `low` to `high`.

    `cost` is any recorded one, such as "latency"; by default, the one that was matched.
    """
    return stacked(
        {s.name: s.curves for s in scalings_in(results, cost)}, CURVE_COLUMNS[1:], "scaling"
    )


@public
def crossings_table(results: Results, cost: str | None = None) -> pd.DataFrame:
    """Where two curves cross, between costs that both have, and which is ahead on each side."""
    return stacked(
        {s.name: s.crossings for s in scalings_in(results, cost)}, CROSSING_COLUMNS, "scaling"
    )


@public
def pareto_table(results: Results, cost: str | None = None) -> pd.DataFrame:
    """Each model at each budget with all its costs, the cheapest first.

    `on_front` marks those that no other matches in both `cost` and mean score.
    """
    tables = {s.name: pareto(s) for s in scalings_in(results, cost)}
    return stacked(tables, [*_OF_A_POINT, "on_front"], "scaling")


def pareto(scaling: Scaling) -> pd.DataFrame:
    points = scaling.points.dropna(subset=scaling.cost).sort_values([scaling.cost, "error"])
    front = on_the_front(points[scaling.cost], points["error"])
    table = points.assign(on_front=front)[[*_OF_A_POINT, "on_front", *cost_columns(points)]]
    return table.reset_index(drop=True)


def with_curves(results: Results) -> list[Scaling]:
    """In the cost that was matched, and then in latency."""
    timed = (s for s in scalings_of(results, "latency") if s.metric != "latency")
    every = [*scalings_of(results, "cost"), *(s for s in timed if "latency" in s.recorded)]
    return [scaling for scaling in every if scaling.has_curves]


def times(value: float, low: float, high: float) -> str:
    upper = f"{high:.2f}" if high < 1000 else "no bound"
    return f"{value:.2f}× ({low:.2f} to {upper})"


def gain(scaling: Scaling) -> str:
    """The answer, in one sentence or two."""
    known = scaling.curves.dropna(subset="multiplier")
    if known.empty:
        return f"In {scaling.name}, the points give no compute multiplier."

    def named(rows: pd.DataFrame) -> str:
        each = (f"{r.Index} {times(r.multiplier, r.low, r.high)}" for r in rows.itertuples())
        return examples(each, MAX_NAMED)

    better, worse = known[known["low"] > 1], known[known["high"] < 1]
    parts = [f"clearly above 1 for {named(better)}"] if len(better) else []
    parts += [f"clearly below 1 for {named(worse)}"] if len(worse) else []
    if not parts:
        return f"In {scaling.name}, no compute multiplier clearly differs from 1."
    luck = f" Each of the {len(known)} intervals holds by itself." if len(known) > 1 else ""
    used = {*better.index, *worse.index, *better["baseline"], *worse["baseline"]}
    if bent := [s.name for s in scaling.series if s.name in used and s.curve and s.curve.is_bent]:
        luck += f" The points of {examples(bent)} stray from the law; see the figure."
    return f"In {scaling.name}, the compute multiplier is {'; and '.join(parts)}.{luck}"


def crossed(scaling: Scaling) -> Iterator[str]:
    clear = scaling.crossings[scaling.crossings["is_clear"]]
    for r in clear[:MAX_NAMED].itertuples():
        yield f"{r.above} overtakes {r.below} at about {scaling.in_words(r.cost)}."
    if clear.empty and scaling.curves["exponent"].count() > 1:
        yield "No two curves clearly cross between the costs that both have."


def limits(scaling: Scaling) -> Iterator[str]:
    """What the points cannot fix, and for which models."""
    notes = scaling.curves["note"].str.split(r"(?<=\.) ").explode()
    for note in sorted(set(notes) - {""}):
        yield f"{examples(notes.index[notes == note])}: {note[0].lower()}{note[1:]}"


def unmeasured(results: Results) -> Iterator[str]:
    """Those that are missing from a front."""
    for scaling in scalings_of(results, "cost"):
        points = scaling.points
        for cost in scaling.recorded:
            if cost != "tune_flops" and len(lacking := points["model"][points[cost].isna()]):
                name = label(cost.removeprefix(USERS_COST))
                yield f"No {name} is recorded for some runs of {examples(lacking.unique())}."


def scaling_summary(scaling: Scaling) -> dict[str, Any]:
    """Its entry in `summary.json`. An interval's end is None where it has no bound."""
    front = pareto(scaling).query("on_front")
    return {
        "name": scaling.name,
        "dataset": scaling.dataset,
        "metric": scaling.metric,
        "cost": scaling.column,
        "models": [
            {
                "name": r.Index,
                "costs": [r.cost_low, r.cost_high],
                "floor": _known(as_error(r.floor, scaling.error)),
                "exponent": _known(r.exponent),
                "exponent_interval": _ends(r.exponent_low, r.exponent_high),
                "baseline": r.baseline or None,
                "multiplier": _known(r.multiplier),
                "interval": _ends(r.low, r.high),
                "note": r.note,
            }
            for r in scaling.curves.itertuples()
        ],
        "crossings": scaling.crossings.to_dict("records"),
        "pareto": front[["model", "task"]].to_dict("records"),
        "conclusion": gain(scaling),
    }


def _known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _ends(low: float, high: float) -> list[float | None] | None:
    return None if math.isnan(low) else [_known(low), _known(high)]
