"""Modules for the plan nodes that torch has no module for."""

from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut

    def forward(self, features: Tensor) -> Tensor:
        total: Tensor = self.branch(features) + self.shortcut(features)
        return total
