"""Runs a sweep in a bounded pool of processes on this machine."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Self

from relgraph.launch.progress import Display
from relgraph.launch.slots import Slot
from relgraph.launch.work import Work, Worker, mark_failed
from relgraph.notes import LOGGER, Notes, said_so_far
from relgraph.workflows.children import bind_to_parent, cause_of_death
from relgraph.workflows.signals import StopSignals

POLL_SECONDS = 0.2
BUSY_WAIT_SECONDS = 1.0


class _Process:
    """A worker, started when it is first needed and again if it dies."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.work: Work | None = None
        self.process: BaseProcess | None = None

    def give(self, work: Work) -> None:
        if self.process is None or not self.process.is_alive():
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(self.slot, theirs, said_so_far()))
            self.process.start()
            theirs.close()
        self.work = work
        with contextlib.suppress(BrokenPipeError):  # Its death is noticed when it does not answer.
            self.pipe.send(work)


class LocalPool:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.workers = [_Process(slot) for slot in slots]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            if worker.process:
                worker.process.kill()
                worker.process.join()

    def run(self, works: Sequence[Work], display: Display) -> None:
        """A run that another process holds is tried again, until one of the two has done it."""
        queue = deque((0.0, work) for work in works)
        with StopSignals() as signals:
            while not signals.received and (queue or self._busy()):
                for worker in self.workers:
                    while worker.work is None and queue and queue[0][0] <= time.monotonic():
                        work = queue.popleft()[1]
                        if work.is_done():
                            display.run_ended(work)
                        else:
                            worker.give(work)
                for work, has_ended in self._answers(signals):
                    if has_ended:
                        display.run_ended(work)
                    else:
                        queue.append((time.monotonic() + BUSY_WAIT_SECONDS, work))
                display.tick(worker.work for worker in self.workers if worker.work)
            if signals.received:
                display.say("saving the runs under way; the same command goes on")
                self._let_save()

    def _busy(self) -> list[_Process]:
        return [worker for worker in self.workers if worker.work]

    def _answers(self, signals: StopSignals) -> list[tuple[Work, bool]]:
        ready = wait([worker.pipe for worker in self._busy()], POLL_SECONDS)
        answers = []
        for worker in self._busy():
            if worker.pipe in ready and worker.work and worker.process:
                try:
                    answers.append((worker.work, worker.pipe.recv()))
                except (EOFError, OSError):
                    cause = cause_of_death(worker.process)
                    if not signals.received:
                        mark_failed(worker.work.folder, f"its process {cause}")
                        answers.append((worker.work, True))
                worker.work = None
        return answers

    def _let_save(self) -> None:
        processes = [worker.process for worker in self._busy() if worker.process]
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()


def _serve(slot: Slot, pipe: Connection, said: set[str]) -> None:
    LOGGER.addHandler(Notes(said))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # While idle, it waits for the parent's word.
    bind_to_parent(pipe)
    os.environ["OMP_NUM_THREADS"] = str(slot.threads)
    if slot.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpus
    worker = Worker(slot.threads)
    with contextlib.suppress(EOFError, KeyboardInterrupt, SystemExit):
        while True:
            pipe.send(worker.do(pipe.recv()))
    os._exit(0)  # All is saved; tearing torch down would only take time.
