"""The JSON files of a run, and their format version."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relgraph.errors import InputError
from relgraph.files import read_text, write_text

FORMAT_VERSION = 1
MAX_MEGABYTES = 256


@dataclass(frozen=True)
class Result:
    """How a run ended. Errors are percentages at the last epoch, and None if it diverged."""

    folder: Path
    status: str
    """`finished` or `diverged`."""
    train_seed: int
    top1_err: float | None
    top5_err: float | None
    record: dict[str, Any] = field(repr=False)
    """All of `result.json`."""

    @classmethod
    def read(cls, path: Path) -> "Result":
        record = read_record(path)
        names = ("status", "train_seed", "top1_err", "top5_err")
        if missing := [name for name in names if name not in record]:
            raise InputError(f"{path} is damaged: it has no {missing[0]}")
        status, seed, top1_err, top5_err = (record[name] for name in names)
        return cls(path.parent, status, seed, top1_err, top5_err, record)


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write JSON with a line for each field."""
    fields = {"format_version": FORMAT_VERSION, **record}.items()
    lines = (f"  {json.dumps(name)}: {json.dumps(v, allow_nan=False)}" for name, v in fields)
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(read_text(path, MAX_MEGABYTES))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    return checked_format(record, path)


def checked_format(record: Any, path: Path) -> dict[str, Any]:
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise InputError(f"{path} was not written by relgraph: it has no format_version")
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {record['format_version']}, but this relgraph reads up "
            f"to {FORMAT_VERSION}; upgrade relgraph"
        )
    return record
