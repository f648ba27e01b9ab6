"""The learning rate over the course of a run."""

import math

from relgraph.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, epoch: float) -> float:
    """The rate after so many epochs of training."""
    if optim.lr_policy == "cos":
        factor = (1 + math.cos(math.pi * epoch / optim.max_epoch)) / 2
    elif optim.lr_policy == "steps":
        factor = optim.lr_mult ** sum(0 < step <= epoch for step in optim.steps)
    else:
        factor = optim.gamma**epoch
    if epoch < optim.warmup_epochs:
        done = epoch / optim.warmup_epochs
        factor *= optim.warmup_factor * (1 - done) + done
    return optim.base_lr * factor
