"""Noise, blur and contrast in five severities, for any data set."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from torch import Tensor

from relgraph.common.errors import InputError
from relgraph.common.seeding import keyed_generator
from relgraph.datasets.dataset import Split
from relgraph.datasets.folders import image_files, list_split
from relgraph.datasets.images import DiskCache, entries, subfolders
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


SEVERITIES = 5
LABELS = "labels.npy"
MAX_DEPTH = 3


def find_corruptions(root: Path) -> dict[str, Path]:
    """By name: `<name>.npy` beside `labels.npy`, or folders `<name>/<severity>/<class>/`."""
    if not root.is_dir():
        raise InputError(f"ROBUSTNESS.ROOT {root} is no folder; unpack the data, and name that")
    found: dict[str, Path] = {}
    folders = [root]
    for _ in range(MAX_DEPTH):
        below: list[Path] = []
        for folder in folders:
            if (folder / LABELS).is_file():
                names = (entry.name for entry in entries(folder) if entry.name != LABELS)
                paths = [folder / name for name in names if name.endswith(".npy")]
            elif any((folder / str(level)).is_dir() for level in range(1, SEVERITIES + 1)):
                paths = [folder]
            else:
                paths, below = [], below + subfolders(folder)
            for path in paths:
                if found.setdefault(path.stem, path) != path:
                    raise InputError(f"both {found[path.stem]} and {path} exist; name one's folder")
        folders = below
    if not found:
        raise InputError(
            f"{root} holds neither <corruption>.npy beside {LABELS}, nor folders "
            "<corruption>/<severity>/<class>"
        )
    return dict(sorted(found.items()))


def fingerprint(paths: list[Path], cache: DiskCache) -> str:
    """Of all the files, and of the folders that give their severity and class."""
    files, sizes = [], {}
    for path in paths:
        if not path.is_dir():
            files += [str(path), str(path.with_name(LABELS))]
            continue
        for folder in (folder for level in subfolders(path) for folder in subfolders(level)):
            files += list(found := image_files(folder))
            sizes["/".join(folder.parts[-2:]), path.stem] = len(found)
    return hashlib.sha256(repr((sizes, cache.digest(files))).encode()).hexdigest()[:16]


def read_corrupted(path: Path, severity: int, classes: tuple[str, ...]) -> Split:
    if path.is_dir():
        if not (path / str(severity)).is_dir():
            raise InputError(f"{path} has no severity {severity}; set ROBUSTNESS.SEVERITIES")
        return list_split(path / str(severity), classes)
    images, labels = _load(path), _load(path.with_name(LABELS))
    count = len(images) // SEVERITIES
    is_stack = images.ndim == 4 and images.shape[3] in (1, 3) and images.dtype == np.uint8
    if not (is_stack and count and len(images) % SEVERITIES == 0):
        raise InputError(
            f"{path} holds {images.dtype} of shape {images.shape}; expected five severities of "
            "images, one after another, as bytes of height x width x channels"
        )
    if labels.shape not in ((count,), (len(images),)) or labels.dtype.kind not in "iu":
        raise InputError(f"{LABELS} has shape {labels.shape}, but {path} {len(images):,} images")
    if labels.min() < 0 or labels.max() != len(classes) - 1:
        raise InputError(f"{LABELS} goes up to {labels.max()}; the run has {len(classes)} classes")
    part = slice((severity - 1) * count, severity * count)
    labels = labels if len(labels) == count else labels[part]
    return Split(np.ascontiguousarray(images[part].transpose(0, 3, 1, 2)), labels.astype(np.int64))


def _load(path: Path) -> np.ndarray:
    try:
        return np.atleast_1d(np.load(path, mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is damaged, or no plain NumPy array") from None
