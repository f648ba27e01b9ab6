"""A U-Net (Ronneberger et al., 2015) with batch norm, for maps of any size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.models.spec import ModelSpec


def _normed(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Up(nn.Module):
    """The skip is added, so that a graph's node owns one run of channels, as everywhere else."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrow, self.mix = _normed(inputs, outputs, 1), _normed(outputs, outputs)

    def forward(self, maps: Tensor, skip: Tensor) -> Tensor:
        larger = F.interpolate(self.narrow(maps), skip.shape[2:])
        result: Tensor = self.mix(torch.add(larger, skip))
        return result


class UNet(nn.Module):
    """A level for each width, at half the size of the one before."""

    def __init__(self, widths: Sequence[int], spec: ModelSpec) -> None:
        super().__init__()
        self.stem = _normed(spec.image.channels, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(_normed(inputs, outputs, stride=2), _normed(outputs, outputs))
            for inputs, outputs in pairwise(widths)
        )
        self.up = nn.ModuleList(Up(*sizes) for sizes in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], spec.classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.stem(images)]
        for level in self.down:
            skips.append(level(skips[-1]))
        maps = skips.pop()
        for level in self.up:
            maps = level(maps, skips.pop())
        logits: Tensor = self.head(maps)
        return logits
