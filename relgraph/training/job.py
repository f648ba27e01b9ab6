"""The runs of one fitted model, one seed after another."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from relgraph.common.errors import InputError, memory_used_by
from relgraph.common.system import StopSignals
from relgraph.config.schema import TunedConfig
from relgraph.config.space import untuned
from relgraph.datasets.dataset import Dataset
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.build import audit, build_model
from relgraph.fitting.describe import describe_fit
from relgraph.fitting.fitted import Fit, structure_of
from relgraph.fitting.fitter import check_planned_cost
from relgraph.fitting.specs import forget_users_layers, layers_of
from relgraph.loaders.loader import Data, DataCache, Loader
from relgraph.loaders.reading import read_dataset
from relgraph.models.cost import count_cost
from relgraph.runs.contents import data_contents, model_contents, placed
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec
from relgraph.runs.outcomes import describe_results
from relgraph.runs.records import Result
from relgraph.training.adoption import adopt_runs
from relgraph.training.checkpoints import InitialWeights, read_initial_weights
from relgraph.training.criteria import Objective
from relgraph.training.ranks import World
from relgraph.training.run import Run
from relgraph.training.runtime import Turns, run_to_end, training_setup
from relgraph.training.sinks import Callback

log = logging.getLogger(__name__)


class OwnLoss(NamedTuple):
    """A method's objective, in place of the problem's."""

    digest: str
    """Stands for what it learns from, in the run's identity."""
    objective: Callable[[Data], Objective]


Method = Callable[[Fit, Dataset], OwnLoss | None]


def initial_weights_of(fit: Fit) -> InitialWeights | None:
    train = fit.given.train
    if not train.weights:
        return None
    return read_initial_weights(train.weights, build_model(fit), partial=train.partial_weights)


class Job:
    """What the seeds share. Making it checks all input, before anything is written."""

    def __init__(
        self,
        fit: Fit,
        world: World,
        device: torch.device,
        cache: DataCache,
        method: Method,
        planned: RunFolder | None = None,
    ) -> None:
        """`planned` is where a sweep expects its one run."""
        self.world, self.device, self.cache = world, device, cache
        self._prepare(fit, method, planned)
        tuned = fit.given.tuned
        if not planned and tuned != TunedConfig() and tuned.seal != self.runs[0].seal:
            log.warning("this is not the run that was tuned, so it counts as an untuned one")
            self._prepare(replace(fit, given=untuned(fit.given)), method, planned)
        for run in self.runs:
            world.on_main(partial(RunFolder(run.path).check_belongs_to, run.settings, run.seed))

    def _prepare(self, fit: Fit, method: Method, planned: RunFolder | None) -> None:
        self.fit, world, cache = fit, self.world, self.cache
        self.config = config = fit.config
        self.deadline = time.monotonic() + 60 * (config.train.stop_after_minutes or float("inf"))
        if world.size > 1 and SOURCES[fit.data.name].torchvision_name:
            world.on_main(lambda: read_dataset(config, fit.data).origin)  # Only one may download.
        self.dataset = cache.get("dataset", fit, lambda: read_dataset(config, fit.data))
        self.weights = world.on_main(lambda: initial_weights_of(fit))
        seeds = range(config.rgraph.seed_train_start, config.rgraph.seed_train_end)
        self.own_loss = method(fit, self.dataset)
        digests = [part.digest if part else "" for part in (self.weights, self.own_loss)]
        spec = RunSpec(fit, seeds[0], self.dataset.digest, digests[0], digests[1])
        spec = replace(spec, validation_digest=self.dataset.validation_digest)
        self.runs = world.on_main(lambda: self._placed(spec, seeds, planned))

    def _placed(self, spec: RunSpec, seeds: range, planned: RunFolder | None) -> list[RunSpec]:
        fit = self.fit
        forget_users_layers(fit.model.family)
        structure = structure_of(fit)
        if not count_cost(layers_of(fit.model), structure).items() <= fit.cost.items():
            raise InputError(f"the code of {fit.model.family} changed after the fit; fit it again")
        check_planned_cost(fit)
        contents = data_contents(fit.data.name, self.dataset) | model_contents(fit)
        spec = replace(spec, contents=contents)
        if not planned:
            adopt_runs(fit, self.dataset)
            return placed(spec, seeds)
        for run in (spec, *placed(spec, seeds)):
            if run.digest == planned.path.parent.name.rpartition("-")[2]:
                return [run]
        raise InputError(
            "its data, model code, teacher or initial weights changed after the sweep was "
            "planned; the same command plans it anew"
        )

    def _data(self, run: RunSpec) -> Data:
        loader = Loader(self.config, self.fit.data, self.device, self.world.shard)
        with memory_used_by(run.path):
            return self.cache.get("batches", self.fit, lambda: loader.data(self.dataset))

    def train(self, callback: Callback | None) -> list[Result]:
        self._say(describe_fit(self.fit))
        if self.config.online_flops and self.world.is_main:
            self._say(audit(self.fit))
        results = []
        for run in self.runs:
            results.append(self._finished(run) or self._train(run, callback))
            if self.world.any(time.monotonic() > self.deadline):
                break
        waiting = len(self.runs) - len(results)
        self._say(
            f"\n{describe_results(results)}" + (f"\n{waiting} seed(s) not begun" if waiting else "")
        )
        self._say(f"runs are in {results[0].folder.parent}")
        return results

    def _finished(self, run: RunSpec) -> Result | None:
        result = self.world.on_main(RunFolder(run.path).finished)
        if result:
            ranks = result.record["hardware"]["ranks"]
            other = f", on {ranks} rank(s)" if ranks != self.world.size else ""
            self._say(f"\nseed {run.seed} has {result.status} already{other}: {result.folder}")
        return result

    def _train(self, run: RunSpec, callback: Callback | None) -> Result:
        self._data(run)  # While a signal still ends the job at once.
        with StopSignals() as signals, training_setup(self.device, self.config):
            result = run_to_end(self.turns(run, callback, lambda: bool(signals.received)))
            # A signal to any one rank ends the job on all.
            numbers = self.world.gather(torch.tensor([signals.received or 0]))
            signals.received = signals.received or int(numbers.max())
        return result

    def turns(
        self, run: RunSpec, callback: Callback | None, must_stop: Callable[[], bool]
    ) -> Turns[Result]:
        """The caller sets torch up, and minds the signals."""
        data = self._data(run)
        with ExitStack() as stack, memory_used_by(run.path):
            self.world.on_main(lambda: stack.enter_context(RunFolder(run.path).locked()))
            # Another process may have finished it while this one loaded the data.
            if result := self._finished(run):
                return result
            objective = self.own_loss.objective(data) if self.own_loss else None
            training = Run(run, self.dataset, data, self.weights, objective, self.world).train(
                callback, lambda: must_stop() or time.monotonic() > self.deadline
            )
            return (yield from training)

    def _say(self, text: str) -> None:
        if self.world.is_main and self.config.log_dest == "stdout":
            print(text, flush=True)
