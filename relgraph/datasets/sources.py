"""The data sets, by their `TRAIN.DATASET`."""

from collections.abc import Callable, Mapping

from numpy.typing import ArrayLike

from relgraph.datasets import cifar
from relgraph.datasets.arrays import array_dataset, array_shape, read_npz
from relgraph.datasets.class_folders import inspect_class_folders, read_class_folders, read_imagenet
from relgraph.datasets.dataset import DataShape, Normalization, Request, Source
from relgraph.datasets.digits import read_digits
from relgraph.datasets.mnist import read_fashion_mnist, read_mnist

IMAGENET_NORMALIZATION = Normalization(
    mean=(0.485 * 255, 0.456 * 255, 0.406 * 255), std=(0.229 * 255, 0.224 * 255, 0.225 * 255)
)


def array_source(read: Callable[[Request], Mapping[str, ArrayLike]]) -> Source:
    return Source(
        read=lambda request: array_dataset(read(request), request),
        inspect=lambda request: array_shape(read(request), request),
        shape=DataShape(0, 0, 0, 0),
    )


def _cifar_source(layout: cifar.Cifar) -> Source:
    return Source(
        layout.read,
        DataShape(3, 32, 32, layout.classes),
        augment="flip_crop",
        normalization=cifar.NORMALIZATION,
        torchvision_name=f"CIFAR{layout.classes}",
    )


SOURCES = {
    "digits": Source(read_digits, DataShape(1, 8, 8, 10)),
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
}
