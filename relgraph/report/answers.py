"""At the same cost, which model is better? The comparisons as tables, as data and in words."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from relgraph.common.arguments import public
from relgraph.common.text import counted
from relgraph.fitting.fitted import MAX_GAP
from relgraph.report.caveats import examples
from relgraph.report.columns import BASELINE, NO_WIDTHS, label
from relgraph.report.comparison import Comparison
from relgraph.report.costs import cost_columns, faster_than_the_first
from relgraph.report.results import Results, comparisons_of
from relgraph.report.scores import (
    as_difference,
    as_error,
    as_shown,
    in_points,
    is_maximised,
    with_unit,
)

_MODEL_COLUMNS = ["error", "low", "high", "deviation", "seeds", "task", "graph"]
_PAIR_COLUMNS = ["a", "b", "difference", "low", "high", "differs", "test_low", "test_high"]
_SCOPES = {
    "baseline": "Only each task's baseline was tuned, and its recipe handed on, which favours it.",
    "smallest": "Each model was tuned at its smallest budget, and that recipe carried up.",
    "grid": "Each model's point of the grid was chosen by these same runs' validation scores.",
}


@public
def comparison_table(results: Results) -> pd.DataFrame:
    """The models of each comparison in order: each one's mean, its 95% interval, and its costs."""
    columns = [*_MODEL_COLUMNS, *cost_columns(results.runs)]
    return stacked({each.name: each.models[columns] for each in comparisons_of(results)}, columns)


@public
def pairs_table(results: Results) -> pd.DataFrame:
    """`a` minus `b`. The intervals of one comparison hold together at 95%.

    `low` and `high` allow for the seeds, `test_low` and `test_high` for the finite test set, and
    `beyond_test_set` says whether a difference holds against both.
    """
    tables = {each.name: each.pairs for each in comparisons_of(results)}
    table = stacked(tables, [*_PAIR_COLUMNS, "beyond_test_set"])
    return table.droplevel(1) if tables else table


def stacked(
    tables: dict[str, pd.DataFrame], columns: list[str], by: str = "comparison"
) -> pd.DataFrame:
    return pd.concat(tables, names=[by]) if tables else pd.DataFrame(columns=columns)


def comparison_summary(comparison: Comparison) -> dict[str, Any]:
    """Its entry in `summary.json`. What the runs cannot tell is None."""
    orders, score = comparison.orders, comparison.error
    return {
        "name": comparison.name,
        "dataset": comparison.dataset,
        "metric": comparison.metric,
        "budget": comparison.budget,
        "score": comparison.error,
        "models": [
            {
                "name": m.Index,
                "mean": as_error(m.error, score),
                "interval": _interval(*as_shown(score, 0, m.low, m.high)[1:]),
                "task": m.task,
                "graph": m.graph,
                **{n: _amount(getattr(m, n)) for n in cost_columns(comparison.models)},
                "measured_on": m.measured_on or None,
            }
            for m in comparison.models.itertuples()
        ],
        "pairs": [
            {
                "a": p.a,
                "b": p.b,
                "difference": as_difference(score, p.difference, 0, 0)[0],
                "interval": _interval(*as_difference(score, 0, p.low, p.high)[1:]),
                "differs": _flag(p.differs),
                "test_interval": _interval(*as_difference(score, 0, p.test_low, p.test_high)[1:]),
                "beyond_test_set": _flag(p.beyond_test_set),
            }
            for p in comparison.pairs.itertuples()
        ],
        "leader_costs_more_than": list(cheaper_rivals(comparison).index),
        "leader_is_slower_than": list(faster_than_the_first(comparison.models).index),
        "untuned_order": orders and orders[0],
        "tuning_changed_order": orders and orders[0] != orders[1],
        "conclusion": answer(comparison),
        "caveats": doubts(comparison),
    }


def _interval(low: float, high: float) -> list[float] | None:
    return None if math.isnan(low) else [low, high]


def _amount(value: Any) -> int | None:
    return None if pd.isna(value) else round(value)


def _flag(value: Any) -> bool | None:
    return None if pd.isna(value) else bool(value)


def _of_the_leader(comparison: Comparison) -> pd.DataFrame:
    return comparison.pairs[comparison.pairs["a"] == comparison.models.index[0]]


def is_tested_against_all(comparison: Comparison) -> bool:
    return len(_of_the_leader(comparison)) == len(comparison.models) - 1


def has_winner(comparison: Comparison) -> bool:
    return bool(0 < _of_the_leader(comparison)["differs"].sum() == len(comparison.models) - 1)


def answer(comparison: Comparison) -> str:
    return _of_the_scores(comparison) + _of_the_cost(comparison) + _of_the_speed(comparison)


def cheaper_rivals(comparison: Comparison) -> pd.Series:
    """How much more the leader costs than each, where that is no longer an equal cost."""
    costs = 1 + comparison.models["gap"].astype(float)
    excess = costs.iloc[0] / costs - 1
    if comparison.metric == "both":  # The gap is that of the FLOPs.
        params = comparison.models["params"].astype(float)
        excess = excess.clip(lower=params.iloc[0] / params - 1)
    return excess[excess > MAX_GAP].sort_values(ascending=False)


def _of_the_cost(comparison: Comparison) -> str:
    each = [f"{x:.0%} more than {name}" for name, x in cheaper_rivals(comparison).items()]
    return f" That is not at equal cost: it has {examples(each)}." if each else ""


def _of_the_speed(comparison: Comparison) -> str:
    models, ratios = comparison.models, faster_than_the_first(comparison.models)
    if ratios.empty or comparison.metric == "latency":
        return ""
    dense = ratios[models["role"][ratios.index] == BASELINE]
    rival, ratio = list((dense if len(dense) else ratios).items())[-1]
    others = f", and above that of {len(ratios) - 1:,} more" if ratios[1:].size else ""
    return f" It is not the fastest: its latency is {ratio:.1f} times that of {rival}{others}."


def _of_the_scores(comparison: Comparison) -> str:
    models, pairs, score = comparison.models, _of_the_leader(comparison), comparison.error
    place = f"{'In' if comparison.budget is None else 'At'} {comparison.name}"
    value = with_unit(models["error"].iloc[0], score)
    if len(models) == 1:
        return f"{place}, {models.index[0]} is alone; its {label(score)} is {value}."
    best = "highest" if is_maximised(score) else "lowest"
    text = f"{place}, {models.index[0]} has the {best} {label(score)}, {value}"
    beaten, rest = (pairs["b"][pairs["differs"].fillna(False) == flag] for flag in (True, False))
    if has_winner(comparison):
        lead = in_points(-pairs["difference"].max(), score)
        if len(beaten) > 1:
            return f"{text}, clearly ahead of all others, by {lead} or more."
        return f"{text}, clearly ahead of {beaten.iloc[0]}, by {lead}."
    if pairs["differs"].isna().all():
        return f"{text}, but these runs cannot test its lead."
    tied = pairs["b"][pairs["difference"] == 0]
    rest = rest[~rest.isin(tied)]
    parts = {"clearly ahead of": beaten, "tied with": tied}
    parts["but noise could explain its lead over"] = rest
    return ", ".join([text, *(f"{w} {examples(of)}" for w, of in parts.items() if len(of))]) + "."


def findings(comparison: Comparison) -> list[str]:
    """What else it shows, after the answer."""
    return [*_of_the_order(comparison), *_of_the_test_set(comparison)]


def _of_the_order(comparison: Comparison) -> Iterator[str]:
    if orders := comparison.orders:
        untuned, tuned = (examples(order, 6) for order in orders)
        if orders[0] == orders[1]:
            yield "Tuning did not change the order on validation data."
        else:
            yield f"Tuning changed the order on validation data, from ({untuned}) to ({tuned})."


def _of_the_test_set(comparison: Comparison) -> Iterator[str]:
    clear = comparison.pairs[comparison.pairs["differs"].fillna(False)]
    known = clear.dropna(subset="beyond_test_set")
    of_all = f"of {counted(len(clear), 'clear difference')}"
    if len(weak := known[~known["beyond_test_set"]]):
        pairs = examples(weak["a"] + " against " + weak["b"])
        yield f"Another test set of this size might undo {len(weak)} {of_all}: {pairs}."
    if 0 < len(known) < len(clear):
        unknown = f"{len(clear) - len(known)} {of_all}"
        yield f"The test set's luck is unknown for {unknown}, as some runs have no examples.npz."
    elif len(known) and weak.empty:
        yield "Every clear difference also holds against the luck of the test set."


def doubts(comparison: Comparison) -> list[str]:
    """What makes it less than fair."""
    models = comparison.models
    return [*_of_the_recipes(models), *_of_the_tuning(models), *_of_the_measurements(models)]


def _of_the_measurements(models: pd.DataFrame) -> Iterator[str]:
    remedy = "`relgraph measure` takes all in turns"
    if len(unlike := models.index[models["is_unlike"]]):
        yield f"Measured under other conditions, so not compared: {examples(unlike)}; {remedy}."
    if models["measured_in"][models["measured_on"] != ""].nunique() > 1:
        yield f"The latencies are from several passes, between which a machine drifts; {remedy}."


def _of_the_recipes(models: pd.DataFrame) -> Iterator[str]:
    recipes = [set(recipe.split("; ")) - {""} for recipe in models["recipe"].unique()]
    differing = set.union(*recipes) - set.intersection(*recipes)
    if keys := sorted({setting.partition("=")[0] for setting in differing}):
        yield f"The recipes differ in {', '.join(keys)}."
    if models["epochs"].nunique() > 1:
        lengths = models.groupby("epochs").groups.items()
        each = "; ".join(f"{n} for {examples(names)}" for n, names in lengths)
        yield f"The lengths of training differ, in epochs or steps: {each}."
    if len(diverged := models.index[models["diverged"]]):
        yield f"Diverged on some seeds, and scored on the others: {examples(diverged)}."
    if len(gaps := models["gap"][models["gap"].abs() > MAX_GAP]):
        off = examples(f"{name} {gap:+.0%}" for name, gap in gaps.items())
        is_scaled = (models["widths"][gaps.index] != NO_WIDTHS).any()
        remedy = " Over four budgets, curves compare them at their real costs."
        yield f"Off the budget: {off}.{remedy if is_scaled else ''}"


def _of_the_tuning(models: pd.DataFrame) -> Iterator[str]:
    tuned = models[models["tune_trials"].notna()]
    yield from (words for scope, words in _SCOPES.items() if scope in set(tuned["tune_scope"]))
    if not tuned["recipe"][tuned["tune_scope"] == "smallest"].str.contains("=mup").all():
        yield "Without MODEL.PARAMETERIZATION mup, the best rate may not carry to a wider model."
    if len(efforts := models.groupby(models["tune_trials"].fillna(0)).groups) > 1:
        each = "; ".join(
            f"{counted(int(n), 'trial')} for {examples(m)}" for n, m in efforts.items()
        )
        yield f"The effort is unequal: {each}."
    tuned = tuned[tuned["tune_scope"] != "grid"]
    if (tuned["unit"] == "train_seed").any():
        yield (
            "Tuning was done once, so the intervals cover the seeds but not the luck of tuning; "
            "TUNE.REPEATS 3 would."
        )
    elif len(tuned):
        yield "Intervals are over the means of the repeats, so they cover the luck of tuning too."
