"""Fits and checks every run of a sweep, before any of them trains."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from relgraph.common.errors import InputError
from relgraph.config.checks import check_batch_splits
from relgraph.config.schema import CONTROLS, Config, SweepAxes, SweepConfig, data_settings, updated
from relgraph.config.sweeps import TaskConfig
from relgraph.config.variants import MAX_RUNS, UNWIRED, Variant
from relgraph.fits import make_fitter
from relgraph.fitting.fitted import Fit
from relgraph.fitting.fitter import Fitter
from relgraph.fitting.registrations import Registrations, holding_code, registrations
from relgraph.fitting.specs import DataSpec
from relgraph.loaders.reading import portions, read_dataset
from relgraph.models.structures import structure_name
from relgraph.runs.finding import ModelFolder, check_belongs_to
from relgraph.runs.folder import Damaged
from relgraph.runs.identity import (
    RunSpec,
    Settings,
    Tuning,
    data_contents,
    model_fingerprint,
    specify_run,
    task_settings,
)
from relgraph.sweeps.plan import DataSummary, Model, Sweep, TaskPlan
from relgraph.sweeps.tuning import plan_studies, procedure_of, repeated

log = logging.getLogger(__name__)


def seeds_of(task: TaskConfig, axes: SweepAxes) -> Sequence[int]:
    rgraph = task.config.rgraph
    return tuple(dict.fromkeys(axes.seeds)) or range(rgraph.seed_train_start, rgraph.seed_train_end)


def runs_of_a_model(task: TaskConfig, config: SweepConfig) -> int:
    seeds, tune = len(seeds_of(task, config.sweep)), config.tune
    return (seeds + tune.trials) * tune.repeats if tune.trials else seeds


def plan_sweep(
    tasks: list[TaskConfig],
    config: SweepConfig,
    catalogs: list[list[Variant] | None],
    *,
    dry_run: bool,
    skipped: Sequence[str] = (),
) -> Sweep:
    """Plan the tasks. `catalogs` has the graphs of each, or None where its config's own serves."""
    if len(out_dirs := sorted({task.config.out_dir for task in tasks})) > 1:
        raise InputError(f"the configs write to {' and '.join(out_dirs)}; set one OUT_DIR for all")
    sweep, axes = Sweep(Path(out_dirs[0]), skipped=list(skipped)), config.sweep
    planner, merged = _Planner(sweep, config, dry_run), dict[object, TaskPlan]()
    for task, catalog in zip(tasks, catalogs, strict=True):
        graphs = 1 if catalog is None else len(catalog)
        models = 1 + graphs * (1 + len(axes.controls)) + len(axes.structures)
        if len(tasks) * models * runs_of_a_model(task, config) > MAX_RUNS:
            raise InputError(f"this sweep has over {MAX_RUNS:,} runs, which is the limit; split it")
        repeats = repeated(seeds_of(task, axes), config.tune)
        try:
            with holding_code(task.config):
                planned = planner.task(task, repeats, _variants(task.config, catalog, axes))
        except InputError as error:
            sweep.skipped.append(f"{task.label}: {error}")
            continue
        if planned.models:
            # A grid over a graph's keys gives several configs of one task.
            first = merged.setdefault((planned.key, planned.seeds), planned)
            if first is not planned:
                first.models += planned.models
    sweep.tasks, sweep.skipped = list(merged.values()), _each_once(sweep.skipped)
    if config.tune.trials:
        plan_studies(sweep, config.tune)
    if not sweep.tasks:
        raise InputError(f"nothing of this sweep can be fitted; {sweep.skipped[0]}")
    return sweep


def _variants(config: Config, catalog: list[Variant] | None, axes: SweepAxes) -> Iterator[Variant]:
    """Yield the dense baseline, each graph followed by its controls, and the structures."""
    yield Variant(overrides=UNWIRED, origin="the dense baseline")
    if catalog is None:
        catalog = [Variant(origin="its graph")] if config.rgraph.enabled else []
    for graph in catalog:
        yield graph
        for control in dict.fromkeys(axes.controls):
            overrides = {**graph.overrides, "RGRAPH.CONTROL": control}
            origin = f"{graph.origin}, control {control}"
            yield replace(graph, role=control, overrides=overrides, origin=origin)
    for name in axes.structures or filter(None, [config.model.structure]):
        yield Variant(overrides=UNWIRED | {"MODEL.STRUCTURE": name}, origin=name)


def _each_once(skipped: list[str]) -> list[str]:
    """Name a model once if it fails for the same reason at every budget."""
    labels = defaultdict(list)
    for label, _, reason in (each.partition(": ") for each in skipped):
        labels[re.sub(r" MATCH\.TARGET=\S+", "", label), reason].append(label)
    return [
        f"{own[0] if len(own) == 1 else series}: {why}" for (series, why), own in labels.items()
    ]


class _Planner:
    """Plans one task after another, reading each data set and tracing each model only once."""

    def __init__(self, sweep: Sweep, config: SweepConfig, dry_run: bool) -> None:
        self.sweep, self.config, self.dry_run = sweep, config, dry_run
        self._fingerprint = cache(model_fingerprint)
        self._summaries: dict[object, DataSummary | None] = {}
        self._registrations: dict[object, Registrations | None] = {}
        self._seen: set[object] = set()

    def task(
        self, task: TaskConfig, repeats: list[tuple[int, ...]], variants: Iterator[Variant]
    ) -> TaskPlan:
        check_batch_splits(task.config, max(1, task.config.num_gpus))
        fitter, tuning = make_fitter(task.config), Tuning()
        share = self.config.tune.holdout if task.space else 0.0
        data = final_data = self._data(task.config, replace(fitter.data, trial_share=share))
        if task.space:
            # Otherwise `auto` might be tried beside the augmentation that it stands for.
            fitter.config = updated(task.config, {"DATA.AUGMENT": fitter.data.augment})
            validation = data.contents.get("validation", "") if data else ""
            tuning = Tuning(
                procedure=procedure_of(fitter.config, task.space, self.config, validation)
            )
            if validation:
                fitter.config = updated(fitter.config, {"TEST.SPLIT": "test"})
                final_data = self._data(fitter.config, fitter.data)
        planned = TaskPlan(task.label, fitter.config, repeats, data, task.series, task.space)
        contents = final_data.contents if final_data else {"data": ""}
        self._registrations.clear()
        parent = None
        for variant in variants:
            if variant.role not in CONTROLS:
                parent = None
            elif parent is None:  # Its graph was skipped.
                continue
            if model := self._model(planned, fitter, variant, contents, tuning):
                parent = parent or model.folder.path
                planned.models.append(model._replace(parent=parent))
        return planned

    def _data(self, config: Config, spec: DataSpec) -> DataSummary | None:
        key = spec, data_settings(config)
        if key not in self._summaries:
            offline = updated(config, {"DATA.DOWNLOAD": False})
            try:
                dataset = read_dataset(offline if self.dry_run else config, spec)
                used, _ = portions(config, spec, dataset)
                self._summaries[key] = DataSummary(data_contents(spec.name, dataset), len(used))
            except InputError as error:
                if not self.dry_run:
                    raise
                log.warning("the real sweep needs its data: %s", error)
                self._summaries[key] = None
        return self._summaries[key]

    def _model(
        self, task: TaskPlan, fitter: Fitter, variant: Variant, data: Settings, tuning: Tuning
    ) -> Model | None:
        """Fit a variant. Return None if it cannot be fitted, or another variant is the same."""
        try:
            fit, ranks = self._fit(fitter, variant), max(1, task.config.num_gpus)
            spec = specify_run(fit, data, ranks, tuning, self._fingerprint)
            task.settings = task.settings or task_settings(spec.settings, spec.start)
            if (key := (task.key, task.seeds, spec.digest)) in self._seen:
                self.sweep.duplicates += 1
                return None
            self._seen.add(key)
            folder = self._folder(task, spec)
        except InputError as error:
            self.sweep.skipped.append(f"{task.label}: {variant.origin}: {error}")
            return None
        return Model(spec, folder, folder.path)

    def _fit(self, fitter: Fitter, variant: Variant) -> Fit:
        """Fit a variant, and attach what a worker must register in order to train it."""
        if typed := variant.overrides.get("MODEL.STRUCTURE"):
            checked = {**variant.overrides, "MODEL.STRUCTURE": structure_name(typed)}
            variant = replace(variant, overrides=checked)
        with holding_code(updated(fitter.config, variant.overrides)):
            fit = fitter.fit(variant)
        kind = fit.given.rgraph.message_type, fit.given.model.structure
        if kind not in self._registrations:
            self._registrations[kind] = registrations(fit.given)
        return replace(fit, registrations=self._registrations[kind])

    def _folder(self, task: TaskPlan, spec: RunSpec) -> ModelFolder:
        """Find the model's folder, and check the runs that are there already."""
        task_folder = self.sweep.task_folder(spec)
        if task_folder.incomplete_runs(spec):
            from relgraph.trainer import adopt

            adopt(task_folder, spec)
        folder = task_folder.model(spec)
        # A tuned model's runs are checked once its trials have chosen their recipe.
        for seed in task.seeds if folder.path.exists() and not task.space else ():
            try:
                check_belongs_to(folder.run(seed), replace(spec, seed=seed))
            except Damaged as error:  # The other seeds go on.
                remedy = "move its folder away to train it again"
                self.sweep.skipped.append(f"{task.label}: {error}; {remedy}")
        return folder
