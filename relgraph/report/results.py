"""`Results`: the runs of any sources as one table, grouped into tasks, comparisons and scalings."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pandas as pd

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.problems import Score
from relgraph.common.tables import column_name
from relgraph.graphs.measures import STRUCTURAL_MEASURES
from relgraph.report import columns
from relgraph.report.columns import FINISHED, TOP1, check_known, leads_of, scores_of, shortened
from relgraph.report.comparison import JUDGED, Comparison, compared
from relgraph.report.scaling import Scaling
from relgraph.report.sources import table as tables
from relgraph.report.sources.merge import Part, merge, tuned_by_grid, with_measures
from relgraph.report.sources.run_folders import records_part
from relgraph.report.task import Task
from relgraph.runs.finding import SWEEPS, find_records
from relgraph.runs.folder import MANIFEST, walk
from relgraph.runs.record import Result, RunRecord

log = logging.getLogger(__name__)

T = TypeVar("T")
Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Result | list[Result]
_OF_RUNS = (MANIFEST, "seed*/result.json", f"{SWEEPS}/plan-*")
_LABELLED = ("task", "family", "graph")


@dataclass(frozen=True, eq=False, repr=False)
class Results(Part):
    """The results of many runs, which `read_results` returns and every table and plot takes.

    Attributes:
        runs: A row for each run, whatever its `status`.
        curves: A row for each evaluation.
        trials: A row for each trial of a tuned model.
        error: The column that is analysed. It is empty where tasks are ranked by different ones.
        measures: The graph measures that are analysed.
        notes: What was noticed while reading.
        sources: The tables that were read, which a report never overwrites.
    """

    error: str = TOP1
    measures: tuple[str, ...] = ()
    model_labels: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        finished = (self.runs["status"] == FINISHED).sum()
        return f"<Results: {len(self.tasks)} task(s), {finished:,} of {len(self.runs):,} runs done>"

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks."""
        return [task.name for task in self.all_tasks]

    @property
    def comparisons(self) -> list[str]:
        """The names of the comparisons."""
        return [comparison.name for comparison in self.all_comparisons]

    def task(self, name: str | None = None) -> Task:
        """Return the task of this name, which may be left out if there is only one."""
        return _chosen("task", name, dict(zip(self.tasks, self.all_tasks, strict=True)))

    def comparison(self, name: str | None = None) -> Comparison:
        """Return the comparison of this name, which may be left out if there is only one."""
        return _chosen("comparison", name, {each.name: each for each in self.all_comparisons})

    @cached_property
    def scores(self) -> dict[str, Score]:
        """The direction, unit and label of each column that may hold a score."""
        return scores_of(self.runs)

    @property
    def score(self) -> Score:
        """The score that is analysed, for a table or figure of several tasks."""
        if not self.error:
            labels = " and ".join(part.score.label for part in self.by_score)
            raise InputError(f"these tasks are ranked by {labels}; read those of one, with `tasks`")
        return self.scores[self.error]

    @cached_property
    def by_score(self) -> list["Results"]:
        """These results in parts, each of which has one `score`."""
        if self.error:
            return [self]
        by_lead = self.runs["task"].groupby(leads_of(self.runs), sort=False)
        return [replace(self.of_tasks(names), error=lead) for lead, names in by_lead]

    @cached_property
    def all_tasks(self) -> list[Task]:
        curves, leads, tasks = dict(list(self.curves.groupby("task"))), leads_of(self.runs), []
        for name, runs in self.runs.groupby("task", sort=False):
            lead, own = self.scores[leads[runs.index[0]]], curves.get(name, self.curves[:0])
            score = self.scores[self.error or lead.name]
            tasks.append(Task(name, score, lead, runs, own, self.measures))
        return tasks

    @cached_property
    def all_comparisons(self) -> list[Comparison]:
        return compared(self.all_tasks, self.trials, self.model_labels)

    def holding(self, task: Task) -> Comparison | None:
        """Return the comparison that holds a task, which needs a finished run for that."""
        return next((each for each in self.all_comparisons if task in each.tasks), None)

    def against_baseline(self, task: Task) -> pd.DataFrame:
        """Return the verdicts on a task's models against its baseline, by graph."""
        comparison = self.holding(task)
        if comparison and task.name in comparison.against_baselines:
            return comparison.against_baselines[task.name]
        return pd.DataFrame(columns=JUDGED).astype(dict.fromkeys(JUDGED[:3], float))

    def best_pair(self, task: Task) -> dict[str, Any]:
        """Return the verdict on a task's best graph against its baseline, or its `obstacle`."""
        if task.best is None:
            obstacle = "no graph has a finished run"
        elif task.baseline is not None:
            return dict(self.against_baseline(task).loc[task.best.name])
        elif (task.runs["baseline"] & (task.runs["status"] == FINISHED)).any():
            obstacle = f"the baseline's runs have no {task.score.name}"
        else:
            obstacle = "there is no finished run of the dense baseline"
        return dict.fromkeys(JUDGED, float("nan")) | {"obstacle": obstacle}

    def scalings(self, cost: str | None = None) -> list[Scaling]:
        """Return each data set's models against a cost, by default the one that was matched."""
        if cost is not None:
            check_known("the cost", [cost], list(filter(None, self._scalings)))
        return self._scalings[cost]

    @cached_property
    def _scalings(self) -> dict[str | None, list[Scaling]]:
        groups: dict[tuple[str, str, str], list[Task]] = defaultdict(list)
        for each in (each for each in self.all_comparisons if each.budget is not None):
            device = each.tasks[0].runs["budget_on"].iloc[0]
            groups[each.dataset, each.metric, device] += each.tasks
        costs = {n.removeprefix(columns.USERS_COST): n for n in columns.cost_columns(self.runs)}
        return {
            name: [Scaling(*key, column, tasks, self.model_labels) for key, tasks in groups.items()]
            for name, column in ({None: "cost"} | costs).items()
        }

    @cached_property
    def with_curves(self) -> list[Scaling]:
        """The scalings that have enough budgets: in the cost that was matched, then in latency."""
        timed = [each for each in self.scalings("latency") if each.metric != "latency"]
        timed = [each for each in timed if "latency" in each.recorded]
        return [scaling for scaling in self.scalings() + timed if scaling.has_curves]


def _chosen(kind: str, name: str | None, known: Mapping[str, T]) -> T:
    if not known:
        raise InputError("no model has a finished run")
    if name is None and len(known) > 1:
        raise InputError(f"name one of the {kind}s: {', '.join(known)}")
    name = next(iter(known)) if name is None else name
    check_known(f"the {kind}", [name], known)
    return known[name]


@public
def read_results(
    *sources: Source,
    error: str = "top1_err",
    measures: Sequence[str] = (),
    tasks: Sequence[str] = (),
    tune: Sequence[str] = (),
    labels: Mapping[str, str] | None = None,
    better: str | None = None,
) -> Results:
    """Read the results of runs from any number of sources.

    Args:
        sources: Run folders, what `train` returns, tables as files or DataFrames, the folders of
            earlier reports, and graph2nn's arrays.
        error: The column to analyse. The default stands for each problem's leading score.
        measures: Graph measures to analyse beside clustering and path length.
        tasks: The names of the only tasks to keep.
        tune: Config keys of a grid, of which each model keeps the values that validate best.
        labels: New names for tasks, families, graphs and models, by their old ones.
        better: "high" or "low", for an `error` in a table that is not one of relgraph's scores.

    Returns:
        The results, which every other function of `relgraph.analysis` takes.

    Example:
        >>> import pandas as pd
        >>> runs = {"graph": list("aabb"), "train_seed": [1, 2, 1, 2], "f1": [0.7, 0.8, 0.9, 0.9]}
        >>> relgraph.analysis.read_results(pd.DataFrame(runs), error="f1", better="high")
        <Results: 1 task(s), 4 of 4 runs done>
    """
    measures, tasks, tune = (as_list(names) for names in (measures, tasks, tune))
    check_known("the measure", measures, STRUCTURAL_MEASURES + columns.PLAIN_MEASURES)
    if better not in (None, "high", "low"):
        raise InputError(f"better must be high or low, not {better!r}")
    error = column_name(error)
    part = _read_sources(sources, error, better or "")
    if tune:
        part = tuned_by_grid(part, tune)
    names = {name for column in _LABELLED for name in part.runs[column].unique()} - {""}
    names |= set(map(shortened, names))
    if labels:
        part = _labelled(part, labels)
    if tasks:
        check_known("the task", tasks, list(part.runs["task"].unique()))
        part = part.of_tasks(tasks)
    results = _results(part, error, measures)
    if better and results.score.lower_is_better != (better == "low"):
        raise InputError(f"{results.error} is not better when {better}; name yours with --error")
    if of_models := {old: new for old, new in (labels or {}).items() if old not in names}:
        models = {name for each in results.all_comparisons for name in each.models.index}
        check_known("the name to label,", of_models, sorted(models) + sorted(names))
        results = replace(results, model_labels=of_models)
        if not all(each.models.index.is_unique for each in results.all_comparisons):
            raise InputError("two models of one comparison would have the same label")
    for note in part.notes:
        log.warning("%s", note)
    return results


def as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def results_of(records: Sequence[RunRecord], skipped: Sequence[str] = ()) -> Results:
    """Return the results of these runs. `skipped` says why a sweep left any models out."""
    return _results(merge([records_part(records, skipped)]), TOP1, ())


def _read_sources(sources: Sequence[Source], error: str, better: str) -> Part:
    """Read each table by itself, and all run folders and arrays together, as they may overlap."""
    parts, roots, arrays = [], [], set()
    for source in (each for s in sources for each in (s if isinstance(s, list | tuple) else [s])):
        if isinstance(source, pd.DataFrame):
            parts.append(tables.read_table(source, error, better))
            continue
        path = Path(source.folder if isinstance(source, Result) else source).expanduser()
        files = [folder / name for folder, names in walk(path, strict=True) for name in names]
        found = [f for f in files or [path] if re.fullmatch(r"(names|results)_.+\.npy", f.name)]
        arrays |= {f.with_name(re.sub("^names", "results", f.name)).resolve() for f in found}
        if path.name in ("result.json", MANIFEST) and path.exists():
            roots.append(path.parent)
        elif any(file.absolute().match(pattern) for file in files for pattern in _OF_RUNS):
            roots.append(path)
        elif not found:
            read = tables.read_report if path.is_dir() else tables.read_table
            parts.append(read(path, error, better))
    if arrays:
        parts.append(tables.read_arrays(sorted(arrays)))
    if roots:
        runs = find_records(roots)
        parts.insert(0, records_part(runs.records, runs.skipped, runs.errors.values()))
    if not parts:
        raise InputError("give at least one path or DataFrame to read results from")
    return merge(parts)


def _results(part: Part, error: str, measures: Sequence[str]) -> Results:
    measures = tuple(dict.fromkeys([*columns.PLANE, *measures]))
    runs = with_measures(part, [name for name in measures if name in STRUCTURAL_MEASURES])
    scores, leads = scores_of(runs), leads_of(runs)
    recorded = [name for name in runs.dropna(axis=1, how="all") if name in scores] or [TOP1]
    if unknown := set(leads) - set(scores):
        raise InputError(f"ranked_by names {min(unknown)}, which is no column of scores")
    if error == TOP1 and set(leads) != {TOP1}:
        runs = runs.reindex(columns=list(dict.fromkeys([*runs, *leads])))
        error = leads.iloc[0] if leads.nunique() == 1 else ""
        is_shared = leads.groupby(runs["dataset"]).transform("nunique") > 1
        named = runs["dataset"] + leads.map(lambda lead: f" ({scores[lead].label})")
        runs = runs.assign(dataset=runs["dataset"].mask(is_shared, named.str.strip()))
    else:
        spellings = (error + ending for ending in ("", *columns.ENDINGS.values()))
        error = next((name for name in spellings if name in recorded), error)
        check_known("the error", [error], recorded)
    results = Results(**vars(replace(part, runs=runs)), error=error, measures=measures)
    return results.changed(lambda table: table.reset_index(drop=True))


def _labelled(part: Part, labels: Mapping[str, str]) -> Part:
    """Rename tasks, families and graphs, each of which may be given in its shortened form."""

    def new(name: str) -> str:
        return labels.get(name) or labels.get(shortened(name)) or name

    for column in _LABELLED:
        seen: dict[str, str] = {}
        for name in part.runs[column].unique():
            if seen.setdefault(new(name), name) != name:
                raise InputError(f"{seen[new(name)]} and {name} would both be called {new(name)}")
    named = [*_LABELLED, "control_of"]
    part = part.changed(lambda table: table.assign(**table.filter(named).map(new)))
    return replace(part, graphs={new(name): each for name, each in part.graphs.items()})
