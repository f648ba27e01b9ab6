"""The learning rate over the course of a run."""

import math

from relgraph.config.schema import OptimConfig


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
