"""A run's checkpoints: tensors and built-in values only, so that loading one runs no code."""

import hashlib
import io
import logging
import pickle
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError, located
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


State = dict[str, Tensor]


@dataclass(frozen=True)
class InitialWeights:
    path: Path
    state: State
    """The tensors that fit the model."""
    skipped: list[str]
    """In words, the layers that do not."""
    source_digest: str
    """Of all that the file holds, and so the same for every model that starts from it."""

    @property
    def digest(self) -> str:
        return _digest(self.state)

    def record(self) -> dict[str, Any]:
        return {"path": str(self.path), "digest": self.digest, "skipped": self.skipped}


def read_initial_weights(reference: str, model: nn.Module, *, partial: bool) -> InitialWeights:
    """From a run folder, one of its checkpoints, or a saved `state_dict`."""
    with located("TRAIN.WEIGHTS"):
        path = _weights_file(Path(reference))
        source = _read_state(path)
        offered, wanted = _by_layer(source), _by_layer(model.state_dict())
        misfits = {
            layer: reason
            for layer in {**wanted, **offered}
            if (reason := _misfit(offered.get(layer), wanted.get(layer)))
        }
        skipped = [f"{layer} ({reason})" for layer, reason in misfits.items()]
        state = {
            f"{layer}.{name}".removeprefix("."): tensor
            for layer in wanted.keys() - misfits.keys()
            for name, tensor in offered[layer].items()
        }
        if not state or (skipped and not partial):
            raise InputError(
                f"{len(skipped)} layer(s) of {path} do not fit this model, such as {skipped[0]}. "
                "TRAIN.PARTIAL_WEIGHTS true skips them; the other run's config.yaml with "
                "TRAIN.AUTO_MATCH false keeps its widths"
            )
    return InitialWeights(path, state, skipped, _digest(source if partial else state))


def whole(record: dict[str, Any], reference: str) -> str:
    """The `source_digest` that version 1 did not keep; empty if the file is gone or changed."""
    try:
        source = _read_state(_weights_file(Path(reference)))
    except InputError:
        return ""
    skipped = {words.partition(" (")[0] for words in record["skipped"]}
    taken = {key: v for key, v in source.items() if key.rpartition(".")[0] not in skipped}
    return _digest(source) if _digest(taken) == record["digest"] else ""


def _digest(state: State) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(name.encode() + tensor.detach().double().numpy().tobytes())
    return digest.hexdigest()[:16]


def _weights_file(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"there is no {path}")
    if not path.is_dir():
        return path
    folder = RunFolder.find(path)
    checkpoints = folder.step_checkpoints()
    if not checkpoints:
        raise InputError(f"{path} has no checkpoint yet")
    if not folder.result.exists():
        log.warning("%s is unfinished; its weights are those of %s", path, checkpoints[-1].name)
    return checkpoints[-1]


def _read_state(path: Path) -> State:
    stored = read_tensors(path)
    if isinstance(stored, dict) and "format_version" in stored:
        stored = checked_format(stored, path).get("model")
    if not (isinstance(stored, dict) and all(map(torch.is_tensor, stored.values()))):
        raise InputError(f"{path} is neither a relgraph checkpoint nor a state_dict")
    if all(str(name).startswith("network.") for name in stored):  # As a `TrainedModel` has them.
        return {name.removeprefix("network."): tensor for name, tensor in stored.items()}
    return stored


def _by_layer(state: State) -> dict[str, State]:
    layers: dict[str, State] = defaultdict(dict)
    for key, tensor in state.items():
        layer, _, name = str(key).rpartition(".")
        layers[layer][name] = tensor.detach()
    return dict(layers)


def _misfit(offered: State | None, wanted: State | None) -> str | None:
    """Why a layer cannot be taken over. It is taken whole or not at all."""
    if offered is None or wanted is None:
        return f"not in the {'file' if offered is None else 'model'}"
    if offered.keys() != wanted.keys():
        return "another kind of layer"
    if "graph_digest" in wanted and not offered["graph_digest"].equal(wanted["graph_digest"]):
        return "another graph"
    for name, tensor in wanted.items():
        if offered[name].shape != tensor.shape:
            return f"shape {tuple(offered[name].shape)}, not {tuple(tensor.shape)}"
    return None
