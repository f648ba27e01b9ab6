"""Joins what was read, so that no run counts twice and no two tasks or models are pooled."""

import numpy as np
import pandas as pd

from relgraph.common.errors import InputError
from relgraph.graphs.graph import natural_order
from relgraph.report import columns
from relgraph.report.columns import BASELINE, COLUMNS, FINISHED, RUN, STUDY, key_columns, type_of
from relgraph.report.scores import error_columns, is_percent, leads_of, score_columns
from relgraph.report.sources.part import Part
from relgraph.runs.identity import distinct_names

_SAME_ERROR = 1e-3
# Tables round differently, and a spreadsheet rounds what it shows.
_OF_A_MODEL = {"first_width": 0.0, "clustering": 0.011, "path_length": 0.011}
_OF_A_MODEL |= {"nodes": 0.0, "live_share": 0.011}


def merge(batches: list[Part]) -> Part:
    notes = [note for batch in batches for note in batch.notes]
    if all(batch.runs.empty for batch in batches):
        raise InputError(" ".join(["no run can be read.", *notes[:1]]))
    runs = pd.concat([batch.runs for batch in batches], keys=range(len(batches)))
    runs = _typed(runs.rename_axis(["batch", "run"]).reset_index())
    runs["task"] = _task_names(runs)
    trials = _trials(batches, runs)
    runs = _each_once(runs, notes)
    _check_models(runs)
    costs, budgets = _stated_costs(runs), runs["budget"].astype(float)
    runs["gap"] = runs["gap"].fillna(_gaps(runs, costs))
    runs["cost"] = costs.fillna(budgets * (1 + runs["gap"].fillna(0))).round().astype("Int64")
    curves = pd.concat([batch.curves.assign(batch=n) for n, batch in enumerate(batches)])
    kept = ["batch", "run", "epoch", *curves.columns.intersection(["step"]), *score_columns(curves)]
    curves = curves.reindex(columns=kept).astype(float)
    curves = runs[["batch", "run", *RUN]].merge(curves, on=["batch", "run"])
    curves = curves.drop(columns=["batch", "run"]).astype({"epoch": "Int64"})
    graphs = {name: graphs for batch in batches for name, graphs in batch.graphs.items()}
    files = [file for batch in batches for file in batch.files]
    orders = _orders(runs)
    runs, curves = _sorted(runs, orders), _sorted(curves, orders)
    return Part(runs, curves, graphs, list(dict.fromkeys(notes)), files, trials)


def _trials(batches: list[Part], runs: pd.DataFrame) -> pd.DataFrame:
    found = [batch.trials.assign(batch=n) for n, batch in enumerate(batches) if len(batch.trials)]
    if not found:
        return pd.DataFrame(columns=[*STUDY, *columns.OF_A_TRIAL, "status"])
    trials = runs[["batch", "run", *STUDY]].merge(pd.concat(found), on=["batch", "run"])
    trials = trials.drop(columns=["batch", "run"]).drop_duplicates([*STUDY, "trial"])
    trials = _with_numbers(trials).astype({"trial": int})
    return trials.sort_values([*STUDY, "trial"], ignore_index=True)


def _with_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """A config key's column holds numbers, or else text."""
    for name in key_columns(table):
        texts = table[name].astype(object).where(table[name].notna(), "").astype(str)
        numbers = pd.to_numeric(texts, errors="coerce")
        table[name] = numbers.astype(float) if (numbers.notna() | (texts == "")).all() else texts
    return table


def _typed(runs: pd.DataFrame) -> pd.DataFrame:
    extra = [name for name in runs if name not in COLUMNS and type_of(name)]
    runs = runs.reindex(columns=["batch", "run", "place", "file", *COLUMNS, *extra])
    for name in (*COLUMNS, *extra):
        if type_of(name) is str:
            runs[name] = runs[name].astype(object).where(runs[name].notna(), "").astype(str)
        elif type_of(name) in (int, float):
            runs[name] = runs[name].astype("Int64" if type_of(name) is int else float)
    runs["baseline"] = runs["role"] == BASELINE
    implied = (runs["sparsity"] + 1 / runs["nodes"].astype(float)).mask(runs["baseline"], 1)
    runs["live_share"] = runs["live_share"].fillna(implied.clip(upper=1))
    return _with_numbers(runs)


def _gaps(runs: pd.DataFrame, stated: pd.Series) -> pd.Series:
    """From the budget, or else the baseline's cost. Without a `metric`, the nearer counts."""

    def gaps(costs: pd.Series) -> pd.Series:
        baseline = costs.where(runs["baseline"]).groupby(runs["task"]).transform("max")
        return (costs / runs["budget"].astype(float).fillna(baseline) - 1).replace(np.inf, np.nan)

    flops, params = (
        gaps(runs[n].astype(float).where(runs["metric"] == "")) for n in ("flops", "params")
    )
    return gaps(stated).fillna(params.where(params.abs() < flops.abs().fillna(np.inf), flops))


def _stated_costs(runs: pd.DataFrame) -> pd.Series:
    """A table's `cost`, or else the column of its metric."""
    costs = runs["cost"].astype(float)
    for name in columns.COSTS:
        is_matched = runs["metric"].replace("both", "flops") == name
        costs = costs.fillna(runs[name].astype(float).where(is_matched))
    return costs


def _task_names(runs: pd.DataFrame) -> pd.Series:
    """Tasks that share a name get what is known to differ, or else their keys."""
    keys = runs["task_key"] + " " + runs["task"]
    tasks = runs.groupby(keys, sort=False).agg(
        dict.fromkeys(["task", *columns.OF_A_TASK, "file"], "first")
        | dict.fromkeys(["epoch", "tune_trials"], "max")
    )
    known = {
        key: (task["task"], {n: v for n, v in task.dropna().items() if v != ""})
        for key, task in tasks.iterrows()
    }
    names = distinct_names(known)
    return keys.map(
        distinct_names({k: (name, {"task_key": k.split()[0]}) for k, name in names.items()})
    )


def _each_once(runs: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    runs = runs.sort_values("status", key=lambda s: s.map(columns.STATUSES.index), kind="stable")
    copies = runs[runs.duplicated(RUN) & (runs["status"] == FINISHED)]
    runs = runs.drop_duplicates(RUN)
    pairs = copies.merge(runs, on=RUN, suffixes=("", "_kept"))
    differ = np.zeros(len(pairs), dtype=bool)
    for name in {*error_columns(runs), *leads_of(runs)} & set(runs):
        allowed = _SAME_ERROR * (1 if is_percent(name) else pairs[name].abs() / 10)
        differ |= (pairs[name] - pairs[f"{name}_kept"]).abs() > allowed
    # Only a run's folder proves that the two had the same settings.
    for pair in pairs[
        differ & ((pairs["folder"] == "") | (pairs["folder_kept"] == ""))
    ].itertuples():
        raise InputError(
            f"{pair.place_kept} and {pair.place} give different errors for seed {pair.train_seed} "
            f"of {pair.graph} in {pair.task}; keep one, or give each recipe a task of its own"
        )
    if len(pairs):
        others = f" {differ.sum():,} of the copies have other errors, as after training elsewhere."
        notes.append(
            f"{len(pairs):,} run(s) are given twice, and the first copy counts."
            + others * bool(differ.any())
        )
    return runs


def _check_models(runs: pd.DataFrame) -> None:
    remedy = "give each model a graph name, and each budget a task, of its own"
    models = runs.groupby(["task", "graph"])
    for name, tolerance in _OF_A_MODEL.items():
        low, high = models[name].min().astype(float), models[name].max().astype(float)
        for task, graph in low.index[high - low > tolerance]:
            values = f"{low[task, graph]:g} and {high[task, graph]:g}"
            raise InputError(f"in {task}, the runs of {graph} have the {name} {values}; {remedy}")
    for task, graph in (roles := models["role"].nunique()).index[roles > 1]:
        raise InputError(f"in {task}, the runs of {graph} have different roles; {remedy}")
    # Run folders tell graphs by their edges, which several numbers may give.
    numbers = runs[(runs["folder"] == "") & ~runs["baseline"]].groupby(["task", "graph"])
    for task, graph in (kinds := numbers[["p", "graph_seed"]].nunique()).index[
        kinds.max(axis=1) > 1
    ]:
        raise InputError(f"in {task}, the runs of {graph} differ in p or graph_seed; {remedy}")
    for task, names in runs[runs["baseline"]].groupby("task")["graph"].unique().items():
        if len(names) > 1:
            raise InputError(f"{task} has two baselines, {names[0]} and {names[1]}; keep one")
    untuned = runs[(runs["status"] == FINISHED) & runs["tune_trials"].isna()]
    epochs = untuned.groupby("task")["epoch"].agg(["min", "max"]).dropna()
    for task, low, high in epochs[epochs["min"] < epochs["max"]].itertuples():
        raise InputError(
            f"{task} has finished runs of {low} and of {high} epochs; give each recipe a task"
        )


def _orders(runs: pd.DataFrame) -> dict[str, dict[str, int]]:
    """By column, each name's rank. The order of rows and paths then bears on no result."""
    tasks = runs.drop_duplicates("task").set_index("task")
    tasks = tasks.loc[sorted(tasks.index, key=natural_order)]
    names = {
        "task": tasks.sort_values(["dataset", "family", "metric", "budget"]).index,
        "graph": sorted(runs["graph"].unique(), key=natural_order),
    }
    return {column: {n: rank for rank, n in enumerate(each)} for column, each in names.items()}


def _sorted(table: pd.DataFrame, orders: dict[str, dict[str, int]]) -> pd.DataFrame:
    return table.drop(columns=["batch", "run", "place", "file"], errors="ignore").sort_values(
        [*RUN, "epoch"],
        key=lambda column: column.map(orders[column.name]) if column.name in orders else column,
    )
