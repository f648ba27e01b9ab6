"""How far a run is, as its folder tells it."""

import json
import os
import re
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.runs.folder import RunFolder
from relgraph.runs.records import read_record

LOG_TAIL_BYTES = 4096
_PROGRESS_LINE = re.compile(r"^epoch +(\d+)/\d+(?:  step (\d+)/(\d+))?.*(?=\n)", re.MULTILINE)


class LoggedProgress(NamedTuple):
    epochs: float = 0
    line: str = "starting"


def state_of(folder: RunFolder) -> tuple[str, dict[str, Any]]:
    """The state, with the record that tells it."""
    try:
        if result := folder.finished():
            if result.status == "finished":
                return "done", result.record
            step = result.record["diverged_step"]
            return "diverged", result.record | {"error": f"the loss is not finite at step {step}"}
        if not folder.path.exists():
            return "pending", {}
        if folder.is_locked():
            return "running", {}
        if folder.failure.exists():
            return "failed", read_record(folder.failure, ("error",))
    except InputError as error:
        return "failed", {"error": str(error)}
    return "pruned" if folder.pruned.exists() else "pending", {}


def evaluations_in(folder: RunFolder) -> list[dict[str, Any]]:
    """Whole lines only: a run that is under way, or was killed, may have left half of one."""
    try:
        text = folder.metrics.read_text() if folder.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]
    except ValueError as error:
        raise InputError(f"{folder.metrics} is damaged: {error}") from None


def latest_progress(folder: RunFolder) -> LoggedProgress:
    """From the log, the only file that grows between evaluations."""
    try:
        with folder.log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            *_, last = _PROGRESS_LINE.finditer(file.read().decode(errors="replace"))
    except (OSError, ValueError):
        return LoggedProgress()
    epoch, step, steps = (int(number or 1) for number in last.groups())
    return LoggedProgress(epoch - 1 + step / steps, last[0].strip())
