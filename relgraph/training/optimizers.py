"""Optimisers, fused into one pass over the weights where the device has that."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.config.schema import OPTIMIZERS, OptimConfig
from relgraph.nn.mup import fans_of


def make_optimizer(model: nn.Module, optim: OptimConfig) -> torch.optim.Optimizer:
    parameters = list(model.parameters())
    fused = parameters[0].device.type in ("cpu", "cuda") or None
    by_scale, fans, kind = defaultdict(list), fans_of(model), OPTIMIZERS[optim.optimizer]
    for name, parameter in model.named_parameters():
        by_scale[fans[name].lr_scale(kind.like) if fans else 1].append(parameter)
    # The product of the rate and the decay stays as it is.
    groups: list[dict[str, Any]] = [
        {"params": members, "lr_scale": scale, "weight_decay": optim.weight_decay / scale}
        for scale, members in by_scale.items()
    ]
    if kind.make:
        return _users(kind.make, groups, optim)
    if optim.optimizer == "adamw":
        betas = (optim.beta1, optim.beta2)
        return torch.optim.AdamW(groups, betas=betas, fused=fused)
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


def _users(
    make: Callable[..., Any], groups: list[dict[str, Any]], optim: OptimConfig
) -> torch.optim.Optimizer:
    """It may regroup the parameters. The schedule keeps the ratios of its groups' rates."""
    optimizer = _made(make, groups, optim)
    faster = _made(make, groups, replace(optim, base_lr=2 * optim.base_lr + 1e-6))
    rates, others = ([float(g["lr"]) for g in each.param_groups] for each in (optimizer, faster))
    if rates == others:
        raise InputError(
            f"the optimiser {optim.optimizer} ignores OPTIM.BASE_LR, so it could not be tuned; "
            "give it the groups as they come, or their `lr`"
        )
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr_scale"] = rate / optim.base_lr if optim.base_lr else 1
    return optimizer


def _made(
    make: Callable[..., Any], groups: list[dict[str, Any]], optim: OptimConfig
) -> torch.optim.Optimizer:
    given = [{**group, "params": list(group["params"])} for group in groups]
    for group in given:
        group["lr"] = optim.base_lr * group.pop("lr_scale")
    try:
        optimizer = make(given, optim)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the optimiser {optim.optimizer} cannot be made: {error}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"{optim.optimizer} gives a {type(optimizer).__name__}, no torch optimiser"
        )
    return optimizer


def restore_optimizer(
    optimizer: torch.optim.Optimizer, model: nn.Module, state: dict[str, dict[str, Any]]
) -> None:
    """`state` goes by parameter name. Fused kernels need it laid out as the parameter is."""

    def laid_out(value: Any, parameter: Tensor) -> Any:
        is_alike = isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape
        return torch.empty_like(parameter).copy_(value) if is_alike else value

    names = {parameter: name for name, parameter in model.named_parameters()}
    by_index = optimizer.state_dict()["state"] | {
        index: {key: laid_out(value, parameter) for key, value in state[name].items()}
        for index, parameter in enumerate(p for g in optimizer.param_groups for p in g["params"])
        if (name := names[parameter]) in state
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": by_index})


def learning_rate(optim: OptimConfig, epoch: float, step: int = 0) -> float:
    """The rate after so many passes over the data, which took so many steps."""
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
