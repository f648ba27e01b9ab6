"""Mixup (Zhang et al., 2018) and cutmix (Yun et al., 2019)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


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
