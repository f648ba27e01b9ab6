"""A sweep from start to end: plan it, run what is missing, and say how it stands."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.text import counted
from relgraph.config.catalog import MAX_RUNS, Entry, read_catalog, warn_of_lost_overrides
from relgraph.config.shipped import find_catalog
from relgraph.config.sweep_schema import LaunchConfig, SweepAxes, SweepConfig
from relgraph.config.sweeps import TaskConfig, load_sweep
from relgraph.runs.folder import check_writable
from relgraph.runs.identity import digest_of
from relgraph.runs.records import write_record
from relgraph.runs.states import State, state_of
from relgraph.runs.tasks import SWEEPS
from relgraph.sweeps.estimates import describe_cost, describe_models, run_seconds
from relgraph.sweeps.halving import prune
from relgraph.sweeps.local import LocalPool
from relgraph.sweeps.planning import Model, Plan, TaskPlan, listing, make_plan, seeds_of
from relgraph.sweeps.progress import Display
from relgraph.sweeps.run_status import listed_runs
from relgraph.sweeps.slots import local_slots
from relgraph.sweeps.slurm import SlurmCluster
from relgraph.sweeps.summary import describe_status, summarize
from relgraph.sweeps.work import SweepRun


def sweep(
    sources: Sequence[str], overrides: list[Any], *, dry_run: bool, retry: bool, detach: bool
) -> bool:
    """Returns whether no run failed or diverged."""
    config, tasks = load_sweep(sources, overrides)
    _check(config, tasks, detach)
    catalogs = _catalogs(config.sweep, tasks, overrides)
    if dry_run:
        plan = make_plan(tasks, config.sweep, catalogs, dry_run=True)
        print(describe_models(plan))
        _announce(plan)
        print(describe_cost(plan))
        return True

    check_writable(tasks[0].config.out_dir)
    cluster = _cluster(config.launch, tasks[0].config.out_dir, detach)
    plan = make_plan(tasks, config.sweep, catalogs, dry_run=False)
    executor = cluster or LocalPool(local_slots(config.launch, [task.config for task in tasks]))
    _announce(plan)
    planned = _record(plan)
    if retry:
        _reopen_diverged(plan)
    with executor:
        for works in _rounds(plan, config.sweep):
            with Display(works) as display:
                if len(works) < plan.run_count:
                    display.say(f"{len(works):,} left to train, {display.resumed:,} of them begun")
                executor.run(works, display)
            if detach:
                break
    summary = summarize(listed_runs(plan.out_dir, planned))
    print(f"\n{describe_status(summary)}")
    return not summary["problems"]


def _check(config: SweepConfig, tasks: list[TaskConfig], detach: bool) -> None:
    if detach and config.launch.executor != "slurm":
        raise InputError("--detach leaves jobs in Slurm's queue; add --executor slurm")
    if config.sweep.budgets and not all(task.config.train.auto_match for task in tasks):
        raise InputError("--budgets needs TRAIN.AUTO_MATCH true, or no model would meet them")
    axes, last_epoch = config.sweep, min(task.config.optim.max_epoch for task in tasks)
    if max(axes.halving_epochs, default=0) >= last_epoch:
        raise InputError(f"SWEEP.HALVING_EPOCHS must lie below OPTIM.MAX_EPOCH ({last_epoch})")
    if any(
        task.config.train.stop_after_epochs or task.config.train.stop_after_minutes
        for task in tasks
    ):
        raise InputError("a sweep does not take TRAIN.STOP_AFTER_*; interrupt it, or use --halving")


def _catalogs(
    axes: SweepAxes, tasks: list[TaskConfig], overrides: list[Any]
) -> list[list[Entry] | None]:
    runs_a_row = sum(len(seeds_of(task, axes)) for task in tasks) * (1 + len(axes.controls))

    @cache
    def entries(generator: str) -> list[Entry]:
        found = read_catalog(find_catalog(axes.graphs), generator, MAX_RUNS // runs_a_row)
        warn_of_lost_overrides(found, overrides)
        return found

    return [entries(task.config.rgraph.message_type) if axes.graphs else None for task in tasks]


def _cluster(launch: LaunchConfig, out_dir: str, detach: bool) -> SlurmCluster | None:
    if launch.executor != "slurm":
        return None
    return SlurmCluster(launch, Path(out_dir, SWEEPS, "slurm"), detach=detach)


def _announce(plan: Plan) -> None:
    for reason in plan.skipped:
        print(f"skipped {reason}")
    models = sum(len(task.models) for task in plan.tasks)
    print(
        f"{counted(plan.run_count, 'run')} of {counted(models, 'model')} "
        + f"in {counted(len(plan.tasks), 'task')}"
        + (f"; {len(plan.skipped):,} skipped" if plan.skipped else "")
        + (f"; {counted(plan.duplicates, 'duplicate')} run once" if plan.duplicates else ""),
        flush=True,
    )


def _record(plan: Plan) -> list[dict[str, Any]]:
    """Each different plan gets a file of its own, so that sweeps can share a folder."""
    tasks = listing(plan)
    name = f"plan-{digest_of(tasks)}.json"
    path = plan.out_dir / SWEEPS / name
    path.parent.mkdir(parents=True, exist_ok=True)
    write_record(path, {"tasks": tasks, "skipped": plan.skipped})
    return tasks


def _reopen_diverged(plan: Plan) -> None:
    for task in plan.tasks:
        for folder in (model.folder(seed) for model in task.models for seed in task.seeds):
            if state_of(folder)[0] is State.DIVERGED:
                folder.result.replace(folder.path / "diverged.json")


def _rounds(plan: Plan, axes: SweepAxes) -> Iterator[list[SweepRun]]:
    """What is missing up to each halving epoch, and then up to the end."""
    active = [task.models for task in plan.tasks]
    tried = set()
    for epoch in (*sorted(set(axes.halving_epochs)), None):
        pairs = list(zip(plan.tasks, active, strict=True))
        works = [
            work
            for task, models in pairs
            for work in _missing(task, models, epoch)
            if not (work.folder in tried and work.folder.failure.exists())
        ]
        works = list({work.folder: work for work in works}.values())  # Tasks may share a model.
        for work in works:
            work.folder.failure.unlink(missing_ok=True)
            tried.add(work.folder)
        if works:
            yield works
        if epoch:
            active = [prune(task, models, epoch, axes.halving_keep) for task, models in pairs]


def _missing(task: TaskPlan, models: list[Model], epoch: int | None) -> Iterator[SweepRun]:
    """Seed by seed, so that an unfinished sweep has seen every graph.

    The last seed's longest runs go first, so that the workers end together.
    """
    share = (epoch or task.config.optim.max_epoch) / task.config.optim.max_epoch
    seconds = dict(zip((m.path for m in task.models), run_seconds(task)[0], strict=True))
    for seed in task.seeds:
        if seed == task.seeds[-1] != task.seeds[0]:
            models = sorted(models, key=lambda model: -seconds[model.path])
        for model in models:
            work = SweepRun(model.fit, seed, model.folder(seed), epoch, share * seconds[model.path])
            if not work.is_done():
                yield work
