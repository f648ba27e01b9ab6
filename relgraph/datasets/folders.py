"""Reads folders of images: one for each class, as ImageNet has, or images beside their masks."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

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
    find_splits,
    image_hashes,
    of_splits,
)
from relgraph.datasets.images import (
    as_array,
    entries,
    named_folders,
    open_image,
    opened,
    read_bytes,
    subfolders,
    upright,
)

log = logging.getLogger(__name__)

IMAGE_ENDINGS = {"jpg", "jpeg", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm"}
SIDECAR_ENDINGS = {"txt", "json", "xml", "csv", "md", "yaml", "yml", "xmp", "aae", "db", "ini"}
LARGE_SIZE = 224
MAX_NATIVE_SIZE = 96
MAX_NESTING = 8
MAX_DIGESTED_BYTES = 2**29
MAX_MASKS_GIGABYTES = 8
_TRAIN, _IMAGES, _MASKS = "train|training", "images?|imgs?", "masks?|labels?|annotations?"


def image_files(folder: Path, sidecars: list[str] | None = None) -> np.ndarray:
    """Return the images below a folder. Notes and metadata are added to `sidecars` instead."""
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


def has_splits(root: Path) -> bool:
    return bool(named_folders(root, _TRAIN))


def _split_folders(request: Request) -> list[Path]:
    def found(pattern: str) -> Path | None:
        return next(iter(named_folders(request.root, pattern)), None)

    return find_splits(found(_TRAIN) or request.root, found, request)


def _origin(request: Request, folders: list[Path]) -> str:
    if len(folders) > 1:
        return f"{request.root}, evaluating on {folders[1].name}/"
    return str(folders[0] if request.classes else request.root)


def inspect_class_folders(request: Request) -> DataShape:
    """Return the shape: small square images of one size keep it, and others get 224 pixels."""
    folders = _class_folders(_class_splits(request)[0])
    sample = evenly_spaced(np.array(folders, dtype=object), 8)
    files = [file for folder in sample for file in evenly_spaced(image_files(folder), 4)]
    sides = {side for file in files for side in open_image(file, 3).size}
    size = min(sides) if len(sides) == 1 and min(sides) <= MAX_NATIVE_SIZE else LARGE_SIZE
    return DataShape(3, size, size, len(folders))


def read_class_folders(request: Request) -> Dataset:
    """List the images. Classes are numbered once, by the sorted folders of the training split."""
    folders = _class_splits(request)
    classes = request.classes or tuple(map(_class_name, _class_folders(folders[0])))
    splits = [list_split(folder, classes) for folder in folders]
    empty = np.setdiff1d(range(len(classes)), splits[0].labels)
    if len(empty) and not request.classes:
        raise InputError(f"{folders[0] / classes[empty[0]]} holds no images; fill or remove it")
    origin = _origin(request, folders)
    return of_splits(splits, classes, request, origin, with_digests=_with_file_digests)


def read_imagenet(request: Request) -> Dataset:
    for root in (request.root, *named_folders(request.root, r"imagenet.*|ilsvrc.*")):
        if has_splits(root):
            return read_class_folders(replace(request, root=root))
    if request.classes:
        return read_class_folders(request)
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
        raise InputError(
            f"{split} must hold a folder for each of two or more classes, but has {len(folders)}"
        )
    return sorted(folders, key=_class_name)


def _class_name(folder: Path) -> str:
    # macOS stores accents apart from their letters; other systems join them.
    return unicodedata.normalize("NFC", folder.name)


def list_split(split: Path, classes: tuple[str, ...]) -> Split:
    """Return the paths of the images in a split's class folders, with their labels."""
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


def _with_file_digests(dataset: Dataset) -> Dataset:
    """Identify a data set by its labels and its files' bytes. A huge one is marked as sampled."""
    digest, is_sampled = hashlib.sha256(), False
    for split in (dataset.train, dataset.test):
        digest.update(split.labels.astype("<i8").data)
        mean_size = np.mean([len(read_bytes(path)) for path in split.sample(100)])
        paths = split.sample(max(1, int(MAX_DIGESTED_BYTES / (1 + mean_size))))
        is_sampled |= len(paths) < len(split)
        for path in paths:
            digest.update(read_bytes(path))
    if val := dataset.validation:
        content = val.labels.astype("<i8").tobytes() + image_hashes(val.inputs).tobytes()
        dataset = replace(dataset, validation_digest=hashlib.sha256(content).hexdigest()[:16])
    return replace(dataset, digest=digest.hexdigest()[:16], is_sampled=is_sampled)


def read_masks(request: Request) -> Dataset:
    """Decode all images and their masks into memory, at one size."""
    folders = _split_folders(request)
    pairs = [_mask_pairs(folder) for folder in folders]
    size = request.size or open_image(pairs[0][0][0], 3).size[::-1]
    gigabytes = sum(map(len, pairs)) * size[0] * size[1] * 4 / 2**30
    if gigabytes > MAX_MASKS_GIGABYTES:
        raise InputError(
            f"the images in {request.root} take {gigabytes:,.0f} GB, and the limit is "
            f"{MAX_MASKS_GIGABYTES}; set a smaller TRAIN.IM_SIZE"
        )
    splits = [_read_pairs(each, size, request) for each in pairs]
    for split, folder in zip(splits, folders, strict=True):
        _check_not_binary(split.labels, folder)
    classes = _mask_classes(request, splits[0].labels)
    for split, files in zip(splits, pairs, strict=True):
        _check_classes(split.labels, [mask for _, mask in files], len(classes))
    return masks_dataset(splits, classes, request, _origin(request, folders))


def masks_dataset(
    splits: list[Split], classes: tuple[str, ...], request: Request, origin: str
) -> Dataset:
    shape = splits[0].inputs.shape[1:]
    problem = Problem(SEGMENTATION, "images", shape, target_shape=shape[1:])
    return of_splits(splits, classes, request, origin, problem)


def _mask_pairs(folder: Path) -> list[tuple[str, str]]:
    parts = [named_folders(folder, names) for names in (_IMAGES, _MASKS)]
    if not all(parts):
        raise DataNotFound(f"train/ and val/ or test/, each with images/ and masks/ (see {folder})")
    images, masks = (_by_stem(part[0]) for part in parts)
    for files, others, lacking in ((images, masks, "mask"), (masks, images, "image")):
        if alone := files.keys() - others.keys():
            raise InputError(f"{files[min(alone)]} has no {lacking} of the same name")
    if not images:
        raise InputError(f"{parts[0][0]} holds no images")
    return [(images[stem], masks[stem]) for stem in sorted(images)]


def _by_stem(folder: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    for file in image_files(folder):
        stem = Path(file).relative_to(folder).with_suffix("").as_posix()
        if files.setdefault(stem, file) != file:
            raise InputError(f"{files[stem]} and {file} have one name; keep one")
    return files


def _read_pairs(pairs: list[tuple[str, str]], size: Sequence[int], request: Request) -> Split:
    channels, wanted = request.channels or 3, (size[1], size[0])
    images = np.empty((len(pairs), channels, *size), np.uint8)
    masks = np.empty((len(pairs), *size), np.uint8)
    for number, (image_file, mask_file) in enumerate(pairs):
        image, mask = open_image(image_file, channels), _open_mask(mask_file)
        if mask.size != image.size:
            sizes = ("x".join(map(str, each.size)) for each in (mask, image))
            raise InputError("{} is {}, but its image is {}".format(mask_file, *sizes))
        if image.size != wanted and not request.size:
            raise InputError(
                f"{image_file} has another size than the first image; TRAIN.IM_SIZE resizes all"
            )
        images[number] = as_array(image.resize(wanted, Image.Resampling.BILINEAR))
        masks[number] = np.asarray(mask.resize(wanted, Image.Resampling.NEAREST))
    return Split(images, masks)


def _open_mask(path: str) -> Image.Image:
    """Return the mask's classes, which are its grey levels or the indices into its palette."""
    with opened(path) as stored:
        is_lossy, values = stored.format == "JPEG", np.asarray(upright(stored))
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise InputError(f"{path} is in colour; save masks as class numbers, or with a palette")
        values = values[..., 0]
    if is_lossy or not np.array_equal(values, values.astype(np.uint8)):
        raise InputError(f"{path} must be a lossless image, such as a PNG, of classes up to 255")
    return Image.fromarray(values.astype(np.uint8))


def _check_not_binary(masks: NDArray[Any], folder: Path) -> None:
    """Refuse black and white masks, whose foreground would be taken as unlabelled."""
    are_binary = [set(np.unique(mask).tolist()) <= {0, UNLABELLED} for mask in masks]
    problem = f"hold only 0 and {UNLABELLED}, which means unlabelled; number the classes 0, 1, ..."
    if all(are_binary):
        raise InputError(f"the masks in {folder} {problem}")
    count = sum(UNLABELLED in mask for mask in masks[are_binary])
    if 2 * count > len(masks):
        log.warning("%d of the %d masks in %s %s", count, len(masks), folder, problem)


def _mask_classes(request: Request, masks: NDArray[Any]) -> tuple[str, ...]:
    """Return the names in classes.txt, or else a trained model's, or else numbers."""
    seen = sorted({value for mask in masks for value in np.unique(mask).tolist()} - {UNLABELLED})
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


def _check_classes(masks: NDArray[Any], files: list[str], count: int) -> None:
    for mask, file in zip(masks, files, strict=True):
        if len(unknown := mask[(mask >= count) & (mask != UNLABELLED)]):
            raise InputError(
                f"{file} has the class {unknown[0]}, but there are only 0 to {count - 1}, and "
                f"{UNLABELLED} for unlabelled pixels"
            )
