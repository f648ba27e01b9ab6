"""Normalises and augments a whole batch at once, each image by draws of its own."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from relgraph.datasets.dataset import Normalization
from relgraph.models.nodes import ImageShape

PAD_SHARE = 1 / 8
LIGHTING_STD = 0.1
# The principal components of ImageNet's colours (Krizhevsky et al., 2012), one in each column.
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_EIGENVECTORS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)


class Normalize(torch.nn.Module):
    """Turns raw pixels into a model's input. It never changes the tensor that it is given."""

    mean: Tensor
    std: Tensor

    def __init__(self, normalization: Normalization) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(normalization.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(normalization.std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.to(torch.float32, copy=True).sub_(self.mean).div_(self.std)


class Augmentation(NamedTuple):
    flip: bool = False
    pad: int = 0
    lighting: bool = False
    resized_crop: bool = False
    """Done image by image, before the batch is stacked."""

    @classmethod
    def named(cls, name: str, image: ImageShape) -> "Augmentation":
        pad = max(1, int(min(image.height, image.width) * PAD_SHARE))
        return {
            "none": cls(),
            "crop": cls(pad=pad),
            "flip_crop": cls(flip=True, pad=pad),
            "imagenet": cls(flip=True, lighting=image.channels == 3, resized_crop=True),
        }[name]

    def draw(self, rng: np.random.Generator, *size: int) -> dict[str, NDArray[np.generic]]:
        """The random choices for `size` images, named as the arguments of `apply` are."""
        draws: dict[str, NDArray[np.generic]] = {}
        if self.flip:
            draws["flips"] = rng.random(size) < 0.5
        if self.pad:
            draws["corners"] = rng.integers(2 * self.pad + 1, size=(*size, 2))
        if self.lighting:
            strengths = rng.normal(0, LIGHTING_STD, (*size, 3)) * _EIGENVALUES
            draws["tints"] = (255 * strengths @ _EIGENVECTORS.T).astype(np.float32)
        return draws

    def apply(
        self,
        pixels: Tensor,
        normalize: torch.nn.Module,
        flips: Tensor | None = None,
        corners: Tensor | None = None,
        tints: Tensor | None = None,
    ) -> Tensor:
        if flips is not None:
            chosen = torch.arange(len(flips), device=flips.device) + len(flips) * flips
            pixels = torch.cat([pixels, pixels.flip(-1)]).index_select(0, chosen)
        images: Tensor = normalize(pixels if tints is None else pixels + tints[:, :, None, None])
        return images if corners is None else _cropped(images, self.pad, corners)


def _cropped(images: Tensor, pad: int, corners: Tensor) -> Tensor:
    """Each row of the result is one run of the padded images."""
    padded, (height, width) = F.pad(images, [pad] * 4), images.shape[2:]
    row_starts = torch.arange(0, padded.numel(), padded.shape[3], device=images.device)
    offsets = corners[:, 1].add(corners[:, 0], alpha=padded.shape[3])
    starts = (row_starts.view(padded.shape[:3])[..., :height] + offsets[:, None, None]).flatten()
    runs = padded.flatten().unfold(0, width, 1)
    # On a CPU, indexing moves single numbers. Elsewhere, `index_select` may copy all runs first.
    return (runs.index_select(0, starts) if runs.is_cpu else runs[starts]).view(images.shape)


class Mixing(NamedTuple):
    """Both blend a box of each image with its neighbour in the shuffled batch."""

    mixup_alpha: float
    cutmix_alpha: float
    classes: int
    size: tuple[int, int]

    def draw(self, rng: np.random.Generator) -> list[float]:
        """The box's top, bottom, left and right, and the neighbour's share in it and in all."""
        height, width = self.size
        if self.cutmix_alpha and (not self.mixup_alpha or rng.random() < 0.5):
            side_share = math.sqrt(rng.beta(self.cutmix_alpha, self.cutmix_alpha))
            (top, bottom), (left, right) = (_span(side, side_share, rng) for side in self.size)
            return [top, bottom, left, right, 1, (bottom - top) * (right - left) / (height * width)]
        share = rng.beta(self.mixup_alpha, self.mixup_alpha)
        return [0, height, 0, width, share, share]

    def apply(self, images: Tensor, labels: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
        top, bottom, left, right, share_in_box, share = drawn
        rows, columns = (torch.arange(side, device=images.device) for side in self.size)
        box = ((top <= rows) & (rows < bottom))[:, None] & (left <= columns) & (columns < right)
        one_hot = (labels[:, None] == torch.arange(self.classes, device=labels.device)).float()
        mixed = images.lerp(images.roll(1, dims=0), box * share_in_box)
        return mixed, one_hot.lerp(one_hot.roll(1, dims=0), share)


def _span(side: int, share: float, rng: np.random.Generator) -> tuple[int, int]:
    """About a random centre, cut off at the image's edges."""
    centre, reach = rng.uniform(0, side), share * side / 2
    return max(0, round(centre - reach)), min(side, round(centre + reach))
