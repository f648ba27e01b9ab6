"""How far a set of runs is, and which models lead, as data and as text for `relgraph status`."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.problems import Score
from relgraph.common.text import aligned, counted
from relgraph.config.space import in_words
from relgraph.config.variants import BASELINE, STRUCTURE
from relgraph.fitting.fitted import MAX_GAP
from relgraph.runs.finding import find_records
from relgraph.runs.folder import RUN_DEPTH
from relgraph.runs.identity import distinct_names, task_digest
from relgraph.runs.record import RunRecord, State

STATES = tuple(dict.fromkeys(state.in_status for state in State))
MAX_LEADERS, MAX_LISTED = 5, 20
MAX_DEPTH = RUN_DEPTH + 2
"""This lets the user name a folder up to two above an `OUT_DIR`."""


def folder_status(path: Path) -> dict[str, Any]:
    """Summarise all that sweeps have planned in or below a folder, and the other runs there."""
    found = find_records([path], MAX_DEPTH)
    if not (found.records or found.errors):
        raise InputError(f"{path} holds no sweep and no run; give an OUT_DIR")
    summary = summarize(found.records, path)
    for folder, error in found.errors.items():
        summary["problems"].append({"folder": str(folder), "state": "failed", "error": error})
    return summary


def summarize(records: Sequence[RunRecord], root: Path) -> dict[str, Any]:
    """Count the runs by state, list those that need a look, and rank each task's models."""
    distinct = {run.folder: run for run in records}.values()  # Tasks may share a model.
    counts = Counter(run.state.in_status for run in distinct)

    def progress(state: State) -> list[dict[str, str]]:
        found = {run: run.folder.read_progress() for run in distinct if run.state is state}
        return [
            {"folder": run.place, "progress": progress.line}
            for run, progress in found.items()
            if progress.epochs or state is State.RUNNING
        ]

    return {
        "runs": len(distinct),
        **{state: counts[state] for state in STATES},
        "under_way": progress(State.RUNNING),
        "paused": progress(State.PAUSED),
        "problems": [
            {"folder": run.place, "state": run.state.in_status, "error": run.result["error"]}
            for run in distinct
            # Finding the rates that diverge is a part of tuning.
            if "error" in run.result and not (run.tuning.trial and run.state is State.DIVERGED)
        ],
        "tasks": [
            {"task": name, **_ranking(runs)}
            for name, runs in _by_task(records, root.resolve()).items()
            if _scored(runs)
        ],
    }


def _by_task(records: Sequence[RunRecord], root: Path) -> dict[str, list[RunRecord]]:
    """Group the runs by task, named by its latest sweep and its `OUT_DIR`."""
    tasks, labels = defaultdict(list), {}
    for run in records:
        out_dir = run.folder.path.parents[RUN_DEPTH - 1]
        key = f"{out_dir} {task_digest(run.task_settings)}"
        tasks[key].append(run)
        if run.label or key not in labels:
            place = f"{out_dir.relative_to(root).as_posix()}: " if root in out_dir.parents else ""
            labels[key] = place + (run.label or run.task), run.task_settings
    return {name: tasks[key] for key, name in distinct_names(labels).items()}


def _scored(runs: list[RunRecord]) -> list[RunRecord]:
    return [run for run in runs if run.score is not None]


def _validation(run: RunRecord) -> dict[str, float]:
    """Return a run's validation scores. Those of a tuned run are its best trial's."""
    scores = run.result
    if run.tuning.procedure:
        scores = run.folder.read_tuning(run.tuning.repeat).get("scores") or scores
    return {name: scores[name] for name in run.scoring.decisive if name in scores}


def _ranking(runs: list[RunRecord]) -> dict[str, Any]:
    models = defaultdict(list)
    for run in runs:
        if run.settings and not run.tuning.trial:
            models[run.digest].append(run)
    scored = [own for own in models.values() if _scored(own)]
    scoring = _scored(runs)[0].scoring
    lead = scoring.lead
    validates = all(_validation(run) for run in _scored(runs))

    def place(runs: list[RunRecord]) -> tuple[bool, tuple[float, float]]:
        records = [_validation(r) if validates else {lead.name: r.score} for r in _scored(runs)]
        return any(run.state is State.DIVERGED for run in runs), scoring.standing(records)

    leaders = [
        {"rank": rank, **_figures(runs, lead, validates)}
        for rank, runs in enumerate(sorted(scored, key=place), start=1)
        if rank <= MAX_LEADERS or runs[0].variant.role in (BASELINE, STRUCTURE)
    ]
    return {"score": lead._asdict(), "leaders": leaders}


def _figures(runs: list[RunRecord], lead: Score, validates: bool) -> dict[str, Any]:
    validated = lead.on(validation=True)
    scores = [run.score for run in runs if run.score is not None]
    on_validation = [_validation(run)[validated] for run in _scored(runs) if validates]
    return {
        "graph": runs[0].variant.name,
        "role": runs[0].variant.role,
        lead.name: statistics.fmean(scores),
        "deviation": statistics.stdev(scores) if len(scores) > 1 else None,
        validated: statistics.fmean(on_validation) if on_validation else None,
        "seeds": len(scores),
        "off_budget": gap if abs(gap := _scored(runs)[0].result["gap"]) > MAX_GAP else None,
        "diverged": sum(run.state is State.DIVERGED for run in runs),
        "tuned": [run.result["tuned"] for run in _scored(runs) if "tuned" in run.result] or None,
    }


def _table(leaders: list[dict[str, Any]], lead: Score) -> str:
    """Lay the leaders out, without the columns that none of them has."""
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
    """Put what `summarize` gave into words and tables."""
    shown = [state for state in STATES if summary[state] or state not in ("pruned", "diverged")]
    counts = ", ".join(f"{summary[state]:,} {state}" for state in shown)
    parts = [f"{counted(summary['runs'], 'run')}: {counts}"]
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
    if len(runs) > MAX_LISTED:
        lines.append(f"... and {len(runs) - MAX_LISTED:,} more")
    return "\n".join(lines)
