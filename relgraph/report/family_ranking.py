"""Model families side by side at equal cost."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from relgraph.common.arguments import public
from relgraph.report.columns import BASELINE
from relgraph.report.results import Results, task_of, tasks_of
from relgraph.report.stats.noise import ALPHA
from relgraph.report.task import Task

MAX_LISTED_GRAPHS = 3
MAX_GAP = 0.05
SAME_COST = ["dataset", "metric", "budget"]
_OF_A_MODEL = ["error", "deviation", "seeds", "widths", "flops", "params", "gap", "train_seconds"]
_COLUMNS = [*SAME_COST, "family", "task", "model", "graph", *_OF_A_MODEL]
_COLUMNS += ["held_out_err", "difference", "low", "high"]


class Leader(NamedTuple):
    model: pd.Series
    rivals: int
    unbeaten: int
    """How many of the rivals it does not beat by more than noise."""
    doubts: list[str]
    """What makes the comparison unfair."""


@public
def family_table(results: Results) -> pd.DataFrame:
    """A row for each family's dense and wired models at each budget, for the tasks that have one.

    Of more than three graphs only the best is listed, with the held-out error beside its own.
    `difference` is from the same family's dense model, and its interval allows for selection.
    """
    rows = [row for task in tasks_of(results) for row in _rows(task)]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table = table[table["budget"].notna()].infer_objects()
    return table.sort_values([*SAME_COST, "family"], kind="stable", ignore_index=True)


def _rows(task: Task) -> Iterator[dict[str, Any]]:
    is_search = len(task.graphs) > MAX_LISTED_GRAPHS
    listed = task.graphs[:1] if is_search else task.graphs
    models = pd.concat([task.models[task.models["role"] == BASELINE], listed])
    for name, model in models.join(task.differences).iterrows():
        row = model.to_dict() | {"task": task.name, "model": name, "graph": name}
        row["family"] = row["family"] or task.name
        if is_search and model["role"] != BASELINE:
            row["model"] = f"best of {len(task.graphs):,}"
            row["held_out_err"] = task.held_out.error if task.held_out else np.nan
        yield row


def fair_errors(table: pd.DataFrame) -> pd.Series:
    """The best of many graphs competes with its held-out error, or not at all."""
    return table["error"].where(table["model"] == table["graph"], table["held_out_err"])


def leaders(results: Results) -> Iterator[Leader]:
    """At each budget that several families share, the model with the lowest error.

    It beats a rival where Welch's t-test says so, with Bonferroni's allowance for every pair.
    """
    table = family_table(results)
    for _, entrants in table.assign(error=fair_errors(table)).groupby(SAME_COST):
        models = entrants.dropna(subset="error")
        if models["family"].nunique() > 1:
            models = models.sort_values("error", kind="stable")
            first, rest = (
                part[["error", "deviation", "seeds"]].to_numpy(float).T
                for part in (models[:1], models[1:])
            )
            with np.errstate(all="ignore"):
                p_values = stats.ttest_ind_from_stats(*first, *rest, equal_var=False).pvalue
            pairs = len(models) * (len(models) - 1) / 2
            beaten = (p_values < ALPHA / pairs) & (first[1] + rest[1] > 0)
            doubts = list(_doubts(results, entrants))
            yield Leader(models.iloc[0], len(models) - 1, int((~beaten).sum()), doubts)


def _doubts(results: Results, models: pd.DataFrame) -> Iterator[str]:
    tasks = [task_of(results, name) for name in models["task"].unique()]
    recipes = [set(task.finished["recipe"].iloc[0].split("; ")) - {""} for task in tasks]
    keys = {
        setting.partition("=")[0] for setting in set.union(*recipes) - set.intersection(*recipes)
    }
    if not keys and len({task.finished["epoch"].max() for task in tasks} - {pd.NA}) > 1:
        keys = {"their number of epochs"}
    if keys:
        yield f"the recipes differ in {', '.join(sorted(keys))}"
    for model in models.itertuples():
        name = f"{model.family} ({model.model})"
        if np.isnan(model.error):
            yield f"{name} has no held-out error, and is left out"
        if model.graph in task_of(results, model.task).diverged:
            yield f"{name} diverged on some seeds"
        if abs(model.gap) > MAX_GAP:
            yield f"{name} is {model.gap:+.0%} off the budget"
