"""What a sweep will train."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.problems import Scoring
from relgraph.config.schema import Config
from relgraph.config.space import Point, Space
from relgraph.fitting.fitted import Fit, graph_name
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec, digest_of
from relgraph.runs.plans import planned_runs, planned_tasks


class DataSummary(NamedTuple):
    """What is worth keeping of a data set that was read only to be checked."""

    digest: str
    training_images: int
    contents: dict[str, str]
    validation_digest: str = ""


class Model(NamedTuple):
    """A fitted model, and the folder that holds its seeds."""

    spec: RunSpec
    """Of its first seed. Under tuning, with the config's own recipe."""
    path: Path
    role: str
    """`baseline`, `graph`, `structure`, or the kind of control."""
    parent: Path
    """For a control, the path of the graph that it controls; otherwise its own."""
    elsewhere: Mapping[int, Path] = MappingProxyType({})
    """The seeds that lie in another folder."""

    @property
    def fit(self) -> Fit:
        return self.spec.fit

    @property
    def name(self) -> str:
        return graph_name(self.fit)

    @property
    def scoring(self) -> Scoring:
        return self.fit.data.problem.scoring

    @property
    def wiring(self) -> tuple[str, ...]:
        """The same at every budget."""
        return (
            self.role,
            self.fit.given.model.structure,
            *(graph.digest for graph in self.fit.graphs),
        )

    def folder(self, seed: int) -> RunFolder:
        return RunFolder(self.elsewhere.get(seed) or self.path / f"seed{seed}")


@dataclass
class TaskPlan:
    label: str
    config: Config
    repeats: list[tuple[int, ...]]
    """The seeds of each repeat. Without tuning there is one."""
    data: DataSummary | None
    """None in a dry run without the data."""
    series: str
    """The label without the budget."""
    space: Space
    settings: dict[str, Any] = field(default_factory=dict)
    """What its runs share: the data, the model before fitting, the recipe and the budget."""
    models: list[Model] = field(default_factory=list)
    replaces: list[str] = field(default_factory=list)
    """The runs that it takes over from a plan of version 1."""

    @cached_property
    def key(self) -> str:
        return digest_of(self.settings)

    @cached_property
    def seeds(self) -> tuple[int, ...]:
        return tuple(seed for seeds in self.repeats for seed in seeds)


class Trial(NamedTuple):
    number: int
    values: Point
    spec: RunSpec

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.spec.path)


class Study(NamedTuple):
    """The trials of one model in one repeat."""

    task: TaskPlan
    model: Model
    repeat: int
    trials: list[Trial]
    heirs: list[tuple[TaskPlan, Model]]
    """Those whose final runs take the best recipe: the model, and others under `TUNE.SCOPE`."""


@dataclass
class Plan:
    out_dir: Path
    tasks: list[TaskPlan] = field(default_factory=list)
    studies: list[Study] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    duplicates: int = 0

    def name(self, path: Path) -> str:
        return path.relative_to(self.out_dir).as_posix()

    def label(self, task: TaskPlan, model: Model) -> str:
        """By what tells it from the other models."""
        return f"{task.label} {model.name}" if len(self.tasks) > 1 else model.name

    @cached_property
    def former_runs(self) -> set[str]:
        """Those that plans of version 1 list here."""
        with suppress(InputError):
            tasks = (task for task in planned_tasks(self.out_dir) if "replaces" not in task)
            return {run.path for task in tasks for run in planned_runs(task)}
        return set()

    @property
    def trial_folders(self) -> set[RunFolder]:
        return {trial.folder for study in self.studies for trial in study.trials}

    @cached_property
    def run_count(self) -> int:
        seeds: dict[Path, set[int]] = defaultdict(set)
        for task in self.tasks:
            for model in task.models:
                seeds[model.path].update(task.seeds)
        return sum(map(len, seeds.values())) + len(self.trial_folders)


def listing(plan: Plan) -> list[dict[str, Any]]:
    """What `relgraph status` needs in order to know the runs that have no folder yet."""
    return [
        {
            "label": task.label,
            "key": task.key,
            "settings": task.settings,
            "seeds": task.seeds,
            "models": [[plan.name(m.path), m.name, m.role] for m in task.models],
            "elsewhere": {
                plan.name(model.path / path.name): plan.name(path)
                for model in task.models
                for path in model.elsewhere.values()
            },
            "replaces": task.replaces,
            "trials": [
                [plan.name(trial.folder.path), study.model.name]
                for study in plan.studies
                if study.task is task
                for trial in study.trials
            ],
        }
        for task in plan.tasks
    ]
