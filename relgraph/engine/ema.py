"""An exponential moving average of a model."""

import copy

import torch
from torch import Tensor, nn


class MovingAverage:
    """A copy on the model's device that trails its weights and its norms' statistics."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.decay, self.updates = decay, 0
        self._averaged, self._followed = _floats(self.model), _floats(model)

    def update(self) -> None:
        # The decay starts low, or a short run would average mostly its random start.
        self.updates += 1
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(self._averaged, self._followed, 1 - decay)


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
