"""Fits and checks every run of a sweep, before any of them trains."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.config.catalog import MAX_RUNS, Entry
from relgraph.config.checks import check_batch_splits
from relgraph.config.schema import Config
from relgraph.config.sweep_schema import SweepAxes
from relgraph.config.sweeps import TaskConfig
from relgraph.config.tree import data_settings, flatten, updated
from relgraph.fitting.fitted import Fit, graph_name
from relgraph.fitting.fitter import Fitter
from relgraph.loaders.reading import portions, read_dataset
from relgraph.methods.distillation.digest import teacher_digest
from relgraph.runs.contents import (
    code_digest,
    data_contents,
    model_contents,
    placed,
    unadopted_runs,
)
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec, digest_of
from relgraph.runs.records import Damaged
from relgraph.runs.tasks import planned_runs, planned_tasks, task_settings

log = logging.getLogger(__name__)


class DataSummary(NamedTuple):
    """What is worth keeping of a data set that was read only to be checked."""

    digest: str
    training_images: int
    contents: dict[str, str]


class Model(NamedTuple):
    """A fitted model, and the folder that holds its seeds."""

    fit: Fit
    path: Path
    role: str
    """`baseline`, `graph`, or the kind of control."""
    parent: Path
    """For a control, the path of the graph that it controls; otherwise its own."""
    elsewhere: Mapping[int, Path] = MappingProxyType({})
    """The seeds that lie in another folder."""

    def folder(self, seed: int) -> RunFolder:
        return RunFolder(self.elsewhere.get(seed) or self.path / f"seed{seed}")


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
    replaces: list[str] = field(default_factory=list)
    """The runs that it takes over from a plan of version 1."""

    @cached_property
    def key(self) -> str:
        return digest_of(self.settings)


@dataclass
class Plan:
    out_dir: Path
    tasks: list[TaskPlan] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    duplicates: int = 0

    def name(self, path: Path) -> str:
        return path.relative_to(self.out_dir).as_posix()

    @cached_property
    def former_runs(self) -> set[str]:
        """Those that plans of version 1 list here."""
        with suppress(InputError):
            tasks = (task for task in planned_tasks(self.out_dir) if "replaces" not in task)
            return {run.path for task in tasks for run in planned_runs(task)}
        return set()

    @property
    def run_count(self) -> int:
        seeds: dict[Path, set[int]] = defaultdict(set)
        for task in self.tasks:
            for model in task.models:
                seeds[model.path].update(task.seeds)
        return sum(map(len, seeds.values()))


def seeds_of(task: TaskConfig, axes: SweepAxes) -> Sequence[int]:
    rgraph = task.config.rgraph
    return tuple(dict.fromkeys(axes.seeds)) or range(rgraph.seed_train_start, rgraph.seed_train_end)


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
        seeds = seeds_of(task, axes)
        models = 1 + (1 if catalog is None else len(catalog)) * (1 + len(axes.controls))
        if len(tasks) * models * len(seeds) > MAX_RUNS:
            raise InputError(f"this sweep has over {MAX_RUNS:,} runs, which is the limit; split it")
        seeds = tuple(seeds)
        try:
            check_batch_splits(task.config, max(1, task.config.num_gpus))
            fitter = Fitter(task.config)
            planned = TaskPlan(task.label, task.config, seeds, _data(fitter, summaries, dry_run))
            _add_models(plan, planned, fitter, _variants(task, catalog, axes), seen)
        except InputError as error:
            plan.skipped.append(f"{task.label}: {error}")
            continue
        # A grid over a graph's keys gives several configs of one task.
        if planned.models and merged.setdefault((planned.key, seeds), planned) is not planned:
            merged[planned.key, seeds].models += planned.models
            merged[planned.key, seeds].replaces += planned.replaces
    if not merged:
        raise InputError(f"nothing of this sweep can be fitted; {plan.skipped[0]}")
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
            known[key] = DataSummary(
                dataset.digest, images, data_contents(fitter.data.name, dataset)
            )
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
    parent, teacher, code = None, teacher_digest(task.config), cache(code_digest)
    data = task.data or DataSummary("", 0, {})
    for place, role, values in variants:
        is_control = role not in ("baseline", "graph")
        if is_control and parent is None:
            continue
        parent = parent if is_control else None
        try:
            fit = fitter.fit(values)
            taken, source = _weights_digests(fit)
            contents = data.contents | model_contents(fit, code)
            spec = RunSpec(fit, task.seeds[0], data.digest, taken, teacher, contents)
            if not task.settings:
                name = spec.path.parts[-3]
                task.settings = task_settings(spec.settings, flatten(fit.config), name, source)
                _adopt(spec)
            if (fingerprint := (task.key, task.seeds, spec.digest)) in seen:
                plan.duplicates += 1
                continue
            seen.add(fingerprint)
            path, elsewhere = _folders(plan, task, spec)
        except InputError as error:
            plan.skipped.append(f"{task.label}: {place}: {error}")
            continue
        parent = parent or path
        task.models.append(Model(fit, path, role, parent, elsewhere))


def _adopt(spec: RunSpec) -> None:
    fit = spec.fit
    if spec.contents.keys() - {"classes"} and any(unadopted_runs(fit, spec.data_digest)):
        from relgraph.training.adoption import adopt_runs

        adopt_runs(fit, read_dataset(fit.given, fit.data))


def _folders(plan: Plan, task: TaskPlan, spec: RunSpec) -> tuple[Path, dict[int, Path]]:
    """The model's folder, and the seeds that lie in another."""
    former = replace(spec, is_in_former_folder=True) if spec.contents else spec
    if not (former.path.parent.exists() or spec.path.parent.exists() or plan.former_runs):
        return spec.path.parent, {}
    runs = placed(spec, task.seeds)
    for run in runs:
        try:
            RunFolder(run.path).check_belongs_to(run.settings, run.seed)
        except Damaged as error:  # The other seeds go on.
            plan.skipped.append(f"{task.label}: {error}; move its folder away to train it again")
        before = former.path.with_name(run.path.name)
        if plan.name(before) in plan.former_runs and (before == run.path or not before.exists()):
            task.replaces.append(plan.name(before))
    path = runs[-1].path.parent
    return path, {run.seed: run.path for run in runs if run.path.parent != path}


def _weights_digests(fit: Fit) -> tuple[str, str]:
    """Of the initial weights that the model takes, and of all in their file."""
    if not fit.given.train.weights:
        return "", ""
    from relgraph.training.job import initial_weights_of

    weights = initial_weights_of(fit)
    return (weights.digest, weights.source_digest) if weights else ("", "")


def listing(plan: Plan) -> list[dict[str, Any]]:
    """What `relgraph status` needs in order to know the runs that have no folder yet."""
    return [
        {
            "label": task.label,
            "key": task.key,
            "settings": task.settings,
            "seeds": task.seeds,
            "models": [[plan.name(m.path), graph_name(m.fit), m.role] for m in task.models],
            "elsewhere": {
                plan.name(model.path / path.name): plan.name(path)
                for model in task.models
                for path in model.elsewhere.values()
            },
            "replaces": task.replaces,
        }
        for task in plan.tasks
    ]
