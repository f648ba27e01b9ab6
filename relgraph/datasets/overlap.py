"""Notices test examples that are also training examples, byte for byte."""

import logging

import numpy as np
from numpy.typing import NDArray

from relgraph.common.forms import Form, examples_of
from relgraph.datasets.dataset import Split, image_hashes

log = logging.getLogger(__name__)

MAX_COMPARED = 200_000


def note_overlap(
    known: NDArray[np.uint64], test: Split, form: Form | None, *, is_whole: bool
) -> None:
    """`known` are hashes of training inputs, and `is_whole` says whether of all."""
    noun, inputs = examples_of(form), test.sample(MAX_COMPARED) if form else test.images
    if len(shared := np.flatnonzero(np.isin(image_hashes(inputs), known))):
        log.warning(
            "%s%d of the %d %s are also training %s%s",
            "" if is_whole and len(inputs) == len(test) else "at least ",
            *(len(shared), len(test), noun, noun),
            f", such as {test.images[shared[0]]}" if test.on_disk else "",
        )
