"""The report's tables as they are printed, and their Markdown and LaTeX."""

import math
import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from relgraph.common.problems import ANY_SIZE, Score
from relgraph.report import tables
from relgraph.report.agreement import task_correlations
from relgraph.report.columns import (
    NO_WIDTHS,
    as_difference,
    as_error,
    budget_in_words,
    cost_columns,
    cost_in_words,
    label,
)
from relgraph.report.comparison import MAX_MODELS_FOR_ALL_PAIRS as MAX_MODELS
from relgraph.report.comparison import Comparison
from relgraph.report.conclusions import about, times
from relgraph.report.results import Results
from relgraph.report.scaling import Scaling
from relgraph.report.task import Task

UNKNOWN, MINUS = "\N{EN DASH}", "\N{MINUS SIGN}"
MAX_GRAPHS, MAX_ROWS = 10, 200
_LEFT_BY_PANDAS = {
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # After `\\`, these would be read as its options.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    MINUS: "$-$",
    UNKNOWN: "--",
}


class Table(NamedTuple):
    """A table of text, whose first `text_columns` are flush left. `name` names its files."""

    name: str
    caption: str
    cells: pd.DataFrame
    text_columns: int

    def to_markdown(self) -> str:
        sides = ["left" if n < self.text_columns else "right" for n in range(self.cells.shape[1])]
        cells = self.cells.map(_markdown).rename(columns=_markdown)
        table = cells.to_markdown(index=False, disable_numparse=True, colalign=sides)
        return f"{table}\n\n{_markdown(self.caption)}\n"

    def to_latex(self) -> str:
        """Return a bare `tabular` for `\\input`, which needs the package booktabs."""
        layout = ("l" * self.text_columns).ljust(self.cells.shape[1], "r")
        table = self.cells.map(_one_line).to_latex(index=False, escape=True, column_format=layout)
        table = re.sub("-(?=-)", "-{}", table).translate(str.maketrans(_LEFT_BY_PANDAS))
        return f"% {_one_line(self.caption)}\n{table}"


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)


def _markdown(text: str) -> str:
    """Escape a user's name, which pandas does not do for Markdown."""
    entities = _one_line(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|~$]|^[#+=-](?=\s)", r"\\\g<0>", entities)


def _table(name: str, caption: str, columns: dict[str, Iterable[Any]], text: int = 1) -> Table:
    """Make a table of these columns, without those that are unknown throughout."""
    cells = pd.DataFrame({title: list(each) for title, each in columns.items()}, dtype=object)
    cells = cells.where(cells.notna() & (cells != ""), UNKNOWN).map(str)
    if len(cells) > MAX_ROWS:
        caption += f" The first {MAX_ROWS} of {len(cells):,} rows."
    is_shown = (cells != UNKNOWN).any()
    return Table(name, caption, cells.loc[:, is_shown][:MAX_ROWS], is_shown[:text].sum())


def _numbers(values: Iterable[Any], form: str = ",.0f") -> list[str]:
    return ["" if pd.isna(value) else re.sub("^-", MINUS, format(value, form)) for value in values]


def _ranges(first: pd.Series, second: pd.Series, form: str) -> list[str]:
    is_turned = first > second
    lows, highs = first.mask(is_turned, second), second.mask(is_turned, first)
    ends = zip(_numbers(lows, form), _numbers(highs, form), strict=True)
    return [low and f"{low} to {high.replace('inf', 'no bound')}" for low, high in ends]


def _estimates(rows: pd.DataFrame, form: str) -> list[str]:
    """Print the rows' first column with the interval between the other two."""
    values, first, second = (column for _, column in rows.items())
    pairs = zip(_numbers(values, form), _ranges(first, second, form), strict=True)
    return [f"{value} ({interval})" if interval else value for value, interval in pairs]


def _differences(rows: pd.DataFrame, score: Score, column: str = "difference") -> list[str]:
    return _estimates(as_difference(rows[[column, "low", "high"]], score), score.form)


def _scores(errors: pd.Series, score: Score) -> list[str]:
    return _numbers(as_error(errors, score), score.form)


def _means(rows: pd.DataFrame, score: Score) -> list[str]:
    pairs = zip(_scores(rows["error"], score), _numbers(rows["deviation"], score.form), strict=True)
    return [f"{mean} ± {deviation}" if deviation else mean for mean, deviation in pairs]


def _yes_or_no(flags: pd.Series) -> pd.Series:
    return flags.map({True: "yes", False: "no"})


def _mean_of(score: Score) -> str:
    return f"Mean {score.label}{' in percent' if score.unit == '%' else ''}"


def _heading(words: str) -> str:
    return words if words[1:2].isupper() else words[0].upper() + words[1:]


def ranking(comparison: Comparison) -> Table:
    score, models = comparison.score, comparison.models[:MAX_MODELS]
    are_seeds = models["unit"] == "train_seed"
    ends = as_error(models["low"], score), as_error(models["high"], score)
    columns = {
        "Model": models.index,
        "Tuned to": map(comparison.recipes.get, models.index),
        "Mean": _scores(models["error"], score),
        "95% interval": _ranges(*ends, score.form),
        "Seeds": _numbers(models["seeds"].where(are_seeds)),
        "Repeats": _numbers(models["seeds"].mask(are_seeds)),
    }
    caption = f"{_mean_of(score)}, with each model's own interval."
    if len(comparison.models) > MAX_MODELS:
        caption += f" The first {MAX_MODELS} of {len(comparison.models):,}, flattered by luck."
    return _table("ranking", caption, columns, 2)


def costs(comparison: Comparison) -> Table:
    costs = cost_columns(comparison.models)
    models = comparison.models[:MAX_MODELS].dropna(how="all", subset=costs)
    shown = {_heading(label(name)): (name, name) for name in costs}
    if comparison.metric not in ("", "both", "flops", "params", "acts"):
        shown["As matched"] = "cost", comparison.metric
    names = models.index.where(models["widths"] != NO_WIDTHS, models.index + " (own cost)")
    columns = {"Model": names}
    for title, (column, metric) in shown.items():
        amounts = models[column].astype(float).map(lambda amount: float(f"{amount:.3g}"))
        columns[title] = amounts.map(partial(cost_in_words, metric=metric), "ignore")
    noise = models["latency_noise"].where(models["latency"].notna())
    columns["Latency's noise"] = _numbers(noise, ".0%")
    remark = "`relgraph measure DIR` adds latency and peak memory"
    if conditions := comparison.models["measured_on"].max():
        remark = f"Latency and a training step's peak memory are for {conditions}"
    return _table("costs", f"What each model costs. {remark}.", columns)


def pairs(comparison: Comparison) -> Table:
    score, rows = comparison.score, comparison.tested_pairs
    caption = "The 95% intervals of the planned pairs hold at once; others allow for all pairs."
    if len(comparison.models) > MAX_MODELS:
        clear = rows["differs"].sum()
        caption += f" summary.json has all {len(rows):,}, of which {clear:,} differ."
        rows = rows[:MAX_MODELS]
    ends = as_difference(rows["test_low"], score), as_difference(rows["test_high"], score)
    columns = {
        "Model": rows["a"],
        "Against": rows["b"],
        "Verdict": rows["verdict"].fillna("none: " + rows["obstacle"].str.split(",").str[0]),
        "Planned": _yes_or_no(rows["planned"]),
        "Difference": _differences(rows, score),
        "From the test set alone": _ranges(*ends, score.form),
        "Differs beyond both": _yes_or_no(rows["beyond_test_set"].mask(rows["test_low"].isna())),
    }
    return _table("pairs", caption, columns, 3)


def curves(scaling: Scaling) -> Table:
    rows = scaling.curves
    known = rows.dropna(subset="multiplier")
    multipliers = {r.Index: times(r.multiplier, r.low, r.high) for r in known.itertuples()}
    columns = {
        "Model": rows.index,
        "Against": known["baseline"].reindex(rows.index),
        "Multiplier": map(multipliers.get, rows.index),
        "Exponent": _estimates(rows[["exponent", "exponent_low", "exponent_high"]], ".3f"),
        "Floor": _scores(rows["floor"], scaling.score),
        "From": [about(cost, scaling) for cost in rows["cost_low"]],
        "To": [about(cost, scaling) for cost in rows["cost_high"]],
    }
    caption = (
        f"Each curve is floor {'+' if scaling.score.lower_is_better else '-'} A / cost^exponent, "
        "and holds only between its own costs. The multiplier is the cost that the baseline needs "
        "for the same score, over the model's. Each 95% interval holds by itself, and allows for "
        "the seeds, not for a cost's noise."
    )
    return _table("curves", caption, columns, 2)


def crossings(scaling: Scaling) -> Table:
    rows = scaling.crossings.sort_values("is_clear", ascending=False, kind="stable")[:MAX_MODELS]
    columns = {
        "Ahead below": rows["below"],
        "Ahead above": rows["above"],
        "At": [about(cost, scaling) for cost in rows["cost"]],
        "Beyond noise": _yes_or_no(rows["is_clear"]),
    }
    caption = f"Where two curves cross: up to {MAX_MODELS} of the crossings in summary.json."
    return _table("crossings", caption, columns, 2)


def overview(results: Results, summary: pd.DataFrame) -> Table:
    rows = summary[[task.is_about_graphs for task in results.all_tasks]]
    score = results.score if results.score.form == ANY_SIZE else results.score._replace(form=".3f")
    columns = {
        "Task": rows.index,
        "Graphs": _numbers(rows["graphs"]),
        "Seeds": rows["seeds"],
        "Baseline": _scores(rows["baseline_err"], score),
        "Best": _scores(rows["best_err"], score),
        "Held-out": _scores(rows["held_out_err"], score),
        "Verdict": [results.best_pair(results.task(name))["verdict"] for name in rows.index],
        "Sweet spot: clustering": _ranges(rows["clustering_low"], rows["clustering_high"], ".3f"),
        "path length": _ranges(rows["path_length_low"], rows["path_length_high"], ".3f"),
    }
    caption = (
        f"{_mean_of(score)}, and the verdict on the best graph. Unless validation chose that, it "
        "is flattered; the held-out score is that of the graph which the other seeds pick."
    )
    return _table("summary", caption, columns)


def noise(results: Results, summary: pd.DataFrame) -> Table:
    score, usual = results.score, results.runs[results.error].abs().median()
    unit = 1 if score.unit == "%" else 0.1
    if score.form == ANY_SIZE and usual > 0:
        unit = 10 ** math.floor(math.log10(usual) - 1)
    seeds = tables.seeds_table(results, [size * unit for size in tables.DIFFERENCES])
    rows = summary.loc[seeds.index]
    columns = {
        "Task": rows.index,
        "Held-out gain": _estimates(rows.filter(like="held_out_gain"), score.form),
        "Seed deviation": _numbers(rows["seed_deviation"], score.form),
        "Noise share": _numbers(rows["noise_share"], ".0%"),
        **{f"Seeds for {size:g}": _numbers(counts) for size, counts in seeds.items()},
    }
    caption = (
        "The gain over the baseline, with its 95% bootstrap interval; the share of the variance "
        "between graphs that is seed noise; and the seeds that each of two models needs to show a "
        "true difference of that size, four times in five."
    )
    return _table("noise", caption, columns)


def families(results: Results) -> list[Table]:
    """Return the families' models at each budget: once as a grid, and once in detail."""
    rows, score = tables.family_table(results), results.score
    if rows["task"].nunique() < 2:
        return []
    budgets = pd.Series(map(budget_in_words, rows["budget"], rows["metric"]), name="budget")
    if rows["dataset"].nunique() > 1:
        budgets = (rows["dataset"] + ", " + budgets).rename("budget")
    columns = {
        "Budget": budgets,
        "Family": rows["family"],
        "Model": rows["model"],
        "Widths": rows["widths"],
        _heading(score.label): _means(rows, score),
        "Held-out": _scores(rows["held_out_err"], score),
        "Seeds": rows["seeds"],
        "FLOPs": rows["flops"].map(cost_in_words, "ignore"),
        "Params": rows["params"].map(cost_in_words, "ignore"),
        "Gap": _numbers(rows["gap"], "+.2%"),
        "Training (s)": _numbers(rows["train_seconds"], ",.1f"),
        "Minus dense": _differences(rows, score),
        "Verdict": rows["verdict"],
    }
    caption = "Each model, and its difference from its family's dense model with a 95% interval."
    cells = pd.Series(_means(rows, score)) + " (" + rows["seeds"].astype(str) + ")"
    held_out = pd.Series(columns["Held-out"]).replace("", UNKNOWN) + " held out"
    cells = cells.where(rows["model"] == rows["graph"], held_out)
    grid = cells.groupby([rows["family"], rows["model"], budgets]).agg("; ".join).unstack()
    grid = grid[budgets.unique()].reset_index(names=["Family", "Model"])
    grid_caption = f"{_mean_of(score)} ± the deviation over (so many) seeds."
    return [
        _table("family_by_budget", grid_caption, dict(grid), 2),
        _table("families", caption, columns, 4),
    ]


def correlations(results: Results) -> Table:
    rows = task_correlations(results)
    columns = {
        "Task": rows["task"],
        "Other task": rows["other"],
        "Graphs": _numbers(rows["graphs"]),
        "Pearson": _estimates(rows[["pearson", "low", "high"]], ".3f"),
        "Spearman": _numbers(rows["spearman"], ".3f"),
    }
    return _table("task_correlations", "Correlations of errors, with 95% intervals.", columns, 2)


def best_graphs(results: Results, task: Task) -> Table:
    graphs = tables.graph_table(results, task.name)
    rows = graphs[:MAX_GRAPHS]
    columns = {
        "Graph": rows.index,
        _heading(task.score.label): _means(rows, task.score),
        "Seeds": rows["seeds"],
        "Minus baseline": _differences(rows, task.score),
        "Verdict": rows["verdict"],
        "Clustering": _numbers(rows["clustering"], ".3f"),
        "Path length": _numbers(rows["path_length"], ".3f"),
        "Live share": _numbers(rows["live_share"], ".3f"),
        "First width": _numbers(rows["first_width"]),
    }
    caption = "Means ± the deviation over seeds. The 95% intervals hold for all graphs at once."
    if len(graphs) > len(rows):
        better = (graphs["verdict"] == "better").sum()
        caption += f" The first {len(rows)} of {len(graphs):,}; {better:,} beat the baseline."
    return _table("graphs", caption, columns)


def effects(task: Task) -> Table:
    rows = task.effects
    columns = {
        "Measure": map(label, rows["measure"]),
        "Held fixed": map(label, rows["held_fixed"]),
        "Slope": _differences(rows, task.score, "slope"),
        "Explained": _numbers(rows["explained"], ".0%"),
        "p": ["< 0.001" if p < 0.001 else f"{p:.3f}" for p in rows["p_value"]],
    }
    caption = (
        "The slope is the change for one deviation of the measure, with a 95% interval. "
        "The variance explained, and p, are those of a quadratic, which also finds a U."
    )
    return _table("effects", caption, columns, 2)


def controls(results: Results, task: Task) -> Table:
    rows = tables.controls_table(results, task.name)
    columns = {
        "Control": rows["control"],
        "Graph": rows["graph"],
        f"Its {task.score.label}": _scores(rows["graph_err"], task.score),
        "The control's": _scores(rows["control_err"], task.score),
        "Difference": _differences(rows, task.score),
        "Verdict": rows["verdict"],
    }
    caption = "Each graph against its control. The 95% intervals hold for all graphs at once."
    return _table("controls", caption, columns, 2)
