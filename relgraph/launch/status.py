"""How far the runs in a folder are. The run folders are the only source of truth."""

from pathlib import Path
from typing import Any, NamedTuple

from relgraph.errors import InputError
from relgraph.runs.folder import RunFolder
from relgraph.runs.states import state_of
from relgraph.runs.tasks import SWEEPS, planned_tasks, told_apart


class RunStatus(NamedTuple):
    folder: Path
    task: str
    """Differs wherever the data, model, recipe or budget does."""
    graph: str
    role: str
    state: str
    top1_err: float | None
    val_top1_err: float | None
    error: str

    @classmethod
    def read(cls, folder: Path, task: str, graph: str, role: str) -> "RunStatus":
        state, record = state_of(RunFolder(folder))
        errors = record.get("top1_err"), record.get("val_top1_err")
        return cls(folder, task, graph, role, state, *errors, record.get("error", ""))


def listed_runs(out_dir: Path, tasks: list[dict[str, Any]]) -> list[RunStatus]:
    """Those of plans' listings. Where sweeps overlap, the last one's names count."""
    labels = told_apart({task["key"]: (task["label"], task["settings"]) for task in tasks})
    runs = {
        (f"{path}/seed{seed}", labels[task["key"]]): (graph, role)
        for task in tasks
        for path, graph, role in task["models"]
        for seed in task["seeds"]
    }
    return [RunStatus.read(out_dir / path, task, *model) for (path, task), model in runs.items()]


def folder_status(path: Path) -> list[RunStatus]:
    """All that sweeps planned in an `OUT_DIR`, or in a folder of it, and the other runs there."""
    above = path.absolute().parent
    out_dir = above if (above / SWEEPS).is_dir() and not (path / SWEEPS).is_dir() else path
    runs = listed_runs(out_dir, planned_tasks(out_dir))
    if out_dir != path:
        runs = [run for run in runs if run.folder.parts[-3] == path.absolute().name]
    known = {run.folder.parts[-3:] for run in runs}
    for folder in (
        found for depth in range(3) for found in path.absolute().glob("*/" * depth + "seed*")
    ):
        if folder.parts[-3:] not in known and RunFolder(folder).manifest.exists():
            # Without a plan, nothing says that two models share a recipe.
            task = "/".join(folder.parts[-3:-1])
            runs.append(
                RunStatus.read(folder, task, folder.parent.name.rpartition("-")[0], "graph")
            )
    if not runs:
        raise InputError(f"{path} holds no sweep and no run; give an OUT_DIR")
    return runs
