"""A sweep from start to end: plan it, run what is missing, and say how it stands."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.text import counted
from relgraph.config.catalog import MAX_RUNS, Entry, read_catalog, warn_of_lost_overrides
from relgraph.config.files import find_catalog
from relgraph.config.length import epochs_of
from relgraph.config.loading import ConfigSource
from relgraph.config.sweeps import TaskConfig, load_sweep
from relgraph.config.tree import LaunchConfig, SweepConfig
from relgraph.runs.folder import check_writable
from relgraph.runs.identity import digest_of
from relgraph.runs.measured import is_one_pass
from relgraph.runs.plans import SWEEPS
from relgraph.runs.records import write_record
from relgraph.runs.states import State, state_of
from relgraph.sweeps.describing import announce, describe_models
from relgraph.sweeps.estimates import describe_cost
from relgraph.sweeps.local import LocalPool, local_slots
from relgraph.sweeps.plan import Plan, listing
from relgraph.sweeps.planning import make_plan, runs_of_a_model
from relgraph.sweeps.progress import Display
from relgraph.sweeps.rounds import Rounds
from relgraph.sweeps.run_status import listed_runs
from relgraph.sweeps.slurm import SlurmCluster
from relgraph.sweeps.summary import describe_status, summarize


class Swept(NamedTuple):
    plan: Plan
    is_sound: bool
    """Whether no run failed, and none but trials diverged."""


def run_sweep(
    sources: Sequence[ConfigSource],
    overrides: list[Any],
    graphs: list[Entry] | None = None,
    *,
    dry_run: bool,
    retry: bool,
    detach: bool,
) -> Swept:
    """`graphs` stand in for a catalogue."""
    config, tasks, skipped = load_sweep(sources, overrides)
    _check(config, tasks, detach)
    catalogs = _catalogs(config, tasks, overrides, graphs)
    if dry_run:
        plan = make_plan(tasks, config, catalogs, dry_run=True, skipped=skipped)
        print(describe_models(plan))
        announce(plan)
        print(describe_cost(plan))
        return Swept(plan, True)

    check_writable(tasks[0].config.out_dir)
    cluster = _cluster(config.launch, tasks[0].config.out_dir, detach)
    plan = make_plan(tasks, config, catalogs, dry_run=False, skipped=skipped)
    executor = cluster or LocalPool(local_slots(config.launch, [task.config for task in tasks]))
    announce(plan)
    planned, rounds = _record(plan), Rounds(plan, config.sweep)
    if retry:
        _reopen_diverged(plan)
    with executor:
        for works in rounds:
            with Display(works) as display:
                if len(works) < plan.run_count:
                    kind = "trial" if works[0].fit.given.tuned.trial else "final run"
                    due = counted(len(works), kind) if plan.studies else f"{len(works):,} left"
                    display.say(f"{due} to train, {display.resumed:,} of them begun")
                executor.run(works, display)
            if detach:
                print("when they have ended, the same command submits whatever is left")
                break
    summary = summarize(listed_runs(plan.out_dir, planned))
    print("", describe_status(summary), *rounds.conflicts, sep="\n")
    if config.sweep.measure and not cluster:
        _measure(plan)
    return Swept(plan, not (summary["problems"] or rounds.conflicts))


def _measure(plan: Plan) -> None:
    """Unless one pass has measured them all already. The first task's batch serves for all."""
    models = {model.path: model.fit for task in plan.tasks for model in task.models}
    done = {path: fit for path, fit in models.items() if any(path.glob("seed*/result.json"))}
    if not is_one_pass(done):
        from relgraph.inference.cost_pass import measure_models

        measure_models(done, plan.tasks[0].config)


def _check(config: SweepConfig, tasks: list[TaskConfig], detach: bool) -> None:
    if detach and config.launch.executor != "slurm":
        raise InputError("--detach leaves jobs in Slurm's queue; add --executor slurm")
    if config.sweep.budgets and not all(task.config.train.auto_match for task in tasks):
        raise InputError("--budgets needs TRAIN.AUTO_MATCH true, or no model would meet them")
    axes, last_epoch = config.sweep, min(epochs_of(task.config.optim) for task in tasks)
    if max(axes.halving_epochs, default=0) >= last_epoch:
        raise InputError(
            f"SWEEP.HALVING_EPOCHS must lie below {last_epoch}: OPTIM.MAX_EPOCH, or the number of "
            "evaluations in OPTIM.MAX_STEPS"
        )
    if any(
        task.config.train.stop_after_epochs or task.config.train.stop_after_minutes
        for task in tasks
    ):
        raise InputError("a sweep does not take TRAIN.STOP_AFTER_*; interrupt it, or use --halving")


def _catalogs(
    config: SweepConfig, tasks: list[TaskConfig], overrides: list[Any], given: list[Entry] | None
) -> list[list[Entry] | None]:
    axes = config.sweep
    if given is not None or not axes.graphs:
        return [given for _ in tasks]
    runs_a_row = sum(runs_of_a_model(task, config) for task in tasks) * (1 + len(axes.controls))

    @cache
    def entries(generator: str) -> list[Entry]:
        found = read_catalog(find_catalog(axes.graphs), generator, MAX_RUNS // runs_a_row)
        warn_of_lost_overrides(found, overrides)
        return found

    return [entries(task.config.rgraph.message_type) for task in tasks]


def _cluster(launch: LaunchConfig, out_dir: str, detach: bool) -> SlurmCluster | None:
    if launch.executor != "slurm":
        return None
    return SlurmCluster(launch, Path(out_dir, SWEEPS, "slurm"), detach=detach)


def _record(plan: Plan) -> list[dict[str, Any]]:
    """Each different plan gets a file of its own, so that sweeps can share a folder."""
    tasks = listing(plan)
    name = f"plan-{digest_of(tasks)}.json"
    path = plan.out_dir / SWEEPS / name
    path.parent.mkdir(parents=True, exist_ok=True)
    write_record(path, {"tasks": tasks, "skipped": plan.skipped})
    return tasks


def _reopen_diverged(plan: Plan) -> None:
    finals = (m.folder(seed) for task in plan.tasks for m in task.models for seed in task.seeds)
    for folder in (*finals, *plan.trial_folders):
        if state_of(folder)[0] is State.DIVERGED:
            folder.result.replace(folder.path / "diverged.json")
