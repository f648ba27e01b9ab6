"""How far the runs in a folder are. The run folders are the only source of truth."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.errors import InputError
from relgraph.runs.describe import aligned
from relgraph.runs.folder import RunFolder
from relgraph.runs.records import read_record

SWEEPS = "sweeps"
STATES = ("done", "running", "pending", "pruned", "failed", "diverged")
MAX_LEADERS, MAX_PROBLEMS = 5, 20


class RunStatus(NamedTuple):
    folder: Path
    task: tuple[str, str]
    """A label, and a key that keeps different recipes and budgets apart."""
    graph: str
    role: str
    state: str
    top1_err: float | None = None
    error: str = ""


def state_of(folder: RunFolder) -> tuple[str, dict[str, Any]]:
    """The state, with the record that tells it."""
    try:
        if result := folder.finished():
            if result.status == "finished":
                return "done", result.record
            step = result.record["diverged_step"]
            return "diverged", result.record | {"error": f"the loss is not finite at step {step}"}
        if not folder.path.exists():
            return "pending", {}
        if folder.is_locked():
            return "running", {}
        if folder.failure.exists():
            return "failed", read_record(folder.failure, ("error",))
    except InputError as error:
        return "failed", {"error": str(error)}
    return "pruned" if folder.pruned.exists() else "pending", {}


def listed_runs(out_dir: Path, tasks: Iterable[dict[str, Any]]) -> Iterator[RunStatus]:
    """Those of a plan's listing. Where sweeps overlap, the last one's labels count."""
    labels: dict[str, str] = {}
    runs: dict[str, tuple[str, str, str]] = {}
    for task in tasks:
        labels[task["key"]] = task["label"]
        for path, graph, role in task["models"]:
            runs |= {f"{path}/seed{seed}": (task["key"], graph, role) for seed in task["seeds"]}
    for path, (key, graph, role) in runs.items():
        state, record = state_of(folder := RunFolder(out_dir / path))
        outcome = record.get("top1_err"), record.get("error", "")
        yield RunStatus(folder.path, (labels[key], key), graph, role, state, *outcome)


def folder_status(path: Path) -> list[RunStatus]:
    """All that sweeps planned in an `OUT_DIR`, and the other runs in it."""
    files = sorted((path / SWEEPS).glob("plan-*.json"), key=lambda file: file.stat().st_mtime)
    tasks = (task for file in files for task in read_record(file, ("tasks",))["tasks"])
    runs = list(listed_runs(path, tasks))
    known = {run.folder for run in runs}
    for folder in (found for depth in range(3) for found in path.glob("*/" * depth + "seed*")):
        if folder not in known and RunFolder(folder).manifest.exists():
            state, record = state_of(RunFolder(folder))
            # Without a plan, nothing says that two models share a recipe.
            task = (f"{folder.parent.absolute().parent.name} (no sweep)", str(folder.parent))
            outcome = record.get("top1_err"), record.get("error", "")
            runs.append(RunStatus(folder, task, folder.parent.name, "graph", state, *outcome))
    if not runs:
        raise InputError(f"{path} holds no sweep and no run; give an OUT_DIR")
    return runs


def summarize(runs: list[RunStatus]) -> dict[str, Any]:
    counts = Counter(run.state for run in runs)
    errors: dict[tuple[str, str], dict[tuple[Path, str, str], list[float]]] = defaultdict(dict)
    for run in runs:
        if run.top1_err is not None:
            model = (run.folder.parent, run.graph, run.role)
            errors[run.task].setdefault(model, []).append(run.top1_err)
    return {
        "runs": len(runs),
        **{state: counts[state] for state in STATES},
        "problems": [
            {"folder": str(run.folder), "state": run.state, "error": run.error}
            for run in runs
            if run.error
        ],
        "tasks": [
            {"task": task[0], "leaders": _leaders(models)} for task, models in errors.items()
        ],
    }


def _leaders(errors: dict[tuple[Path, str, str], list[float]]) -> list[dict[str, Any]]:
    """The best few, and the baseline wherever it stands."""
    ranked = sorted(errors.items(), key=lambda item: statistics.fmean(item[1]))
    return [
        {
            "rank": rank,
            "graph": graph,
            "role": role,
            "top1_err": statistics.fmean(values),
            "deviation": statistics.stdev(values) if len(values) > 1 else None,
            "seeds": len(values),
        }
        for rank, ((_, graph, role), values) in enumerate(ranked, start=1)
        if rank <= MAX_LEADERS or role == "baseline"
    ]


def describe_status(summary: dict[str, Any]) -> str:
    counts = (
        f"{summary[s]:,} {s}" for s in STATES if summary[s] or s not in ("pruned", "diverged")
    )
    parts = [f"{summary['runs']:,} runs: {', '.join(counts)}"]
    for task in summary["tasks"]:
        rows = [
            (
                str(leader["rank"]),
                leader["graph"],
                f"{leader['top1_err']:.2f}%",
                "" if leader["deviation"] is None else f"{leader['deviation']:.2f}",
                leader["seeds"],
            )
            for leader in task["leaders"]
        ]
        table = aligned([("", "graph", "top-1 error", "deviation", "seeds"), *rows], left=2)
        parts.append(f"{task['task']}\n{table}")
    if any(len(task["leaders"]) > 2 for task in summary["tasks"]):
        parts.append(
            "The best of many graphs looks better than it is: it was picked on these seeds."
        )
    problems = summary["problems"]
    lines = ["{state}: {folder}: {error}".format(**p) for p in problems[:MAX_PROBLEMS]]
    lines += [f"... and {len(problems) - len(lines):,} more"] * (len(problems) > MAX_PROBLEMS)
    return "\n\n".join([*parts, "\n".join(lines)]).rstrip()
