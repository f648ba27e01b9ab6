"""Reads folders of images: one for each class, as ImageNet has, or images beside their masks."""

import logging
import re
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.files import read_text
from relgraph.common.problems import SEGMENTATION, UNLABELLED, Problem
from relgraph.datasets.dataset import (
    TEST_NAMES,
    VAL_NAMES,
    DataNotFound,
    Dataset,
    DataShape,
    Request,
    Split,
    evenly_spaced,
    of_splits,
)
from relgraph.datasets.images import decode_pairs, entries, named_folders, open_image, subfolders

log = logging.getLogger(__name__)

IMAGE_ENDINGS = {"jpg", "jpeg", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm"}
SIDECAR_ENDINGS = {"txt", "json", "xml", "csv", "md", "yaml", "yml", "xmp", "aae", "db", "ini"}
LARGE_SIZE = 224
MAX_NATIVE_SIZE = 96
MAX_NESTING = 8
MAX_MASKS_GIGABYTES = 8
_TRAIN, _IMAGES, _MASKS = "train|training", "images?|imgs?", "masks?|labels?|annotations?"


def image_files(folder: Path, sidecars: list[str] | None = None, depth: int = 0) -> list[str]:
    """Return the images below a folder. Notes and metadata are added to `sidecars` instead."""
    if depth == MAX_NESTING:
        raise InputError(f"{folder} lies over {MAX_NESTING} folders deep; is a link circular?")
    images = []
    for entry in entries(folder):
        if entry.is_dir():
            images += image_files(Path(entry.path), sidecars, depth + 1)
        elif _ending(entry.name) not in SIDECAR_ENDINGS:
            images.append(entry.path)
            if _ending(entry.name) not in IMAGE_ENDINGS:
                open_image(entry.path, 3)  # Better to name a stray video now than mid-epoch.
        elif sidecars is not None:
            sidecars.append(entry.path)
    return images


def _ending(path: str) -> str:
    return path.rpartition(".")[2].lower()


def has_splits(root: Path) -> bool:
    return bool(named_folders(root, _TRAIN))


def _split_folders(request: Request) -> list[Path]:
    def found(pattern: str) -> Path | None:
        return next(iter(named_folders(request.root, pattern)), None)

    return request.find_splits(found(_TRAIN) or request.root, found)


def _origin(request: Request, folders: list[Path]) -> str:
    if len(folders) > 1:
        return f"{request.root}, evaluating on {folders[1].name}/"
    return str(folders[0] if request.classes else request.root)


def inspect_classes(request: Request) -> DataShape:
    """Return the shape: small square images of one size keep it, and others get 224 pixels."""
    folders = _class_folders(_class_splits(request)[0])
    samples = (evenly_spaced(image_files(folder), 4) for folder in evenly_spaced(folders, 8))
    sides = {side for files in samples for file in files for side in open_image(file, 3).size}
    size = min(sides) if len(sides) == 1 and min(sides) <= MAX_NATIVE_SIZE else LARGE_SIZE
    return DataShape(3, size, size, len(folders))


def read_classes(request: Request) -> Dataset:
    """List the images. Classes are numbered once, by the sorted folders of the training split."""
    folders = _class_splits(request)
    classes = request.classes or tuple(map(_class_name, _class_folders(folders[0])))
    splits = [list_split(folder, classes) for folder in folders]
    empty = np.setdiff1d(range(len(classes)), splits[0].labels)
    if len(empty) and not request.classes:
        raise InputError(f"{folders[0] / classes[empty[0]]} holds no images; fill or remove it")
    return of_splits(splits, classes, request, _origin(request, folders))


def read_imagenet(request: Request) -> Dataset:
    for root in (request.root, *named_folders(request.root, r"imagenet.*|ilsvrc.*")):
        if has_splits(root):
            return read_classes(replace(request, root=root))
    if request.classes:
        return read_classes(request)
    raise DataNotFound("train/ and val/, each with a folder of images for each class")


def _class_splits(request: Request) -> list[Path]:
    """Return the folders of the splits, and refuse a layout that would mistake one for a class."""
    root = request.root

    def classes_in(names: tuple[str, ...]) -> set[str]:
        splits = named_folders(root, "|".join(names))
        return {_class_name(folder) for split in splits for folder in subfolders(split)}

    # A test folder without labels, as ImageNet's, is no third split.
    if request.validates and not classes_in(VAL_NAMES) & classes_in(TEST_NAMES):
        request = replace(request, validates=False)
    train, *held_out = folders = _split_folders(request)
    if request.classes or (train != root and held_out):
        return folders
    if train != root:
        for folder in subfolders(root):
            if folder != train and (folder / _class_folders(train)[0].name).is_dir():
                raise InputError(f"{folder} looks like a held-out split; rename it val, or move it")
        return folders
    words = {word for f in subfolders(root) for word in re.split(r"[\W_]", f.name.lower())}
    if words & {"train", "training"} and words & {*VAL_NAMES, *TEST_NAMES}:
        raise InputError(f"the folders in {root} look like splits; rename them train and val")
    if held_out:
        raise InputError(f"{root} has {held_out[0].name}/ but no train/; add it, or rename that")
    if not subfolders(root):
        raise DataNotFound("a folder of images for each class, directly or in train/ and val/")
    return folders


def _class_folders(split: Path) -> list[Path]:
    folders = subfolders(split)
    if len(folders) < 2:
        raise InputError(f"{split} must hold two or more class folders, but has {len(folders)}")
    return sorted(folders, key=_class_name)


def _class_name(folder: Path) -> str:
    # macOS stores accents apart from their letters; other systems join them.
    return unicodedata.normalize("NFC", folder.name)


def list_split(split: Path, classes: tuple[str, ...]) -> Split:
    """Return the paths of the images in a split's class folders, with their labels."""
    folders = sorted(subfolders(split), key=_class_name)
    loose = [e.name for e in entries(split) if not e.is_dir() and _ending(e.name) in IMAGE_ENDINGS]
    if loose and not folders:
        raise InputError(
            f"{split} is flat, as ImageNet's val/ is distributed, so {loose[0]} and the others "
            "have no labels; move each into a folder named as its class is in train/"
        )
    if loose:
        log.warning("%s: left out %d image(s) in no class folder: %s", split, len(loose), loose[0])

    numbers = {name: number for number, name in enumerate(classes)}
    sidecars: list[str] = []
    files, labels = [], []
    for folder in folders:
        found = image_files(folder, sidecars)
        if found and _class_name(folder) not in numbers:
            raise InputError(f"{folder} is a class that training lacks; rename or move it")
        files += found
        labels += [numbers[_class_name(folder)] for _ in found]
    if sidecars:
        log.warning("left out %d file(s) that are no images: %s", len(sidecars), sidecars[0])
    if not files:
        raise InputError(f"{split} holds no images")
    return Split(np.array(files, dtype=object), np.array(labels, dtype=np.int64))


def read_masks(request: Request) -> Dataset:
    """Decode all images and their masks into memory, at one size."""
    folders = _split_folders(request)
    pairs = [_mask_pairs(folder) for folder in folders]
    size = request.size or open_image(pairs[0][0][0], 3).size[::-1]
    gigabytes = sum(map(len, pairs)) * size[0] * size[1] * 4 / 2**30
    if gigabytes > MAX_MASKS_GIGABYTES:
        limit = f"the limit is {MAX_MASKS_GIGABYTES}, so set a smaller TRAIN.IM_SIZE"
        raise InputError(f"the images in {request.root} take {gigabytes:,.0f} GB; {limit}")
    shape = request.channels or 3, *size
    splits = [Split(*decode_pairs(each, shape, resize=bool(request.size))) for each in pairs]
    occurs = [_occurring(s.labels, folder) for s, folder in zip(splits, folders, strict=True)]
    classes = _mask_classes(request, np.flatnonzero(occurs[0].any(axis=0)).tolist())
    for table, files in zip(occurs, pairs, strict=True):
        masks, beyond = np.nonzero(table[:, len(classes) :])
        if len(masks):
            raise InputError(
                f"{files[masks[0]][1]} has the class {len(classes) + beyond[0]}, but there are "
                f"only 0 to {len(classes) - 1}, and {UNLABELLED} for unlabelled pixels"
            )
    return masks_dataset(splits, classes, request, _origin(request, folders))


def masks_dataset(
    splits: list[Split], classes: tuple[str, ...], request: Request, origin: str
) -> Dataset:
    shape = splits[0].inputs.shape[1:]
    problem = Problem(SEGMENTATION, "images", shape, target_shape=shape[1:])
    return of_splits(splits, classes, request, origin, problem)


def _mask_pairs(folder: Path) -> list[tuple[str, str]]:
    """Pair each image of a split with the mask of the same name."""
    parts = [named_folders(folder, names) for names in (_IMAGES, _MASKS)]
    if not all(parts):
        raise DataNotFound(f"train/ and val/ or test/, each with images/ and masks/ (see {folder})")
    images, masks = dict[str, str](), dict[str, str]()
    for files, (part, *_) in zip((images, masks), parts, strict=True):
        for file in image_files(part):
            stem = Path(file).relative_to(part).with_suffix("").as_posix()
            if files.setdefault(stem, file) != file:
                raise InputError(f"{files[stem]} and {file} have one name; keep one")
    for files, others, lacking in ((images, masks, "mask"), (masks, images, "image")):
        if alone := files.keys() - others.keys():
            raise InputError(f"{files[min(alone)]} has no {lacking} of the same name")
    if not images:
        raise InputError(f"{parts[0][0]} holds no images")
    return [(images[stem], masks[stem]) for stem in sorted(images)]


def _occurring(masks: NDArray[Any], folder: Path) -> NDArray[np.bool_]:
    """Return a table of whether each mask has each class. Black and white masks are refused."""
    occurs = np.array([np.bincount(mask.ravel(), minlength=256) > 0 for mask in masks])
    are_binary = ~occurs[:, 1:UNLABELLED].any(axis=1)
    problem = f"hold only 0 and {UNLABELLED}, which means unlabelled; number the classes 0, 1, ..."
    if are_binary.all():
        raise InputError(f"the masks in {folder} {problem}")
    count = occurs[are_binary, UNLABELLED].sum()
    if 2 * count > len(masks):
        log.warning("%d of the %d masks in %s %s", count, len(masks), folder, problem)
    return occurs[:, :UNLABELLED]


def _mask_classes(request: Request, seen: list[int]) -> tuple[str, ...]:
    """Return the names in classes.txt, or else a trained model's, or else numbers."""
    if (file := request.root / "classes.txt").is_file():
        names = [line.strip() for line in read_text(file, 1).splitlines() if line.strip()]
        if not 2 <= len(set(names)) == len(names) <= UNLABELLED:
            raise InputError(f"{file} must name 2 to {UNLABELLED} different classes, one a line")
        if absent := [name for number, name in enumerate(names) if number not in seen]:
            log.warning("no training pixel is of the class %s", ", ".join(absent))
        return tuple(names)
    if request.classes:
        return request.classes
    if not request.num_classes and (gaps := sorted(set(range(seen[-1])) - set(seen))):
        raise InputError(
            f"the training masks in {request.root} have the class {seen[-1]} but not {gaps[0]}; "
            "if that is meant, name all classes in classes.txt, or set MODEL.NUM_CLASSES"
        )
    return tuple(map(str, range(request.num_classes or seen[-1] + 1)))
