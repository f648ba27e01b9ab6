"""One run of a sweep, as it is handed to a worker."""

import enum
from contextlib import suppress
from typing import NamedTuple

from relgraph.common.errors import InputError
from relgraph.config.schema import epochs_of
from relgraph.fitting.fitted import Fit
from relgraph.runs.folder import RunFolder, write_json
from relgraph.runs.identity import Tuning


class Outcome(enum.Enum):
    """How a worker's attempt at a run ended."""

    ENDED = "its folder says how"
    BUSY = "another process holds its folder"
    CROWDED = "it ran out of memory beside other runs"


class SweepRun(NamedTuple):
    """All that a worker needs in order to train one run."""

    fit: Fit
    seed: int
    folder: RunFolder
    until_epoch: int | None
    """The epoch at which successive halving pauses it."""
    seconds: float
    """An estimate of its training time."""
    label: str = ""
    """What tells its model from the others of the sweep."""
    digest: str = ""
    """The digest of its settings when it was planned."""
    tuning: Tuning = Tuning()
    alone: bool = False
    """Whether it must have its worker to itself."""

    def is_done(self) -> bool:
        if self.folder.result.exists():
            return True
        return self.until_epoch is not None and last_epoch(self.folder) >= self.until_epoch

    def share_done(self) -> float:
        epochs = self.until_epoch or epochs_of(self.fit.given.optim)
        return min(1, self.folder.read_progress().epochs / epochs)


def last_epoch(folder: RunFolder) -> int:
    """Return the last evaluated epoch. A damaged file gives 0, as resuming writes it anew."""
    with suppress(InputError):
        return max((record["epoch"] for record in folder.read_evaluations()), default=0)
    return 0


def mark_failed(folder: RunFolder, error: str, details: str = "") -> None:
    """Record why a run failed. The first error stays, as other ranks' errors follow from it."""
    folder.path.mkdir(parents=True, exist_ok=True)
    if not folder.failure.exists():
        write_json(folder.failure, {"error": error, "details": details})
