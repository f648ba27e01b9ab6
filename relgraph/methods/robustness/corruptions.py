"""Noise, blur and contrast in five severities, for any data set."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from torch import Tensor

from relgraph.common.seeding import keyed_generator
from relgraph.loaders.pixels import Pixels, Rows

STRENGTHS = {
    "noise": (0.15, 0.3, 0.45, 0.6, 0.8),  # In deviations of the training pixels.
    "blur": (0.4, 0.55, 0.7, 0.85, 1.0),  # In pixels, or beyond a side of 32 in 32nds of it.
    "contrast": (0.75, 0.5, 0.4, 0.3, 0.15),  # The share that is left.
}


@dataclass(frozen=True)
class Corrupted:
    """An image's noise depends on the seed and its index alone, so every model sees the same."""

    clean: Pixels
    """On the CPU."""
    corruption: str
    severity: int
    std: tuple[float, ...]
    seed: int
    device: torch.device

    def batches(self, rows: Rows, crop_seeds: Rows | None = None) -> Iterator[Tensor]:
        rows = list(rows)
        for indices, pixels in zip(rows, self.clean.batches(rows), strict=True):
            images = self._corrupt(pixels.float().numpy(), indices)
            if pixels.dtype == torch.uint8:
                images = images.round().clip(0, 255)
            yield torch.from_numpy(images).to(self.device, pixels.dtype)

    def _corrupt(
        self, images: NDArray[np.float32], indices: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        strength = STRENGTHS[self.corruption][self.severity - 1]
        if self.corruption == "blur":
            radius = strength * max(1, min(images.shape[2:]) / 32)
            return np.asarray(gaussian_filter(images, radius, axes=(2, 3)))
        if self.corruption == "contrast":
            means = images.mean(axis=(2, 3), keepdims=True)
            return np.asarray(means + (images - means) * strength)
        generators = (keyed_generator(self.seed, "noise", self.severity, int(i)) for i in indices)
        noise = np.stack([rng.standard_normal(images.shape[1:], np.float32) for rng in generators])
        return np.asarray(images + noise * strength * np.reshape(self.std, (-1, 1, 1)))
