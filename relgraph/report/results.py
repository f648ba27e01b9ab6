"""The results of many runs, as one table."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, not_one_of
from relgraph.graphs.measures import STRUCTURAL_MEASURES
from relgraph.report.columns import FINISHED, PLAIN_MEASURES, PLANE, label
from relgraph.report.comparison import Comparison, compared
from relgraph.report.graph_measures import KnownGraphs, with_measures
from relgraph.report.scaling import Scaling
from relgraph.report.scores import (
    TOP1,
    USERS_LOSS,
    USERS_SCORE,
    leads_of,
    score_columns,
    with_errors,
)
from relgraph.report.sources.finding import Source, read_sources
from relgraph.report.sources.grids import tuned_by_grid
from relgraph.report.sources.labels import NAMED, labelled, shortened
from relgraph.report.sources.merge import merge
from relgraph.report.sources.part import Part
from relgraph.report.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What `read_results` gives, and every table and plot takes."""

    runs: pd.DataFrame
    """A row for each run, whatever its `status`."""
    curves: pd.DataFrame
    """A row for each evaluation."""
    error: str
    """The column that is analysed. Empty where the tasks are ranked by different ones."""
    measures: tuple[str, ...]
    notes: tuple[str, ...]
    """What was noticed while reading."""
    sources: tuple[Path, ...]
    """The tables that were read, which a report never overwrites."""
    _graphs: KnownGraphs
    trials: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each trial of a tuned model."""
    _labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def comparisons(self) -> list[str]:
        return [comparison.name for comparison in self._comparisons]

    @cached_property
    def _comparisons(self) -> list[Comparison]:
        return compared(tasks_of(self), with_errors(self.trials), self._labels)

    @cached_property
    def _scalings(self) -> dict[str, list[Scaling]]:
        return {}

    @property
    def tasks(self) -> list[str]:
        return list(self._tasks)

    @cached_property
    def _tasks(self) -> dict[str, Task]:
        curves, leads = dict(list(with_errors(self.curves).groupby("task"))), leads_of(self.runs)
        return {
            name: Task(
                name,
                self.error or (leads[runs.index[0]]),
                runs,
                curves.get(name, self.curves[:0]),
                self._graphs,
                leads[runs.index[0]],
            )
            for name, runs in with_errors(self.runs).groupby("task", sort=False)
        }

    @cached_property
    def _by_score(self) -> list["Results"]:
        parts = []
        for lead, runs in self.runs.groupby(leads_of(self.runs), sort=False):
            curves, trials = (t[t["task"].isin(runs["task"])] for t in (self.curves, self.trials))
            parts.append(replace(self, runs=runs, curves=curves, trials=trials, error=lead))
        return parts

    def __repr__(self) -> str:
        finished = (self.runs["status"] == FINISHED).sum()
        return f"<Results: {len(self.tasks)} task(s), {finished:,} of {len(self.runs):,} runs done>"


def tasks_of(results: Results) -> list[Task]:
    return list(results._tasks.values())


def by_score(results: Results) -> list[Results]:
    return [results] if results.error else results._by_score


def score_of(results: Results) -> str:
    """For a figure of several tasks."""
    if not results.error:
        scores = " and ".join(label(part.error) for part in by_score(results))
        raise InputError(f"these tasks are ranked by {scores}; read those of one, with `tasks`")
    return results.error


def task_of(results: Results, name: str | None) -> Task:
    """The name may be left out where there is only one task."""
    if name is None and len(results.tasks) > 1:
        raise InputError(f"name one of the tasks: {', '.join(results.tasks)}")
    if name is not None and name not in results.tasks:
        raise InputError(f"the task {not_one_of(name, results.tasks)}")
    return results._tasks[name or results.tasks[0]]


def comparisons_of(results: Results) -> list[Comparison]:
    return results._comparisons


def scalings_of(results: Results, cost: str) -> list[Scaling]:
    """`cost` is a column. Budgets that were measured on different devices stay apart."""
    if cost not in results._scalings:
        groups: dict[tuple[str, str, str], list[Task]] = defaultdict(list)
        for comparison in (each for each in results._comparisons if each.budget is not None):
            device = comparison.tasks[0].runs["budget_on"].iloc[0]
            groups[comparison.dataset, comparison.metric, device] += comparison.tasks
        results._scalings[cost] = [
            Scaling(*key, cost, tasks, results._labels) for key, tasks in groups.items()
        ]
    return results._scalings[cost]


def comparison_of(results: Results, name: str | None) -> Comparison:
    """The name may be left out where there is only one."""
    names = results.comparisons
    if not names:
        raise InputError("no model has a finished run")
    if name is None and len(names) > 1:
        raise InputError(f"name one of the comparisons: {', '.join(names)}")
    if name is not None and name not in names:
        raise InputError(f"the comparison {not_one_of(name, names)}")
    return results._comparisons[names.index(name) if name else 0]


@public
def read_results(
    *sources: Source,
    error: str = "top1_err",
    measures: Sequence[str] = (),
    tasks: Sequence[str] = (),
    tune: Sequence[str] = (),
    labels: Mapping[str, str] | None = None,
) -> Results:
    """Read run folders, what `train` returns, tables, graph2nn's arrays and earlier reports.

    The default `error` stands for each problem's leading score.
    `measures` are analysed beside clustering and path length. `tasks` keeps only those named.
    `tune` names keys of a grid, of which each model keeps its best values. `labels` renames tasks,
    families, graphs and models.
    """
    for name in _as_list(measures):
        if name not in STRUCTURAL_MEASURES + PLAIN_MEASURES:
            raise InputError(
                f"the measure {not_one_of(name, STRUCTURAL_MEASURES + PLAIN_MEASURES)}"
            )
    if not (parts := read_sources(sources)):
        raise InputError("give at least one path or DataFrame to read results from")
    part, labels = merge(parts), dict(labels or {})
    part = tuned_by_grid(part, _as_list(tune)) if tune else part
    names = {name for column in NAMED for name in part.runs[column].unique()} if labels else set()
    names |= set(map(shortened, names))
    part = labelled(part, labels) if labels else part
    for name in sorted(set(_as_list(tasks)) - set(part.runs["task"])):
        raise InputError(f"the task {not_one_of(name, part.runs['task'].unique())}")
    if tasks:
        tables = part.runs, part.curves, part.trials
        part.runs, part.curves, part.trials = (t[t["task"].isin(_as_list(tasks))] for t in tables)
    results = results_of(part, error, _as_list(measures))
    if of_models := {old: new for old, new in labels.items() if old not in names}:
        _check_model_labels(results, of_models, names)
    for note in part.notes:
        log.warning("%s", note)
    return replace(results, _labels=of_models)


def results_of(part: Part, error: str = "top1_err", measures: Sequence[str] = ()) -> Results:
    """Of a merged part."""
    names = list(dict.fromkeys([*PLANE, *measures]))
    recorded = score_columns(part.runs.dropna(axis=1, how="all")) or [TOP1]
    leads, runs = leads_of(part.runs), part.runs
    if error == TOP1 and set(leads) - {TOP1}:
        runs = runs.reindex(columns=list(dict.fromkeys([*runs, *leads])))
        error = leads.iloc[0] if leads.nunique() == 1 else ""
        is_shared = leads.groupby(runs["dataset"]).transform("nunique") > 1
        named = (runs["dataset"] + " (" + leads.map(label) + ")").str.strip()
        runs = runs.assign(dataset=runs["dataset"].mask(is_shared, named))
    elif found := [n for n in (error, error + USERS_SCORE, error + USERS_LOSS) if n in recorded]:
        error = found[0]
    else:
        raise InputError(f"the error {not_one_of(error, recorded)}")
    runs = with_measures(runs, [n for n in names if n in STRUCTURAL_MEASURES], part.graphs)
    runs, curves, trials = (t.reset_index(drop=True) for t in (runs, part.curves, part.trials))
    notes, files = tuple(part.notes), tuple(part.files)
    return Results(runs, curves, error, tuple(names), notes, files, part.graphs, trials)


def _check_model_labels(results: Results, labels: Mapping[str, str], others: set[str]) -> None:
    each = [list(comparison.models.index) for comparison in comparisons_of(results)]
    known = sorted({name for names in each for name in names})
    for old in (old for old in labels if old not in known):
        raise InputError(f"the name to label, {not_one_of(old, [*known, *sorted(others - {''})])}")
    if any(len({labels.get(name, name) for name in names}) < len(names) for names in each):
        raise InputError("two models of one comparison would have the same label")


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
