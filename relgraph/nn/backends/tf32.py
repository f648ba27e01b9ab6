"""TF32: single-precision products on CUDA whose factors keep 10 of their 23 bits."""

from typing import Any

import torch
from torch import nn

from relgraph.nn.tracing import run_while_compiling


@run_while_compiling
def uses_tf32(operator: str) -> bool:
    """For `conv` or `matmul`. Unlike `allow_tf32`, this can be read however it was set."""
    backends: Any = torch.backends
    setting = backends.cudnn.conv if operator == "conv" else backends.cuda.matmul
    return bool(setting.fp32_precision == "tf32")


def allow_tf32(conv: bool, matmul: bool) -> None:
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = conv, matmul


def tf32_operators(model: nn.Module, device: torch.device) -> list[str]:
    """Those of `conv` and `matmul` that take TF32 when this model computes in fp32."""
    if device.type != "cuda" or not has_tf32(device):
        return []
    has_conv = any(hasattr(module, "in_channels") for module in model.modules())
    return [name for name in ("conv", "matmul") if uses_tf32(name) and (has_conv or name != "conv")]


def has_tf32(device: torch.device | None = None) -> bool:
    """NVIDIA's GPUs have it, and bf16, from Ampere on."""
    return torch.version.cuda is not None and torch.cuda.get_device_capability(device) >= (8, 0)
