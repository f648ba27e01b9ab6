"""Makes and restores optimisers, fused where the device allows, and schedules their rate."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relgraph.common.errors import InputError
from relgraph.config.schema import OPTIMIZERS, OptimConfig
from relgraph.nn.mup import fans_of


def make_optimizer(model: nn.Module, optim: OptimConfig) -> Optimizer:
    """Return an optimiser in which each group has an `lr_scale`, to multiply the rate by."""
    parameters = list(model.parameters())
    fused = parameters[0].device.type in ("cpu", "cuda") or None
    fans, kind = fans_of(model), OPTIMIZERS[optim.optimizer]
    by_scale = defaultdict(list)
    for name, parameter in model.named_parameters():
        by_scale[fans[name].lr_scale(kind.like) if fans else 1].append(parameter)
    # The product of the rate and the decay stays as it is.
    groups: list[dict[str, Any]] = [
        {"params": members, "lr_scale": scale, "weight_decay": optim.weight_decay / scale}
        for scale, members in by_scale.items()
    ]
    if kind.make:
        return _registered(kind.make, groups, optim)
    if optim.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(optim.beta1, optim.beta2), fused=fused)
    # Fused SGD leaves its momentum uninitialised if loss scaling skips the first step. Starting
    # from zero gives the same steps, unless they are dampened.
    optimizer = torch.optim.SGD(
        groups,
        momentum=optim.momentum,
        dampening=optim.dampening,
        nesterov=optim.nesterov and optim.momentum > 0,
        fused=None if optim.dampening else fused,
    )
    if optim.momentum and not optim.dampening:
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _registered(
    make: Callable[..., Any], groups: list[dict[str, Any]], optim: OptimConfig
) -> Optimizer:
    """Make a user's optimiser. It may regroup the parameters, and its groups keep their ratios."""
    optimizer = _call_factory(make, groups, optim)
    faster = _call_factory(make, groups, replace(optim, base_lr=2 * optim.base_lr + 1e-6))
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    if rates == [float(group["lr"]) for group in faster.param_groups]:
        raise InputError(
            f"the optimiser {optim.optimizer} ignores OPTIM.BASE_LR, so it could not be tuned; "
            "give it the groups as they come, or their `lr`"
        )
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr_scale"] = rate / optim.base_lr if optim.base_lr else 1
    return optimizer


def _call_factory(
    make: Callable[..., Any], groups: list[dict[str, Any]], optim: OptimConfig
) -> Optimizer:
    given = [{**group, "params": list(group["params"])} for group in groups]
    for group in given:
        group["lr"] = optim.base_lr * group.pop("lr_scale")
    try:
        optimizer = make(given, optim)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the optimiser {optim.optimizer} cannot be made: {error}") from error
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer).__name__
        raise InputError(f"{optim.optimizer} gives a {kind}, no torch optimiser")
    return optimizer


def restore_optimizer(
    optimizer: Optimizer, model: nn.Module, state: dict[str, dict[str, Any]]
) -> None:
    """Load a state whose keys are parameter names."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    saved = optimizer.state_dict()
    for index, parameter in enumerate(parameters):
        if names[parameter] in state:
            values = state[names[parameter]].items()
            saved["state"][index] = {key: _laid_out(value, parameter) for key, value in values}
    optimizer.load_state_dict(saved)


def _laid_out(value: Any, parameter: Tensor) -> Any:
    """Give a tensor of state its parameter's strides, as fused kernels need."""
    if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value


def learning_rate(optim: OptimConfig, epoch: float, step: int = 0) -> float:
    """Return the learning rate after `epoch` passes over the data, which took `step` steps."""
    if optim.lr_policy == "cos":
        done, length = (step, optim.max_steps) if optim.max_steps else (epoch, optim.max_epoch)
        factor = (1 + math.cos(math.pi * done / length)) / 2
    elif optim.lr_policy == "steps":
        factor = optim.lr_mult ** sum(0 < step <= epoch for step in optim.steps)
    else:
        factor = optim.gamma**epoch
    factor = optim.final_factor + (1 - optim.final_factor) * factor
    if epoch < optim.warmup_epochs or step < optim.warmup_steps:
        done = step / optim.warmup_steps if optim.warmup_steps else epoch / optim.warmup_epochs
        factor *= optim.warmup_factor * (1 - done) + done
    return optim.base_lr * factor
