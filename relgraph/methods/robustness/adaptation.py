"""Adapts a model to unlabelled images."""

import copy
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from relgraph.config.schema import OptimConfig, RobustnessConfig, TrainConfig
from relgraph.loaders.batches import Batch, TrainBatches
from relgraph.training.learner import Learner
from relgraph.training.precise_bn import update_norm_statistics
from relgraph.training.problems.problem import Forward
from relgraph.training.unsaved import unsaved_loop

_NORMS = (_BatchNorm, nn.LayerNorm, nn.GroupNorm)


def can_adapt(model: nn.Module, method: str) -> bool:
    if method == "bn":
        return any(isinstance(m, _BatchNorm) and m.track_running_stats for m in model.modules())
    return method == "none" or any(
        isinstance(m, _NORMS) and m.weight is not None for m in model.modules()
    )


def adapted(
    model: nn.Module, method: str, images: TrainBatches, config: RobustnessConfig
) -> nn.Module:
    """A copy, unless the method is `none`.

    `bn` estimates the norms' statistics afresh. `entropy` first trains their scales and shifts to
    make the predictions confident, as Tent does offline (Wang et al., 2021).
    """
    if method == "none":
        return model
    model = copy.deepcopy(model)
    if method == "entropy":
        optim = OptimConfig("adamw", config.epochs, config.lr, "exp", gamma=1, weight_decay=0)
        learner = Learner(_NormsOnly(model), optim, TrainConfig(), objective=entropy)
        unsaved_loop(learner, images, config.seed).run()
    update_norm_statistics(model, images.epoch(config.seed, epoch=0))
    return model


def entropy(forward: Forward, batch: Batch) -> Tensor:
    """Of the predictions. It needs no labels."""
    logs = F.log_softmax(forward(batch.inputs).float(), dim=1)
    return -(logs.exp() * logs).sum(dim=1).mean()


class _NormsOnly(nn.Module):
    """In training, only the norms learn and use batch statistics. Dropout stays off."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        self.norms = [m.requires_grad_() for m in model.modules() if isinstance(m, _NORMS)]

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        for norm in self.norms:
            norm.train(mode)
        return self

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images)
        return logits
