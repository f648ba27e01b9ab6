"""Data sets with a folder of images for each class, as ImageNet has."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from relgraph.common.errors import InputError
from relgraph.datasets.dataset import (
    HELD_OUT_NAMES,
    TEST_NAMES,
    VAL_NAMES,
    DataNotFound,
    Dataset,
    DataShape,
    Request,
    Split,
    evenly_spaced,
    image_hashes,
)
from relgraph.datasets.images import (
    TRAIN_FOLDERS,
    entries,
    named_folders,
    open_image,
    read_bytes,
    subfolders,
)

log = logging.getLogger(__name__)

IMAGE_ENDINGS = {"jpg", "jpeg", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm"}
SIDECAR_ENDINGS = {"txt", "json", "xml", "csv", "md", "yaml", "yml", "xmp", "aae", "db", "ini"}
LARGE_SIZE = 224
MAX_NATIVE_SIZE = 96
MAX_NESTING = 8
MAX_DIGESTED_BYTES = 2**29


def has_splits(root: Path) -> bool:
    return bool(named_folders(root, TRAIN_FOLDERS))


def inspect_class_folders(request: Request) -> DataShape:
    """Small square images of one size keep it; all others are taken at 224 pixels."""
    folders = _class_folders(_split_folders(request)[0])
    sample = evenly_spaced(np.array(folders, dtype=object), 8)
    files = [file for folder in sample for file in evenly_spaced(image_files(folder), 4)]
    sides = {side for file in files for side in open_image(file, 3).size}
    size = min(sides) if len(sides) == 1 and min(sides) <= MAX_NATIVE_SIZE else LARGE_SIZE
    return DataShape(3, size, size, len(folders))


def read_class_folders(request: Request) -> Dataset:
    """List the images. Classes are numbered once, by the sorted folders of the training split."""
    if request.classes:
        folders = [*_held_out(request), *named_folders(request.root, TRAIN_FOLDERS), request.root]
        test = list_split(folders[0], request.classes)
        return Dataset(test, test, request.classes, str(folders[0]), "")
    train_folder, test_folder = _split_folders(request)
    classes = tuple(_class_name(folder) for folder in _class_folders(train_folder))
    train = list_split(train_folder, classes)
    if empty := sorted(set(range(len(classes))) - set(train.labels.tolist())):
        raise InputError(f"{train_folder / classes[empty[0]]} holds no images; fill or remove it")
    if test_folder is None:
        train, test = train.split_off(request)
    else:
        test = list_split(test_folder, classes)
    origin = f"{request.root}" + (f", evaluating on {test_folder.name}/" if test_folder else "")
    dataset = Dataset(train, test, classes, origin, *_digest(train, test))
    if both := _val_and_test(request):
        val = list_split(both[0], classes)
        digest = hashlib.sha256(
            val.labels.astype("<i8").tobytes() + image_hashes(val.inputs).tobytes()
        )
        return replace(dataset, validation=val, validation_digest=digest.hexdigest()[:16])
    return dataset


def read_imagenet(request: Request) -> Dataset:
    for root in (request.root, *named_folders(request.root, r"imagenet.*|ilsvrc.*")):
        if has_splits(root):
            return read_class_folders(replace(request, root=root))
    if request.classes:
        return read_class_folders(request)
    raise DataNotFound("train/ and val/, each with a folder of images for each class")


def _held_out(request: Request) -> list[Path]:
    both = _val_and_test(request)
    return [both[1]] if both else _named(request, HELD_OUT_NAMES[request.test_split])


def _named(request: Request, names: tuple[str, ...]) -> list[Path]:
    return [folder for name in names for folder in named_folders(request.root, name)]


def _val_and_test(request: Request) -> tuple[Path, Path] | None:
    """A test folder without labels, as ImageNet's, is no split."""
    if not request.validates:
        return None
    for val, test in product(_named(request, VAL_NAMES), _named(request, TEST_NAMES)):
        if set(map(_class_name, subfolders(val))) & set(map(_class_name, subfolders(test))):
            return val, test
    return None


def _split_folders(request: Request) -> tuple[Path, Path | None]:
    root, held_out = request.root, _held_out(request)
    if has_splits(root):
        train = named_folders(root, TRAIN_FOLDERS)[0]
        others = [folder for folder in subfolders(root) if folder != train]
        unknown = [folder for folder in others if (folder / _class_folders(train)[0].name).is_dir()]
        if unknown and not held_out:
            raise InputError(f"{unknown[0]} looks like a held-out split; rename it val, or move it")
        return train, next(iter(held_out), None)
    words = {word for f in subfolders(root) for word in re.split(r"[\W_]", f.name.lower())}
    if words & {"train", "training"} and words & set(HELD_OUT_NAMES["val"]):
        raise InputError(f"the folders in {root} look like splits; rename them train and val")
    if held_out:
        raise InputError(f"{root} has {held_out[0].name}/ but no train/; add it, or rename that")
    if not subfolders(root):
        raise DataNotFound("a folder of images for each class, directly or in train/ and val/")
    return root, None


def _class_folders(split: Path) -> list[Path]:
    folders = subfolders(split)
    if len(folders) < 2:
        raise InputError(
            f"{split} must hold a folder for each of two or more classes, but has {len(folders)}"
        )
    return sorted(folders, key=_class_name)


def _class_name(folder: Path) -> str:
    # macOS stores accents apart from their letters; other systems join them.
    return unicodedata.normalize("NFC", folder.name)


def list_split(split: Path, classes: tuple[str, ...]) -> Split:
    folders = subfolders(split)
    loose = [e.name for e in entries(split) if not e.is_dir() and _ending(e.name) in IMAGE_ENDINGS]
    if loose and not folders:
        raise InputError(
            f"{split} is flat: {loose[0]} and its other images lie in no class folder, so they "
            "have no labels. ImageNet's val/ is distributed that way; move each image into a "
            "folder named as its class is in train/"
        )
    if loose:
        log.warning("%s: left out %d image(s) in no class folder: %s", split, len(loose), loose[0])

    numbers = {name: number for number, name in enumerate(classes)}
    files: list[str] = []
    labels: list[int] = []
    sidecars: list[str] = []
    for folder in sorted(folders, key=_class_name):
        found = image_files(folder, sidecars)
        if len(found) and _class_name(folder) not in numbers:
            raise InputError(
                f"{folder} is a class that the training split lacks; rename or move it"
            )
        files.extend(found)
        labels.extend(numbers[_class_name(folder)] for _ in found)
    if sidecars:
        log.warning("left out %d file(s) that are no images: %s", len(sidecars), sidecars[0])
    if not files:
        raise InputError(f"{split} holds no images")
    return Split(np.array(files, dtype=object), np.array(labels, dtype=np.int64))


def image_files(folder: Path, sidecars: list[str] | None = None) -> np.ndarray:
    """The images below a class folder. Notes and metadata are added to `sidecars` instead."""
    images = []
    for path in _files_below(folder, MAX_NESTING):
        if _ending(path) not in SIDECAR_ENDINGS:
            images.append(path)
            if _ending(path) not in IMAGE_ENDINGS:
                open_image(path, 3)  # Better to name a stray video now than mid-epoch.
        elif sidecars is not None:
            sidecars.append(path)
    return np.array(images, dtype=object)


def _files_below(folder: Path, levels: int) -> Iterator[str]:
    if levels == 0:
        raise InputError(f"{folder} lies over {MAX_NESTING} folders deep; is a link circular?")
    for entry in entries(folder):
        if entry.is_dir():
            yield from _files_below(Path(entry.path), levels - 1)
        else:
            yield entry.path


def _ending(path: str) -> str:
    return path.rpartition(".")[2].lower()


def _digest(*splits: Split) -> tuple[str, bool]:
    """Of the labels and the files' bytes, and whether it took only a part of a huge set."""
    digest, is_sampled = hashlib.sha256(), False
    for split in splits:
        digest.update(split.labels.astype("<i8").data)
        mean_size = np.mean([len(read_bytes(path)) for path in evenly_spaced(split.inputs, 100)])
        paths = evenly_spaced(split.inputs, max(1, int(MAX_DIGESTED_BYTES / (1 + mean_size))))
        is_sampled |= len(paths) < len(split)
        for path in paths:
            digest.update(read_bytes(path))
    return digest.hexdigest()[:16], is_sampled
