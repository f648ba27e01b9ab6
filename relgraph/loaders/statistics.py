"""How data is scaled, as its training examples alone tell."""

import logging
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relgraph.common.forms import REGRESSION, Form
from relgraph.datasets.dataset import Normalization, Split, evenly_spaced
from relgraph.datasets.items import MAX_READ, Items

log = logging.getLogger(__name__)

MAX_MEASURED_VALUES = 200_000_000


def of_images(images: NDArray[Any]) -> Normalization:
    """Taken in pieces, so that no float copy of all images is made."""
    pieces = np.array_split(images, 1 + images.size // 2**22)
    count, axes = images.size // images.shape[1], (0, 2, 3)
    mean = np.sum([piece.sum(axes, dtype=np.float64) for piece in pieces], axis=0) / count
    squares = [np.square(piece - mean[:, None, None]).sum(axes) for piece in pieces]
    std = np.sqrt(np.sum(squares, axis=0) / count)
    if (images.dtype == np.uint8 and images.max() > 1 > std.max()) or not std.any():
        log.warning(
            "the training images are almost blank; 16-bit files are scaled from their full "
            "range, and transparent pixels become white"
        )
    return Normalization(tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist()))


def of_examples(train: Split, form: Form) -> Normalization:
    """Tokens, and a user's own inputs, stay as they are."""
    found, targets = Normalization((), ()), train.labels
    if isinstance(train, Items):
        if form.problem == REGRESSION:
            places = evenly_spaced(np.arange(len(train)), MAX_READ)
            parts = np.array_split(places, 1 + len(places) // 256)
            targets = np.concatenate([train.examples(part)[1] for part in parts])
    elif form.has_masks:
        found = of_images(evenly_spaced(train.images, MAX_MEASURED_VALUES // train.images[0].size))
    elif form.dtype == "float32":
        means, stds = zip(*map(_of_a_column, train.images.T), strict=True)
        found = Normalization(means, stds)
    if form.problem != REGRESSION:
        return found
    mean, std = targets.mean(dtype=np.float64), targets.std(dtype=np.float64)
    return found._replace(target_mean=float(mean), target_std=float(std) or 1.0)


def _of_a_column(values: NDArray[Any]) -> tuple[float, float]:
    """One of zeros and ones stays, or a rare category would become a huge input."""
    if np.isin(values, (0, 1)).all():
        return 0.0, 1.0
    with warnings.catch_warnings(action="ignore"):  # It may be all empty in a part of the rows.
        mean, std = np.nanmean(values, dtype=np.float64), np.nanstd(values, dtype=np.float64)
    return float(np.nan_to_num(mean)), float(np.nan_to_num(std)) or 1.0
