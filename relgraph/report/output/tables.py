"""The report's tables, with their numbers as they are printed."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from relgraph.report.agreement import task_correlations
from relgraph.report.columns import label, with_prefix
from relgraph.report.conclusions import budget_in_words
from relgraph.report.effects import controls_table, effects_table
from relgraph.report.family_ranking import SAME_COST, fair_errors, family_table
from relgraph.report.output.markup import Table
from relgraph.report.rankings import graph_table, seeds_table, summary_table
from relgraph.report.results import Results

UNKNOWN = "\N{EN DASH}"
MAX_GRAPHS = 10
MAX_ROWS = 200


def _number(value: Any, form: str = ".2f") -> str:
    return (
        UNKNOWN if pd.isna(value) else format(value, form).replace("-", "\N{MINUS SIGN}", value < 0)
    )


def _range(low: float, high: float, form: str = ".2f") -> str:
    return UNKNOWN if pd.isna(low) else f"{_number(low, form)} to {_number(high, form)}"


def _estimate(value: float, low: float, high: float, form: str = ".2f") -> str:
    return _number(value, form) + (f" ({_range(low, high, form)})" if pd.notna(low) else "")


def _mean(mean: float, std: float) -> str:
    return _number(mean) + (f" ± {_number(std)}" if pd.notna(std) else "")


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


def overview(results: Results) -> Iterator[Table]:
    rows = [
        {
            "Task": r.Index,
            "Graphs": f"{r.graphs:,}",
            "Seeds": str(r.seeds),
            "Baseline": _number(r.baseline_err, ".3f"),
            "Best": _number(r.best_err, ".3f"),
            "Held-out": _number(r.held_out_err, ".3f"),
            "Beats baseline": (
                "no verdict"
                if pd.isna(r.best_beats_baseline)
                else ("no", "yes")[int(r.best_beats_baseline)]
            ),
            "Sweet spot: clustering": _range(r.clustering_low, r.clustering_high, ".3f"),
            "path length": _range(r.path_length_low, r.path_length_high, ".3f"),
        }
        for r in summary_table(results).itertuples()
    ]
    caption = (
        f"Mean {label(results.error)} in percent. Best is flattered by having been chosen; the "
        "held-out error is that of the graph which the other seeds pick."
    )
    return _table("summary", caption, rows)


def noise(results: Results) -> Iterator[Table]:
    summary, seeds = summary_table(results), seeds_table(results)
    rows = [
        {
            "Task": r.Index,
            "Held-out gain": _estimate(r.held_out_gain, r.held_out_gain_low, r.held_out_gain_high),
            "Seed deviation": _number(r.seed_deviation),
            "Noise share": _number(r.noise_share, ".0%"),
            **{f"Seeds for {size:g}": f"{n:,}" for size, n in seeds.loc[r.Index].items()},
        }
        for r in summary.loc[seeds.index].itertuples()
    ]
    caption = (
        "The gain over the baseline in points, with its 95% bootstrap interval; the share of the "
        "variance between graphs that is seed noise; and the seeds that each of two models needs "
        "to show a true difference of so many points, four times in five."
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
    rows = [
        {
            "Budget": r.cost,
            "Family": r.family,
            "Model": r.model,
            "Widths": r.widths or UNKNOWN,
            "Error": _mean(r.error, r.deviation),
            "Held-out": _number(r.held_out_err),
            "Seeds": str(r.seeds),
            "FLOPs": _amount(r.flops),
            "Params": _amount(r.params),
            "Gap": _number(r.gap, "+.2%"),
            "Training (s)": _number(r.train_seconds, ",.1f"),
            "Minus dense": _estimate(r.difference, r.low, r.high),
        }
        for r in table.itertuples()
    ]
    caption = "Each model, and its difference from its family's dense model with a 95% interval."
    yield from _table("families", caption, rows, 4)


def _family_grid(table: pd.DataFrame, error: str) -> Iterator[Table]:
    is_search = table["model"] != table["graph"]
    cells = [
        f"{_number(fair)} held out" if chosen else f"{_mean(r.error, r.deviation)} ({r.seeds})"
        for r, fair, chosen in zip(table.itertuples(), fair_errors(table), is_search, strict=True)
    ]
    grid = table.assign(cell=cells).groupby(["family", "model", "cost"], sort=False)["cell"]
    grid = grid.agg("; ".join).unstack().reindex(columns=table["cost"].unique()).fillna(UNKNOWN)
    rows = [{"Family": f, "Model": m, **row} for (f, m), row in grid.sort_index().iterrows()]
    caption = f"Mean {label(error)} in percent ± the deviation over (so many) seeds."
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
    graphs = graph_table(results, task)
    rows = [
        {
            "Graph": name,
            "Error": _mean(r["error"], r["deviation"]),
            "Seeds": str(r["seeds"]),
            "Minus baseline": _estimate(r["difference"], r["low"], r["high"]),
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
        caption += f", and lie wholly below the baseline for {(graphs['high'] < 0).sum() or 'none'}"
    return _table("graphs", f"{caption}.", rows)


def effects(results: Results, task: str) -> Iterator[Table]:
    rows = [
        {
            "Measure": label(r.measure),
            "Held fixed": label(r.held_fixed),
            "Slope": _estimate(r.slope, r.low, r.high),
            "Explained": _number(r.explained, ".0%"),
            "p": "< 0.001" if r.p_value < 0.001 else _number(r.p_value, ".3f"),
        }
        for r in effects_table(results, task).itertuples()
    ]
    caption = (
        "The slope is in points of error for one deviation of the measure, with a 95% interval. "
        "The variance explained, and p, are those of a quadratic, which also finds a U."
    )
    return _table("effects", caption, rows, 2)


def controls(results: Results, task: str) -> Iterator[Table]:
    rows = [
        {
            "Control": r.control,
            "Graph": r.graph,
            "Its error": _number(r.graph_err),
            "The control's": _number(r.control_err),
            "Difference": _estimate(r.difference, r.low, r.high),
        }
        for r in controls_table(results, task).itertuples()
    ]
    caption = "Below 0, the graph beats its control. The 95% intervals hold for all graphs at once."
    return _table("controls", caption, rows, 2)
