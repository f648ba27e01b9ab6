"""Decoding single images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from relgraph.common.errors import InputError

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
