"""The counts, problems and leaders of a set of runs, as data and in words."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relgraph.common.errors import counted
from relgraph.fitting.describe import aligned
from relgraph.runs.folder import RunFolder
from relgraph.runs.states import latest_progress
from relgraph.sweeps.run_status import RunStatus

STATES = ("done", "running", "pending", "pruned", "failed", "diverged")
MAX_LEADERS, MAX_LISTED = 5, 20


def summarize(runs: list[RunStatus]) -> dict[str, Any]:
    distinct = {run.folder: run for run in runs}.values()  # Tasks may share a model.
    counts = Counter(run.state for run in distinct)
    tasks: dict[str, dict[Path, list[RunStatus]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        tasks[run.task][run.folder.parent].append(run)
    return {
        "runs": len(distinct),
        **{state: counts[state] for state in STATES},
        "under_way": [
            {"folder": str(run.folder), "progress": latest_progress(RunFolder(run.folder)).line}
            for run in distinct
            if run.state == "running"
        ],
        "paused": [
            {"folder": str(run.folder), "progress": progress.line}
            for run in distinct
            if run.state == "pending"
            and (progress := latest_progress(RunFolder(run.folder))).epochs
        ],
        "problems": [
            {"folder": str(run.folder), "state": run.state, "error": run.error}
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
    """The best few, by validation error where there is one, and the baseline wherever it stands.

    A model that diverged on some seed comes after all that did not.
    """

    def standing(runs: list[RunStatus]) -> tuple[bool, float]:
        errors = _values(runs, "val_top1_err") or _values(runs, "top1_err")
        return any(run.state == "diverged" for run in runs), statistics.fmean(errors)

    ranked = sorted((runs for runs in models if _values(runs, "top1_err")), key=standing)
    return [
        {"rank": rank, **_figures(runs)}
        for rank, runs in enumerate(ranked, start=1)
        if rank <= MAX_LEADERS or runs[0].role == "baseline"
    ]


def _figures(runs: list[RunStatus]) -> dict[str, Any]:
    errors, on_validation = _values(runs, "top1_err"), _values(runs, "val_top1_err")
    return {
        "graph": runs[0].graph,
        "role": runs[0].role,
        "top1_err": statistics.fmean(errors),
        "deviation": statistics.stdev(errors) if len(errors) > 1 else None,
        "val_top1_err": statistics.fmean(on_validation) if on_validation else None,
        "seeds": len(errors),
        "diverged": sum(run.state == "diverged" for run in runs),
    }


def _values(runs: list[RunStatus], name: str) -> list[float]:
    return [value for run in runs if (value := getattr(run, name)) is not None]


def _table(leaders: list[dict[str, Any]]) -> str:
    """Without the columns that no leader has."""
    columns = {
        "rank": ("", "{}"),
        "graph": ("graph", "{}"),
        "val_top1_err": ("validation", "{:.2f}%"),
        "top1_err": ("top-1 error", "{:.2f}%"),
        "deviation": ("deviation", "{:.2f}"),
        "seeds": ("seeds", "{}"),
        "diverged": ("diverged", "{}"),
    }
    rows = [leader | {"diverged": leader["diverged"] or None} for leader in leaders]
    shown = [name for name in columns if any(row[name] is not None for row in rows)]
    cells = [["" if r[n] is None else columns[n][1].format(r[n]) for n in shown] for r in rows]
    return aligned([[columns[name][0] for name in shown], *cells], left=2)


def describe_status(summary: dict[str, Any]) -> str:
    counts = (
        f"{summary[s]:,} {s}" for s in STATES if summary[s] or s not in ("pruned", "diverged")
    )
    parts = [f"{counted(summary['runs'], 'run')}: {', '.join(counts)}"]
    parts += [f"{task['task']}\n{_table(task['leaders'])}" for task in summary["tasks"]]
    if any(len(task["leaders"]) > 2 for task in summary["tasks"]):
        parts.append(
            "The best of many graphs looks better than it is: it was picked on these seeds."
        )
    parts.append(_lines("running: {folder}: {progress}", summary["under_way"]))
    parts.append(_lines("paused: {folder}: {progress}", summary["paused"]))
    parts.append(_lines("{state}: {folder}: {error}", summary["problems"]))
    return "\n\n".join(filter(None, parts))


def _lines(form: str, runs: list[dict[str, str]]) -> str:
    lines = [form.format(**run) for run in runs[:MAX_LISTED]]
    lines += [f"... and {len(runs) - MAX_LISTED:,} more"] * (len(runs) > MAX_LISTED)
    return "\n".join(lines)
