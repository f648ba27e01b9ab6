"""Times a fitted model beside its dense twin."""

import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import torch

from relgraph.common.errors import InputError
from relgraph.config.checks import check_batch_splits
from relgraph.config.loading import load_config
from relgraph.fitting.fitted import Fit
from relgraph.fitting.fitter import fit as fit_config
from relgraph.loaders.batches import Batch
from relgraph.loaders.loader import Loader
from relgraph.loaders.reading import read_dataset
from relgraph.nn.build import build_model
from relgraph.training.learner import Learner
from relgraph.training.runtime import pick_device, synchronize, training_setup

log = logging.getLogger(__name__)

Times = dict[str, float | None]
TRACED_STEPS = 3


def time_fit(fit: Fit, trace: Path | None = None) -> tuple[torch.device, dict[str, Times]]:
    """Milliseconds for one rank's batch, by model and by phase."""
    config = fit.given
    ranks, device = max(1, config.num_gpus), pick_device(config.device)
    check_batch_splits(config, ranks)
    fits = {"model": fit, "dense_twin": _dense_twin(fit)}
    with training_setup(device, config):
        subjects = {name: _Subject(fit, device, ranks) for name, fit in fits.items()}
        # Taking turns spreads any drift of the machine over both.
        rounds = [
            {name: subject.time_phases() for name, subject in subjects.items()}
            for _ in range(config.prec_time.warmup_iter + config.prec_time.num_iter)
        ][config.prec_time.warmup_iter :]
        if trace:
            subjects["model"].trace(trace)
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
    dense = {"RGRAPH.ENABLED": False, "TRAIN.AUTO_MATCH": False}
    return fit_config(load_config(fit.config, as_written | dense))


def _milliseconds(action: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    action()
    synchronize(device)
    return 1000 * (time.perf_counter() - started)


class _Subject:
    """A learner with one random batch, so that no data is needed."""

    def __init__(self, fit: Fit, device: torch.device, ranks: int) -> None:
        config = fit.given
        self.learner = Learner(build_model(fit).to(device), config.optim, config.train)
        size = config.train.batch_size // ranks
        images = torch.randn(size, *fit.data.image, device=device)
        self.batch = Batch(images, torch.randint(fit.data.classes, (size,), device=device))

    def time_phases(self) -> dict[str, float]:
        learner, device, pieces = self.learner, self.learner.device, self.learner.train.accumulate
        piece = Batch(*(tensor.chunk(pieces)[0] for tensor in self.batch))
        losses = []
        learner.model.train().zero_grad()
        times = {
            "forward": pieces * _milliseconds(lambda: losses.append(learner.loss(piece)), device),
            "backward": pieces * _milliseconds(losses.pop().backward, device),
            "step": _milliseconds(self._step, device),
        }
        learner.model.eval()
        with torch.no_grad():
            return times | {
                "inference": _milliseconds(lambda: learner.model(self.batch.inputs), device)
            }

    def _step(self) -> None:
        self.learner.step(self.batch, lr=0.0, seed=0)

    def trace(self, path: Path) -> None:
        self.learner.model.train()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it reports a missing GPU as an error.
        with torch.profiler.profile(record_shapes=True) as profile:
            for _ in range(TRACED_STEPS):
                _milliseconds(self._step, self.learner.device)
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
