"""A process that does the runs of a sweep, on any machine."""

import math
import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from relgraph.common.errors import (
    DeviceFailed,
    InputError,
    explain,
    is_device_error,
    is_out_of_memory,
)
from relgraph.common.system import StopSignals, import_plugins
from relgraph.config.schema import updated
from relgraph.fitting.fitted import Fit
from relgraph.loaders.loader import DataCache
from relgraph.runs.folder import RunBusy
from relgraph.sweeps.plan import Outcome, SweepRun, mark_failed
from relgraph.trainer import PlannedRun, train_fit, train_in_turns
from relgraph.training.run import Callback
from relgraph.training.runtime import Stream, Turns, device_setup, pick_device, torch_settings


class Worker:
    """Trains runs, loading their data only once.

    An error stops only its own run, and is left in that run's folder. After `DeviceFailed`, though,
    the process is of no more use.
    """

    def __init__(self, threads: int, streams: int = 1) -> None:
        import_plugins()
        torch.set_num_threads(threads)
        self.cache, self.stream_count = DataCache(), streams
        self._streams: list[Stream] = []

    def do(self, work: SweepRun) -> Outcome:
        try:
            train_fit(_as_one_run(work), _pause_of(work), self.cache, _planned(work))
        except Exception as error:
            return _outcome_of(error, work, is_alone=True)
        return Outcome.ENDED

    def interleave(
        self,
        first: SweepRun,
        take: Callable[[], SweepRun | None],
        report: Callable[[SweepRun, Outcome], None],
    ) -> None:
        """Train a run on each stream, in turns, until none is left and `take` has no other."""
        device = pick_device(_as_one_run(first).given.device)
        self._streams = self._streams or [Stream(device) for _ in range(self.stream_count)]
        under_way: dict[Stream, tuple[SweepRun, Turns[object]]] = {}
        with StopSignals() as signals, device_setup(device):

            def begin(work: SweepRun) -> None:
                stream = next(stream for stream in self._streams if stream not in under_way)
                given = _as_one_run(work), _pause_of(work), self.cache, _planned(work)
                under_way[stream] = work, train_in_turns(*given, lambda: bool(signals.received))

            begin(first)
            while under_way:
                for stream, (work, turns) in list(under_way.items()):
                    if outcome := _take_turn(work, turns, stream):
                        del under_way[stream]
                        if not signals.received:
                            report(work, outcome)
                has_room = len(under_way) < self.stream_count and not signals.received
                if has_room and (another := take()):
                    begin(another)


def _take_turn(work: SweepRun, turns: Turns[object], stream: Stream) -> Outcome | None:
    try:
        with stream.current(), torch_settings(work.fit.given):
            return next(turns, Outcome.ENDED)
    except Exception as error:
        return _outcome_of(error, work, work.alone)


def _outcome_of(error: Exception, work: SweepRun, is_alone: bool) -> Outcome:
    """Record a run's error. After a device error among several runs, each is retried alone."""
    if isinstance(error, RunBusy):
        return Outcome.BUSY
    if is_out_of_memory(error) and not is_alone:
        return Outcome.CROWDED
    is_plain = isinstance(error, InputError | OSError)
    summary = explain(error) or (str(error) if is_plain else f"{type(error).__name__}: {error}")
    if is_alone or not is_device_error(error):
        mark_failed(work.folder, summary, traceback.format_exc())
    if is_device_error(error):
        raise DeviceFailed(summary) from error
    return Outcome.ENDED


def _planned(work: SweepRun) -> PlannedRun:
    return PlannedRun(work.folder, work.digest, work.tuning)


def _pause_of(work: SweepRun) -> Callback:
    return lambda record: record["epoch"] >= (work.until_epoch or math.inf)


def _as_one_run(work: SweepRun) -> Fit:
    config = work.fit.given
    values = {
        "RGRAPH.SEED_TRAIN_START": work.seed,
        "RGRAPH.SEED_TRAIN_END": work.seed + 1,
        "LOG_DEST": "file",
        "LABEL": work.label,
        "DEVICE": config.device.partition(":")[0],  # A worker sees only its own GPUs.
        "TRAIN.EVAL_PERIOD": math.gcd(config.train.eval_period, work.until_epoch or 0),
    }
    return replace(work.fit, given=updated(config, values))
