"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), as python batches or as class folders."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.common.errors import InputError
from relgraph.datasets.class_folders import has_splits, read_class_folders
from relgraph.datasets.dataset import (
    DataNotFound,
    Dataset,
    Normalization,
    Request,
    Split,
    from_arrays,
)
from relgraph.datasets.places import named_folders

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
        images = np.concatenate([batch.images for batch in train])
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
