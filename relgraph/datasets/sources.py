"""The data sets, by their `TRAIN.DATASET`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.common.notes import muted
from relgraph.common.problems import NEXT_TOKEN, REGRESSION, SEGMENTATION
from relgraph.common.seeding import keyed_generator
from relgraph.datasets import public
from relgraph.datasets.arrays import array_dataset, array_shape, as_examples, read_npz
from relgraph.datasets.class_folders import inspect_class_folders, read_class_folders, read_imagenet
from relgraph.datasets.dataset import (
    Dataset,
    DataShape,
    Normalization,
    Request,
    Source,
    Split,
    short_digest,
)
from relgraph.datasets.items import item_dataset
from relgraph.datasets.masks import masks_dataset, read_masks
from relgraph.datasets.public import read_digits, read_fashion_mnist, read_mnist
from relgraph.datasets.tables import read_table, reading_of, table_dataset
from relgraph.datasets.text import read_tokens, text_dataset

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
                top, pixels = rng.integers(SIDE - 7), split.inputs[number, 0]
                image[0, top : top + 8, left : left + 8] = pixels
                mask[top : top + 8, left : left + 8][pixels >= INK] = split.labels[number]
        return Split(images, masks)

    splits = [scenes(digits.train), scenes(digits.test)][bool(request.classes) :]
    return masks_dataset(splits, (*digits.classes, "paper"), request, "scikit-learn")


OF_TEXT = ("DATA.CONTEXT",)
OF_TABLES = ("DATA.TARGET", "DATA.DECIMAL", "DATA.IGNORE", "DATA.CATEGORICAL")
_UNKNOWN = DataShape(0, 0, 0, 0)
IMAGENET_NORMALIZATION = Normalization(
    mean=(0.485 * 255, 0.456 * 255, 0.406 * 255), std=(0.229 * 255, 0.224 * 255, 0.225 * 255)
)


def array_source(
    read: Callable[[Request], Any], problem: str = "auto", version: str | None = None
) -> Source:
    """`read` gives named arrays, or examples. Arrays are images, unless the problem is another."""

    def dataset(given: Any, request: Request) -> Dataset | None:
        if not isinstance(given, Mapping):
            given = {"train": given}
        elif "train" not in given:
            if problem == "auto" and request.problem not in (REGRESSION, NEXT_TOKEN, SEGMENTATION):
                return None
            given = as_examples(given)
        own = replace(request, problem=problem) if request.problem == "auto" else request
        return item_dataset(given, own, (read, request.root), sample_only=version is not None)

    def whole(request: Request) -> Dataset:
        found = dataset(given := read(request), request) or array_dataset(given, request)
        return found if version is None else replace(found, full_digest=short_digest(version))

    def shape(request: Request) -> DataShape:
        given = read(request)
        with muted():
            found = dataset(given, request)
        return DataShape.of(found) if found else array_shape(given, request)

    return Source(whole, _UNKNOWN, shape, problem="" if problem == "auto" else problem)


def _formed(read: Callable[[Request], Dataset], problem: str, **more: Any) -> Source:
    def shape(request: Request) -> DataShape:
        with muted():
            return DataShape.of(read(request))

    return Source(read, _UNKNOWN, shape, problem=problem, **more)


def _cifar_source(layout: public.Cifar) -> Source:
    return Source(
        layout.read,
        DataShape(3, 32, 32, layout.classes),
        augment="flip_crop",
        normalization=public.NORMALIZATION,
        torchvision_name=f"CIFAR{layout.classes}",
    )


SOURCES = {
    "digits": Source(read_digits, DataShape(1, 8, 8, 10), is_built_in=True),
    "mnist": Source(read_mnist, DataShape(1, 28, 28, 10), torchvision_name="MNIST"),
    "fashion_mnist": Source(
        read_fashion_mnist, DataShape(1, 28, 28, 10), torchvision_name="FashionMNIST"
    ),
    "cifar10": _cifar_source(public.CIFAR10),
    "cifar100": _cifar_source(public.CIFAR100),
    "imagenet": Source(
        read_imagenet,
        DataShape(3, 224, 224, 1000),
        augment="imagenet",
        normalization=IMAGENET_NORMALIZATION,
    ),
    "folder": Source(
        read_class_folders, DataShape(3, 0, 0, 0), inspect_class_folders, augment="auto"
    ),
    "npz": array_source(read_npz),
    "text": _formed(read_tokens, NEXT_TOKEN, keys=OF_TEXT),
    "table": _formed(read_table, "auto", keys=OF_TABLES),
    "masks": _formed(read_masks, SEGMENTATION, augment="flip_crop"),
    "sums": _formed(read_sums, NEXT_TOKEN, keys=OF_TEXT, is_built_in=True),
    "diabetes": _formed(read_diabetes, REGRESSION, keys=OF_TABLES, is_built_in=True),
    "digit_scenes": _formed(read_digit_scenes, SEGMENTATION, augment="crop", is_built_in=True),
}
