"""`relgraph.train`: puts a fit, its folders, any teacher and its ranks together."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.config.checks import check_batch_splits
from relgraph.config.schema import Config
from relgraph.datasets.examples import scanning_once
from relgraph.fits import fit as fit_config
from relgraph.fitting.build import build_model
from relgraph.fitting.fitted import Fit
from relgraph.fitting.registrations import holding_code
from relgraph.loaders.loader import DataCache
from relgraph.methods.distillation import distillation
from relgraph.runs.finding import TaskFolder, check_belongs_to
from relgraph.runs.folder import RunFolder, check_writable
from relgraph.runs.identity import RunSpec, Tuning
from relgraph.runs.record import Result
from relgraph.training import ranks
from relgraph.training.adoption import adopt_runs
from relgraph.training.job import Job
from relgraph.training.ranks import ALONE, Ask, World, run_ranks
from relgraph.training.runtime import Turns, pick_device
from relgraph.training.sinks import Callback, Evaluation


class PlannedRun(NamedTuple):
    """What a sweep has settled about a run: its folder, its digest and its part in tuning."""

    folder: RunFolder
    digest: str
    tuning: Tuning


@public
@scanning_once()
def train(config_or_fit: Config | Fit, callback: Callback | None = None) -> list[Result]:
    """Train each seed of a config in a folder of its own below `OUT_DIR`.

    A finished run is not repeated, and an unfinished one goes on from its checkpoint.

    Args:
        config_or_fit: What `fit` returned, or a config, which is fitted first.
        callback: A function that is given each new evaluation, as a dict with its `train_seed`
            and the attribute `model`. If it returns true, that run pauses.

    Returns:
        How each seed's run ended.

    Example:
        >>> config = relgraph.load_config("digits/mlp", {"OPTIM.MAX_EPOCH": 1, "LOG_DEST": "file"})
        >>> (result,) = relgraph.train(config)
        >>> result.status, list(result.scores)
        ('finished', ['top1_err', 'top5_err'])
    """
    fit = config_or_fit if isinstance(config_or_fit, Fit) else fit_config(config_or_fit)
    return train_fit(fit, callback, DataCache())


def train_fit(
    fit: Fit, callback: Callback | None, cache: DataCache, planned: PlannedRun | None = None
) -> list[Result]:
    """Train in this process, as one of the ranks that a launcher started, or in new ranks."""
    config = fit.given
    place = ranks.launched_place(config.num_gpus)
    check_batch_splits(config, place.size if place else max(1, config.num_gpus))
    if place:
        return _train_as_rank(fit, planned, place, callback)
    check_writable(config.out_dir)
    if config.num_gpus > 1:
        ranks.check_local_ranks(config, config.num_gpus)
        work = partial(_train_as_spawned, fit, planned, callback is not None)
        return run_ranks(work, config.num_gpus, partial(_answer, fit, callback))
    with holding_code(config):
        job, runs = _prepare(fit, ALONE, pick_device(config.device), cache, planned)
        return job.train(runs, callback)


def train_in_turns(
    fit: Fit,
    callback: Callback,
    cache: DataCache,
    planned: PlannedRun,
    must_stop: Callable[[], bool],
) -> Turns[Result]:
    """Train a sweep's run that shares its process with others, yielding between steps."""
    check_batch_splits(fit.given, 1)
    with holding_code(fit.given):
        job, _ = _prepare(fit, ALONE, pick_device(fit.given.device), cache, planned)
        return (yield from job.turns(job.spec, planned.folder, callback, must_stop))


def adopt(task: TaskFolder, wanted: RunSpec) -> None:
    """Try whether the task's stored runs with incomplete records had today's code and data."""
    adopt_runs(task, wanted, distillation)


def _prepare(
    fit: Fit, world: World, device: torch.device, cache: DataCache, planned: PlannedRun | None
) -> tuple[Job, dict[RunFolder, RunSpec]]:
    job = Job(fit, world, device, cache, distillation, planned.tuning if planned else Tuning())
    return job, world.on_main(lambda: _runs_by_folder(job.spec, planned))


def _runs_by_folder(spec: RunSpec, planned: PlannedRun | None) -> dict[RunFolder, RunSpec]:
    if planned is None:
        task = TaskFolder(TaskFolder.path_of(spec))
        if task.incomplete_runs(spec):
            adopt(task, spec)
        model, end = task.model(spec), spec.fit.given.rgraph.seed_train_end
        runs = {model.run(seed): replace(spec, seed=seed) for seed in range(spec.seed, end)}
    elif planned.digest == spec.digest:
        runs = {planned.folder: spec}
    else:
        raise InputError(
            "its data, code, teacher or initial weights changed after the sweep was planned; "
            "the same command plans it anew"
        )
    for folder, run in runs.items():
        check_belongs_to(folder, run)
    return runs


def _train_as_rank(
    fit: Fit, planned: PlannedRun | None, place: ranks.Place, callback: Callback | None
) -> list[Result]:
    with ranks.process_group(place, fit.given) as (world, device), holding_code(fit.given):
        job, runs = _prepare(fit, world, device, DataCache(), planned)
        return job.train(runs, callback)


def _train_as_spawned(
    fit: Fit, planned: PlannedRun | None, has_callback: bool, place: ranks.Place, ask: Ask
) -> list[Result]:
    """Train as a spawned rank. The callback stays in the parent, so the weights are sent there."""

    def callback(record: Evaluation) -> object:
        torch.save(record.model.state_dict(), weights := io.BytesIO())
        return ask((record, weights.getvalue()))

    return _train_as_rank(fit, planned, place, callback if has_callback else None)


def _answer(fit: Fit, callback: Callback | None, question: tuple[dict[str, Any], bytes]) -> object:
    record, weights = question

    def model() -> torch.nn.Module:
        copy = build_model(fit, record["train_seed"]).eval()
        copy.load_state_dict(torch.load(io.BytesIO(weights), "cpu", weights_only=True))
        return copy

    return callback and callback(Evaluation(record, model))
