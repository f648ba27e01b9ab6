"""Optimisers, fused into one pass over the weights where the device has that."""

from typing import Any

import torch
from torch import Tensor, nn

from relgraph.config.schema import OptimConfig


def make_optimizer(model: nn.Module, optim: OptimConfig) -> torch.optim.Optimizer:
    parameters = list(model.parameters())
    fused = parameters[0].device.type in ("cpu", "cuda") or None
    if optim.optimizer == "adamw":
        betas = (optim.beta1, optim.beta2)
        return torch.optim.AdamW(
            parameters, betas=betas, weight_decay=optim.weight_decay, fused=fused
        )
    # Fused SGD leaves its momentum uninitialised if loss scaling skips the first step. Starting
    # from zero gives the same steps, unless they are dampened.
    optimizer = torch.optim.SGD(
        parameters,
        momentum=optim.momentum,
        dampening=optim.dampening,
        nesterov=optim.nesterov and optim.momentum > 0,
        weight_decay=optim.weight_decay,
        fused=None if optim.dampening else fused,
    )
    if optim.momentum and not optim.dampening:
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def restore_optimizer(
    optimizer: torch.optim.Optimizer, model: nn.Module, state: dict[str, dict[str, Any]]
) -> None:
    """`state` goes by parameter name. Fused kernels need it laid out as the parameter is."""

    def laid_out(value: Any, parameter: Tensor) -> Any:
        is_alike = isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape
        return torch.empty_like(parameter).copy_(value) if is_alike else value

    by_index = optimizer.state_dict()["state"] | {
        index: {key: laid_out(value, parameter) for key, value in state[name].items()}
        for index, (name, parameter) in enumerate(model.named_parameters())
        if name in state
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": by_index})
