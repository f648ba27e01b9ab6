"""Fits and checks every run of a sweep, before any of them trains."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from relgraph.common.errors import InputError
from relgraph.config.catalog import MAX_RUNS, Entry
from relgraph.config.checks import check_batch_splits
from relgraph.config.schema import CONTROLS, Config
from relgraph.config.sweeps import TaskConfig
from relgraph.config.tree import SweepAxes, SweepConfig, data_settings, flatten, updated
from relgraph.fits import make_fitter
from relgraph.fitting.fitted import Fit
from relgraph.fitting.fitter import Fitter
from relgraph.fitting.registrations import registrations
from relgraph.fitting.specs import DataSpec
from relgraph.loaders.reading import portions, read_dataset
from relgraph.methods.distillation import teacher_digest
from relgraph.models.structures import structure_name
from relgraph.runs.contents import (
    code_digest,
    data_contents,
    model_contents,
    placed,
    unadopted_runs,
)
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec
from relgraph.runs.records import Damaged
from relgraph.runs.tasks import task_settings
from relgraph.sweeps.plan import DataSummary, Model, Plan, TaskPlan
from relgraph.sweeps.trials import final_values, plan_studies, repeated

log = logging.getLogger(__name__)


def seeds_of(task: TaskConfig, axes: SweepAxes) -> Sequence[int]:
    rgraph = task.config.rgraph
    return tuple(dict.fromkeys(axes.seeds)) or range(rgraph.seed_train_start, rgraph.seed_train_end)


def runs_of_a_model(task: TaskConfig, sweep: SweepConfig) -> int:
    seeds, tune = len(seeds_of(task, sweep.sweep)), sweep.tune
    return (seeds + tune.trials) * tune.repeats if tune.trials else seeds


def make_plan(
    tasks: list[TaskConfig],
    sweep: SweepConfig,
    catalogs: list[list[Entry] | None],
    *,
    dry_run: bool,
    skipped: Sequence[str] = (),
) -> Plan:
    """`catalogs` has the graphs of each task, or None where the config's own serves."""
    if len(out_dirs := sorted({task.config.out_dir for task in tasks})) > 1:
        raise InputError(f"the configs write to {' and '.join(out_dirs)}; set one OUT_DIR for all")
    plan, seen, axes = Plan(Path(out_dirs[0]), skipped=list(skipped)), set[object](), sweep.sweep
    summaries: dict[object, DataSummary | None] = {}
    merged: dict[object, TaskPlan] = {}
    for task, catalog in zip(tasks, catalogs, strict=True):
        models = 1 + (1 if catalog is None else len(catalog)) * (1 + len(axes.controls))
        models += len(axes.structures)
        if len(tasks) * models * runs_of_a_model(task, sweep) > MAX_RUNS:
            raise InputError(f"this sweep has over {MAX_RUNS:,} runs, which is the limit; split it")
        repeats = repeated(seeds_of(task, axes), sweep.tune)
        try:
            check_batch_splits(task.config, max(1, task.config.num_gpus))
            fitter = make_fitter(task.config)
            as_read = {"TUNED.HOLDOUT": sweep.tune.holdout} if task.space else {}
            data = _data(
                updated(task.config, as_read),
                replace(fitter.data, trial_share=as_read.get("TUNED.HOLDOUT", 0)),
                summaries,
                dry_run,
            )
            if task.space:
                # So that `auto` is not tried beside what it stands for.
                config = updated(task.config, {"DATA.AUGMENT": fitter.data.augment})
                values = final_values(task._replace(config=config), sweep, data)
                fitter.config = updated(config, values)
            planned = TaskPlan(task.label, fitter.config, repeats, data, task.series, task.space)
            _add_models(plan, planned, fitter, _variants(task, catalog, axes), seen)
        except InputError as error:
            plan.skipped.append(f"{task.label}: {error}")
            continue
        # A grid over a graph's keys gives several configs of one task.
        first = merged.setdefault((planned.key, planned.seeds), planned) if planned.models else None
        if first and first is not planned:
            first.models += planned.models
            first.replaces += planned.replaces
    plan.tasks, plan.skipped = list(merged.values()), _each_once(plan.skipped)
    if sweep.tune.trials:
        plan_studies(plan, sweep.tune)
    if not plan.tasks:
        raise InputError(f"nothing of this sweep can be fitted; {plan.skipped[0]}")
    return plan


def _each_once(skipped: list[str]) -> list[str]:
    """A model that fails alike at every budget is named once."""
    labels = defaultdict(list)
    for label, _, reason in (each.partition(": ") for each in skipped):
        labels[re.sub(r" MATCH\.TARGET=\S+", "", label), reason].append(label)
    return [
        f"{own[0] if len(own) == 1 else series}: {why}" for (series, why), own in labels.items()
    ]


def _data(
    config: Config, spec: DataSpec, known: dict[object, DataSummary | None], dry_run: bool
) -> DataSummary | None:
    if (key := (spec, data_settings(config))) not in known:
        try:
            offline = updated(config, {"DATA.DOWNLOAD": False})
            dataset = read_dataset(offline if dry_run else config, spec)
            images, contents = (
                len(portions(config, spec, dataset)[0]),
                data_contents(spec.name, dataset),
            )
            known[key] = DataSummary(dataset.digest, images, contents, dataset.validation_digest)
        except InputError as error:
            if not dry_run:
                raise
            log.warning("the real sweep needs its data: %s", error)
            known[key] = None
    return known[key]


def _variants(
    task: TaskConfig, catalog: list[Entry] | None, axes: SweepAxes
) -> Iterator[tuple[str, Entry]]:
    """The role and the entry of each model. A graph comes before its controls."""
    yield "baseline", Entry("the dense baseline", {"RGRAPH.ENABLED": False})
    own = [Entry("its graph", {})] if task.config.rgraph.enabled else []
    for entry in own if catalog is None else catalog:
        yield "graph", entry
        for control in dict.fromkeys(axes.controls):
            values = entry.values | {"RGRAPH.CONTROL": control}
            yield control, Entry(f"{entry.place}, control {control}", values, entry.graph)
    for name in axes.structures or filter(None, [task.config.model.structure]):
        yield "structure", Entry(name, {"RGRAPH.ENABLED": False, "MODEL.STRUCTURE": name})


def _add_models(
    plan: Plan,
    task: TaskPlan,
    fitter: Fitter,
    variants: Iterator[tuple[str, Entry]],
    seen: set[object],
) -> None:
    parent, teacher, code = None, teacher_digest(task.config), cache(code_digest)
    data, needs = task.data or DataSummary("", 0, {}), {}
    validation = data.validation_digest if task.config.train.validate else ""
    for role, (place, values, graph) in variants:
        is_control = role in CONTROLS
        if is_control and parent is None:
            continue
        parent = parent if is_control else None
        try:
            if role == "structure":
                values = values | {"MODEL.STRUCTURE": structure_name(place)}
            fit = fitter.fit_graph(graph, values) if graph else fitter.fit(values)
            if (kind := (fit.given.rgraph.message_type, fit.given.model.structure)) not in needs:
                needs[kind] = registrations(fit.given)
            fit = replace(fit, registrations=needs[kind]) if needs[kind] else fit
            taken, source = _weights_digests(fit)
            contents = data.contents | model_contents(fit, code)
            digests = data.digest, taken, teacher
            spec = RunSpec(fit, task.seeds[0], *digests, contents, validation_digest=validation)
            if not task.settings:
                name = spec.path.parts[-3]
                task.settings = task_settings(spec.settings, flatten(fit.config), name, source)
                _adopt(spec)
            if (fingerprint := (task.key, task.seeds, spec.digest)) in seen:
                plan.duplicates += 1
                continue
            seen.add(fingerprint)
            path, elsewhere = (spec.path.parent, {}) if task.space else _folders(plan, task, spec)
        except InputError as error:
            plan.skipped.append(f"{task.label}: {place}: {error}")
            continue
        parent = parent or path
        task.models.append(Model(spec, path, role, parent, elsewhere))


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
