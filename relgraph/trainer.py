"""`relgraph.train` finds the folder of each seed of a fitted model, and trains what is missing.

A stored run whose record is incomplete is repeated in part. If that gives the figures which it
recorded, it is adopted, and counts as a run of today's settings. Otherwise a new run trains.
"""

import io
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, memory_used_by
from relgraph.common.problems import Score, scoring_in
from relgraph.common.system import StopSignals
from relgraph.common.text import muted
from relgraph.config.checks import check_batch_splits
from relgraph.config.schema import Config, flatten, updated
from relgraph.datasets.examples import scanning_once
from relgraph.datasets.sources import SOURCES
from relgraph.fits import fit as fit_config
from relgraph.fitting.build import audit, build_model
from relgraph.fitting.fitted import Fit, describe_fit, structure_of
from relgraph.fitting.fitter import check_planned_cost
from relgraph.fitting.registrations import holding_code
from relgraph.fitting.specs import forget_users_layers, layers_of
from relgraph.loaders.loader import Data, DataCache, Loader
from relgraph.loaders.reading import read_dataset
from relgraph.methods.distillation import distillation
from relgraph.models.cost import count_cost
from relgraph.runs import migrate
from relgraph.runs.finding import TaskFolder, check_belongs_to
from relgraph.runs.folder import RunFolder, check_writable
from relgraph.runs.identity import UNTUNED, RunSpec, Tuning, data_contents, specify_run
from relgraph.runs.record import Result, read_result
from relgraph.runs.stored import StoredRun, open_run
from relgraph.runs.weights import initial_weights
from relgraph.training import ranks
from relgraph.training.loop import Diverged, Loop
from relgraph.training.ranks import ALONE, World
from relgraph.training.run import Callback, Evaluation, Run
from relgraph.training.runtime import Turns, run_to_end, training_setup

log = logging.getLogger(__name__)
StopCheck = Callable[[], bool]


class PlannedRun(NamedTuple):
    """A sweep settles a run's folder, its digest and its part in tuning before it starts."""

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
    config, world = fit.given, ranks.launched_world(fit.given.num_gpus)
    check_batch_splits(config, max(world.size, config.num_gpus))
    if world.size > 1:
        return _train_as_rank(fit, callback, DataCache(), planned, world)
    check_writable(config.out_dir)
    if config.num_gpus <= 1:
        return _train_as_rank(fit, callback, cache, planned, world)
    ranks.check_local_ranks(config, config.num_gpus)
    work = partial(_train_as_spawned, fit, planned, callback is not None)
    return ranks.run_ranks(work, config.num_gpus, partial(_answer, fit, callback))


def train_in_turns(
    fit: Fit, callback: Callback, cache: DataCache, planned: PlannedRun, must_stop: StopCheck
) -> Turns[Result]:
    """Train a sweep's run that shares its process with others, yielding between steps."""
    check_batch_splits(fit.given, 1)
    with holding_code(fit.given):
        job = Job(fit, cache, planned)
        spec = job.runs()[planned.folder]
        return (yield from job.turns(spec, planned.folder, callback, must_stop))


def _train_as_rank(
    fit: Fit, callback: Callback | None, cache: DataCache, planned: PlannedRun | None, world: World
) -> list[Result]:
    with ranks.process_group(world, fit.given), holding_code(fit.given):
        return Job(fit, cache, planned, world).train(callback)


def _train_as_spawned(
    fit: Fit, planned: PlannedRun | None, has_callback: bool, world: World, ask: ranks.Ask
) -> list[Result]:
    """Train as a spawned rank. The callback stays in the parent, so the weights are sent there."""

    def callback(record: Evaluation) -> object:
        torch.save(record.model.state_dict(), weights := io.BytesIO())
        return ask((record, weights.getvalue()))

    return _train_as_rank(fit, callback if has_callback else None, DataCache(), planned, world)


def _answer(fit: Fit, callback: Callback | None, question: tuple[dict[str, Any], bytes]) -> object:
    record, weights = question

    def model() -> torch.nn.Module:
        copy = build_model(fit, record["train_seed"]).eval()
        copy.load_state_dict(torch.load(io.BytesIO(weights), "cpu", weights_only=True))
        return copy

    return callback and callback(Evaluation(record, model))


class Job:
    """A job holds what a model's seeds share. Making one checks all input, and writes nothing."""

    def __init__(
        self, fit: Fit, cache: DataCache, planned: PlannedRun | None, world: World = ALONE
    ) -> None:
        self.fit, self.cache, self.planned, self.world = fit, cache, planned, world
        self.config = config = fit.given
        self.device = world.device(config)
        self.deadline = time.monotonic() + 60 * (config.train.stop_after_minutes or math.inf)
        if world.size > 1 and SOURCES[fit.data.name].torchvision_name:
            world.on_main(lambda: read_dataset(config, fit.data).origin)  # Only one may download.
        self.dataset = cache.get("dataset", fit, lambda: read_dataset(config, fit.data))
        self.spec = world.on_main(self._specify)
        self.weights = world.on_main(lambda: initial_weights(fit)) if config.train.weights else None
        self.make_objective = distillation(fit, self.dataset)

    def _specify(self) -> RunSpec:
        fit, tuning = self.fit, self.planned.tuning if self.planned else UNTUNED
        forget_users_layers(fit.model.family)
        if not count_cost(layers_of(fit.model), structure_of(fit)).items() <= fit.cost.items():
            raise InputError(f"the code of {fit.model.family} changed after the fit; fit it again")
        check_planned_cost(fit)
        return specify_run(fit, data_contents(fit.data.name, self.dataset), self.world.size, tuning)

    def runs(self) -> dict[RunFolder, RunSpec]:
        """Return the run of each seed, by its folder."""
        spec = self.spec
        if self.planned is None:
            task = TaskFolder(TaskFolder.path_of(spec))
            if task.incomplete_runs(spec):
                adopt(task, spec)
            model, end = task.model(spec), self.config.rgraph.seed_train_end
            runs = {model.run(seed): replace(spec, seed=seed) for seed in range(spec.seed, end)}
        elif self.planned.digest == spec.digest:
            runs = {self.planned.folder: spec}
        else:
            raise InputError(
                "its data, code, teacher or initial weights changed after the sweep was planned; "
                "the same command plans it anew"
            )
        for folder, run in runs.items():
            check_belongs_to(folder, run)
        return runs

    def train(self, callback: Callback | None) -> list[Result]:
        """Train each run that has not finished, until the config's time is up."""
        runs = self.world.on_main(self.runs)
        self._say(describe_fit(self.fit))
        if self.config.online_flops and self.world.is_main:
            self._say(audit(self.fit))
        results = []
        for folder, spec in runs.items():
            results.append(self._finished(folder) or self._train(spec, folder, callback))
            if self.world.any(time.monotonic() > self.deadline):
                break
        self._say("\n" + "\n".join(_summary(results)))
        if waiting := len(runs) - len(results):
            self._say(f"{waiting} seed(s) not begun")
        places = dict.fromkeys(str(result.folder.parent) for result in results)
        self._say(f"runs are in {' and '.join(places)}")
        return results

    def _finished(self, folder: RunFolder) -> Result | None:
        result = self.world.on_main(lambda: read_result(folder))
        if result:
            self._say(f"\nseed {result.train_seed} has {result.status} already: {result.folder}")
        return result

    def _train(self, spec: RunSpec, folder: RunFolder, callback: Callback | None) -> Result:
        self._data(folder)  # While it loads, a signal still ends the job at once.
        with StopSignals() as signals, training_setup(self.device, self.config):
            result = run_to_end(self.turns(spec, folder, callback, lambda: bool(signals.received)))
            # A signal to any one rank ends the job on all.
            numbers = self.world.gather(signals.received or 0)
            signals.received = signals.received or max(numbers)
        return result

    def turns(
        self, spec: RunSpec, folder: RunFolder, callback: Callback | None, must_stop: StopCheck
    ) -> Turns[Result]:
        """Train one run, yielding between steps. The caller sets torch up and handles signals."""
        self._data(folder)  # Bad data must leave no folder behind.
        with ExitStack() as stack, memory_used_by(folder.path):
            self.world.on_main(lambda: stack.enter_context(folder.locked()))
            # Another process may have finished it while this one loaded the data.
            if result := self._finished(folder):
                return result
            run = self.make_run(spec, folder)
            training = run.train(callback, lambda: must_stop() or time.monotonic() > self.deadline)
            return (yield from training)

    def _data(self, folder: RunFolder) -> Data:
        loader = Loader(self.config, self.fit.data, self.device, self.world.shard)
        with memory_used_by(folder.path):
            return self.cache.get("batches", self.fit, lambda: loader.data(self.dataset))

    def make_run(self, spec: RunSpec, folder: RunFolder) -> Run:
        data = self._data(folder)
        objective = self.make_objective(data) if self.make_objective else None
        return Run(spec, folder, self.dataset, data, self.weights, objective, self.world)

    def _say(self, text: str) -> None:
        if self.world.is_main and self.config.log_dest == "stdout":
            print(text, flush=True)


def _summary(results: list[Result]) -> Iterator[str]:
    """Yield a line for each unfinished seed, and the mean and deviation over the others."""
    finished = []
    for result in results:
        if result.status == "finished":
            finished.append(result.record)
        else:
            yield f"seed {result.train_seed} {result.status} and is not counted"
    if not finished:
        return

    def spread(score: Score, name: str) -> str:
        values = [record[name] for record in finished]
        std = f" +/- {statistics.stdev(values):{score.form}}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):{score.form}}{std}{score.unit}"

    scoring = scoring_in(finished[0])
    if (lead := scoring.lead).name in finished[0]:
        scores = ", ".join(f"{s.label} {spread(s, s.name)}" for s in scoring.scores)
        seeds = f"{len(finished)} seeds" if len(finished) > 1 else "1 seed, so no deviation"
        yield f"{scores} ({seeds})"
    if (name := f"ema_{lead.name}") in finished[0]:
        yield f"with averaged weights: {spread(lead, name)}"
    if (name := lead.on(validation=True)) in finished[0]:
        yield f"on the validation {scoring.examples}: {spread(lead, name)}"


def adopt(task: TaskFolder, wanted: RunSpec) -> None:
    """Adopt or reject each of the task's incomplete runs, so that new runs are pooled rightly."""
    cache, today = DataCache(), flatten(wanted.fit.given)
    this_machine = {name: today[name] for name in ("DATA.ROOT", "DEVICE", "OUT_DIR")}
    for folder in task.take_incomplete(wanted):
        try:
            _adopt_or_reject(open_run(folder.path), this_machine, cache)
        except InputError as error:
            log.warning("%s is not pooled with new runs: %s", folder.path, error)
    task.scan()


def _adopt_or_reject(stored: StoredRun, this_machine: dict[str, Any], cache: DataCache) -> None:
    record, folder = stored.record, stored.folder
    fit = replace(stored.fit, given=updated(stored.fit.given, this_machine))
    with muted():
        job = Job(fit, cache, PlannedRun(folder, record.digest, record.tuning))
    settings = job.spec.settings
    changed = {n for n in settings | record.settings if settings.get(n) != record.settings.get(n)}
    if not changed <= record.unrecorded or migrate.was_rejected(folder, settings):
        return
    # Only training shows an optimiser, or a layer that acts at random.
    epochs = int(any(name.endswith("_code") for name in changed))
    with training_setup(job.device, job.config):
        is_same = _gives_its_figures(job.make_run(job.spec, folder), epochs)
    if is_same:
        migrate.adopt(folder, settings)
    else:
        log.warning("%s gives other figures today, and is not pooled with new runs", folder.path)
        migrate.reject(folder, settings)


def _gives_its_figures(run: Run, epochs: int) -> bool:
    """Compare the run's first epochs, its optimiser's options and its last evaluation."""
    saved = run.folder.step_checkpoints()
    if not saved:
        return False
    state = run.checkpoints.read(saved[-1])
    history, groups = state["progress"]["history"], run.learner.state_dict().get("groups", [])
    loop = Loop(run.learner, run.data.train, run.spec.seed, run.evaluate)
    loop.wants_pause = lambda progress: progress.epochs_done >= epochs
    try:
        loop.run()
        run.learner.load_state_dict(state)
    except (Diverged, RuntimeError, ValueError):
        return False
    pairs = list(zip(loop.progress.history, history, strict=False))
    if not state["progress"]["losses"]:  # It was saved at the end of an epoch.
        pairs.append((run.evaluate(history[-1]["epoch"]), history[-1]))
    for ours, theirs in zip(groups, state.get("groups", []), strict=False):
        if ours | {"lr": 0} != theirs | {"lr": 0}:
            return False
    # Machines round differently. A larger difference means other code, or at least a doubt.
    return len(history) > epochs and all(
        math.isclose(found[name] or 0, recorded[name] or 0, rel_tol=1e-4)
        for found, recorded in pairs
        for name in (found.keys() & recorded.keys()) - {"time", "train_seconds"}
    )
