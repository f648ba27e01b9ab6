"""Data sets with a folder of images for each class, as ImageNet has."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from relgraph.common.errors import InputError
from relgraph.common.files import read_text
from relgraph.common.problems import SEGMENTATION, UNLABELLED, Problem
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
    held_out_among,
    image_hashes,
    of_splits,
)
from relgraph.datasets.images import (
    TRAIN_FOLDERS,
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


MAX_GIGABYTES = 8
_IMAGES, _MASKS = "images?|imgs?", "masks?|labels?|annotations?"


def read_masks(request: Request) -> Dataset:
    root = request.root

    def found(name: str) -> Path | None:
        return next(iter(named_folders(root, name)), None)

    train, held_out = found(TRAIN_FOLDERS), held_out_among(found, request)
    folders = [*held_out, train or root][:1] if request.classes else [train or root, *held_out]
    pairs = [_mask_pairs(folder) for folder in folders]
    size = request.size or open_image(pairs[0][0][0], 3).size[::-1]
    if (gigabytes := sum(map(len, pairs)) * size[0] * size[1] * 4 / 2**30) > MAX_GIGABYTES:
        raise InputError(
            f"the images in {root} take {gigabytes:,.0f} GB, and the limit is {MAX_GIGABYTES}; "
            "set a smaller TRAIN.IM_SIZE"
        )
    splits = [_read_pairs(each, size, request) for each in pairs]
    for split, folder in zip(splits, folders, strict=True):
        _check_not_binary(split.labels, folder)
    is_named = (root / "classes.txt").is_file()
    classes = (not is_named and request.classes) or _mask_classes(request, splits[0].labels)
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


def _mask_pairs(folder: Path) -> list[tuple[str, str]]:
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


def _mask_classes(request: Request, masks: NDArray[Any]) -> tuple[str, ...]:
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
