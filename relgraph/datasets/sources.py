"""The data sets that `TRAIN.DATASET` can name, with readers for the built-in and public ones."""

import gzip
import pickle
import zlib
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.problems import NEXT_TOKEN, REGRESSION, SEGMENTATION
from relgraph.common.seeding import keyed_generator
from relgraph.datasets.dataset import (
    DataNotFound,
    Dataset,
    DataShape,
    Normalization,
    Request,
    Source,
    Split,
    with_array_digests,
)
from relgraph.datasets.examples import array_source, read_npz
from relgraph.datasets.folders import (
    has_splits,
    inspect_class_folders,
    masks_dataset,
    read_class_folders,
    read_imagenet,
    read_masks,
)
from relgraph.datasets.images import named_folders
from relgraph.datasets.tables import frame_dataset, read_table_files
from relgraph.datasets.text import read_tokens, text_dataset

OF_TEXT = ("DATA.CONTEXT",)
OF_TABLES = ("DATA.TARGET", "DATA.DECIMAL", "DATA.IGNORE", "DATA.CATEGORICAL")
CIFAR_NORMALIZATION = Normalization(mean=(125.3, 123.0, 113.9), std=(63.0, 62.1, 66.7))
IMAGENET_NORMALIZATION = Normalization(
    mean=(0.485 * 255, 0.456 * 255, 0.406 * 255), std=(0.229 * 255, 0.224 * 255, 0.225 * 255)
)
DIGITS = tuple("0123456789")
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_IDX_STEMS = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")


def _published(train: Split, test: Split, classes: tuple[str, ...], origin: object) -> Dataset:
    """Return a data set with fixed splits, once each image is known to have one valid label."""
    for split in (train, test):
        if len(split.inputs) != len(split) or not len(split):
            raise InputError(
                f"{origin} has a split of {len(split.inputs):,} images and {len(split):,} labels"
            )
        if split.labels.min() < 0 or split.labels.max() >= len(classes):
            raise InputError(f"{origin} has labels outside 0 to {len(classes) - 1}")
    return with_array_digests(Dataset(train, test, classes, str(origin)))


def read_digits(request: Request) -> Dataset:
    """Read scikit-learn's digits (Alpaydin and Kaynak, 1998), and hold out every fifth of each."""
    # The file is read directly, because importing scikit-learn takes as long as importing torch.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), np.int64, delimiter=",")
    images = np.round(table[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 1, 8, 8)
    labels = table[:, -1]
    held_out = np.zeros(len(labels), dtype=bool)
    for digit in range(10):
        held_out[np.flatnonzero(labels == digit)[4::5]] = True
    train, test = (Split(images[chosen], labels[chosen]) for chosen in (~held_out, held_out))
    return _published(train, test, DIGITS, "scikit-learn")


def read_sums(request: Request) -> Dataset:
    """Make a text of 8,000 different lines such as `7+35=42`."""
    pairs = (divmod(n, 100) for n in keyed_generator(0, "sums").permutation(100**2)[:8000].tolist())
    return text_dataset(["".join(f"{a}+{b}={a + b}\n" for a, b in pairs)], request, ["sums"])


def read_diabetes(request: Request) -> Dataset:
    """Read scikit-learn's table of 442 diabetes patients (Efron et al., 2004)."""
    from sklearn.datasets import load_diabetes

    request = replace(request, root=Path("diabetes"), target=request.target or "target")
    frame = load_diabetes(as_frame=True, scaled=False).frame
    return frame_dataset(frame, request, Path("scikit-learn"))


def read_digit_scenes(request: Request) -> Dataset:
    """Draw two digits on each canvas. A pixel of ink has its digit's class; the rest is paper."""
    side, ink = 16, 64
    digits, rng = read_digits(request), keyed_generator(0, "scenes")

    def scenes(split: Split) -> Split:
        order = rng.permutation(len(split))[: len(split) // 2 * 2].reshape(-1, 2)
        images = np.zeros((len(order), 1, side, side), np.uint8)
        masks = np.full((len(order), side, side), 10, np.uint8)
        for image, mask, pair in zip(images, masks, order, strict=True):
            for left, number in zip((0, 8), pair, strict=True):
                top, pixels = rng.integers(side - 7), split.inputs[number, 0]
                image[0, top : top + 8, left : left + 8] = pixels
                mask[top : top + 8, left : left + 8][pixels >= ink] = split.labels[number]
        return Split(images, masks)

    train, test = scenes(digits.train), scenes(digits.test)
    splits = [test] if request.classes else [train, test]
    return masks_dataset(splits, (*digits.classes, "paper"), request, "scikit-learn")


def read_mnist(request: Request) -> Dataset:
    dataset = _read_idx_files(request.root, "mnist", DIGITS)
    if _looks_like_fashion(dataset):
        raise InputError(f"{dataset.origin} holds Fashion-MNIST; set TRAIN.DATASET fashion_mnist")
    return dataset


def read_fashion_mnist(request: Request) -> Dataset:
    dataset = _read_idx_files(request.root, "fashionmnist", FASHION_CLASSES)
    if len(dataset.train) == 60_000 and not _looks_like_fashion(dataset):
        raise InputError(f"{dataset.origin} seems to hold MNIST; set TRAIN.DATASET mnist")
    return dataset


def _looks_like_fashion(dataset: Dataset) -> bool:
    """Tell it from MNIST, whose files have the same names, by its 6,000 images in every class."""
    return np.array_equal(np.bincount(dataset.train.labels), [6000] * 10)


def _read_idx_files(root: Path, folder_name: str, classes: tuple[str, ...]) -> Dataset:
    for parent in (*named_folders(root, folder_name), root):
        for folder in (parent, parent / "raw"):
            files = [file for stem in _IDX_STEMS if (file := _find_idx(folder, stem))]
            if len(files) == len(_IDX_STEMS):
                train, test = (
                    Split(_read_idx(images, 3)[:, None], _read_idx(labels, 1).astype(np.int64))
                    for images, labels in (files[:2], files[2:])
                )
                return _published(train, test, classes, folder)
    raise DataNotFound("train-images-idx3-ubyte and the three other IDX files, gzipped or not")


def _find_idx(folder: Path, stem: str) -> Path | None:
    spellings = (stem, stem.replace("-idx", ".idx"))
    files = (folder / f"{name}-ubyte{ending}" for name in spellings for ending in ("", ".gz"))
    return next((file for file in files if file.is_file()), None)


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
        if raw[:4] != bytes([0, 0, 8, dimensions]):  # The type 8 is an unsigned byte.
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(raw, ">u4", dimensions, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape).copy()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}); delete it and fetch it again") from None


@dataclass(frozen=True)
class Cifar:
    """The names of the files and keys in the Python batches of CIFAR-10 or CIFAR-100."""

    classes: int
    train_files: tuple[str, ...]
    test_file: str
    meta_file: str
    labels_key: str
    names_key: str

    def source(self) -> Source:
        return Source(
            self.read,
            DataShape(3, 32, 32, self.classes),
            augment="flip_crop",
            normalization=CIFAR_NORMALIZATION,
            torchvision_name=f"CIFAR{self.classes}",
        )

    def read(self, request: Request) -> Dataset:
        root = request.root
        places = [root, *named_folders(root, rf"cifar{self.classes}(\D.*)?")]
        places += [inner for place in places[1:] for inner in named_folders(place, "cifar.*")]
        for folder in places:
            if (folder / self.train_files[0]).is_file():
                return self._read_batches(folder)
        for folder in places:
            if has_splits(folder):
                return read_class_folders(replace(request, root=folder))
        raise DataNotFound(
            f"the python batches ({self.train_files[0]}, ...), or train/ and test/ with a folder "
            "of images for each class"
        )

    def _read_batches(self, folder: Path) -> Dataset:
        train = [self._read_batch(folder / name) for name in self.train_files]
        images = np.concatenate([batch.inputs for batch in train])
        labels = np.concatenate([batch.labels for batch in train])
        test = self._read_batch(folder / self.test_file)
        return _published(Split(images, labels), test, self._class_names(folder), folder)

    def _read_batch(self, path: Path) -> Split:
        batch = _unpickle(path)
        try:
            images = batch["data"].reshape(-1, 3, 32, 32).astype(np.uint8, casting="safe")
            return Split(images, np.asarray(batch[self.labels_key], dtype=np.int64))
        except (KeyError, AttributeError, TypeError, ValueError):
            raise InputError(f"{path} is not a batch of CIFAR-{self.classes}") from None

    def _class_names(self, folder: Path) -> tuple[str, ...]:
        meta = _unpickle(folder / self.meta_file) if (folder / self.meta_file).exists() else {}
        return tuple(map(_as_text, meta.get(self.names_key, range(self.classes))))


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that builds only arrays and plain values, so that a file can run no code."""

    ALLOWED = frozenset(
        {
            ("_codecs", "encode"),
            ("numpy", "dtype"),
            ("numpy", "ndarray"),
            ("numpy.core.multiarray", "_reconstruct"),
            ("numpy.core.multiarray", "scalar"),
            ("numpy.core.numeric", "_frombuffer"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy._core", "numpy.core")
        if (module, name) not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        return {_as_text(key): value for key, value in content.items()}
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"cannot read {path} ({error}); fetch the data again") from None


def _as_text(name: object) -> str:
    return name.decode("latin1") if isinstance(name, bytes) else str(name)


_CIFAR10_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_CIFAR10 = Cifar(10, _CIFAR10_BATCHES, "test_batch", "batches.meta", "labels", "label_names")
_CIFAR100 = Cifar(100, ("train",), "test", "meta", "fine_labels", "fine_label_names")
SOURCES = {
    "digits": Source(read_digits, DataShape(1, 8, 8, 10), is_built_in=True),
    "mnist": Source(read_mnist, DataShape(1, 28, 28, 10), torchvision_name="MNIST"),
    "fashion_mnist": Source(
        read_fashion_mnist, DataShape(1, 28, 28, 10), torchvision_name="FashionMNIST"
    ),
    "cifar10": _CIFAR10.source(),
    "cifar100": _CIFAR100.source(),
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
    "text": Source.inspected(read_tokens, problem=NEXT_TOKEN, keys=OF_TEXT),
    "table": Source.inspected(read_table_files, problem="auto", keys=OF_TABLES),
    "masks": Source.inspected(read_masks, problem=SEGMENTATION, augment="flip_crop"),
    "sums": Source.inspected(read_sums, problem=NEXT_TOKEN, keys=OF_TEXT, is_built_in=True),
    "diabetes": Source.inspected(
        read_diabetes, problem=REGRESSION, keys=OF_TABLES, is_built_in=True
    ),
    "digit_scenes": Source.inspected(
        read_digit_scenes, problem=SEGMENTATION, augment="crop", is_built_in=True
    ),
}
