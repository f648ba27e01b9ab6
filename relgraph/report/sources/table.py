"""Reads a tidy table with a row for each run, or for each evaluation."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd

from relgraph.common.errors import InputError, located, nearest, not_one_of
from relgraph.config.schema import CONTROLS
from relgraph.report import columns
from relgraph.report.columns import BASELINE, FINISHED, GENERATOR_NUMBERS, GRAPH
from relgraph.report.scores import error_columns, score_columns
from relgraph.report.sources.cells import frame_cells, read_cells
from relgraph.report.sources.part import Part, generated_name
from relgraph.runs.identity import digest_of

_RUN = ["task", *columns.OF_A_TASK, "task_key", "graph", "train_seed"]


def read_table(path: Path) -> Part:
    table, unread = read_cells(path)
    if "task" not in table:  # Then nothing says that two files of one name are of one task.
        table["file"] = os.path.relpath(path.resolve())
    with located(path):
        batch = _batch(table, unread, re.sub(r"(?i)(\.[a-z]{3})?(\.gz)?$", "", path.name), "line")
    batch.runs["place"] = f"{path}, " + batch.runs["place"]
    batch.files.append(path.resolve())
    return batch


def read_frame(frame: pd.DataFrame) -> Part:
    with located("the DataFrame"):
        return _batch(*frame_cells(frame), "results", "row")


def read_report(results: Path, curves: Path, trials: Path) -> Part:
    """The tables that `relgraph analyze` writes."""
    batch = read_table(results)

    def beside_runs(path: Path, keys: list[str], needed: str) -> pd.DataFrame:
        if not path.exists():
            return pd.DataFrame()
        table, _ = read_cells(path, columns.OF_A_TRIAL)
        with located(path):
            _require(table, [*keys, needed], [])
        runs = batch.runs[keys].drop_duplicates().reset_index(names="run")
        return table.merge(runs, on=keys).drop(columns=keys)

    batch.curves = beside_runs(curves, columns.RUN, "epoch") if curves.exists() else batch.curves
    batch.trials = beside_runs(trials, columns.STUDY, "trial")
    return batch


def _batch(table: pd.DataFrame, unread: list[str], default_task: str, unit: str) -> Part:
    errors = error_columns(table) or score_columns(table)
    errors += sorted(set(table.get("ranked_by", ())) & set(table) - set(errors))
    identity = ["graph"] if "graph" in table else GENERATOR_NUMBERS
    _require(table, ["train_seed", *identity, *(errors or ["top1_err"])], unread)
    if table.empty:
        raise InputError("there are no rows below the column names")
    table["place"] = f"{unit} " + table.index.astype(str)
    if "task" not in table:
        table["task"] = default_task
    for name in (
        "task",
        "train_seed",
        *(["epoch"] if "epoch" in table and "status" not in table else []),
    ):
        _refuse(table, table[name].isna() | table[name].eq(""), f"{name} is empty")
    for name in {*_RUN, "epoch", "role", "generator", "status"} - set(table):
        table[name] = "" if columns.COLUMNS[name] is str else np.nan
    _add_roles(table)
    _add_graph_names(table)

    table["run"] = table.groupby(_RUN, dropna=False, sort=False).ngroup()
    distinct = table.drop_duplicates([name for name in table if name != "place"])
    _check_one_row_each(distinct)
    runs = distinct.sort_values("epoch", kind="stable").drop_duplicates("run", keep="last")
    runs = _with_statuses(runs.set_index("run").sort_index(), errors)
    notes = [f"These columns are not read: {', '.join(unread)}."] if unread else []
    if repeats := len(table) - len(distinct):
        notes.append(f"{repeats:,} row(s) repeat an earlier one and count once.")
    curves = distinct[["run", "epoch", *{"step"} & set(table), *score_columns(table)]].dropna(
        subset="epoch"
    )
    return Part(runs.replace(np.inf, np.nan), curves.replace(np.inf, np.nan), notes=notes)


def _require(table: pd.DataFrame, names: list[str], unread: list[str]) -> None:
    for name in (name for name in names if name not in table):
        guess = nearest(name, unread)
        raise InputError(
            f"there is no column {name}{f' (is it {guess}?)' if guess else ''}; "
            "a results table has train_seed, a score such as top1_err, "
            f"and either graph or {', '.join(GENERATOR_NUMBERS)}"
        )


def _refuse(table: pd.DataFrame, is_bad: pd.Series, complaint: str) -> None:
    if is_bad.any():
        raise InputError(f"{table['place'][is_bad].iloc[0]}: {complaint}")


def _check_words(table: pd.DataFrame, column: str, known: tuple[str, ...]) -> None:
    table[column] = table[column].str.lower()
    for word in sorted(set(table[column]) - {"", *known}):
        _refuse(table, table[column] == word, f"the {column} {not_one_of(word, known)}")


def _add_roles(table: pd.DataFrame) -> None:
    _check_words(table, "role", (BASELINE, GRAPH, columns.STRUCTURE, *CONTROLS))
    implied = np.where(table["baseline"], BASELINE, GRAPH) if "baseline" in table else GRAPH
    table["role"] = table["role"].where(table["role"] != "", implied)
    if "baseline" in table:
        disagree = table["baseline"] != (table["role"] == BASELINE)
        _refuse(table, disagree, "the columns role and baseline disagree")


def _add_graph_names(table: pd.DataFrame) -> None:
    table.loc[(table["graph"] == "") & (table["role"] == BASELINE), "graph"] = "dense"
    unnamed = table["graph"] == ""
    numbers = table.reindex(columns=GENERATOR_NUMBERS).round(6)
    _refuse(
        table,
        unnamed & numbers.isna().any(axis=1),
        f"a graph needs a name, or all of {', '.join(GENERATOR_NUMBERS)}",
    )
    table.loc[unnamed & (table["generator"] == ""), "generator"] = "ws"
    table.loc[unnamed, "graph"] = [
        generated_name(generator, *row)
        for generator, row in zip(table["generator"][unnamed], numbers[unnamed].values, strict=True)
    ]


def _check_one_row_each(table: pd.DataFrame) -> None:
    clashes = table[table.duplicated(["run", "epoch"], keep=False)]
    if len(clashes):
        first, second = clashes.sort_values(["run", "epoch"], kind="stable").iloc[:2].itertuples()
        raise InputError(
            f"{first.place} and {second.place} differ, but both are seed {first.train_seed:.0f} of "
            f"{first.graph} in {first.task}; keep one, or give each recipe a task of its own"
        )


def _with_statuses(runs: pd.DataFrame, errors: list[str]) -> pd.DataFrame:
    """Where the table does not say, a run is finished if it reaches its task's last epoch."""
    _check_words(runs, "status", columns.STATUSES)
    task = ["task", *columns.OF_A_TASK, "task_key"]
    last = runs.groupby(task, dropna=False)["epoch"].transform("max")
    has_none = ~np.isfinite(runs[errors]).any(axis=1)
    implied = np.select(
        [has_none & np.isinf(runs[errors]).any(axis=1), runs["epoch"] < last, has_none],
        ["diverged", "unfinished", "no result"],
        FINISHED,
    )
    runs["status"] = runs["status"].where(runs["status"] != "", implied)
    # The last epoch is all that such a table tells of the recipe.
    described = runs[task].assign(last=last, file=runs.get("file", "")).astype(str).values.tolist()
    runs["task_key"] = runs["task_key"].where(
        runs["task_key"] != "", list(map(digest_of, described))
    )
    return runs
