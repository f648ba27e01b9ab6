"""Times a fitted model beside its dense twin."""

import logging
import statistics
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import torch

from relgraph.common.errors import InputError
from relgraph.config.checks import check_batch_splits
from relgraph.config.loading import load_config
from relgraph.config.variants import Variant
from relgraph.fitting.fitted import Fit
from relgraph.fitting.fitter import Fitter
from relgraph.inference.measured_fits import MeasuredCost
from relgraph.inference.measuring import Subject, conditions_of, measuring, seconds_of
from relgraph.loaders.batches import Batch
from relgraph.loaders.loader import Loader
from relgraph.loaders.reading import read_dataset
from relgraph.training.runtime import pick_device, torch_settings

log = logging.getLogger(__name__)

Times = dict[str, float | None]
TRACED_STEPS = 3


def time_fit(fit: Fit, trace: Path | None = None) -> tuple[torch.device, dict[str, Times]]:
    """Milliseconds for one rank's batch, by model and by phase."""
    config = fit.given
    ranks, device = max(1, config.num_gpus), pick_device(config.device)
    check_batch_splits(config, ranks)
    fits = {"model": fit, "dense_twin": _dense_twin(fit)}
    batch = conditions_of(config).batch_size
    with measuring(config), torch_settings(config):
        subjects = {name: Subject(fit, device, batch) for name, fit in fits.items()}
        # Taking turns spreads any drift of the machine over both.
        rounds = [
            {name: _time_phases(subject) for name, subject in subjects.items()}
            for _ in range(config.prec_time.warmup_iter + config.prec_time.num_iter)
        ][config.prec_time.warmup_iter :]
        if trace:
            _trace(subjects["model"], trace)
    loader = _time_loader(fit, device, ranks)
    return device, {
        name: {
            phase: statistics.median(r[name][phase] for r in rounds) for phase in rounds[0][name]
        }
        | {"loader": loader}
        for name in subjects
    }


def _dense_twin(fit: Fit) -> Fit:
    as_written = {"RGRAPH.DIM_LIST": fit.start.widths, "RGRAPH.DIM_FIRST": fit.start.stem}
    dense = {"RGRAPH.ENABLED": False, "MODEL.STRUCTURE": "", "TRAIN.AUTO_MATCH": False}
    dense |= {"MATCH.METRIC": "flops", "MATCH.TARGET": 0}
    return Fitter(load_config(fit.config, as_written | dense), MeasuredCost).fit(Variant())


def _milliseconds(action: Callable[[], object], device: torch.device) -> float:
    return 1000 * seconds_of(action, device)


def _time_phases(subject: Subject) -> dict[str, float]:
    learner, device, pieces = subject.learner, subject.device, subject.learner.train.accumulate
    piece = Batch(*(tensor.chunk(pieces)[0] for tensor in subject.batch))
    losses = []
    learner.model.train().zero_grad()
    return {
        "forward": pieces * _milliseconds(lambda: losses.append(learner.loss(piece)), device),
        "backward": pieces * _milliseconds(losses.pop().backward, device),
        "step": _milliseconds(subject.step, device),
        "inference": subject.sample("latency") / 1e6,
    }


def _trace(subject: Subject, path: Path) -> None:
    subject.learner.model.train()
    with torch.profiler.profile(record_shapes=True) as profile:
        for _ in range(TRACED_STEPS):
            _milliseconds(subject.step, subject.device)
    profile.export_chrome_trace(str(path))


def _time_loader(fit: Fit, device: torch.device, ranks: int) -> float | None:
    """The mean, not the median: workers deliver their batches in bursts."""
    config = load_config(fit.config, {"DATA.DOWNLOAD": False})
    try:
        dataset = read_dataset(config, fit.data)
    except InputError as error:
        log.warning("the loader is not timed: %s", error)
        return None
    stream = Loader(config, fit.data, device, slice(0, None, ranks)).data(dataset).train
    batches: Iterator[Batch] = (batch for epoch in count() for batch in stream.epoch(1, epoch))
    timing = config.prec_time
    steps = range(timing.warmup_iter + timing.num_iter)
    times = [_milliseconds(lambda: next(batches), device) for _ in steps]
    return statistics.fmean(times[timing.warmup_iter :])
