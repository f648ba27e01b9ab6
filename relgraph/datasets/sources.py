"""The data sets, by their `TRAIN.DATASET`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from relgraph.common.forms import NEXT_TOKEN, REGRESSION, SEGMENTATION
from relgraph.common.notes import muted
from relgraph.datasets import cifar, toys
from relgraph.datasets.arrays import array_dataset, array_shape, as_examples, read_npz
from relgraph.datasets.class_folders import inspect_class_folders, read_class_folders, read_imagenet
from relgraph.datasets.dataset import Dataset, DataShape, Normalization, Request, Source
from relgraph.datasets.digits import read_digits
from relgraph.datasets.items import item_dataset
from relgraph.datasets.masks import read_masks
from relgraph.datasets.mnist import read_fashion_mnist, read_mnist
from relgraph.datasets.tables import read_table
from relgraph.datasets.text import read_tokens

OF_TEXT = ("DATA.CONTEXT",)
OF_TABLES = ("DATA.TARGET", "DATA.DECIMAL", "DATA.IGNORE", "DATA.CATEGORICAL")
_UNKNOWN = DataShape(0, 0, 0, 0)
IMAGENET_NORMALIZATION = Normalization(
    mean=(0.485 * 255, 0.456 * 255, 0.406 * 255), std=(0.229 * 255, 0.224 * 255, 0.225 * 255)
)


def array_source(read: Callable[[Request], Any], problem: str = "auto") -> Source:
    """`read` gives named arrays, or examples. Arrays are images, unless the problem is another."""

    def dataset(given: Any, request: Request) -> Dataset | None:
        if not isinstance(given, Mapping):
            given = {"train": given}
        elif "train" not in given:
            if problem == "auto" and request.problem not in (REGRESSION, NEXT_TOKEN, SEGMENTATION):
                return None
            given = as_examples(given)
        own = replace(request, problem=problem) if request.problem == "auto" else request
        return item_dataset(given, own)

    def whole(request: Request) -> Dataset:
        return dataset(given := read(request), request) or array_dataset(given, request)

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


def _cifar_source(layout: cifar.Cifar) -> Source:
    return Source(
        layout.read,
        DataShape(3, 32, 32, layout.classes),
        augment="flip_crop",
        normalization=cifar.NORMALIZATION,
        torchvision_name=f"CIFAR{layout.classes}",
    )


SOURCES = {
    "digits": Source(read_digits, DataShape(1, 8, 8, 10), is_built_in=True),
    "mnist": Source(read_mnist, DataShape(1, 28, 28, 10), torchvision_name="MNIST"),
    "fashion_mnist": Source(
        read_fashion_mnist, DataShape(1, 28, 28, 10), torchvision_name="FashionMNIST"
    ),
    "cifar10": _cifar_source(cifar.CIFAR10),
    "cifar100": _cifar_source(cifar.CIFAR100),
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
    "sums": _formed(toys.read_sums, NEXT_TOKEN, keys=OF_TEXT, is_built_in=True),
    "diabetes": _formed(toys.read_diabetes, REGRESSION, keys=OF_TABLES, is_built_in=True),
    "digit_scenes": _formed(toys.read_digit_scenes, SEGMENTATION, augment="crop", is_built_in=True),
}
