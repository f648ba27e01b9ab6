"""A run's checkpoints: tensors and built-in values only, so that loading one runs no code."""

import io
import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from relgraph.errors import InputError
from relgraph.files import replacing
from relgraph.runs.records import FORMAT_VERSION, checked_format

log = logging.getLogger(__name__)


class DamagedCheckpoint(InputError):
    pass


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    # Writing through a buffer makes a full disk a plain OSError, not an error inside torch.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write(buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch itself does not check the sums.
                raise zipfile.BadZipFile("a checksum is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than tensors and plain values; not loaded") from None
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError, NotImplementedError) as error:
        raise DamagedCheckpoint(f"{path} is damaged, or no checkpoint ({error})") from None
    return checked_format(state, path)


class Checkpoints:
    """Keeps the two latest checkpoints of a run, so that a damaged one loses little."""

    def __init__(self, folder: Path, run: dict[str, Any]) -> None:
        """`run` identifies the run and its graphs. It is stored with each checkpoint."""
        self.folder, self.run = folder, run

    def files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("step-*.pt"))

    def save(self, step: int, state: dict[str, Any]) -> None:
        write_checkpoint(self.folder / f"step-{step:09d}.pt", {"run": self.run, **state})
        self.keep_latest(2)

    def keep_latest(self, count: int) -> None:
        for path in self.files()[:-count]:
            path.unlink()

    def latest(self) -> dict[str, Any] | None:
        """The newest sound checkpoint, or None if there is none at all."""
        damaged: list[tuple[Path, DamagedCheckpoint]] = []
        for path in reversed(self.files()):
            try:
                state = read_checkpoint(path)
            except DamagedCheckpoint as error:
                damaged.append((path, error))
                continue
            if state.get("run") != self.run:
                raise InputError(f"{path} belongs to another run; move it away")
            for bad_path, reason in damaged:
                log.warning("%s; going back to %s", reason, path.name)
                bad_path.replace(bad_path.with_suffix(".damaged"))
            return state
        if damaged:
            raise InputError(f"{damaged[0][1]}; restore it, or delete {self.folder} to start over")
        return None
