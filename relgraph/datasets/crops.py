"""Cuts images of any size to a model's input, one at a time."""

import math

import numpy as np
from PIL import Image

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
