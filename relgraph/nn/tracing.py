"""Tells when only stock operators will do."""

import torch
from torch import Tensor, nn


def is_traced(tensor: Tensor) -> bool:
    """Exporters, FLOP counters and `torch.func` cannot follow a tensor into the kernel."""
    return (
        type(tensor) not in (Tensor, nn.Parameter)
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or torch.compiler.is_exporting()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
