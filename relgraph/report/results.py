"""The results of many runs, as one table."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, not_one_of
from relgraph.graphs.measures import STRUCTURAL_MEASURES
from relgraph.report.columns import FINISHED, PLAIN_MEASURES, PLANE, error_columns
from relgraph.report.graph_measures import KnownGraphs, with_measures
from relgraph.report.sources.finding import Source, read_sources
from relgraph.report.sources.merge import merge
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
    """The column that is analysed."""
    measures: tuple[str, ...]
    notes: tuple[str, ...]
    """What was noticed while reading."""
    sources: tuple[Path, ...]
    """The tables that were read, which a report never overwrites."""
    _graphs: KnownGraphs

    @property
    def tasks(self) -> list[str]:
        return list(self._tasks)

    @cached_property
    def _tasks(self) -> dict[str, Task]:
        curves = dict(list(self.curves.groupby("task")))
        return {
            name: Task(name, self.error, runs, curves.get(name, self.curves[:0]), self._graphs)
            for name, runs in self.runs.groupby("task", sort=False)
        }

    def __repr__(self) -> str:
        finished = (self.runs["status"] == FINISHED).sum()
        return f"<Results: {len(self.tasks)} task(s), {finished:,} of {len(self.runs):,} runs done>"


def tasks_of(results: Results) -> list[Task]:
    return list(results._tasks.values())


def task_of(results: Results, name: str | None) -> Task:
    """The name may be left out where there is only one task."""
    if name is None and len(results.tasks) > 1:
        raise InputError(f"name one of the tasks: {', '.join(results.tasks)}")
    if name is not None and name not in results.tasks:
        raise InputError(f"the task {not_one_of(name, results.tasks)}")
    return results._tasks[name or results.tasks[0]]


@public
def read_results(
    *sources: Source,
    error: str = "top1_err",
    measures: Sequence[str] = (),
    tasks: Sequence[str] = (),
) -> Results:
    """Read run folders, results tables, graph2nn's arrays, earlier reports and DataFrames.

    `measures` are analysed beside clustering and path length. `tasks` keeps only those named.
    """
    names = list(dict.fromkeys([*PLANE, *_as_list(measures)]))
    for name in names:
        if name not in STRUCTURAL_MEASURES + PLAIN_MEASURES:
            raise InputError(
                f"the measure {not_one_of(name, STRUCTURAL_MEASURES + PLAIN_MEASURES)}"
            )
    if not sources:
        raise InputError("give at least one path or DataFrame to read results from")
    batch = merge(read_sources(sources))
    runs, curves = batch.runs, batch.curves
    if tasks:
        for name in sorted(set(_as_list(tasks)) - set(runs["task"])):
            raise InputError(f"the task {not_one_of(name, runs['task'].unique())}")
        runs, curves = (t[t["task"].isin(_as_list(tasks))] for t in (runs, curves))
    recorded = error_columns(runs.dropna(axis=1, how="all")) or ["top1_err"]
    if error not in recorded:
        raise InputError(f"the error {not_one_of(error, recorded)}")
    runs = with_measures(runs, [n for n in names if n in STRUCTURAL_MEASURES], batch.graphs)
    for note in batch.notes:
        log.warning("%s", note)
    runs, curves = runs.reset_index(drop=True), curves.reset_index(drop=True)
    return Results(
        runs, curves, error, tuple(names), tuple(batch.notes), tuple(batch.files), batch.graphs
    )


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
