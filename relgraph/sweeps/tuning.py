"""Equal tuning: plans the same trials for every model, and gives final runs the best recipe."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from relgraph.common.errors import InputError, located
from relgraph.common.problems import VAL_LOSS, Scoring
from relgraph.config.checks import check_batch_splits, check_config
from relgraph.config.schema import (
    MAX_SEED,
    OPTIMIZERS,
    Config,
    Length,
    SweepConfig,
    TuneConfig,
    flatten,
    updated,
)
from relgraph.config.space import Point, Space, in_words, points
from relgraph.config.variants import BASELINE
from relgraph.fitting.fitted import train_flops
from relgraph.fitting.specs import check_recipe, data_spec
from relgraph.runs.finding import check_belongs_to
from relgraph.runs.folder import RunFolder, write_json
from relgraph.runs.identity import RunSpec, Tuning
from relgraph.runs.record import State, state_of
from relgraph.sweeps.plan import Model, Study, Sweep, TaskPlan, Trial, last_epoch, mark_failed

log = logging.getLogger(__name__)

SEEDS_A_REPEAT = 10_000
FIRST_TRIAL_SEED = 1_000_000_000
Row = dict[str, Any]


def repeated(seeds: Sequence[int], tune: TuneConfig) -> list[tuple[int, ...]]:
    """Return the seeds of the final runs in each repeat."""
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


def procedure_of(config: Config, space: Space, sweep: SweepConfig, validation: str) -> Row:
    """Describe how a task is tuned. `validation` is the digest of the data's own split, if any."""
    tune, axes, own = sweep.tune, sweep.sweep, flatten(config)
    if validation:
        log.warning("trials take the data's own validation split, and final runs its test split")
    elif config.distill.teacher or config.train.weights:
        log.warning("a teacher or initial weights may have trained on the trials' validation data")
    return {
        "trials": tune.trials,
        "space": {name: str(values) for name, values in space.items()},
        "own": {name: own[name] for name in space},
        "validation": validation or tune.holdout,
        "scope": tune.scope,
        "budget": min(axes.budgets, default=0) if tune.scope == "smallest" else 0,
        "halving": axes.halving_epochs and [sorted(set(axes.halving_epochs)), axes.halving_keep],
    }


def plan_studies(sweep: Sweep, tune: TuneConfig) -> None:
    """Add a study for each repeat and each group of models that will share a recipe."""
    for task in list(sweep.tasks):
        if tune.scope == "baseline" and all(m.variant.role != BASELINE for m in task.models):
            sweep.skipped.append(f"{task.label}: TUNE.SCOPE baseline needs its baseline")
            sweep.tasks.remove(task)
    groups: dict[object, list[tuple[TaskPlan, Model]]] = defaultdict(list)
    for task in sweep.tasks:
        for model in task.models:
            by_scope = {
                "model": model.folder.path,
                "baseline": (task.key, task.seeds),
                "smallest": (task.series, model.wiring),
            }
            groups[by_scope[tune.scope]].append((task, model))
    recipes = {id(task): _recipes(task, tune) for task in sweep.tasks}
    for group in groups.values():
        task, model = min(group, key=lambda g: (g[1].fit.target, g[1].variant.role != BASELINE))
        contents = {**model.spec.contents, **(task.data.contents if task.data else {})}
        for repeat, drawn in enumerate(recipes[id(task)], start=1):
            trials = []
            for number, (values, seed) in enumerate(drawn, start=1):
                spec = _with_recipe(model.spec, values, seed, Tuning(number), tune.holdout)
                spec = replace(spec, contents=contents)
                trials.append(Trial(values, spec, sweep.task_folder(spec).model(spec).run(seed)))
            sweep.studies.append(Study(task, model, repeat, trials, group))


def _recipes(task: TaskPlan, tune: TuneConfig) -> list[list[tuple[Point, int]]]:
    """Return each repeat's trials as values and a seed. They share it, so only values differ."""
    repeats = []
    for number in range(tune.repeats):
        drawn = list(points(task.space, task.config, tune.trials, number))
        for values, _ in drawn:
            with located(f"{task.label}: the trial {in_words(values)}"):
                _check_trial(updated(task.config, values), task)
        if (distinct := sum(lap == 0 for _, lap in drawn)) < len(drawn):
            log.warning("the space has only %d points; further trials change the seed", distinct)
        first = FIRST_TRIAL_SEED + SEEDS_A_REPEAT * number
        repeats.append([(values, first + lap) for values, lap in drawn])
    return repeats


def _check_trial(config: Config, task: TaskPlan) -> None:
    data, optimizers = task.data, {config.optim.optimizer, task.config.optim.optimizer}
    if len(optimizers) > 1 and any(OPTIMIZERS[name].make for name in optimizers):
        raise InputError("tuning cannot choose a registered optimiser; list it in SWEEP.GRID")
    check_recipe(config, task.models[0].fit.data.problem)
    check_config(config)
    check_batch_splits(config, max(1, config.num_gpus))
    if data and config.train.batch_size > data.training_examples:
        raise InputError(f"there are only {data.training_examples:,} examples to train on")


def _with_recipe(
    spec: RunSpec, values: Point, seed: int, tuning: Tuning, trial_share: float = 0.0
) -> RunSpec:
    """Return the run with other values of the recipe, which have no bearing on the fit."""
    config = updated(spec.fit.given, values)
    data = data_spec(config) if "DATA.AUGMENT" in values else spec.fit.data
    fit = replace(spec.fit, given=config, data=replace(data, trial_share=trial_share))
    return replace(spec, fit=fit, seed=seed, tuning=tuning)


def final_runs(
    study: Study, kept: list[Trial], conflicts: list[str]
) -> Iterator[tuple[TaskPlan, Model, RunSpec]]:
    """Yield the runs that take the best recipe, once every trial that halving kept has ended.

    Runs that a folder holds with another recipe are added to `conflicts` instead.
    """
    numbers = {trial.number for trial in kept}
    rows = [_row(study, trial, trial.number in numbers) for trial in study.trials]
    if any(row["status"] not in ("finished", "diverged", "pruned") for row in rows):
        return
    scoring = study.model.fit.data.problem.scoring
    finished = [row for row in rows if row["status"] == "finished"]
    best = min(finished, key=lambda row: scoring.standing([row]), default={})
    warnings, name = list(_warnings(study, rows, best)), study.model.variant.name
    for warning in warnings:
        log.warning("%s %s: %s", study.task.label, name, warning)
    for task, model in study.recipients:
        tuning = model.spec.tuning._replace(repeat=study.repeat)
        runs = {
            model.folder.run(seed): _with_recipe(model.spec, best.get("values", {}), seed, tuning)
            for seed in task.repeats[study.repeat - 1]
        }
        try:
            for folder, run in runs.items():
                check_belongs_to(folder, run)
        except InputError as error:
            conflicts.append(f"the trials now choose otherwise, or a file is damaged: {error}")
            continue
        is_own_wiring = model.wiring == study.model.wiring
        summary = {
            "space": {key: str(values) for key, values in task.space.items()},
            "tuned_on": "" if model is study.model else f"{study.task.label} {name}",
            "chosen": best.get("trial"),
            "scores": _validation(best, scoring) if best and is_own_wiring else {},
            "warnings": warnings,
            "trials": rows,
        }
        for folder, run in runs.items():
            _save_summary(folder, study.repeat, summary)
            if best:
                yield task, model, run
            else:
                mark_failed(folder, warnings[0])


def _save_summary(folder: RunFolder, repeat: int, summary: Row) -> None:
    """Write the trials beside a final run, unless the file has the same outcomes already."""
    stored = folder.read_tuning(repeat)
    outcomes = [[row["status"] for row in each.get("trials", ())] for each in (stored, summary)]
    if outcomes[0] != outcomes[1] or stored["scores"] != summary["scores"]:
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        write_json(folder.tuning(repeat), summary)


def _validation(result: Row, scoring: Scoring) -> dict[str, float]:
    names = *(score.on(validation=True) for score in scoring.scores), VAL_LOSS
    return {name: result[name] for name in names}


def _row(study: Study, trial: Trial, is_kept: bool) -> Row:
    """Describe a trial. One that halving drops is no candidate, even if it once finished."""
    state, result = state_of(trial.folder)
    state, fit = state if is_kept else State.PRUNED, trial.spec.fit
    row = {
        "trial": trial.number,
        "values": trial.values,
        "status": state.in_report,
        "folder": "/".join(trial.folder.path.parts[-3:]),
        "train_flops": result.get("train_flops"),
    }
    if not row["train_flops"] and study.task.data:
        batches = study.task.data.training_examples // fit.given.train.batch_size
        steps = Length(fit.given.optim, batches).after(last_epoch(trial.folder))
        row["train_flops"] = train_flops(fit, batches, steps)
    if state is State.FINISHED:
        row |= _validation(result, fit.data.problem.scoring)
    return row


def _warnings(study: Study, rows: list[Row], best: Row) -> Iterator[str]:
    if not best:
        which = "that halving kept " if any(row["status"] == "pruned" for row in rows) else ""
        yield f"all trials {which}diverged; move TUNE.SPACE to lower rates"
        return
    for name, values in study.task.space.items():
        chosen = best["values"][name]
        if side := values.edge(chosen, [row["values"][name] for row in rows]):
            yield (
                f"the best {name}, {chosen}, lies at the {side} edge of what was tried; run more "
                f"trials, or widen TUNE.SPACE.{name} from {values}"
            )
