"""The counts, problems and leaders of a set of runs, as data and in words."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from relgraph.common.problems import Score
from relgraph.common.text import aligned, counted
from relgraph.config.space import in_words
from relgraph.fitting.fitted import MAX_GAP
from relgraph.runs.folder import RunFolder
from relgraph.runs.states import State, latest_progress
from relgraph.sweeps.run_status import RunStatus

STATES = tuple(dict.fromkeys(state.in_status for state in State))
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
            {"task": task, **_ranking(scored)}
            for task, models in tasks.items()
            if (scored := [runs for runs in models.values() if _scored(runs)])
        ],
    }


def _ranking(scored: list[list[RunStatus]]) -> dict[str, Any]:
    """The best few, by validation where all have it, and the baseline and structures.

    A model that diverged on some seed comes after all that did not.
    """
    scoring = _scored(scored[0])[0].scoring
    lead = scoring.lead
    validates = all(run.validation for runs in scored for run in _scored(runs))

    def place(runs: list[RunStatus]) -> tuple[bool, tuple[float, float]]:
        records = [r.validation if validates else {lead.name: r.score} for r in _scored(runs)]
        return any(run.state is State.DIVERGED for run in runs), scoring.standing(records)

    leaders = [
        {"rank": rank, **_figures(runs, lead, validates)}
        for rank, runs in enumerate(sorted(scored, key=place), start=1)
        if rank <= MAX_LEADERS or runs[0].role in ("baseline", "structure")
    ]
    return {"score": lead._asdict(), "leaders": leaders}


def _figures(runs: list[RunStatus], lead: Score, validates: bool) -> dict[str, Any]:
    validated = lead.on(validation=True)
    scores = [run.score for run in runs if run.score is not None]
    on_validation = [run.validation[validated] for run in _scored(runs) if validates]
    return {
        "graph": runs[0].graph,
        "role": runs[0].role,
        lead.name: statistics.fmean(scores),
        "deviation": statistics.stdev(scores) if len(scores) > 1 else None,
        validated: statistics.fmean(on_validation) if on_validation else None,
        "seeds": len(scores),
        "off_budget": gap if abs(gap := _scored(runs)[0].gap) > MAX_GAP else None,
        "diverged": sum(run.state is State.DIVERGED for run in runs),
        "tuned": [run.tuned for run in _scored(runs) if run.tuned] or None,
    }


def _scored(runs: list[RunStatus]) -> list[RunStatus]:
    return [run for run in runs if run.score is not None]


def _table(leaders: list[dict[str, Any]], lead: Score) -> str:
    """Without the columns that no leader has."""
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "rank": ("", str),
        "graph": ("graph", str),
        lead.on(validation=True): ("validation", lead.show),
        lead.name: (lead.label, lead.show),
        "deviation": ("deviation", f"{{:{lead.form}}}".format),
        "seeds": ("seeds", str),
        "off_budget": ("off the budget", "{:+.0%}".format),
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
    tasks = [(task["task"], task["leaders"], Score(**task["score"])) for task in summary["tasks"]]
    parts += [f"{name}\n{_table(leaders, lead)}" for name, leaders, lead in tasks]
    if any(each[2:] and each[0][lead.on(validation=True)] is None for _, each, lead in tasks):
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
