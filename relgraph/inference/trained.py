"""A run's trained model, ready for use."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.problems import Problem
from relgraph.datasets.dataset import Normalization
from relgraph.datasets.images import as_array, as_seen, open_image
from relgraph.datasets.tables import Encoding
from relgraph.datasets.text import encoded
from relgraph.fitting.build import build_model
from relgraph.loaders.batches import Normalize
from relgraph.loaders.loader import view_of
from relgraph.runs.record import State
from relgraph.runs.stored import StoredRun, open_run
from relgraph.training.checkpoints import Checkpoints

if TYPE_CHECKING:
    import pandas as pd


class Inputs(NamedTuple):
    problem: Problem
    normalization: Normalization
    classes: tuple[str, ...]
    encoding: Mapping[str, Any] | None
    size: int
    """`TRAIN.IM_SIZE`. Without one, an image keeps its own."""

    @classmethod
    def of(cls, run: StoredRun) -> "Inputs":
        known = run.normalization, run.classes, run.encoding
        return cls(run.fit.data.problem, *known, run.fit.given.train.im_size)

    def __call__(self, given: Any) -> Tensor:
        raw = {"rows": self._rows, "tokens": self._tokens, "images": self._image}
        values = torch.tensor(raw.get(self.problem.examples, self._array)(given))
        inputs: Tensor = Normalize(self.normalization, self.problem)(values)
        return inputs

    def table(self, given: Any, decimal: str = "auto") -> "pd.DataFrame":
        import pandas as pd

        if isinstance(given, str | os.PathLike):
            given = Path(given)
        elif not isinstance(given, pd.DataFrame):
            raise InputError(f"this run takes a DataFrame or a file, not a {type(given).__name__}")
        return Encoding(**self.encoding or {}).read(given, decimal)

    def _rows(self, given: Any) -> NDArray[Any]:
        return Encoding(**self.encoding or {}).features(self.table(given))

    def _tokens(self, given: Any) -> NDArray[Any]:
        """The last that fit the context."""
        ids = (
            encoded(given, self.classes, "the text") if isinstance(given, str) else np.array(given)
        )
        is_row = ids.ndim == 1 and ids.size and ids.dtype.kind in "iu"
        if not (is_row and 0 <= ids.min() <= ids.max() < len(self.classes)):
            raise InputError(f"expected some text, or ids from 0 to {len(self.classes) - 1:,}")
        return ids[-self.problem.tokens :].astype(np.int64)

    def _image(self, given: Any) -> NDArray[Any]:
        if isinstance(given, np.ndarray):
            return self._array(given)
        channels, is_open = self.problem.shape[0], isinstance(given, Image.Image)
        image = as_seen(given, channels) if is_open else open_image(given, channels)
        size = (self.size, self.size) if self.size else image.size
        return as_array(image.resize(size, Image.Resampling.BILINEAR))

    def _array(self, given: Any) -> NDArray[Any]:
        if (values := np.asarray(given)).shape != self.problem.shape:
            raise InputError(f"expected an array of shape {self.problem.shape}, not {values.shape}")
        return values.astype(self.problem.dtype)


log = logging.getLogger(__name__)


class TrainedModel(nn.Module):
    """Takes a preprocessed batch. Gives logits for `classes`, or a quantity in its own units."""

    def __init__(self, network: nn.Module, run: StoredRun) -> None:
        super().__init__()
        self.network = network
        self.classes = run.classes
        self.config = run.fit.given
        self.image_shape: tuple[int, int, int] = run.fit.data.image
        channels, height, width = self.image_shape
        self._takes_pictures = run.trained_on_bytes and channels in (1, 3) and height == width
        self._normalization, self._view = run.normalization, view_of(run.fit.data)
        self._inputs = None if run.fit.data.problem.has_labelled_images else Inputs.of(run)

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self._normalization.in_units(self.network(images))
        return outputs

    def preprocess(self, image: Any) -> Tensor:
        """One example as evaluation saw it: a file, a PIL image, or raw values of `image_shape`.

        A language model takes text or ids. That of a table takes a DataFrame or a file, and gives
        the batch of all its rows.
        """
        if self._inputs:
            return self._inputs(image)
        shape = self._view.shape
        if isinstance(image, np.ndarray):
            if image.squeeze().shape != tuple(side for side in shape if side > 1):
                raise InputError(f"expected an array of shape {tuple(shape)}, not {image.shape}")
            pixels = self._view.of_all(image.reshape(1, *shape))[0]
        elif not self._takes_pictures:
            raise InputError(
                f"this run was trained on arrays of shape {tuple(shape)} that are not plain "
                "pictures; give `load_run(...).preprocess` such an array, in the same units"
            )
        elif isinstance(image, Image.Image):
            pixels = self._view.of(as_seen(image, shape.channels))
        else:
            pixels = self._view.of(os.fspath(image))
        normalized: Tensor = Normalize(self._normalization)(torch.tensor(pixels))
        return normalized


@public
def load_run(path: str | Path, *, weights: str | Path = "last", ema: bool = False) -> TrainedModel:
    """The model of the run in or below `path`, on the CPU and in evaluation mode.

    `weights` is `last`, `best` or one of the run's checkpoint files; `ema` takes its average.
    """
    return load_model(open_run(path), weights, ema)


def load_model(run: StoredRun, weights: str | Path | None, ema: bool) -> TrainedModel:
    path = _checkpoint_path(run, str(weights or "last"))
    state = Checkpoints(run.folder, run.record.settings, run.record.seed).read(path)
    if ema and "ema" not in state:
        raise InputError(f"{run.folder.path} kept no averaged weights; they need OPTIM.EMA_DECAY")
    if run.record.state is not State.FINISHED:
        status = "diverged" if run.record.state is State.DIVERGED else "is unfinished"
        log.warning("%s %s; these are the weights of %s", run.folder.path, status, path.name)
    run.check_code(must_be_same=False)
    network = build_model(run.fit)
    try:
        network.load_state_dict(state["ema" if ema else "model"])
    except RuntimeError:
        raise InputError(
            f"{path} does not fit {run.fit.model.family}; restore the code that trained it"
        ) from None
    return TrainedModel(network, run).eval()


def _checkpoint_path(run: StoredRun, weights: str) -> Path:
    if weights.lower() == "last":
        if not run.folder.step_checkpoints():
            raise InputError(
                f"{run.folder.path} has no checkpoint: it has only begun, or diverged early"
            )
        return run.folder.step_checkpoints()[-1]
    path = run.folder.best_checkpoint if weights.lower() == "best" else Path(weights).expanduser()
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}; use last, best or a file")
    return path
