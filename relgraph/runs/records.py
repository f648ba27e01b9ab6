"""The JSON files of a run, and their format version."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.files import check_file, write_text
from relgraph.common.problems import scoring_in

FORMAT_VERSION = 2
MAX_MEGABYTES = 256


class Damaged(InputError):
    pass


@dataclass(frozen=True)
class Result:
    """How a run ended. Errors are percentages at the last evaluation,
    and None if it diverged, is a trial, or is of another problem than classification.
    """

    folder: Path
    status: str
    """`finished`, `diverged`, or `paused` for a run that the same command will continue."""
    train_seed: int
    top1_err: float | None
    top5_err: float | None
    record: dict[str, Any] = field(repr=False)
    """All of `result.json`, which a paused run does not have yet."""

    @property
    def scores(self) -> dict[str, float | None]:
        """Those of its problem, the leading one first."""
        return {score.name: self.record.get(score.name) for score in scoring_in(self.record).scores}


def as_result(folder: Path, record: dict[str, Any]) -> Result:
    errors = record.get("top1_err"), record.get("top5_err")
    return Result(folder, record["status"], record["train_seed"], *errors, record)


def read_result(path: Path) -> Result:
    try:
        record = read_record(path, ("status", "train_seed"))
        if "trial" not in record and (lead := scoring_in(record).lead.name) not in record:
            raise Damaged(f"{path} is damaged: it has no {lead}")
        return as_result(path.parent, record)
    except Damaged as error:
        raise Damaged(f"{error}; delete it, and the run ends once more") from None


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write JSON with a line for each field."""
    fields = {"format_version": FORMAT_VERSION, **record}.items()
    lines = (f"  {json.dumps(name)}: {json.dumps(v, allow_nan=False)}" for name, v in fields)
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def read_record(path: Path, required: tuple[str, ...]) -> dict[str, Any]:
    check_file(path, MAX_MEGABYTES)
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    checked = checked_format(record, path)
    if missing := [name for name in required if name not in checked]:
        raise Damaged(f"{path} is damaged: it has no {missing[0]}")
    return checked


def checked_format(record: Any, path: Path) -> dict[str, Any]:
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise Damaged(f"{path} was not written by relgraph: it has no format_version")
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {record['format_version']}, but this relgraph reads up "
            f"to {FORMAT_VERSION}; upgrade relgraph"
        )
    return record
