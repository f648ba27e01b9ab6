"""`Sweep`: the variants, tasks, trials and seeds that are wanted, and the folder of each run."""

import enum
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.config.schema import Config, epochs_of
from relgraph.config.space import Point, Space
from relgraph.config.variants import Variant
from relgraph.fitting.fitted import Fit
from relgraph.runs.finding import SWEEPS, ModelFolder, TaskFolder, planned_records
from relgraph.runs.folder import RunFolder, write_json
from relgraph.runs.identity import RunSpec, Settings, Tuning, digest_of, task_digest
from relgraph.runs.record import RunRecord


class DataSummary(NamedTuple):
    """What planning keeps of a data set once it has read and checked it."""

    contents: Settings
    training_examples: int


class Model(NamedTuple):
    """A fitted variant, and the folder of its seeds."""

    spec: RunSpec
    """The run of its first seed. Under tuning, it still has the config's own recipe."""
    folder: ModelFolder
    parent: Path
    """For a control, the folder of the graph that it controls; otherwise its own."""

    @property
    def fit(self) -> Fit:
        return self.spec.fit

    @property
    def variant(self) -> Variant:
        return self.fit.variant

    @property
    def wiring(self) -> tuple[str, ...]:
        """What tells the model from the others of its task, and is the same at every budget."""
        graphs = (graph.digest for graph in self.fit.graphs)
        return self.variant.role, self.fit.given.model.structure, *graphs


@dataclass
class TaskPlan:
    """The models that share data, family, recipe and budget."""

    label: str
    config: Config
    repeats: list[tuple[int, ...]]
    """The seeds of each repeat of the tuning. Without tuning there is one repeat."""
    data: DataSummary | None
    """The data, as the trials read it under tuning. A dry run may have to do without it."""
    series: str
    """The label without the budget."""
    space: Space
    settings: Settings = field(default_factory=dict)
    models: list[Model] = field(default_factory=list)

    @cached_property
    def key(self) -> str:
        return task_digest(self.settings)

    @cached_property
    def seeds(self) -> tuple[int, ...]:
        return tuple(seed for seeds in self.repeats for seed in seeds)

    def folders(self, model: Model) -> list[RunFolder]:
        return [model.folder.run(seed) for seed in self.seeds]


class Trial(NamedTuple):
    """One recipe that tuning tries."""

    values: Point
    spec: RunSpec
    folder: RunFolder

    @property
    def number(self) -> int:
        return self.spec.tuning.trial


class Study(NamedTuple):
    """The trials of one model in one repeat."""

    task: TaskPlan
    model: Model
    repeat: int
    trials: list[Trial]
    recipients: list[tuple[TaskPlan, Model]]
    """The models whose final runs take the best recipe: its own, and others by `TUNE.SCOPE`."""


@dataclass
class Sweep:
    """All that a sweep will train. Its only other state is in the run folders."""

    out_dir: Path
    tasks: list[TaskPlan] = field(default_factory=list)
    studies: list[Study] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    duplicates: int = 0
    _task_folders: dict[Path, TaskFolder] = field(default_factory=dict)

    def task_folder(self, run: RunSpec) -> TaskFolder:
        path = TaskFolder.path_of(run)
        if path not in self._task_folders:
            self._task_folders[path] = TaskFolder(path)
        return self._task_folders[path]

    def label(self, task: TaskPlan, model: Model) -> str:
        """Return what tells a model from the others of the sweep."""
        return f"{task.label} {model.variant.name}" if len(self.tasks) > 1 else model.variant.name

    @property
    def trial_folders(self) -> set[RunFolder]:
        return {trial.folder for study in self.studies for trial in study.trials}

    @cached_property
    def run_count(self) -> int:
        seeds: dict[Path, set[int]] = defaultdict(set)
        for task in self.tasks:
            for model in task.models:
                seeds[model.folder.path].update(task.seeds)
        return sum(map(len, seeds.values())) + len(self.trial_folders)

    def save(self) -> None:
        """Store the plan, by which `status` and the report know the runs that have not started.

        Each different plan gets a file of its own, so that sweeps can share a folder.
        """
        tasks = self._listing
        path = self.out_dir / SWEEPS / f"plan-{digest_of(tasks)}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"tasks": tasks, "skipped": self.skipped})

    def records(self) -> list[RunRecord]:
        """Read the records of this sweep's runs, whatever else its folder holds."""
        return planned_records(self.out_dir.resolve(), self._listing)

    @cached_property
    def _listing(self) -> list[dict[str, Any]]:
        return [
            {
                "label": task.label,
                "name": task.models[0].spec.task,
                "settings": task.settings,
                "models": list(self._listed_models(task)),
            }
            for task in self.tasks
        ]

    def _listed_models(self, task: TaskPlan) -> Iterator[dict[str, Any]]:
        def entry(spec: RunSpec, folder: Path, seeds: list[int]) -> dict[str, Any]:
            return {
                "folder": folder.relative_to(self.out_dir).as_posix(),
                "variant": spec.fit.variant.record(),
                "trial": spec.tuning.trial,
                "seeds": seeds,
            }

        for model in task.models:
            seeds_by_folder = defaultdict(list)
            for seed in task.seeds:
                seeds_by_folder[model.folder.elsewhere.get(seed, model.folder.path)].append(seed)
            yield from (entry(model.spec, *each) for each in seeds_by_folder.items())
        for trial in (t for study in self.studies if study.task is task for t in study.trials):
            yield entry(trial.spec, trial.folder.path.parent, [trial.spec.seed])


class Outcome(enum.Enum):
    """How a worker's attempt at a run ended."""

    ENDED = "its folder says how"
    BUSY = "another process holds its folder"
    CROWDED = "it ran out of memory beside other runs"


class SweepRun(NamedTuple):
    """All that a worker needs in order to train one run."""

    fit: Fit
    seed: int
    folder: RunFolder
    until_epoch: int | None
    """The epoch at which successive halving pauses it."""
    seconds: float
    """An estimate of its training time."""
    label: str = ""
    """What tells its model from the others of the sweep."""
    digest: str = ""
    """The digest of its settings when it was planned."""
    tuning: Tuning = Tuning()
    alone: bool = False
    """Whether it must have its worker to itself."""

    def is_done(self) -> bool:
        if self.folder.result.exists():
            return True
        return self.until_epoch is not None and last_epoch(self.folder) >= self.until_epoch

    def share_done(self) -> float:
        epochs = self.until_epoch or epochs_of(self.fit.given.optim)
        return min(1, self.folder.read_progress().epochs / epochs)


def last_epoch(folder: RunFolder) -> int:
    """Return the last evaluated epoch. A damaged file gives 0, as resuming writes it anew."""
    with suppress(InputError):
        return max((record["epoch"] for record in folder.read_evaluations()), default=0)
    return 0


def mark_failed(folder: RunFolder, error: str, details: str = "") -> None:
    """Record why a run failed. The first error stays, as other ranks' errors follow from it."""
    folder.path.mkdir(parents=True, exist_ok=True)
    if not folder.failure.exists():
        write_json(folder.failure, {"error": error, "details": details})
