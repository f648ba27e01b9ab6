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
