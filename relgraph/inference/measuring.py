"""Measures models on a device, in turns, so that a drift of the machine falls on all alike."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch.utils._pytree import tree_leaves

from relgraph.common.errors import InputError
from relgraph.config.schema import Config
from relgraph.fitting.build import build_model
from relgraph.fitting.fitted import Conditions, Fit, measured_batch
from relgraph.loaders.batches import Batch
from relgraph.models.cost import MEASURES
from relgraph.nn.calls import random_inputs, random_targets
from relgraph.nn.wired import WiredLayer
from relgraph.training.criteria import criterion_of
from relgraph.training.learner import Learner
from relgraph.training.runtime import (
    device_name,
    device_setup,
    pick_device,
    reduced_precision,
    synchronize,
    torch_settings,
)

TURN_SECONDS = 0.002
"""A turn takes at least this long, after one call that warms the caches."""
MIN_ROUNDS, MAX_ROUNDS = 3, 100
FINEST_FRACTION = 1000
"""A cost is a whole number, so a smaller one must not lose a fraction."""


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    action()
    synchronize(device)
    return time.perf_counter() - started


def conditions_of(config: Config) -> Conditions:
    device, train = pick_device(config.device), config.train
    precision = str(reduced_precision(train.mixed_precision, device) or "float32")
    is_tf32 = precision == "float32" and train.tf32 and device.type == "cuda"
    return Conditions(
        device=device.type,
        device_name=device_name(device),
        threads=config.measure.threads or torch.get_num_threads(),
        backend=config.rgraph.backend,
        precision="tf32" if is_tf32 else precision.removeprefix("torch."),
        batch_size=measured_batch(config),
    )


@contextmanager
def measuring(config: Config) -> Iterator[torch.device]:
    device, threads = pick_device(config.device), torch.get_num_threads()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler complains of a missing GPU.
    torch.set_num_threads(config.measure.threads or threads)
    try:
        with device_setup(device):
            yield device
    finally:
        torch.set_num_threads(threads)


class Subject:
    """A fresh model with one random batch, so that neither data nor training is needed."""

    def __init__(self, fit: Fit, device: torch.device, batch_size: int) -> None:
        self.fit, self.device, self._calls = fit, device, 0
        config, spec = fit.given, fit.model
        objective = criterion_of(spec.problem).objective(config.train)
        model = build_model(fit).to(device)
        self.learner = Learner(model, config.optim, config.train, objective=objective)
        tensors = random_inputs(spec, batch_size), random_targets(spec, batch_size)
        self.batch = Batch(*(tensor.to(device) for tensor in tensors))

    def step(self) -> None:
        self.learner.step(self.batch, 0.0, 0)

    @torch.no_grad()
    def infer(self) -> None:
        with self.learner.autocast():
            self.learner.model(self.learner.laid_out(self.batch.inputs))

    def sample(self, cost: str) -> float:
        with torch_settings(self.fit.given):
            if (function := MEASURES[cost].function) is None:
                return {"latency": self._nanoseconds, "memory": self._peak_bytes}[cost]()
            with torch.no_grad():
                return _checked(cost, function(self.learner.model.eval(), self.batch.inputs))

    def _nanoseconds(self) -> float:
        self.learner.model.eval()
        while (warm := seconds_of(self.infer, self.device)) and not self._calls:
            self._calls = math.ceil(TURN_SECONDS / min(warm, seconds_of(self.infer, self.device)))
        calls = range(self._calls)
        return 1e9 * seconds_of(lambda: [self.infer() for _ in calls], self.device) / len(calls)

    def _peak_bytes(self) -> float:
        """What a step holds throughout, and the most that torch allocates on top of that."""
        config = self.fit.given
        eager = replace(config.train, compile=False, cuda_graphs=False)
        model, objective = self.learner.model.train(), self.learner.objective
        learner = Learner(model, config.optim, eager, objective=objective)
        learner.step(self.batch, 0.0, 0)
        learner.optimizer.zero_grad()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            learner.step(self.batch, 0.0, 0)
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        changes = [
            event.nbytes()
            for event in events
            if event.name() == "[memory]" and event.device_type().name.lower() == self.device.type
        ]
        indices = [layer._indices for layer in model.modules() if isinstance(layer, WiredLayer)]
        held = tree_leaves([learner.state_dict(), [*model.buffers()], indices, self.batch])
        sizes = {t.data_ptr(): t.nbytes for t in held if isinstance(t, torch.Tensor)}
        return sum(sizes.values()) + float(np.cumsum([0, *changes]).max())


def _checked(cost: str, value: object) -> float:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"the cost {cost} must be a number above 0, not {value!r}")
    if float(value) < FINEST_FRACTION and float(value) % 1:
        raise InputError(f"the cost {cost} is {value}, but costs are whole; use a smaller unit")
    return float(value)


class Measured(NamedTuple):
    first: float
    """The cost of the first model."""
    ratios: list[float]
    """Each model's cost over that."""
    noises: list[float]
    """The 95% margin of each ratio, relative to it."""


def in_turns(
    build: Callable[[], list[Subject]], cost: str, seconds: float, builds: int
) -> Measured:
    """For about so long. A time depends on where a model's tensors lie, so they are built anew."""
    if not MEASURES[cost].is_noisy:
        costs = [subject.sample(cost) for subject in build()]
        return Measured(costs[0], [each / costs[0] for each in costs], [0] * len(costs))
    each = [_rounds(build(), cost, seconds / builds) for _ in range(builds)]
    medians = np.array([np.median(rounds / rounds[:, :1], axis=0) for rounds in each])
    ratios = np.median(medians, axis=0)
    margins = stats.t.isf(0.025, builds - 1) * stats.sem(medians) if builds > 1 else 0 * ratios
    first = float(np.median(np.concatenate(each)[:, 0]))
    return Measured(first, ratios.tolist(), (margins / ratios).round(4).tolist())


def _rounds(subjects: list[Subject], cost: str, seconds: float) -> NDArray[np.float64]:
    """Rounds × subjects, after one that warms up."""
    rounds, end = [[subject.sample(cost) for subject in subjects]], time.monotonic() + seconds
    while len(rounds) <= MIN_ROUNDS or (time.monotonic() < end and len(rounds) < MAX_ROUNDS):
        rounds.append([subject.sample(cost) for subject in subjects])
    return np.array(rounds[1:])
