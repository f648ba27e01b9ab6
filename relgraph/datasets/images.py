"""Decoding single images."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from relgraph.common.errors import InputError

# What operating systems leave beside the data, apart from names that start with a dot.
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"}

TRAIN_FOLDERS = "train|training"


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What is visible in `folder`, sorted by name; nothing if it is not a folder."""
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if entry.is_dir()]


def named_folders(root: Path, pattern: str) -> list[Path]:
    """The folders in `root` whose names match, in lower case and without punctuation."""
    return [
        folder
        for folder in subfolders(root)
        if re.fullmatch(pattern, re.sub(r"[\W_]", "", folder.name.lower()))
    ]


_MODES = {1: "L", 3: "RGB"}
_TURNS: dict[object, int] = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast)
            return file.readall()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def open_image(path: Path | str, channels: int) -> Image.Image:
    with opened(path) as stored:
        return as_seen(stored, channels)


@contextmanager
def opened(path: Path | str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as stored:
            yield stored
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise all manner of errors on a damaged file.
        reason = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"cannot read the image {path} ({reason}); replace or remove it") from None


def upright(image: Image.Image) -> Image.Image:
    image.load()
    # `ImageOps.exif_transpose` would write the other tags again, and fail on an odd one.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return image.transpose(Image.Transpose(_TURNS[orientation])) if orientation in _TURNS else image


def as_seen(image: Image.Image, channels: int) -> Image.Image:
    """The image as a viewer shows it: upright, on white where transparent, in 8 bits."""
    image = upright(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values, not scale them.
        pixels = np.asarray(image)
        if pixels.min() < 0 or pixels.max() >= 2**16:
            raise ValueError("it has more than 16 bits a pixel")
        image = Image.fromarray((pixels >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its pixels are floating-point, of unknown range")
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(_MODES[channels])


def as_array(image: Image.Image) -> NDArray[np.uint8]:
    """Channels × height × width."""
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


def to_pil(image: str | NDArray[np.uint8] | Image.Image, channels: int) -> Image.Image:
    """An entry of a split, be it a path, an array or decoded already."""
    if isinstance(image, str):
        return open_image(image, channels)
    if isinstance(image, Image.Image):
        return image
    pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
    return as_seen(Image.fromarray(pixels), channels)


MIN_AREA_SHARE = 0.08
MAX_ASPECT = 4 / 3
MAX_TRIES = 10
IMAGENET_ZOOM = 256 / 224
Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""


def central_crop(image: Image.Image, size: int, zoom: float = 1.0) -> Image.Image:
    """Resize the short side to `size * zoom` and cut out the middle, as torchvision does."""
    short = round(size * zoom)
    width, height = (int(short * side / min(image.size)) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return resized.crop((left, top, left + size, top + size))


def central_box(sides: tuple[int, int], zoom: float) -> tuple[float, ...]:
    """What `central_crop` shows, to within a pixel of its result."""
    half, (x, y) = min(sides) / zoom / 2, (side / 2 for side in sides)
    return x - half, y - half, x + half, y + half


def random_box(sides: tuple[int, int], rng: np.random.Generator) -> Box | None:
    """A patch of random area and aspect (Szegedy et al., 2015), unless none fits."""
    for _ in range(MAX_TRIES):
        area = sides[0] * sides[1] * rng.uniform(MIN_AREA_SHARE, 1)
        aspect = MAX_ASPECT ** rng.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= sides[0] and 0 < height <= sides[1]:
            left = int(rng.integers(sides[0] - width + 1))
            top = int(rng.integers(sides[1] - height + 1))
            return left, top, left + width, top + height
    return None


def random_resized_crop(image: Image.Image, size: int, rng: np.random.Generator) -> Image.Image:
    if box := random_box(image.size, rng):
        return image.crop(box).resize((size, size), Image.Resampling.BILINEAR)
    return central_crop(image, size)
