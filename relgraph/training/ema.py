"""An exponential moving average of a model."""

import copy

import torch
from torch import Tensor, nn

from relgraph.training.cuda_graphs import Scalar


class MovingAverage:
    """A copy on the model's device that trails its weights and its norms' statistics."""

    def __init__(self, model: nn.Module, decay: float, weight: Scalar) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.decay, self.updates, self._weight = decay, 0, weight
        self._averaged, self._followed = _floats(self.model), _floats(model)

    def count_update(self) -> None:
        """The decay starts low, or a short run would average mostly its random start."""
        self.updates += 1
        self._weight.set(1 - min(self.decay, (1 + self.updates) / (10 + self.updates)))

    def update(self) -> None:
        if isinstance(weight := self._weight.value, Tensor):  # `lerp` would go tensor by tensor.
            moves = torch._foreach_sub(self._followed, self._averaged)
            torch._foreach_mul_(moves, weight)
            torch._foreach_add_(self._averaged, moves)
        else:
            torch._foreach_lerp_(self._averaged, self._followed, weight)


def _floats(model: nn.Module) -> list[Tensor]:
    """Tied weights once."""
    tensors = dict.fromkeys(model.state_dict(keep_vars=True).values())
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
