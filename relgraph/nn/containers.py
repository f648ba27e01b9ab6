"""Modules for the plan nodes that torch has no module for."""

import torch.nn.functional as F
from torch import Tensor, nn


class ResidualBlock(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module, drop: float) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut
        self.drop = drop

    def forward(self, features: Tensor) -> Tensor:
        added: Tensor = self.branch(features)
        if self.training and self.drop:
            added = added * F.dropout(
                added.new_ones(len(added), *[1] * (added.dim() - 1)), self.drop
            )
        total: Tensor = added + self.shortcut(features)
        return total


class GatedBlock(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, features: Tensor) -> Tensor:
        gated: Tensor = features * self.branch(features)
        return gated
