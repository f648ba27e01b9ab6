"""How far a set of runs is, and which models lead, as data and as text for `relgraph status`."""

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
_LISTS = {
    "under_way": "running: {folder}: {progress}",
    "paused": "paused: {folder}: {progress}",
    "problems": "{state}: {folder}: {error}",
}


def folder_status(path: Path) -> dict[str, Any]:
    """Summarise all that sweeps have planned in or below a folder, and the other runs there."""
    found = find_records([path], RUN_DEPTH + 2)  # The path may lie two above an OUT_DIR.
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
        "tasks": [_ranked(name, runs) for name, runs in _by_task(records, root.resolve()).items()],
    }


def _by_task(records: Sequence[RunRecord], root: Path) -> dict[str, list[RunRecord]]:
    """Group the runs of each task that has a score, named by its latest sweep and `OUT_DIR`."""
    tasks, labels = defaultdict(list), {}
    for run in records:
        out_dir = run.folder.path.parents[RUN_DEPTH - 1]
        key = f"{out_dir} {task_digest(run.task_settings)}"
        tasks[key].append(run)
        if run.label or key not in labels:
            place = f"{out_dir.relative_to(root).as_posix()}: " if root in out_dir.parents else ""
            labels[key] = place + (run.label or run.task), run.task_settings
    named = {name: tasks[key] for key, name in distinct_names(labels).items()}
    return {name: runs for name, runs in named.items() if any(r.score is not None for r in runs)}


def _ranked(name: str, runs: list[RunRecord]) -> dict[str, Any]:
    """Return a task's leaders as a report ranks them, but without reading curves or graphs."""
    import pandas as pd

    from relgraph.report.task import Task

    rows, scored = [], defaultdict(list)
    for run in (run for run in runs if run.settings and not run.tuning.trial):
        model, repeat = f"{run.variant.name} {run.digest}", run.tuning.repeat
        # The validation scores of a tuned run are those of its best trial.
        of_trial = run.folder.read_tuning(repeat).get("scores") if run.tuning.procedure else None
        row = {"graph": model, "status": run.state.in_report, "tune_repeat": repeat}
        rows.append({**run.result, **(of_trial or {}), **row})
        if run.score is not None:
            scored[model].append(run)
    lead, leaders = next(iter(scored.values()))[0].scoring.lead, []
    ranking = Task(name, lead, lead, pd.DataFrame(rows)).ranking.replace(float("nan"), None)
    for rank, (model, figures) in enumerate(ranking.to_dict("index").items(), start=1):
        variant, gap = scored[model][0].variant, scored[model][0].result["gap"]
        if rank <= MAX_LEADERS or variant.role in (BASELINE, STRUCTURE):
            leader = {lead.name: figures["mean"], lead.on(validation=True): figures["validation"]}
            leader |= {"rank": rank, "graph": variant.name, "role": variant.role, **figures}
            leader["off_budget"] = gap if abs(gap) > MAX_GAP else None
            recipes = [run.result["tuned"] for run in scored[model] if "tuned" in run.result]
            leaders.append(leader | {"tuned": recipes or None})
    return {"task": name, "score": lead._asdict(), "leaders": leaders}


def _table(leaders: list[dict[str, Any]], lead: Score) -> str:
    """Lay the leaders out, without the columns that none of them has."""
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "rank": ("", str),
        "graph": ("graph", str),
        "validation": ("validation", lead.show),
        "mean": (lead.label, lead.show),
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
    if any(each[2:] and each[0]["validation"] is None for _, each, _ in tasks):
        parts.append(
            "The best of many graphs looks better than it is: it was picked on these seeds."
        )
    for kind, form in _LISTS.items():
        lines = [form.format(**run) for run in summary[kind][:MAX_LISTED]]
        if len(summary[kind]) > MAX_LISTED:
            lines.append(f"... and {len(summary[kind]) - MAX_LISTED:,} more")
        parts.append("\n".join(lines))
    return "\n\n".join(filter(None, parts))
