"""One run of a sweep, as a worker on any machine does it."""

import math
import traceback
from dataclasses import replace
from typing import NamedTuple

from relgraph.config.tree import updated
from relgraph.errors import InputError
from relgraph.runs.fit import Fit
from relgraph.runs.folder import RunBusy, RunFolder
from relgraph.runs.records import write_record
from relgraph.runs.states import evaluations_in, latest_progress


class Work(NamedTuple):
    fit: Fit
    seed: int
    folder: RunFolder
    until_epoch: int | None
    """Where successive halving pauses it."""
    seconds: float
    """An estimate."""

    def is_done(self) -> bool:
        if self.folder.result.exists():
            return True
        return self.until_epoch is not None and last_epoch(self.folder) >= self.until_epoch

    def share_done(self) -> float:
        epochs = self.until_epoch or self.fit.given.optim.max_epoch
        return min(1, latest_progress(self.folder).epochs / epochs)


def last_epoch(folder: RunFolder) -> int:
    return max((record["epoch"] for record in evaluations_in(folder)), default=0)


def mark_failed(folder: RunFolder, error: str, details: str = "") -> None:
    """The first error stays: those of other ranks only follow from it."""
    folder.path.mkdir(parents=True, exist_ok=True)
    if not folder.failure.exists():
        write_record(folder.failure, {"error": error, "details": details})


class Worker:
    """Does one run after another, and loads their data once."""

    def __init__(self, threads: int) -> None:
        import torch

        from relgraph.plugins import import_plugins
        from relgraph.workflows.job import DataCache

        import_plugins()
        torch.set_num_threads(threads)
        self.cache = DataCache()

    def do(self, work: Work) -> bool:
        """An error stops only this run, and is left in its folder. False if the run is busy."""
        from relgraph.workflows.train import train_fit

        until = work.until_epoch or math.inf
        try:
            train_fit(_as_one_run(work), lambda record: record["epoch"] >= until, self.cache)
        except RunBusy:
            return False
        except Exception as error:
            is_plain = isinstance(error, InputError | OSError)
            summary = str(error) if is_plain else f"{type(error).__name__}: {error}"
            mark_failed(work.folder, summary, traceback.format_exc())
        return True


def _as_one_run(work: Work) -> Fit:
    config = work.fit.given
    values = {
        "RGRAPH.SEED_TRAIN_START": work.seed,
        "RGRAPH.SEED_TRAIN_END": work.seed + 1,
        "LOG_DEST": "file",
        "DEVICE": config.device.partition(":")[0],  # A worker sees only its own GPUs.
        "TRAIN.EVAL_PERIOD": math.gcd(config.train.eval_period, work.until_epoch or 0),
    }
    return replace(work.fit, given=updated(config, values))
