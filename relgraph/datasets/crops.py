"""Cuts images of any size to a model's input, one at a time."""

import math

import numpy as np
from PIL import Image

MIN_AREA_SHARE = 0.08
MAX_ASPECT = 4 / 3
MAX_TRIES = 10
IMAGENET_ZOOM = 256 / 224


def central_crop(image: Image.Image, size: int, zoom: float = 1.0) -> Image.Image:
    """Resize the short side to `size * zoom` and cut out the middle, as torchvision does."""
    short = round(size * zoom)
    width, height = (int(short * side / min(image.size)) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return resized.crop((left, top, left + size, top + size))


def random_resized_crop(image: Image.Image, size: int, rng: np.random.Generator) -> Image.Image:
    """A patch of random area and aspect, resized (Szegedy et al., 2015)."""
    for _ in range(MAX_TRIES):
        area = image.width * image.height * rng.uniform(MIN_AREA_SHARE, 1)
        aspect = MAX_ASPECT ** rng.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= image.width and 0 < height <= image.height:
            left = int(rng.integers(image.width - width + 1))
            top = int(rng.integers(image.height - height + 1))
            patch = image.crop((left, top, left + width, top + height))
            return patch.resize((size, size), Image.Resampling.BILINEAR)
    return central_crop(image, size)
