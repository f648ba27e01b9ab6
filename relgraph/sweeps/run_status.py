"""How far the runs in a folder are. The run folders are the only source of truth."""

from pathlib import Path
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.problems import Scoring, scoring_in
from relgraph.runs.folder import RUN_DEPTH, RunFolder
from relgraph.runs.plans import SWEEPS, planned_runs, planned_tasks
from relgraph.runs.states import State, read_tuning, state_of
from relgraph.runs.tasks import told_apart
from relgraph.runs.walking import MANIFEST, walk

MAX_DEPTH = RUN_DEPTH + 2
"""So that a folder up to two above an `OUT_DIR` can be given."""


class RunStatus(NamedTuple):
    folder: Path
    task: str
    """Differs wherever the data, model, recipe or budget does."""
    graph: str
    role: str
    state: State
    score: float | None
    validation: dict[str, float]
    """Its scores there; a tuned run's are those of its best trial."""
    tuned: dict[str, Any]
    error: str
    scoring: Scoring
    gap: float
    """From its budget."""

    @classmethod
    def read(cls, folder: Path, task: str, graph: str, role: str) -> "RunStatus":
        state, record = state_of(RunFolder(folder))
        scores, tuned = record, record.get("tuned", {})
        if tuned:
            scores = read_tuning(RunFolder(folder), record["repeat"]).get("scores") or record
        scoring = scoring_in(record)
        validation = {name: scores[name] for name in scoring.decisive if name in scores}
        # Finding the rates that diverge is a part of tuning.
        error = "" if "trial" in record else record.get("error", "")
        score = record.get(scoring.lead.name)
        gap = record.get("gap", 0)
        return cls(folder, task, graph, role, state, score, validation, tuned, error, scoring, gap)


def listed_runs(out_dir: Path, tasks: list[dict[str, Any]]) -> list[RunStatus]:
    """Those of plans' listings. Where sweeps overlap, the last one's names count."""
    listed = [(task, own) for task in tasks if (own := planned_runs(task))]
    labels = told_apart({task["key"]: (task["label"], task["settings"]) for task, _ in listed})
    runs = {
        (run.path, labels[task["key"]]): (run.graph, run.role)
        for task, own in listed
        for run in own
    }
    for task, _ in listed:
        label = labels[task["key"]]
        runs |= {(path, label): (graph, "trial") for path, graph in task.get("trials", ())}
    return [RunStatus.read(out_dir / path, task, *model) for (path, task), model in runs.items()]


def folder_status(path: Path) -> list[RunStatus]:
    """All that sweeps planned in or below a folder, and the other runs there."""
    found = dict(walk(path, MAX_DEPTH))
    runs = _of_one_task(path)
    for out_dir in (folder.parent for folder in found if folder.name == SWEEPS):
        place = f"{out_dir.relative_to(path).as_posix()}: " if out_dir != path else ""
        listed = listed_runs(out_dir, planned_tasks(out_dir))
        runs += [run._replace(task=place + run.task) for run in listed] if place else listed
    known = {run.folder for run in runs}
    for folder, files in found.items():
        if folder not in known and MANIFEST in files:
            # Without a plan, nothing says that two models share a recipe.
            task, model = folder.absolute().parts[-3:-1]
            runs.append(
                RunStatus.read(folder, f"{task}/{model}", model.rpartition("-")[0], "graph")
            )
    if not runs:
        raise InputError(f"{path} holds no sweep and no run; give an OUT_DIR")
    return runs


def _of_one_task(path: Path) -> list[RunStatus]:
    """What was planned for this folder, if it is a task's in an `OUT_DIR`."""
    out_dir, name = path.absolute().parent, path.absolute().name
    return [
        run._replace(folder=path.joinpath(*run.folder.parts[-2:]))
        for run in listed_runs(out_dir, planned_tasks(out_dir))
        if run.folder.parts[-3] == name
    ]
