"""Plans equal tuning: the same trials for every model, and what its final runs record of them."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from relgraph.common.errors import InputError, located
from relgraph.config.checks import check_batch_splits, check_config
from relgraph.config.schema import MAX_SEED, OPTIMIZERS, Config
from relgraph.config.space import Point, in_words, points
from relgraph.config.sweeps import TaskConfig
from relgraph.config.tree import SweepConfig, TuneConfig, flatten, updated
from relgraph.fitting.specs import check_recipe, data_spec
from relgraph.runs.identity import RunSpec
from relgraph.sweeps.plan import DataSummary, Model, Plan, Study, TaskPlan, Trial

log = logging.getLogger(__name__)

SEEDS_A_REPEAT = 10_000
FIRST_TRIAL_SEED = 1_000_000_000


def repeated(seeds: Sequence[int], tune: TuneConfig) -> list[tuple[int, ...]]:
    """The final runs' seeds in each repeat."""
    if not tune.trials:
        return [tuple(seeds)]
    repeats = [
        tuple((seed + SEEDS_A_REPEAT * number) % (MAX_SEED + 1) for seed in seeds)
        for number in range(tune.repeats)
    ]
    of_trials = range(FIRST_TRIAL_SEED, FIRST_TRIAL_SEED + SEEDS_A_REPEAT * tune.repeats)
    usable = {seed for each in repeats for seed in each if seed not in of_trials}
    if len(usable) < len(seeds) * tune.repeats:
        raise InputError(
            f"a repeat or a trial would share one of these seeds; use some below {SEEDS_A_REPEAT:,}"
        )
    return repeats


def final_values(task: TaskConfig, sweep: SweepConfig, data: DataSummary | None) -> dict[str, Any]:
    """The keys by which a final run differs from an untuned one, before any trial has run."""
    tune, axes, own = sweep.tune, sweep.sweep, flatten(task.config)
    validation = data and data.validation_digest
    procedure = {
        "trials": tune.trials,
        "space": {name: str(values) for name, values in task.space.items()},
        "own": {name: own[name] for name in task.space},
        "validation": validation or tune.holdout,
        "scope": tune.scope,
        "budget": min(axes.budgets, default=0) if tune.scope == "smallest" else 0,
        "halving": axes.halving_epochs and [sorted(set(axes.halving_epochs)), axes.halving_keep],
    }
    if validation:
        log.warning("trials take the data's own validation split, and final runs its test split")
    elif task.config.distill.teacher or task.config.train.weights:
        log.warning("a teacher or initial weights may have trained on the trials' validation data")
    return {"TUNED.PROCEDURE": json.dumps(procedure)} | (
        {"TEST.SPLIT": "test"} if validation else {}
    )


def plan_studies(plan: Plan, tune: TuneConfig) -> None:
    heirs: dict[object, list[tuple[TaskPlan, Model]]] = defaultdict(list)
    for task in list(plan.tasks):
        if tune.scope == "baseline" and all(model.role != "baseline" for model in task.models):
            plan.skipped.append(f"{task.label}: TUNE.SCOPE baseline needs its baseline")
            plan.tasks.remove(task)
    for task in plan.tasks:
        for model in task.models:
            wiring = task.series, model.wiring
            scopes = {"model": model.path, "baseline": (task.key, task.seeds), "smallest": wiring}
            heirs[scopes[tune.scope]].append((task, model))
    recipes = {id(task): _recipes(task, tune) for task in plan.tasks}
    for group in heirs.values():
        task, model = min(group, key=lambda each: (each[1].fit.target, each[1].role != "baseline"))
        for repeat, drawn in enumerate(recipes[id(task)], start=1):
            trials = [_trial(task, model, tune, n, *each) for n, each in enumerate(drawn, start=1)]
            plan.studies.append(Study(task, model, repeat, trials, group))


def _recipes(task: TaskPlan, tune: TuneConfig) -> list[list[tuple[Point, int]]]:
    """For each repeat, its trials' values and seeds. They share a seed, so only values differ."""
    repeats = []
    for number in range(tune.repeats):
        drawn = list(points(task.space, task.config, tune.trials, number))
        for values, _ in drawn:
            with located(f"{task.label}: the trial {in_words(values)}"):
                _check(updated(task.config, values), task)
        if distinct := drawn[-1][1] and sum(not lap for _, lap in drawn):
            log.warning("the space has only %d points; further trials change the seed", distinct)
        first = FIRST_TRIAL_SEED + SEEDS_A_REPEAT * number
        repeats.append([(values, first + lap) for values, lap in drawn])
    return repeats


def _check(config: Config, task: TaskPlan) -> None:
    data, optimizers = task.data, {config.optim.optimizer, task.config.optim.optimizer}
    if len(optimizers) > 1 and any(OPTIMIZERS[name].make for name in optimizers):
        raise InputError("tuning cannot choose a registered optimiser; list it in SWEEP.GRID")
    check_recipe(config, task.models[0].fit.data.problem)
    check_config(config)
    check_batch_splits(config, max(1, config.num_gpus))
    if data and config.train.batch_size > data.training_images:
        raise InputError(f"there are only {data.training_images:,} examples to train on")


def _trial(
    task: TaskPlan, model: Model, tune: TuneConfig, number: int, values: Point, seed: int
) -> Trial:
    own = {"TUNED.PROCEDURE": "", "TUNED.TRIAL": number, "TUNED.HOLDOUT": tune.holdout}
    spec = with_values(model.spec, values | own, seed)
    validation = task.data.validation_digest if task.data else ""
    return Trial(number, values, replace(spec, validation_digest=validation))


def with_values(spec: RunSpec, values: Point, seed: int) -> RunSpec:
    """The recipe has no bearing on the fit."""
    given = updated(spec.fit.given, values)
    data = data_spec(given) if "DATA.AUGMENT" in values else spec.fit.data
    data = replace(data, trial_share=given.tuned.holdout)
    return replace(spec, fit=replace(spec.fit, given=given, data=data), seed=seed)
