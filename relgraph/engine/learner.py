"""A model with its optimiser."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.config.schema import OptimConfig
from relgraph.data.batches import Batch


class Learner:
    def __init__(self, model: nn.Module, optim: OptimConfig) -> None:
        self.model = model
        self.optimizer = torch.optim.SGD(
            model.parameters(),
            momentum=optim.momentum,
            dampening=optim.dampening,
            nesterov=optim.nesterov and optim.momentum > 0,
            weight_decay=optim.weight_decay,
        )

    def step(self, batch: Batch, rate: float) -> Tensor:
        """Learn from one batch. The loss stays on the device, so the host need not wait."""
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        loss = F.cross_entropy(self.model(batch.images), batch.labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        """The optimiser's state goes by parameter name, without the settings of its kernels."""
        state = self.optimizer.state
        named = self.model.named_parameters()
        return {
            "model": dict(self.model.state_dict()),
            "optimizer": {name: dict(state[p]) for name, p in named if p in state},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        names = [name for name, _ in self.model.named_parameters()]
        by_index = {names.index(name): values for name, values in state["optimizer"].items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": by_index})
