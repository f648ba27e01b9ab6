"""Tells where channels-last feature maps are safe."""

import logging

import torch
from torch import nn

from relgraph.nn.wired import WiredConv

log = logging.getLogger(__name__)


def allows_channels_last(model: nn.Module, device: torch.device) -> bool:
    """On a CPU, torch 2.14 overruns a buffer in the weight gradient of a strided 1x1 convolution
    with fewer input channels than a vector has lanes. That corrupts the heap."""
    lanes = 8 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 16
    for name, layer in model.named_modules() if device.type == "cpu" else ():
        if (
            isinstance(layer, nn.Conv2d | WiredConv)
            and max(layer.kernel_size) == 1 < max(layer.stride)
            and layer.in_channels < lanes * getattr(layer, "groups", 1)
        ):
            log.warning("TRAIN.CHANNELS_LAST is ignored: torch corrupts memory with it in %s", name)
            return False
    return True
