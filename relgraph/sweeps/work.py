"""One run of a sweep, as it is handed to a worker."""

import enum
from contextlib import suppress
from typing import NamedTuple

from relgraph.common.errors import InputError
from relgraph.config.length import epochs_of
from relgraph.fitting.fitted import Fit
from relgraph.runs.folder import RunFolder
from relgraph.runs.records import write_record
from relgraph.runs.states import evaluations_in, latest_progress


class Outcome(enum.Enum):
    ENDED = "its folder says how"
    BUSY = "another process holds its folder"
    CROWDED = "it ran out of memory beside other runs"


class SweepRun(NamedTuple):
    fit: Fit
    seed: int
    folder: RunFolder
    until_epoch: int | None
    """Where successive halving pauses it."""
    seconds: float
    """An estimate."""
    label: str = ""
    """What tells its model from the others of the sweep."""
    alone: bool = False
    """Whether it must have its worker to itself."""

    def is_done(self) -> bool:
        if self.folder.result.exists():
            return True
        return self.until_epoch is not None and last_epoch(self.folder) >= self.until_epoch

    def share_done(self) -> float:
        epochs = self.until_epoch or epochs_of(self.fit.given.optim)
        return min(1, latest_progress(self.folder).epochs / epochs)


def last_epoch(folder: RunFolder) -> int:
    """Resuming writes a damaged file of metrics anew."""
    with suppress(InputError):
        return max((record["epoch"] for record in evaluations_in(folder)), default=0)
    return 0


def mark_failed(folder: RunFolder, error: str, details: str = "") -> None:
    """The first error stays: those of other ranks only follow from it."""
    folder.path.mkdir(parents=True, exist_ok=True)
    if not folder.failure.exists():
        write_record(folder.failure, {"error": error, "details": details})
