"""How far a run is, as its folder tells it."""

import enum
import json
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.runs.folder import RunFolder
from relgraph.runs.records import read_record


class State(enum.Enum):
    """With the words that `status` and a report have for each."""

    FINISHED = "done", "finished"
    RUNNING = "running", "unfinished"
    PAUSED = "pending", "unfinished"
    NOT_STARTED = "pending", "not started"
    PRUNED = "pruned", "pruned"
    FAILED = "failed", "failed"
    DIVERGED = "diverged", "diverged"

    def __init__(self, in_status: str, in_report: str) -> None:
        self.in_status, self.in_report = in_status, in_report


class RecordedProgress(NamedTuple):
    epochs: float = 0
    line: str = "starting"
    """What the run last said of it."""


def state_of(folder: RunFolder) -> tuple[State, dict[str, Any]]:
    """The state, with the record that tells it."""
    try:
        if result := folder.finished():
            if result.status == "finished":
                return State.FINISHED, result.record
            error = f"the loss is not finite at step {result.record['diverged_step']}"
            return State.DIVERGED, result.record | {"error": error}
        if not folder.path.exists():
            return State.NOT_STARTED, {}
        if folder.is_locked():
            return State.RUNNING, {}
        if folder.failure.exists():
            return State.FAILED, read_record(folder.failure, ("error",))
    except InputError as error:
        return State.FAILED, {"error": str(error)}
    if folder.pruned.exists():
        return State.PRUNED, {}
    return State.PAUSED if folder.manifest.exists() else State.NOT_STARTED, {}


def evaluations_in(folder: RunFolder) -> list[dict[str, Any]]:
    """Whole lines only: a run that is under way, or was killed, may have left half of one."""
    try:
        text = folder.metrics.read_text() if folder.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]
    except ValueError as error:
        raise InputError(f"{folder.metrics} is damaged: {error}") from None


def latest_progress(folder: RunFolder) -> RecordedProgress:
    """A run that keeps no such record is as far as its last evaluation."""
    try:
        if folder.progress.exists():
            record = read_record(folder.progress, RecordedProgress._fields)
            return RecordedProgress(record["epochs"], record["line"])
        epoch = evaluations_in(folder)[-1]["epoch"]
    except (InputError, IndexError):
        return RecordedProgress()
    return RecordedProgress(epoch, f"epoch {epoch}")


def read_tuning(folder: RunFolder, repeat: int) -> dict[str, Any]:
    """What a sweep recorded of the trials behind a final run. Empty if that is lost."""
    try:
        return read_record(folder.tuning(repeat), ("trials", "scores", "warnings"))
    except InputError:
        return {}
