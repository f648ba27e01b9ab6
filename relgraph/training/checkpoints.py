"""A run's checkpoints: tensors and built-in values only, so that loading one runs no code."""

import io
import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.runs.folder import RunFolder
from relgraph.runs.records import FORMAT_VERSION, checked_format

log = logging.getLogger(__name__)


class DamagedCheckpoint(InputError):
    pass


def _portable(value: Any) -> Any:
    """On the CPU, and in the plain memory layout."""
    if isinstance(value, dict):
        return {name: _portable(item) for name, item in value.items()}
    return value.detach().cpu().contiguous() if isinstance(value, torch.Tensor) else value


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    # Writing through a buffer makes a full disk a plain OSError, not an error inside torch.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **_portable(state)}, buffer)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write(buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    return checked_format(read_tensors(path), path)


def read_tensors(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch itself does not check the sums.
                raise zipfile.BadZipFile("a checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than tensors and plain values; not loaded") from None
    except (
        zipfile.BadZipFile,
        OSError,
        EOFError,
        RuntimeError,
        ValueError,
        NotImplementedError,
    ) as error:
        raise DamagedCheckpoint(f"{path} is damaged, or no checkpoint ({error})") from None


class Checkpoints:
    """Keeps a run's two latest checkpoints, so that a damaged one loses little, and its best."""

    def __init__(self, folder: RunFolder, identity: dict[str, Any]) -> None:
        """`identity` names the run and its graphs. It is stored with each checkpoint."""
        self.folder, self.identity = folder, identity

    def save(self, step: int, state: dict[str, Any]) -> None:
        path = self.folder.checkpoints / f"step-{step:09d}.pt"
        write_checkpoint(path, {"run": self.identity, **state})
        self.keep_latest(2)

    def save_best(self, state: dict[str, Any]) -> None:
        write_checkpoint(self.folder.best_checkpoint, {"run": self.identity, **state})

    def keep_latest(self, count: int) -> None:
        for path in self.folder.step_checkpoints()[:-count]:
            path.unlink()

    def read(self, path: Path) -> dict[str, Any]:
        state = read_checkpoint(path)
        if state.get("run") != self.identity:
            raise InputError(f"{path} belongs to another run than {self.folder.path}")
        return state

    def latest(self) -> dict[str, Any] | None:
        """The newest sound checkpoint, or None if there is none. Damaged ones are set aside."""
        damaged: list[tuple[Path, DamagedCheckpoint]] = []
        for path in reversed(self.folder.step_checkpoints()):
            try:
                state = self.read(path)
            except DamagedCheckpoint as error:
                damaged.append((path, error))
                continue
            for bad_path, reason in damaged:
                log.warning("%s; going back to %s", reason, path.name)
                bad_path.replace(bad_path.with_suffix(".damaged"))
            return state
        if damaged:
            remedy = f"restore it, or delete {self.folder.checkpoints} to start over"
            raise InputError(f"{damaged[0][1]}; {remedy}")
        return None
