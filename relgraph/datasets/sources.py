"""The data sets, by their `TRAIN.DATASET`."""

import gzip
import pickle
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.problems import NEXT_TOKEN, REGRESSION, SEGMENTATION
from relgraph.common.seeding import keyed_generator
from relgraph.common.text import muted
from relgraph.datasets.arrays import array_dataset, array_shape, as_examples, read_npz
from relgraph.datasets.dataset import (
    DataNotFound,
    Dataset,
    DataShape,
    Normalization,
    Request,
    Source,
    Split,
    from_arrays,
    short_digest,
)
from relgraph.datasets.folders import (
    has_splits,
    inspect_class_folders,
    masks_dataset,
    read_class_folders,
    read_imagenet,
    read_masks,
)
from relgraph.datasets.images import named_folders
from relgraph.datasets.items import item_dataset
from relgraph.datasets.tables import frame_dataset, read_table_files
from relgraph.datasets.text import read_tokens, text_dataset

HELD_OUT_EVERY = 5


def read_digits(request: Request) -> Dataset:
    """Every fifth image of each class is held out, so the split depends on no generator."""
    # Importing scikit-learn takes as long as importing torch.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), np.int64, delimiter=",")
    images = np.round(table[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 1, 8, 8)
    labels = table[:, -1]
    held_out = np.zeros(len(labels), dtype=bool)
    for digit in range(10):
        held_out[np.flatnonzero(labels == digit)[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]] = True
    train, test = (Split(images[chosen], labels[chosen]) for chosen in (~held_out, held_out))
    return from_arrays(train, test, tuple("0123456789"), "scikit-learn")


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


NORMALIZATION = Normalization(mean=(125.3, 123.0, 113.9), std=(63.0, 62.1, 66.7))
_SIDE = 32


@dataclass(frozen=True)
class Cifar:
    classes: int
    train_files: tuple[str, ...]
    test_file: str
    meta_file: str
    labels_key: str
    names_key: str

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
        return from_arrays(Split(images, labels), test, self._class_names(folder), folder)

    def _read_batch(self, path: Path) -> Split:
        batch = _unpickle(path)
        try:
            images = batch["data"].reshape(-1, 3, _SIDE, _SIDE).astype(np.uint8, casting="safe")
            return Split(images, np.asarray(batch[self.labels_key], dtype=np.int64))
        except (KeyError, AttributeError, TypeError, ValueError):
            raise InputError(f"{path} is not a batch of CIFAR-{self.classes}") from None

    def _class_names(self, folder: Path) -> tuple[str, ...]:
        meta = _unpickle(folder / self.meta_file) if (folder / self.meta_file).exists() else {}
        return tuple(map(_as_text, meta.get(self.names_key, range(self.classes))))


CIFAR10 = Cifar(
    classes=10,
    train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test_file="test_batch",
    meta_file="batches.meta",
    labels_key="labels",
    names_key="label_names",
)
CIFAR100 = Cifar(100, ("train",), "test", "meta", "fine_labels", "fine_label_names")


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain values only, so that reading a batch runs no code from it."""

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


SUMS = 8000
SIDE, INK = 16, 64


def read_sums(request: Request) -> Dataset:
    """Lines such as `7+35=42`, none twice."""
    pairs = (divmod(n, 100) for n in keyed_generator(0, "sums").permutation(100**2)[:SUMS].tolist())
    return text_dataset(["".join(f"{a}+{b}={a + b}\n" for a, b in pairs)], request, ["sums"])


def read_diabetes(request: Request) -> Dataset:
    """The progress of the disease in 442 patients (Efron et al., 2004), from scikit-learn."""
    from sklearn.datasets import load_diabetes

    request = replace(request, root=Path("diabetes"), target=request.target or "target")
    frame = load_diabetes(as_frame=True, scaled=False).frame
    return frame_dataset(frame, request, Path("scikit-learn"))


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


def _cifar_source(layout: Cifar) -> Source:
    return Source(
        layout.read,
        DataShape(3, 32, 32, layout.classes),
        augment="flip_crop",
        normalization=NORMALIZATION,
        torchvision_name=f"CIFAR{layout.classes}",
    )


SOURCES = {
    "digits": Source(read_digits, DataShape(1, 8, 8, 10), is_built_in=True),
    "mnist": Source(read_mnist, DataShape(1, 28, 28, 10), torchvision_name="MNIST"),
    "fashion_mnist": Source(
        read_fashion_mnist, DataShape(1, 28, 28, 10), torchvision_name="FashionMNIST"
    ),
    "cifar10": _cifar_source(CIFAR10),
    "cifar100": _cifar_source(CIFAR100),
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
    "table": _formed(read_table_files, "auto", keys=OF_TABLES),
    "masks": _formed(read_masks, SEGMENTATION, augment="flip_crop"),
    "sums": _formed(read_sums, NEXT_TOKEN, keys=OF_TEXT, is_built_in=True),
    "diabetes": _formed(read_diabetes, REGRESSION, keys=OF_TABLES, is_built_in=True),
    "digit_scenes": _formed(read_digit_scenes, SEGMENTATION, augment="crop", is_built_in=True),
}
