"""Reads the plans that sweeps have left in a folder."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.runs.records import read_record

SWEEPS = "sweeps"


class PlannedRun(NamedTuple):
    path: str
    """Below the `OUT_DIR`."""
    graph: str
    role: str
    seed: int


def planned_runs(task: dict[str, Any]) -> list[PlannedRun]:
    elsewhere, replaced = task.get("elsewhere", {}), task.get("replaced", ())
    return [
        PlannedRun(elsewhere.get(path, path), graph, role, seed)
        for model, graph, role in task["models"]
        for seed in task["seeds"]
        if (path := f"{model}/seed{seed}") not in replaced
    ]


def _plans(out_dir: Path) -> list[dict[str, Any]]:
    files = sorted((out_dir / SWEEPS).glob("plan-*.json"), key=os.path.getmtime)
    return [read_record(file, ("tasks",)) for file in files]


def planned_tasks(out_dir: Path) -> list[dict[str, Any]]:
    """The listings of every sweep that was started in a folder, oldest first.

    A later plan takes over those runs of a version 1 plan that it adopted or that never began.
    """
    tasks = [task for plan in _plans(out_dir) for task in plan["tasks"]]
    replaced = {path for task in tasks for path in task.get("replaces", ())}
    return [task if "replaces" in task else task | {"replaced": replaced} for task in tasks]


def skipped_in(out_dir: Path) -> list[str]:
    """What sweeps left out, and why. The latest sweep of a task has the last word on it."""
    reasons: list[str] = []
    for plan in _plans(out_dir):
        own = plan.get("skipped", [])
        labels = [*(task["label"] for task in plan["tasks"]), *(r.partition(": ")[0] for r in own)]
        reasons = [reason for reason in reasons if reason.partition(": ")[0] not in labels] + own
    return reasons
