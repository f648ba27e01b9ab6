"""Mixup (Zhang et al., 2018) and cutmix (Yun et al., 2019)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Mixing(NamedTuple):
    mixup_alpha: float
    cutmix_alpha: float
    classes: int

    def apply(
        self, images: Tensor, labels: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Blend each image, and its label, with its neighbour in the shuffled batch."""
        others = images.roll(1, dims=0)
        if self.cutmix_alpha and (not self.mixup_alpha or rng.random() < 0.5):
            side_share = math.sqrt(rng.beta(self.cutmix_alpha, self.cutmix_alpha))
            rows, columns = (_span(side, side_share, rng) for side in images.shape[2:])
            mixed = images.clone()
            mixed[..., rows, columns] = others[..., rows, columns]
            share = images[..., rows, columns].numel() / images.numel()
        else:
            share = rng.beta(self.mixup_alpha, self.mixup_alpha)
            mixed = images.lerp(others, share)
        one_hot = (labels[:, None] == torch.arange(self.classes, device=labels.device)).float()
        return mixed, one_hot.lerp(one_hot.roll(1, dims=0), share)


def _span(side: int, share: float, rng: np.random.Generator) -> slice:
    """About a random centre, cut off at the image's edges."""
    centre, reach = rng.uniform(0, side), share * side / 2
    return slice(max(0, round(centre - reach)), round(centre + reach))
