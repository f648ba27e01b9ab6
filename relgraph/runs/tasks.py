"""A task is one data set, model, recipe and budget. Only the runs of one task are ever pooled."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.config.tree import KEYS
from relgraph.runs.identity import before_tuning, digest_of, procedure_of
from relgraph.runs.records import read_record

SWEEPS = "sweeps"
SEARCH_KEYS = ("RGRAPH.UPPER", "MATCH.METHOD", "MATCH.SCALE_STEM", "MATCH.MULTIPLE")

_OF_ONE_MODEL: tuple[str, ...] = ("graphs", "MODEL.STRUCTURE", "RGRAPH.CONTROL", "fitted_model")
_OF_ONE_MODEL += ("structure", "flops", "params", "cost")
Settings = dict[str, Any]


def task_settings(
    run_settings: Settings, config: Mapping[str, Any], folder_name: str, weights: str
) -> Settings:
    """What a run shares with the others of its task.

    `config` is the fitted one, by dotted key. `weights` stands for the file of initial weights.
    """
    shared = before_tuning(run_settings)
    if procedure := procedure_of(run_settings):
        shared["TUNE.KEYS"] = list(procedure["own"])
        own = {n: v for n, v in procedure["own"].items() if v != KEYS[n].default}
        shared |= own | {
            "TUNE.TRIALS": procedure["trials"],
            "TUNED.PROCEDURE": digest_of(procedure),
        }
    return {
        **{name: value for name, value in shared.items() if name not in _OF_ONE_MODEL},
        "TASK": folder_name,
        "TRAIN.WEIGHTS": weights,
        "RGRAPH.DIM_LIST": list(config["FITTED.FROM_DIM_LIST"]),
        "RGRAPH.DIM_FIRST": config["FITTED.FROM_DIM_FIRST"],
        **{name: config[name] for name in SEARCH_KEYS},
        **({} if config["TRAIN.AUTO_MATCH"] else {"TRAIN.AUTO_MATCH": False}),
    }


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


def told_apart(
    tasks: Mapping[str, tuple[str, Settings]], spell: Callable[[str, Any], str] = "{}={}".format
) -> dict[str, str]:
    """Each label, followed by the settings in which the tasks of that label differ."""
    by_label = defaultdict(list)
    for label, settings in tasks.values():
        by_label[label].append(settings)

    def name(label: str, own: Settings) -> str:
        differing = [n for n in own if any(other.get(n) != own[n] for other in by_label[label])]
        return " ".join([label, *(spell(n, own[n]) for n in differing)])

    return {key: name(*task) for key, task in tasks.items()}
