"""Folders of images and of their masks."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from relgraph.common.errors import InputError
from relgraph.common.files import read_text
from relgraph.common.problems import SEGMENTATION, UNLABELLED, Problem
from relgraph.datasets.class_folders import image_files
from relgraph.datasets.dataset import (
    DataNotFound,
    Dataset,
    Request,
    Split,
    held_out_among,
    of_splits,
)
from relgraph.datasets.images import (
    TRAIN_FOLDERS,
    as_array,
    named_folders,
    open_image,
    opened,
    upright,
)

log = logging.getLogger(__name__)

MAX_GIGABYTES = 8
_IMAGES, _MASKS = "images?|imgs?", "masks?|labels?|annotations?"


def read_masks(request: Request) -> Dataset:
    root = request.root

    def found(name: str) -> Path | None:
        return next(iter(named_folders(root, name)), None)

    train, held_out = found(TRAIN_FOLDERS), held_out_among(found, request)
    folders = [*held_out, train or root][:1] if request.classes else [train or root, *held_out]
    pairs = [_pairs(folder) for folder in folders]
    size = request.size or open_image(pairs[0][0][0], 3).size[::-1]
    if (gigabytes := sum(map(len, pairs)) * size[0] * size[1] * 4 / 2**30) > MAX_GIGABYTES:
        raise InputError(
            f"the images in {root} take {gigabytes:,.0f} GB, and the limit is {MAX_GIGABYTES}; "
            "set a smaller TRAIN.IM_SIZE"
        )
    splits = [_split(each, size, request) for each in pairs]
    for split, folder in zip(splits, folders, strict=True):
        _check_not_binary(split.labels, folder)
    is_named = (root / "classes.txt").is_file()
    classes = (not is_named and request.classes) or _classes(request, splits[0].labels)
    for split, files in zip(splits, pairs, strict=True):
        _check_classes(split.labels, [mask for _, mask in files], len(classes))
    origin = f"{root}" + (f", evaluating on {held_out[0].name}/" if held_out else "")
    return masks_dataset(splits, classes, request, origin)


def masks_dataset(
    splits: list[Split], classes: tuple[str, ...], request: Request, origin: str
) -> Dataset:
    shape = splits[0].inputs.shape[1:]
    problem = Problem(SEGMENTATION, "images", shape, target_shape=shape[1:])
    return replace(of_splits(splits, classes, request, origin), problem=problem)


def _pairs(folder: Path) -> list[tuple[str, str]]:
    parts = [named_folders(folder, names) for names in (_IMAGES, _MASKS)]
    if not all(parts):
        raise DataNotFound(f"train/ and val/ or test/, each with images/ and masks/ (see {folder})")
    images, masks = (_by_stem(part[0]) for part in parts)
    for stem in sorted(images.keys() ^ masks.keys()):
        lacking = "mask" if stem in images else "image"
        raise InputError(f"{images.get(stem) or masks[stem]} has no {lacking} of the same name")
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


def _split(pairs: list[tuple[str, str]], size: Sequence[int], request: Request) -> Split:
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
    """A palette's indices are the classes, and so are grey levels."""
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
    """Black and white masks are common, and their foreground would count nowhere."""
    are_binary = [set(np.unique(mask).tolist()) <= {0, UNLABELLED} for mask in masks]
    problem = f"hold only 0 and {UNLABELLED}, which means unlabelled; number the classes 0, 1, ..."
    if all(are_binary):
        raise InputError(f"the masks in {folder} {problem}")
    count = sum(UNLABELLED in mask for mask in masks[are_binary])
    if 2 * count > len(masks):
        log.warning("%d of the %d masks in %s %s", count, len(masks), folder, problem)


def _classes(request: Request, masks: NDArray[Any]) -> tuple[str, ...]:
    seen = sorted({value for mask in masks for value in np.unique(mask).tolist()} - {UNLABELLED})
    if (file := request.root / "classes.txt").is_file():
        names = [line.strip() for line in read_text(file, 1).splitlines() if line.strip()]
        if not 2 <= len(set(names)) == len(names) <= UNLABELLED:
            raise InputError(f"{file} must name 2 to {UNLABELLED} different classes, one a line")
        if absent := [name for number, name in enumerate(names) if number not in seen]:
            log.warning("no training pixel is of the class %s", ", ".join(absent))
        return tuple(names)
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
