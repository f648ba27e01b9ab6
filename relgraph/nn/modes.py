"""Tells when only torch's own operators will do, and keeps work out of a compiler's graph."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])


def run_while_compiling(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_compiling
def _is_exporting() -> bool:
    """Older compilers take torch's function to be true whenever they trace it."""
    return torch.compiler.is_exporting()


def is_traced(tensor: Tensor) -> bool:
    """Exporters, FLOP counters and `torch.func` cannot follow a tensor into the kernel."""
    return (
        type(tensor) not in (Tensor, nn.Parameter)
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or _is_exporting()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_batched(gradient: Tensor) -> bool:
    """As in a vectorised Jacobian, whose forward pass was an ordinary one."""
    return not torch.compiler.is_compiling() and (
        torch._C._functorch.is_legacy_batchedtensor(gradient)
        or torch._C._are_functorch_transforms_active()
    )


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
