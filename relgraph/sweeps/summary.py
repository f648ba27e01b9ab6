"""The counts, problems and leaders of a set of runs, as data and in words."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from relgraph.common.text import aligned, counted
from relgraph.config.space import in_words
from relgraph.runs.folder import RunFolder
from relgraph.runs.scores import SCORING, standing
from relgraph.runs.states import State, latest_progress
from relgraph.sweeps.run_status import RunStatus

STATES = tuple(dict.fromkeys(state.in_status for state in State))
LEAD, ON_VALIDATION = SCORING.lead, SCORING.lead.on(validation=True)
MAX_LEADERS, MAX_LISTED = 5, 20


def summarize(runs: list[RunStatus]) -> dict[str, Any]:
    distinct = {run.folder: run for run in runs}.values()  # Tasks may share a model.
    counts = Counter(run.state.in_status for run in distinct)
    tasks: dict[str, dict[Path, list[RunStatus]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        tasks[run.task][run.folder.parent].append(run)
    return {
        "runs": len(distinct),
        **{state: counts[state] for state in STATES},
        "under_way": [
            {"folder": str(run.folder), "progress": latest_progress(RunFolder(run.folder)).line}
            for run in distinct
            if run.state is State.RUNNING
        ],
        "paused": [
            {"folder": str(run.folder), "progress": progress.line}
            for run in distinct
            if run.state is State.PAUSED
            and (progress := latest_progress(RunFolder(run.folder))).epochs
        ],
        "problems": [
            {"folder": str(run.folder), "state": run.state.in_status, "error": run.error}
            for run in distinct
            if run.error
        ],
        "tasks": [
            {"task": task, "leaders": leaders}
            for task, models in tasks.items()
            if (leaders := _leaders(models.values()))
        ],
    }


def _leaders(models: Iterable[list[RunStatus]]) -> list[dict[str, Any]]:
    """The best few, by validation where all have it, and the baseline and structures.

    A model that diverged on some seed comes after all that did not.
    """
    scored = [runs for runs in models if _scored(runs)]
    validates = all(run.validation for runs in scored for run in _scored(runs))

    def place(runs: list[RunStatus]) -> tuple[bool, tuple[float, float]]:
        records = [r.validation if validates else {LEAD.name: r.score} for r in _scored(runs)]
        return any(run.state is State.DIVERGED for run in runs), standing(records)

    return [
        {"rank": rank, **_figures(runs, validates)}
        for rank, runs in enumerate(sorted(scored, key=place), start=1)
        if rank <= MAX_LEADERS or runs[0].role in ("baseline", "structure")
    ]


def _figures(runs: list[RunStatus], validates: bool) -> dict[str, Any]:
    scores = [run.score for run in runs if run.score is not None]
    on_validation = [run.validation[ON_VALIDATION] for run in _scored(runs) if validates]
    return {
        "graph": runs[0].graph,
        "role": runs[0].role,
        LEAD.name: statistics.fmean(scores),
        "deviation": statistics.stdev(scores) if len(scores) > 1 else None,
        ON_VALIDATION: statistics.fmean(on_validation) if on_validation else None,
        "seeds": len(scores),
        "diverged": sum(run.state is State.DIVERGED for run in runs),
        "tuned": [run.tuned for run in _scored(runs) if run.tuned] or None,
    }


def _scored(runs: list[RunStatus]) -> list[RunStatus]:
    return [run for run in runs if run.score is not None]


def _table(leaders: list[dict[str, Any]]) -> str:
    """Without the columns that no leader has."""
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "rank": ("", str),
        "graph": ("graph", str),
        ON_VALIDATION: ("validation", LEAD.show),
        LEAD.name: (LEAD.label, LEAD.show),
        "deviation": ("deviation", "{:.2f}".format),
        "seeds": ("seeds", str),
        "diverged": ("diverged", str),
        "tuned": ("tuned", lambda points: in_words(*points)),
    }
    rows = [leader | {"diverged": leader["diverged"] or None} for leader in leaders]
    shown = [name for name in columns if any(row[name] is not None for row in rows)]
    cells = [["" if r[n] is None else columns[n][1](r[n]) for n in shown] for r in rows]
    return aligned([[columns[name][0] for name in shown], *cells], left=2)


def describe_status(summary: dict[str, Any]) -> str:
    counts = (
        f"{summary[s]:,} {s}" for s in STATES if summary[s] or s not in ("pruned", "diverged")
    )
    parts = [f"{counted(summary['runs'], 'run')}: {', '.join(counts)}"]
    parts += [f"{task['task']}\n{_table(task['leaders'])}" for task in summary["tasks"]]
    leaders = [task["leaders"] for task in summary["tasks"]]
    if any(len(each) > 2 and each[0][ON_VALIDATION] is None for each in leaders):
        parts.append(
            "The best of many graphs looks better than it is: it was picked on these seeds."
        )
    parts.append(_lines("running: {folder}: {progress}", summary["under_way"]))
    parts.append(_lines("paused: {folder}: {progress}", summary["paused"]))
    parts.append(_lines("{state}: {folder}: {error}", summary["problems"]))
    return "\n\n".join(filter(None, parts))


def _lines(form: str, runs: list[dict[str, str]]) -> str:
    lines = [form.format(**run) for run in runs[:MAX_LISTED]]
    lines += [f"... and {len(runs) - MAX_LISTED:,} more"] if len(runs) > MAX_LISTED else []
    return "\n".join(lines)
