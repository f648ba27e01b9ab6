"""Models that share data, score and budget, whatever their family or recipe."""

import zipfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from relgraph.config.space import in_words
from relgraph.report.columns import BASELINE, FINISHED, SAME_COST, budget_in_words, key_columns
from relgraph.report.costs import cost_columns, like_with_like
from relgraph.report.scores import on_validation
from relgraph.report.sources.labels import shortened
from relgraph.report.stats.pairs import (
    Pairs,
    listed_pairs,
    mean_margins,
    pair_margins,
    paired_margin,
)
from relgraph.report.stats.selection import Floats, by_validation
from relgraph.report.task import Task
from relgraph.runs.folder import RunFolder

_OF_A_MODEL = ["role", "error", "deviation", "seeds", "gap", "recipe", "tune_trials", "tune_scope"]
_OF_A_MODEL += ["widths", "cost", "latency_noise", "measured_on", "measured_in"]


@dataclass(frozen=True, eq=False)
class Comparison:
    name: str
    dataset: str
    metric: str
    budget: int | None
    """A task that states none is a comparison of its own."""
    tasks: list[Task]
    all_trials: pd.DataFrame
    labels: Mapping[str, str]

    @property
    def error(self) -> str:
        return self.tasks[0].error

    @property
    def on_validation(self) -> list[str]:
        return on_validation(self.tasks[0].lead)

    @cached_property
    def models(self) -> pd.DataFrame:
        """By name, the lowest mean first. An `unfitted` control is at another cost."""
        rows = []
        for task in self.tasks:
            models = task.models[task.models["role"] != "unfitted"]
            lengths = task.finished[["graph", "epoch"]]
            if "step" in task.finished and task.finished["step"].notna().all():
                lengths = lengths.assign(epoch=task.finished["step"].astype(str) + " steps")
            lengths = lengths.dropna().drop_duplicates()
            epochs = (
                lengths.sort_values("epoch").astype(str).groupby("graph")["epoch"].agg("/".join)
            )
            own = {
                "task": task.name,
                "epochs": epochs.reindex(models.index),
                "diverged": models.index.isin(task.diverged),
            }
            rows.append(
                models[["family", *_OF_A_MODEL, *cost_columns(models)]].assign(
                    **own, unit=task.unit, std=models["deviation"].clip(lower=task.least_std)
                )
            )
        table = like_with_like(pd.concat(rows).reset_index())
        table = table.sort_values("error", key=_rounded, kind="stable")
        margins = mean_margins(*table[["std", "seeds"]].to_numpy(float).T)
        table = table.assign(low=table["error"] - margins, high=table["error"] + margins)
        return table.set_axis(pd.Index(self._names(table), name="model"))

    def _names(self, models: pd.DataFrame) -> list[str]:
        """The first kind that tells all apart."""
        by_task = models["task"] if len(self.tasks) > 1 else ""
        families = models["family"].where(models["family"] != "", by_task)
        for prefixes in (families.map(shortened), models["task"].map(shortened), models["task"]):
            names = (prefixes + " " + models["graph"]).str.strip()
            if names.is_unique:
                break
        return [self.labels.get(name, name) for name in names]

    @cached_property
    def _listed(self) -> Pairs:
        baselines = np.flatnonzero(self.models["role"] == BASELINE)
        dropped = sum(task.candidates - len(task.graphs) for task in self.tasks)
        return listed_pairs(
            len(self.models), baselines[0] if len(baselines) == 1 else None, dropped
        )

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """`a` has the lower mean. `differs` is unknown without noise, or if `a` ever diverged."""
        models, (a, b, tests) = self.models, self._listed
        means, stds, counts = models[["error", "std", "seeds"]].to_numpy(float).T
        difference, margins = (
            _rounded(means[a] - means[b]),
            pair_margins(stds, counts, self._listed),
        )
        differs = pd.array(-difference > margins, "boolean")
        is_tied = (difference == 0) & (np.minimum(counts[a], counts[b]) > 1)
        differs[np.isnan(margins) & ~is_tied] = None
        differs[differs.fillna(False) & models["diverged"].to_numpy()[a]] = None
        test_margins = np.array([self._test_margin(i, j, tests) for i, j in zip(a, b, strict=True)])
        return pd.DataFrame(
            {
                "a": models.index[a],
                "b": models.index[b],
                "difference": difference,
                "low": difference - margins,
                "high": difference + margins,
                "differs": differs,
                "test_low": difference - test_margins,
                "test_high": difference + test_margins,
                "beyond_test_set": differs & _known(-difference - np.hypot(margins, test_margins)),
            }
        )

    def _test_margin(self, a: int, b: int, tests: int) -> float:
        ours, theirs = self._examples[a], self._examples[b]
        if ours is None or theirs is None or not len(ours) == len(theirs) > 1:
            return np.nan
        return paired_margin(ours - theirs, tests)

    @cached_property
    def _examples(self) -> list[Floats | None]:
        """For each model, each test example's mean over the seeds, where all runs kept them."""
        runs = defaultdict(list)
        for task in self.tasks:
            for graph, *run in task.finished[["graph", "folder", self.error]].to_numpy():
                runs[task.name, graph].append(run)
        models = self.models[["task", "graph"]].to_numpy()
        return [_mean_examples(runs[task, graph], self.error) for task, graph in models]

    @cached_property
    def trials(self) -> pd.DataFrame:
        """With the name of each one's `model`."""
        models = self.models[["task", "graph"]].reset_index()
        return models.merge(self.all_trials, on=["task", "graph"]).dropna(axis=1, how="all")

    @cached_property
    def recipes(self) -> dict[str, str]:
        """What each tuned model was tuned to, in words."""
        names = {(m.task, m.graph): m.Index for m in self.models.itertuples()}
        found = {}
        for task in self.tasks:
            tuned = task.finished[task.finished["tune_trials"].notna()]
            for graph, runs in tuned.groupby("graph"):
                values = runs.reindex(columns=key_columns(self.all_trials)).replace("", None)
                if (task.name, graph) in names and not (values := values.dropna(axis=1)).empty:
                    found[names[task.name, graph]] = in_words(*values.to_dict("records"))
        return found

    @cached_property
    def orders(self) -> tuple[list[str], list[str]] | None:
        """By validation, with the configs' own recipes and with the tuned ones."""
        trials = self.trials
        is_tuned = set(self.models["tune_scope"]) <= {"model", "smallest"} and len(self.models) > 1
        if not (is_tuned and len(trials) and trials["model"].nunique() == len(self.models)):
            return None

        def order(rows: pd.DataFrame) -> list[str]:
            scores = rows.groupby("model")[self.on_validation].mean()
            diverged = (rows["status"] != FINISHED).groupby(rows["model"]).any()
            return list(by_validation(scores, diverged))

        return order(trials[trials["trial"] == 1]), order(trials[trials["chosen"]])


def _rounded(values: Any) -> Any:
    """So that a tie stays one in a table of ten digits."""
    return values.round(8) + 0.0


def _known(excess: Floats) -> pd.api.extensions.ExtensionArray:
    return pd.Series(excess > 0, dtype="boolean").mask(np.isnan(excess)).array


def _mean_examples(runs: list[list[Any]], score: str) -> Floats | None:
    """A table may name a folder that has since been given to another run."""
    found = []
    for folder, recorded in runs:
        if not folder:
            return None
        with (
            suppress(OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile),
            np.load(RunFolder(Path(str(folder))).examples) as arrays,
        ):
            values = arrays[score].astype(float)
            found += [values] if np.isclose(values.mean(), recorded, 1e-6) else []
    is_whole = len(found) == len(runs) and len(set(map(len, found))) == 1
    return np.mean(found, axis=0) if is_whole else None


def compared(
    tasks: list[Task], trials: pd.DataFrame, labels: Mapping[str, str]
) -> list[Comparison]:
    groups: dict[tuple[str, str, int | None, str], list[Task]] = defaultdict(list)
    for task in tasks:
        if (task.finished["role"] != "unfitted").any():
            dataset, metric, budget, device = task.runs[[*SAME_COST, "budget_on"]].iloc[0]
            cost = (None, task.name) if pd.isna(budget) else (int(budget), device)
            groups[dataset, metric, *cost].append(task)
    keys = sorted(groups, key=lambda key: (*key[:2], key[2] or 0))
    has_one_dataset = len({key[0] for key in keys}) == 1
    names = [
        (alone if budget is None else budget_in_words(budget, metric))
        + ("" if has_one_dataset or budget is None or not dataset else f" on {dataset}")
        for dataset, metric, budget, alone in keys
    ]
    return [
        Comparison(
            name if names.count(name) == 1 else f"{name} ({key[2]:,}{key[3] and f', {key[3]}'})",
            *key[:3],
            groups[key],
            trials,
            labels,
        )
        for name, key in zip(names, keys, strict=True)
    ]
