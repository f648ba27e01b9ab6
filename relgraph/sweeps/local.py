"""Runs a sweep in a bounded pool of processes on this machine."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple, Self

from relgraph.common.errors import DeviceFailed, InputError
from relgraph.common.system import (
    StopSignals,
    cause_of_death,
    set_up_child,
    usable_cores,
    without_main,
)
from relgraph.common.text import LOGGER, said_so_far
from relgraph.config.schema import Config
from relgraph.config.tree import LaunchConfig
from relgraph.runs.folder import RunFolder
from relgraph.sweeps.progress import Display
from relgraph.sweeps.work import Outcome, SweepRun, mark_failed

MAX_GPU_THREADS = 8


class Allocation(NamedTuple):
    """What one worker may use."""

    threads: int
    """For each of its ranks."""
    gpus: str | None
    """Its `CUDA_VISIBLE_DEVICES`."""
    streams: int = 1


def local_slots(launch: LaunchConfig, configs: Sequence[Config]) -> list[Allocation]:
    """The threads never depend on how much is left to do, as they decide a result's last bits."""
    if len(devices := sorted({config.device.lower() for config in configs})) > 1:
        raise InputError(f"the configs use {' and '.join(devices)}; set one DEVICE for all")
    widest = max(configs, key=lambda config: config.num_gpus)
    ranks, gpus = max(1, widest.num_gpus), _gpus(widest)
    if launch.streams > 1 and (ranks > 1 or gpus == [""]):
        raise InputError("LAUNCH.STREAMS needs NUM_GPUS 1, and CUDA or a CPU; set it to 1")
    if gpus is None:
        threads = launch.threads or 1
        return [Allocation(threads, None, launch.streams)] * (
            launch.workers or max(1, usable_cores() // (threads * ranks))
        )
    groups = [",".join(gpus[at : at + ranks]) for at in range(0, len(gpus) - ranks + 1, ranks)]
    shares = (groups * launch.runs_per_gpu)[: launch.workers or None]
    threads = launch.threads or max(
        1, min(MAX_GPU_THREADS, usable_cores() // (len(shares) * ranks))
    )
    return [Allocation(threads, share or None, launch.streams) for share in shares]


def _gpus(config: Config) -> list[str] | None:
    """The ids to deal out, of which Apple's GPU has none; None for the CPU."""
    if config.device.lower() == "cpu":
        return None
    import torch

    from relgraph.training.ranks import check_local_ranks
    from relgraph.training.runtime import pick_device

    check_local_ranks(config, config.num_gpus)
    device = pick_device(config.device)
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return [""]
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    ids = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    return ids if device.index is None else ids[device.index :][: max(1, config.num_gpus)]


POLL_SECONDS = 0.2
BUSY_WAIT_SECONDS = 1.0
MAX_GPU_FAILURES = 3
"""Device errors in a row, after which a GPU is retired."""


class _Process:
    """A worker, started when it is first needed and again if it dies."""

    def __init__(self, slot: Allocation) -> None:
        self.slot = slot
        self.works: dict[RunFolder, SweepRun] = {}
        self.process: BaseProcess | None = None

    def has_room_for(self, work: SweepRun) -> bool:
        works = [work, *self.works.values()]
        return len(works) <= (1 if any(each.alone for each in works) else self.slot.streams)

    def give(self, work: SweepRun) -> None:
        if not self.works and (self.process is None or not self.process.is_alive()):
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(self.slot, theirs, said_so_far()))
            with without_main():
                self.process.start()
            theirs.close()
        self.works[work.folder] = work
        with contextlib.suppress(BrokenPipeError):  # Its death is noticed when it does not answer.
            self.pipe.send(work)


class LocalPool:
    def __init__(self, slots: Sequence[Allocation]) -> None:
        self.workers = [_Process(slot) for slot in slots]
        self.failures: Counter[str | None] = Counter()
        self.queue: deque[tuple[float, SweepRun]] = deque()
        """Each with the time before which it is not handed out."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            if worker.process:
                worker.process.kill()
                worker.process.join()

    def run(self, works: Sequence[SweepRun], display: Display) -> None:
        """A run that another process holds is tried again, until one of the two has done it."""
        self.queue = deque((0.0, work) for work in works)
        with StopSignals() as signals:
            while not signals.received and (self.queue or self._busy()):
                self._hand_out(display)
                ready = wait([worker.pipe for worker in self._busy()], POLL_SECONDS)
                for worker in self._busy():
                    if worker.pipe in ready and not signals.received:
                        self._hear(worker, display)
                display.tick(work for worker in self.workers for work in worker.works.values())
            if signals.received:
                display.say("saving the runs under way; the same command goes on")
                self._let_save()

    def _busy(self) -> list[_Process]:
        return [worker for worker in self.workers if worker.works]

    def _hand_out(self, display: Display) -> None:
        """To the least busy worker first."""
        usable = [w for w in self.workers if self.failures[w.slot.gpus] < MAX_GPU_FAILURES]
        if self.queue and not usable:
            raise DeviceFailed("no GPU is left; once that is mended, the same command goes on")
        while self.queue:
            worker = min(usable, key=lambda each: len(each.works))
            # A run from the far end tells a failing GPU from a task that breaks any.
            end = -1 if self.failures[worker.slot.gpus] else 0
            due, work = self.queue[end]
            if due > time.monotonic() or not worker.has_room_for(work):
                return
            del self.queue[end]
            if work.is_done():
                display.run_ended(work)
            else:
                worker.give(work)

    def _hear(self, worker: _Process, display: Display) -> None:
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            message = None
        if not isinstance(message, tuple):
            self._replace(worker, message, display)
            return
        work, outcome = worker.works.pop(message[0]), message[1]
        if outcome is Outcome.BUSY:
            self.queue.append((time.monotonic() + BUSY_WAIT_SECONDS, work))
        elif outcome is Outcome.CROWDED:
            LOGGER.warning("runs that ran out of memory are tried alone; lower LAUNCH.STREAMS")
            self.queue.append((0.0, work._replace(alone=True)))
        else:
            if self.failures[worker.slot.gpus] < MAX_GPU_FAILURES:
                self.failures[worker.slot.gpus] = 0
            display.run_ended(work)

    def _replace(self, worker: _Process, error: DeviceFailed | None, display: Display) -> None:
        """Which of several runs ended their process shows when each is tried alone."""
        assert worker.process
        cause, gpus = cause_of_death(worker.process), worker.slot.gpus
        for work in worker.works.values():
            if work.alone or worker.slot.streams == 1:
                mark_failed(work.folder, str(error or f"its process {cause}"))
                display.run_ended(work)
            else:
                self.queue.appendleft((0.0, work._replace(alone=True)))
        worker.works.clear()
        if error and gpus:
            self.failures[gpus] += 1
            if self.failures[gpus] == MAX_GPU_FAILURES:
                display.say(f"GPU {gpus} is retired after {MAX_GPU_FAILURES} errors: {error}")

    def _let_save(self) -> None:
        processes = [worker.process for worker in self._busy() if worker.process]
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()


def _serve(slot: Allocation, pipe: Connection, said: set[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # While idle, it waits for the parent's word.
    set_up_child(pipe, said)
    os.environ["OMP_NUM_THREADS"] = str(slot.threads)
    if slot.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpus

    from relgraph.sweeps.worker import Worker

    def report(work: SweepRun, outcome: Outcome) -> None:
        pipe.send((work.folder, outcome))

    worker = Worker(slot.threads, slot.streams)
    try:
        while work := pipe.recv():
            if slot.streams == 1:
                report(work, worker.do(work))
            else:
                worker.interleave(work, lambda: pipe.recv() if pipe.poll() else None, report)
    except DeviceFailed as error:
        pipe.send(error)
    except (EOFError, KeyboardInterrupt, SystemExit):
        pass
    os._exit(0)  # All is saved; tearing torch down would only take time.
