"""Starts the ranks of a run on this machine, and ends them all if one fails."""

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from relgraph.common.errors import InputError, RankFailed, explain
from relgraph.common.notes import LOGGER, Notes, said_so_far
from relgraph.common.plugins import import_plugins
from relgraph.common.system import StopSignals, bind_to_parent, cause_of_death, exit_with_parent
from relgraph.training.ranks import Place

T = TypeVar("T")
Ask = Callable[[Any], object]
RankMain = Callable[[Place, Ask], T]

POLL_SECONDS = 0.1


def run_ranks(work: RankMain[T], count: int, answer: Ask) -> T:
    """Run `work` in so many processes, and return the first rank's result.

    `work` is given a function that calls `answer` in this process, which need not be picklable.
    """
    context = multiprocessing.get_context("spawn")
    threads = torch.get_num_threads()
    threads = threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // count)
    ranks: dict[Connection, BaseProcess] = {}
    # Meeting at a file leaves the system to pick free ports, so that two jobs never collide.
    with tempfile.TemporaryDirectory() as folder, StopSignals() as signals:
        try:
            for rank in range(count):
                ours, theirs = context.Pipe()
                place = Place(rank, count, rank, Path(folder, "store").as_uri())
                given = work, place, threads, theirs, said_so_far()
                ranks[ours] = context.Process(target=_rank_main, args=given, name=f"rank {rank}")
                ranks[ours].start()
                theirs.close()
            return cast(T, _supervise(ranks, answer, signals))
        finally:
            for process in ranks.values():
                if process.pid:
                    process.kill()
                    process.join()


def _supervise(ranks: dict[Connection, BaseProcess], answer: Ask, signals: StopSignals) -> Any:
    results: dict[Connection, Any] = {}
    is_forwarded = False
    while running := [pipe for pipe in ranks if pipe not in results]:
        if signals.received and not is_forwarded:
            is_forwarded = True
            for pipe in running:
                ranks[pipe].terminate()
        ready = cast(list[Connection], wait(running, POLL_SECONDS))
        messages = [(*_receive(pipe), pipe) for pipe in ready]
        # A rank that vanished is the cause, and the others' errors only follow from it.
        for kind, content, pipe in sorted(messages, key=lambda message: message[0] != "gone"):
            if kind == "ask":
                pipe.send(bool(answer(content)))
            elif kind == "done":
                results[pipe] = content
            elif signals.received and not isinstance(content, Exception):
                return None  # The signal ended it, and takes effect here too.
            else:
                raise _failure(kind, content, ranks[pipe])
    return results[next(iter(ranks))]


def _receive(pipe: Connection) -> tuple[str, Any]:
    try:
        return cast(tuple[str, Any], pipe.recv())
    except (EOFError, OSError):
        return "gone", None


def _failure(kind: str, content: Any, process: BaseProcess) -> BaseException:
    if kind == "refused":
        return cast(BaseException, content)
    if kind == "failed":
        return RankFailed(f"{process.name} failed, so all ranks were ended:\n{content}")
    return RankFailed(f"{process.name} {cause_of_death(process)}, so all ranks were ended")


def _rank_main(
    work: RankMain[Any], place: Place, threads: int, pipe: Connection, said: set[str]
) -> None:
    LOGGER.addHandler(Notes(said))
    bind_to_parent(pipe)
    torch.set_num_threads(threads)

    def ask(question: Any) -> object:
        pipe.send(("ask", question))
        return pipe.recv()

    try:
        import_plugins()
        pipe.send(("done", work(place, ask)))
    except (InputError, OSError, KeyboardInterrupt, SystemExit) as error:
        pipe.send(("refused", error))
    except Exception as error:
        pipe.send(("failed", explain(error) or traceback.format_exc().rstrip()))
    exit_with_parent()  # Leaving earlier would give the other ranks an error of their own.
