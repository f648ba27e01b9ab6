"""Fits and checks every run of a sweep, before any of them trains."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.common.errors import InputError, located
from relgraph.config.catalog import Entry
from relgraph.config.checks import check_batch_splits
from relgraph.config.schema import Config
from relgraph.config.sweep_schema import SweepAxes
from relgraph.config.sweeps import TaskConfig
from relgraph.config.tree import data_settings, flatten, updated
from relgraph.fitting.fitted import Fit, graph_name
from relgraph.fitting.fitter import Fitter
from relgraph.loaders.reading import portions, read_dataset
from relgraph.methods.distillation.digest import teacher_digest
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec, digest_of
from relgraph.runs.tasks import task_settings

log = logging.getLogger(__name__)

MAX_RUNS = 2_000_000


class DataSummary(NamedTuple):
    """What is worth keeping of a data set that was read only to be checked."""

    digest: str
    training_images: int


class Model(NamedTuple):
    """A fitted model, and the folder that holds its seeds."""

    fit: Fit
    path: Path
    role: str
    """`baseline`, `graph`, or the kind of control."""
    parent: Path
    """For a control, the path of the graph that it controls; otherwise its own."""

    def folder(self, seed: int) -> RunFolder:
        return RunFolder(self.path / f"seed{seed}")


@dataclass
class TaskPlan:
    label: str
    config: Config
    seeds: tuple[int, ...]
    data: DataSummary | None
    """None in a dry run without the data."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What its runs share: the data, the model before fitting, the recipe and the budget."""
    models: list[Model] = field(default_factory=list)

    @cached_property
    def key(self) -> str:
        return digest_of(self.settings)


@dataclass
class Plan:
    out_dir: Path
    tasks: list[TaskPlan] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    duplicates: int = 0

    @property
    def run_count(self) -> int:
        seeds: dict[Path, set[int]] = defaultdict(set)
        for task in self.tasks:
            for model in task.models:
                seeds[model.path].update(task.seeds)
        return sum(map(len, seeds.values()))


def make_plan(
    tasks: list[TaskConfig], axes: SweepAxes, catalogs: list[list[Entry] | None], *, dry_run: bool
) -> Plan:
    """`catalogs` has the graphs of each task, or None where the config's own serves."""
    if len(out_dirs := sorted({task.config.out_dir for task in tasks})) > 1:
        raise InputError(f"the configs write to {' and '.join(out_dirs)}; set one OUT_DIR for all")
    plan, seen = Plan(Path(out_dirs[0])), set[object]()
    summaries: dict[object, DataSummary | None] = {}
    merged: dict[object, TaskPlan] = {}
    for task, catalog in zip(tasks, catalogs, strict=True):
        rgraph = task.config.rgraph
        seeds = tuple(
            dict.fromkeys(axes.seeds or range(rgraph.seed_train_start, rgraph.seed_train_end))
        )
        models = 1 + (1 if catalog is None else len(catalog)) * (1 + len(axes.controls))
        if len(tasks) * models * len(seeds) > MAX_RUNS:
            raise InputError(f"this sweep has over {MAX_RUNS:,} runs, which is the limit; split it")
        with located(task.label):
            check_batch_splits(task.config, max(1, task.config.num_gpus))
            fitter = Fitter(task.config)
            planned = TaskPlan(task.label, task.config, seeds, _data(fitter, summaries, dry_run))
            _add_models(plan, planned, fitter, _variants(task, catalog, axes), seen)
        # A grid over a graph's keys gives several configs of one task.
        if planned.models and merged.setdefault((planned.key, seeds), planned) is not planned:
            merged[planned.key, seeds].models += planned.models
    plan.tasks = list(merged.values())
    return plan


def _data(
    fitter: Fitter, known: dict[object, DataSummary | None], dry_run: bool
) -> DataSummary | None:
    config, key = fitter.config, (fitter.data, data_settings(fitter.config))
    if key not in known:
        try:
            offline = updated(config, {"DATA.DOWNLOAD": False})
            dataset = read_dataset(offline if dry_run else config, fitter.data)
            images = len(portions(config, dataset.train)[0])
            known[key] = DataSummary(dataset.digest, images)
        except InputError as error:
            if not dry_run:
                raise
            log.warning("the real sweep needs its data: %s", error)
            known[key] = None
    return known[key]


def _variants(
    task: TaskConfig, catalog: list[Entry] | None, axes: SweepAxes
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The place, role and config values of each model. A graph comes before its controls."""
    yield "the dense baseline", "baseline", {"RGRAPH.ENABLED": False}
    own = [Entry("its graph", {})] if task.config.rgraph.enabled else []
    for place, values in own if catalog is None else catalog:
        yield place, "graph", values
        for control in dict.fromkeys(axes.controls):
            yield f"{place}, control {control}", control, values | {"RGRAPH.CONTROL": control}


def _add_models(
    plan: Plan,
    task: TaskPlan,
    fitter: Fitter,
    variants: Iterator[tuple[str, str, dict[str, Any]]],
    seen: set[object],
) -> None:
    parent, teacher = None, teacher_digest(task.config)
    for place, role, values in variants:
        is_control = role not in ("baseline", "graph")
        if is_control and parent is None:
            continue
        parent = parent if is_control else None
        try:
            fit = fitter.fit(values)
            spec = RunSpec(
                fit,
                task.seeds[0],
                task.data.digest if task.data else "",
                _weights_digest(fit),
                teacher,
            )
        except InputError as error:
            plan.skipped.append(f"{task.label}: {place}: {error}")
            continue
        task.settings = task.settings or task_settings(
            spec.settings, flatten(fit.config), spec.path.parts[-3]
        )
        if (fingerprint := (task.key, task.seeds, spec.digest)) in seen:
            plan.duplicates += 1
            continue
        seen.add(fingerprint)
        path = spec.path.parent
        parent = parent or path
        model = Model(fit, path, role, parent)
        for seed in task.seeds if path.exists() else ():
            model.folder(seed).check_belongs_to(spec.settings, seed)
        task.models.append(model)


def _weights_digest(fit: Fit) -> str:
    if not fit.given.train.weights:
        return ""
    from relgraph.training.job import initial_weights_of

    weights = initial_weights_of(fit)
    return weights.digest if weights else ""


def listing(plan: Plan) -> list[dict[str, Any]]:
    """What `relgraph status` needs in order to know the runs that have no folder yet."""
    return [
        {
            "label": task.label,
            "key": task.key,
            "settings": task.settings,
            "seeds": task.seeds,
            "models": [
                [model.path.relative_to(plan.out_dir).as_posix(), graph_name(model.fit), model.role]
                for model in task.models
            ],
        }
        for task in plan.tasks
    ]
