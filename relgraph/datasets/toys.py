"""Small data sets for each problem, which need no download."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from relgraph.common.seeding import keyed_generator
from relgraph.datasets.dataset import Dataset, Request, Split
from relgraph.datasets.digits import read_digits
from relgraph.datasets.masks import masks_dataset
from relgraph.datasets.tables import reading_of, table_dataset
from relgraph.datasets.text import text_dataset

SUMS = 8000
SIDE, INK = 16, 64


def read_sums(request: Request) -> Dataset:
    """Lines such as `7+35=42`, none twice."""
    pairs = (divmod(n, 100) for n in keyed_generator(0, "sums").permutation(100**2)[:SUMS].tolist())
    return text_dataset(["".join(f"{a}+{b}={a + b}\n" for a, b in pairs)], request, ["sums"])


def read_diabetes(request: Request) -> Dataset:
    """The progress of the disease in 442 patients (Efron et al., 2004), from scikit-learn."""
    from sklearn.datasets import load_diabetes

    from relgraph.datasets.tables.cells import as_cells

    request = replace(request, root=Path("diabetes"), target=request.target or "target")
    frame = as_cells(load_diabetes(as_frame=True, scaled=False).frame, reading_of(request))
    return table_dataset([frame], request, [Path("scikit-learn")])


def read_digit_scenes(request: Request) -> Dataset:
    """Two digits on each canvas. A pixel of ink has its digit's class, and any other is paper."""
    digits, rng = read_digits(request), keyed_generator(0, "scenes")

    def scenes(split: Split) -> Split:
        order = rng.permutation(len(split))[: len(split) // 2 * 2].reshape(-1, 2)
        images = np.zeros((len(order), 1, SIDE, SIDE), np.uint8)
        masks = np.full((len(order), SIDE, SIDE), 10, np.uint8)
        for image, mask, pair in zip(images, masks, order, strict=True):
            for left, number in zip((0, 8), pair, strict=True):
                top, pixels = rng.integers(SIDE - 7), split.images[number, 0]
                image[0, top : top + 8, left : left + 8] = pixels
                mask[top : top + 8, left : left + 8][pixels >= INK] = split.labels[number]
        return Split(images, masks)

    splits = [scenes(digits.train), scenes(digits.test)][bool(request.classes) :]
    return masks_dataset(splits, (*digits.classes, "paper"), request, "scikit-learn")
