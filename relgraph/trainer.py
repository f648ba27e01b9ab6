"""The main job: train a fitted model with each seed of its config."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from relgraph.common.arguments import public
from relgraph.config.checks import check_batch_splits
from relgraph.config.schema import Config
from relgraph.fits import fit as fit_config
from relgraph.fitting.build import build_model
from relgraph.fitting.fitted import Fit
from relgraph.loaders.loader import DataCache
from relgraph.methods.distillation import distillation
from relgraph.runs.folder import RunFolder, check_writable
from relgraph.runs.records import Result
from relgraph.training import ranks
from relgraph.training.job import Job
from relgraph.training.ranks import ALONE, Ask, run_ranks
from relgraph.training.runtime import Turns, pick_device
from relgraph.training.sinks import Callback, Evaluation


@public
def train(config_or_fit: Config | Fit, callback: Callback | None = None) -> list[Result]:
    """Train each seed in a folder of its own, fitting first if given a config.

    A finished run is not repeated, and an unfinished one goes on from its checkpoint. `callback`
    is given each new evaluation, as a dict with its `train_seed` and the attribute `model`; if it
    returns true, that run pauses.
    """
    fit = config_or_fit if isinstance(config_or_fit, Fit) else fit_config(config_or_fit)
    return train_fit(fit, callback, DataCache())


def train_fit(
    fit: Fit, callback: Callback | None, cache: DataCache, planned: RunFolder | None = None
) -> list[Result]:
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
    return Job(fit, ALONE, pick_device(config.device), cache, distillation, planned).train(callback)


def train_in_turns(
    fit: Fit,
    callback: Callback,
    cache: DataCache,
    planned: RunFolder,
    must_stop: Callable[[], bool],
) -> Turns[Result]:
    """The one seed of a run that shares its process. See `Job.turns`."""
    check_batch_splits(fit.given, 1)
    job = Job(fit, ALONE, pick_device(fit.given.device), cache, distillation, planned)
    (run,) = job.runs
    return (yield from job.turns(run, callback, must_stop))


def _train_as_rank(
    fit: Fit, planned: RunFolder | None, place: ranks.Place, callback: Callback | None
) -> list[Result]:
    with ranks.joined(place, fit.given) as (world, device):
        return Job(fit, world, device, DataCache(), distillation, planned).train(callback)


def _train_as_spawned(
    fit: Fit, planned: RunFolder | None, has_callback: bool, place: ranks.Place, ask: Ask
) -> list[Result]:
    """The callback stays in the parent process, so the weights go there."""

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
