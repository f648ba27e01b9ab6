"""The report's tables, with their numbers as they are printed."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from relgraph.report.agreement import task_correlations
from relgraph.report.columns import (
    NO_WIDTHS,
    SAME_COST,
    USERS_COST,
    budget_in_words,
    cost_in_words,
    label,
    short_label,
    with_prefix,
)
from relgraph.report.comparison import Comparison
from relgraph.report.costs import cost_columns
from relgraph.report.effects import controls_table, effects_table
from relgraph.report.family_ranking import fair_errors, family_table
from relgraph.report.gains import times
from relgraph.report.output.markup import Table
from relgraph.report.rankings import DIFFERENCES, graph_table, seeds_table, summary_table
from relgraph.report.results import Results, task_of
from relgraph.report.scaling import Scaling
from relgraph.report.scores import (
    LOSSES,
    as_difference,
    as_error,
    as_shown,
    is_maximised,
    is_percent,
    number_form,
)
from relgraph.report.stats.pairs import MAX_MODELS_FOR_ALL_PAIRS

UNKNOWN = "\N{EN DASH}"
MAX_GRAPHS, MAX_MODELS = 10, MAX_MODELS_FOR_ALL_PAIRS
MAX_ROWS = 200


def _number(value: Any, form: str = ".2f") -> str:
    return (
        UNKNOWN if pd.isna(value) else format(value, form).replace("-", "\N{MINUS SIGN}", value < 0)
    )


def _range(low: float, high: float, form: str = ".2f") -> str:
    upper = "no bound" if pd.notna(high) and math.isinf(high) else _number(high, form)
    return UNKNOWN if pd.isna(low) else f"{_number(low, form)} to {upper}"


def _estimate(value: float, low: float, high: float, form: str = ".2f") -> str:
    return _number(value, form) + (f" ({_range(low, high, form)})" if pd.notna(low) else "")


def _difference(value: float, low: float, high: float, score: str) -> str:
    value, low, high = as_difference(score, value, low, high)
    return _estimate(value, low, high, number_form(score))


def _score(error: float, score: str, std: float = math.nan, form: str = "") -> str:
    form = form or number_form(score)
    spread = f" ± {_number(std, form)}" if pd.notna(std) else ""
    return _number(as_error(error, score), form) + spread


def _mean_of(score: str) -> str:
    return f"Mean {label(score)}{' in percent' if is_percent(score) else ''}"


def _better_side(score: str) -> str:
    return "above" if is_maximised(score) else "below"


def _answer(flag: Any, unknown: str = UNKNOWN) -> str:
    return unknown if pd.isna(flag) else ("no", "yes")[int(flag)]


def _amount(value: float) -> str:
    return UNKNOWN if pd.isna(value) else with_prefix(value)


def _table(name: str, caption: str, rows: list[dict[str, str]], text: int = 1) -> Iterator[Table]:
    """Nothing if there are no rows. Columns that are unknown throughout are left out."""
    if rows:
        caption += f" The first {MAX_ROWS} of {len(rows):,} rows." if len(rows) > MAX_ROWS else ""
        shown = [any(row[column] != UNKNOWN for row in rows) for column in rows[0]]
        header = [column for column, is_shown in zip(rows[0], shown, strict=True) if is_shown]
        cells = [[row[column] for column in header] for row in rows[:MAX_ROWS]]
        yield Table(name, caption, header, cells, sum(shown[:text]))


def ranking(comparison: Comparison) -> Iterator[Table]:
    score, recipes = comparison.error, comparison.recipes
    rows = [
        {
            "Model": r.Index,
            "Tuned to": recipes.get(r.Index, UNKNOWN),
            "Mean": _score(r.error, score),
            "95% interval": _range(*as_shown(score, 0, r.low, r.high)[1:], form=number_form(score)),
            "Seeds": str(r.seeds) if r.unit == "train_seed" else UNKNOWN,
            "Repeats": UNKNOWN if r.unit == "train_seed" else str(r.seeds),
        }
        for r in comparison.models[:MAX_MODELS].itertuples()
    ]
    caption = f"{_mean_of(comparison.error)}, with each model's own interval."
    if len(comparison.models) > MAX_MODELS:
        caption += (
            f" The first {MAX_MODELS} of {len(comparison.models):,}, flattered by their luck."
        )
    return _table("ranking", caption, rows, 2)


def costs(comparison: Comparison) -> Iterator[Table]:
    models = comparison.models[:MAX_MODELS]
    names = {column: column.removeprefix(USERS_COST) for column in cost_columns(models)}
    headings = {column: _heading(label(name)) for column, name in names.items()}
    if comparison.metric not in ("", "both", "flops", "params", "acts"):
        names["cost"], headings["cost"] = comparison.metric, "As matched"

    def cell(model: pd.Series, column: str) -> str:
        if pd.isna(model[column]):
            return UNKNOWN
        noise = model["latency_noise"] if column == "latency" else 0
        text = cost_in_words(float(f"{model[column]:.3g}"), names[column])
        return text + (f" ± {noise:.0%}" if noise >= 0.005 else "")

    rows = [
        {"Model": name + (" (own cost)" if model["widths"] == NO_WIDTHS else "")}
        | {headings[column]: cell(model, column) for column in names}
        for name, model in models.iterrows()
    ]
    caption = "What each model costs. " + (
        f"Latency and a training step's peak memory are for {conditions}."
        if (conditions := models["measured_on"].max())
        else "`relgraph measure DIR` adds latency and peak memory."
    )
    return _table("costs", caption, rows if models[list(names)].notna().any(axis=None) else [])


def _heading(words: str) -> str:
    return words if words[1:2].isupper() else words[0].upper() + words[1:]


def curves(scaling: Scaling, score: str) -> Iterator[Table]:
    rows = [
        {
            "Model": r.Index,
            "Against": r.baseline if pd.notna(r.multiplier) else UNKNOWN,
            "Multiplier": UNKNOWN if pd.isna(r.multiplier) else times(r.multiplier, r.low, r.high),
            "Exponent": _estimate(r.exponent, r.exponent_low, r.exponent_high, ".3f"),
            "Floor": _score(r.floor, score),
            "From": scaling.in_words(r.cost_low),
            "To": scaling.in_words(r.cost_high),
        }
        for r in scaling.curves.itertuples()
    ]
    caption = (
        f"Each curve is floor {'-' if is_maximised(score) else '+'} A / cost^exponent, and holds "
        "only between its own costs. The "
        "multiplier is the cost that the baseline needs for the same score, over the model's. "
        "Each 95% interval holds by itself, and allows for the seeds, not for a cost's noise."
    )
    return _table("curves", caption, rows, 2)


def crossings(scaling: Scaling) -> Iterator[Table]:
    rows = [
        {
            "Ahead below": r.below,
            "Ahead above": r.above,
            "At": scaling.in_words(r.cost),
            "Beyond noise": _answer(r.is_clear),
        }
        for r in scaling.crossings.sort_values("is_clear", ascending=False, kind="stable")[
            :MAX_MODELS
        ].itertuples()
    ]
    more = f" summary.json has all {n:,}." if (n := len(scaling.crossings)) > len(rows) else ""
    return _table("crossings", f"Where two curves cross.{more}", rows, 2)


def pairs(comparison: Comparison) -> Iterator[Table]:
    score, table = comparison.error, comparison.pairs
    is_long = len(comparison.models) > MAX_MODELS
    rows = [
        {
            "Model": r.a,
            "Minus": r.b,
            "Difference": _difference(r.difference, r.low, r.high, score),
            "Holds": _answer(r.differs, "untested"),
            "From the test set alone": _range(
                *as_difference(score, 0, r.test_low, r.test_high)[1:], form=number_form(score)
            ),
            "Holds against both": UNKNOWN if pd.isna(r.test_low) else _answer(r.beyond_test_set),
        }
        for r in (table[:MAX_MODELS] if is_long else table).itertuples()
    ]
    caption = "The 95% intervals hold for all pairs at once."
    if is_long:
        caption += (
            f" summary.json has all {len(table):,}, of which {table['differs'].sum():,} hold."
        )
    return _table("pairs", caption, rows, 2)


def overview(results: Results) -> Iterator[Table]:
    score = results.error
    form = ".3f" if is_percent(score) or score in LOSSES else ""
    rows = [
        {
            "Task": r.Index,
            "Graphs": f"{r.graphs:,}",
            "Seeds": str(r.seeds),
            "Baseline": _score(r.baseline_err, score, form=form),
            "Best": _score(r.best_err, score, form=form),
            "Held-out": _score(r.held_out_err, score, form=form),
            "Beats baseline": _answer(r.best_beats_baseline, "no verdict"),
            "Sweet spot: clustering": _range(r.clustering_low, r.clustering_high, ".3f"),
            "path length": _range(r.path_length_low, r.path_length_high, ".3f"),
        }
        for r in summary_table(results).itertuples()
        if task_of(results, r.Index).is_about_graphs
    ]
    caption = (
        f"{_mean_of(results.error)}. Unless validation chose it, the best is flattered; the "
        "held-out score is that of the graph which the other seeds pick."
    )
    return _table("summary", caption, rows)


def noise(results: Results) -> Iterator[Table]:
    form = number_form(results.error)
    unit = 1 if is_percent(results.error) else 0.1
    usual = results.runs[results.error].abs().median()
    if not (is_percent(results.error) or results.error in LOSSES) and usual > 0:
        unit = 10 ** math.floor(math.log10(usual) - 1)
    sizes = [size * unit for size in DIFFERENCES]
    summary, seeds = summary_table(results), seeds_table(results, sizes)
    rows = [
        {
            "Task": r.Index,
            "Held-out gain": _estimate(
                r.held_out_gain, r.held_out_gain_low, r.held_out_gain_high, form
            ),
            "Seed deviation": _number(r.seed_deviation, form),
            "Noise share": _number(r.noise_share, ".0%"),
            **{f"Seeds for {size:g}": f"{n:,}" for size, n in seeds.loc[r.Index].items()},
        }
        for r in summary.loc[seeds.index].itertuples()
    ]
    caption = (
        "The gain over the baseline, with its 95% bootstrap interval; the share of the "
        "variance between graphs that is seed noise; and the seeds that each of two models needs "
        "to show a true difference of that size, four times in five."
    )
    return _table("noise", caption, rows)


def families(results: Results) -> Iterator[Table]:
    table = family_table(results)
    if table["task"].nunique() < 2:
        return
    table["cost"] = [
        (f"{dataset}, " if table["dataset"].nunique() > 1 else "") + budget_in_words(budget, metric)
        for dataset, metric, budget in table[SAME_COST].itertuples(index=False)
    ]
    yield from _family_grid(table, results.error)
    score = results.error
    rows = [
        {
            "Budget": r.cost,
            "Family": r.family,
            "Model": r.model,
            "Widths": r.widths or UNKNOWN,
            _heading(short_label(score)): _score(r.error, score, r.deviation),
            "Held-out": _score(r.held_out_err, score),
            "Seeds": str(r.seeds),
            "FLOPs": _amount(r.flops),
            "Params": _amount(r.params),
            "Gap": _number(r.gap, "+.2%"),
            "Training (s)": _number(r.train_seconds, ",.1f"),
            "Minus dense": _difference(r.difference, r.low, r.high, score),
        }
        for r in table.itertuples()
    ]
    caption = "Each model, and its difference from its family's dense model with a 95% interval."
    yield from _table("families", caption, rows, 4)


def _family_grid(table: pd.DataFrame, error: str) -> Iterator[Table]:
    is_search = table["model"] != table["graph"]
    cells = [
        f"{_score(fair, error)} held out"
        if chosen
        else f"{_score(r.error, error, r.deviation)} ({r.seeds})"
        for r, fair, chosen in zip(table.itertuples(), fair_errors(table), is_search, strict=True)
    ]
    grid = table.assign(cell=cells).groupby(["family", "model", "cost"], sort=False)["cell"]
    grid = grid.agg("; ".join).unstack().reindex(columns=table["cost"].unique()).fillna(UNKNOWN)
    rows = [{"Family": f, "Model": m, **row} for (f, m), row in grid.sort_index().iterrows()]
    caption = f"{_mean_of(error)} ± the deviation over (so many) seeds."
    return _table("family_by_budget", caption, rows, 2)


def correlations(results: Results) -> Iterator[Table]:
    rows = [
        {
            "Task": r.task,
            "Other task": r.other,
            "Graphs": f"{r.graphs:,}",
            "Pearson": _estimate(r.pearson, r.low, r.high, ".3f"),
            "Spearman": _number(r.spearman, ".3f"),
        }
        for r in task_correlations(results).itertuples()
    ]
    return _table("task_correlations", "Correlations of errors, with 95% intervals.", rows, 2)


def best_graphs(results: Results, task: str) -> Iterator[Table]:
    graphs, score = graph_table(results, task), results.error
    rows = [
        {
            "Graph": name,
            _heading(short_label(score)): _score(r["error"], score, r["deviation"]),
            "Seeds": str(r["seeds"]),
            "Minus baseline": _difference(r["difference"], r["low"], r["high"], score),
            "Clustering": _number(r["clustering"], ".3f"),
            "Path length": _number(r["path_length"], ".3f"),
            "Live share": _number(r["live_share"], ".3f"),
            "First width": _number(r["first_width"], ",.0f"),
        }
        for name, r in graphs[:MAX_GRAPHS].iterrows()
    ]
    caption = f"The best {len(rows)} of {len(graphs):,} graphs. " if len(graphs) > len(rows) else ""
    caption += "Means ± the deviation over seeds. The 95% intervals hold for all graphs at once"
    if len(graphs) > 1 and graphs["high"].notna().any():
        better = (graphs["high"] < 0).sum() or "none"
        caption += f", and lie wholly {_better_side(score)} the baseline for {better}"
    return _table("graphs", f"{caption}.", rows)


def effects(results: Results, task: str) -> Iterator[Table]:
    rows = [
        {
            "Measure": label(r.measure),
            "Held fixed": label(r.held_fixed),
            "Slope": _difference(r.slope, r.low, r.high, results.error),
            "Explained": _number(r.explained, ".0%"),
            "p": "< 0.001" if r.p_value < 0.001 else _number(r.p_value, ".3f"),
        }
        for r in effects_table(results, task).itertuples()
    ]
    caption = (
        "The slope is the change for one deviation of the measure, with a 95% interval. "
        "The variance explained, and p, are those of a quadratic, which also finds a U."
    )
    return _table("effects", caption, rows, 2)


def controls(results: Results, task: str) -> Iterator[Table]:
    score = results.error
    rows = [
        {
            "Control": r.control,
            "Graph": r.graph,
            f"Its {short_label(score)}": _score(r.graph_err, score),
            "The control's": _score(r.control_err, score),
            "Difference": _difference(r.difference, r.low, r.high, score),
        }
        for r in controls_table(results, task).itertuples()
    ]
    caption = (
        f"{_heading(_better_side(score))} 0, the graph beats its control. The 95% intervals hold "
        "for all graphs at once."
    )
    return _table("controls", caption, rows, 2)
