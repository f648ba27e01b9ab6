"""MNIST and Fashion-MNIST, from their IDX files."""

import gzip
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.datasets.dataset import DataNotFound, Dataset, Request, Split, from_arrays
from relgraph.datasets.places import named_folders

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_STEMS = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
_UNSIGNED_BYTE = 8


def read_mnist(request: Request) -> Dataset:
    dataset = _read(request.root, "mnist", tuple("0123456789"))
    if _looks_like_fashion(dataset):
        raise InputError(f"{dataset.origin} holds Fashion-MNIST; set TRAIN.DATASET fashion_mnist")
    return dataset


def read_fashion_mnist(request: Request) -> Dataset:
    dataset = _read(request.root, "fashionmnist", FASHION_CLASSES)
    if len(dataset.train) == 60_000 and not _looks_like_fashion(dataset):
        raise InputError(f"{dataset.origin} seems to hold MNIST; set TRAIN.DATASET mnist")
    return dataset


def _looks_like_fashion(dataset: Dataset) -> bool:
    """The two sets share their file names, but only one has 6,000 images in every class."""
    return np.array_equal(np.bincount(dataset.train.labels), [6000] * 10)


def _read(root: Path, folder_name: str, classes: tuple[str, ...]) -> Dataset:
    for parent in (*named_folders(root, folder_name), root):
        for folder in (parent, parent / "raw"):
            files = [file for stem in _STEMS if (file := _find(folder, stem))]
            if len(files) == len(_STEMS):
                return from_arrays(_split(*files[:2]), _split(*files[2:]), classes, folder)
    raise DataNotFound("train-images-idx3-ubyte and the three other IDX files, gzipped or not")


def _find(folder: Path, stem: str) -> Path | None:
    spellings = (stem, stem.replace("-idx", ".idx"))
    files = (folder / f"{name}-ubyte{ending}" for name in spellings for ending in ("", ".gz"))
    return next((file for file in files if file.is_file()), None)


def _split(images: Path, labels: Path) -> Split:
    return Split(_read_idx(images, 3)[:, None], _read_idx(labels, 1).astype(np.int64))


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
        if raw[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(raw, ">u4", dimensions, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape).copy()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}); delete it and fetch it again") from None
