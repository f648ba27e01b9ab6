"""Turns a text, a table or an image into the input of a model that is no image classifier."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from relgraph.common.errors import InputError
from relgraph.common.forms import Form
from relgraph.datasets.dataset import Normalization
from relgraph.datasets.images import as_array, as_seen, open_image
from relgraph.datasets.text import encoded
from relgraph.loaders.examples import Standardize
from relgraph.runs.stored import StoredRun

if TYPE_CHECKING:
    import pandas as pd


class Inputs(NamedTuple):
    form: Form
    normalization: Normalization
    classes: tuple[str, ...]
    encoding: Mapping[str, Any] | None
    size: int
    """`TRAIN.IM_SIZE`. Without one, an image keeps its own."""

    @classmethod
    def of(cls, run: StoredRun) -> "Inputs":
        assert run.fit.data.form
        known = run.normalization, run.classes, run.encoding
        return cls(run.fit.data.form, *known, run.fit.given.train.im_size)

    def __call__(self, given: Any) -> Tensor:
        raw = {"rows": self._rows, "tokens": self._tokens, "images": self._image}
        values = torch.tensor(raw.get(self.form.examples, self._array)(given))
        inputs: Tensor = Standardize(self.normalization, self.form)(values)
        return inputs

    def table(self, given: Any, decimal: str = "auto") -> "pd.DataFrame":
        import pandas as pd

        from relgraph.datasets.tables.cells import as_cells, read_cells
        from relgraph.datasets.tables.encoding import Encoding

        encoding = Encoding(**self.encoding or {})
        if isinstance(given, str | os.PathLike):
            return read_cells(Path(given), encoding.columns, encoding.reading(decimal))
        if not isinstance(given, pd.DataFrame):
            raise InputError(f"this run takes a DataFrame or a file, not a {type(given).__name__}")
        is_read = "stray" in given.attrs
        return given if is_read else as_cells(given, encoding.reading(encoding.decimal))

    def _rows(self, given: Any) -> NDArray[Any]:
        from relgraph.datasets.tables.encoding import Encoding

        return Encoding(**self.encoding or {}).features(self.table(given))

    def _tokens(self, given: Any) -> NDArray[Any]:
        """The last that fit the context."""
        ids = (
            encoded(given, self.classes, "the text") if isinstance(given, str) else np.array(given)
        )
        is_row = ids.ndim == 1 and ids.size and ids.dtype.kind in "iu"
        if not (is_row and 0 <= ids.min() <= ids.max() < len(self.classes)):
            raise InputError(f"expected some text, or ids from 0 to {len(self.classes) - 1:,}")
        return ids[-self.form.tokens :].astype(np.int64)

    def _image(self, given: Any) -> NDArray[Any]:
        if isinstance(given, np.ndarray):
            return self._array(given)
        channels, is_open = self.form.shape[0], isinstance(given, Image.Image)
        image = as_seen(given, channels) if is_open else open_image(given, channels)
        size = (self.size, self.size) if self.size else image.size
        return as_array(image.resize(size, Image.Resampling.BILINEAR))

    def _array(self, given: Any) -> NDArray[Any]:
        if (values := np.asarray(given)).shape != self.form.shape:
            raise InputError(f"expected an array of shape {self.form.shape}, not {values.shape}")
        return values.astype(self.form.dtype)
