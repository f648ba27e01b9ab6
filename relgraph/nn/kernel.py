"""The compiled CPU kernel, as a torch operator with gradients of any order."""

import importlib
from typing import Any

import torch
from torch import Tensor

from relgraph.nn.layout import Blocks, Window
from relgraph.nn.threads import parallel_address

try:
    _compiled: Any = importlib.import_module("relgraph.nn._kernel")
except ImportError:
    _compiled = None

INSTRUCTION_SETS: list[tuple[str, int]] = _compiled.instruction_sets() if _compiled else []
"""The name and float32 lanes of each that runs here, the fastest first. Empty if unbuilt."""
CHOSEN = 0
"""Among them. Tests try the others."""
TASK_CHANNELS: int = _compiled.TASK_CHANNELS if _compiled else 0

# Summed over everything, outputs × (inputs ⋆ weights) is linear in each of the three. Its
# derivative by the first is the layer, and by the others are the layer's gradients. So one
# operator gives any of the three from the other two, and is its own derivative.
OUTPUTS, INPUTS, WEIGHTS = range(3)
POOLED = 3

_NAME = "relgraph::wired"
torch.library.define(
    _NAME,
    "(int wanted, Tensor a, Tensor b, SymInt[] shape, Tensor input_starts, Tensor output_starts, "
    "Tensor edges, int[] window) -> Tensor",
)


def instruction_set() -> str:
    return INSTRUCTION_SETS[CHOSEN][0]


def run(wanted: int, tensors: list[Tensor], window: list[int]) -> None:
    """The tensors that it fills must be contiguous."""
    arrays = tuple(tensor.detach().contiguous().numpy() for tensor in tensors)
    _compiled.run(wanted, arrays, window, CHOSEN, torch.get_num_threads(), parallel_address())


def convolve(maps: Tensor, live: Tensor, blocks: Blocks, outputs: int, window: Window) -> Tensor:
    shape = (maps.shape[0], outputs, *window.output_size(*maps.shape[2:]))
    result: Tensor = _Product.apply(
        OUTPUTS, maps.contiguous(), live, shape, *blocks, window.numbers()
    )
    return result


def _allocate(wanted: int, a: Tensor, b: Tensor, shape: list[int], *_: object) -> Tensor:
    return a.new_empty(shape)


def _compute(wanted: int, a: Tensor, b: Tensor, shape: list[int], *layer: Any) -> Tensor:
    *blocks, window = layer
    three = [a, b]
    three.insert(wanted, a.new_empty(shape))
    run(wanted, [*three, *blocks], window)
    return three[wanted]


torch.library.impl(_NAME, "cpu", _compute)
torch.library.register_fake(_NAME, _allocate)


class _Product(torch.autograd.Function):
    """This costs less for each call than registering the operator's derivative with torch."""

    @staticmethod
    def forward(ctx: Any, wanted: int, a: Tensor, b: Tensor, shape: Any, *layer: Any) -> Any:
        ctx.wanted, ctx.layer = wanted, layer
        ctx.save_for_backward(a, b)
        # The dispatcher costs time, and only a compiler needs it.
        compute = torch.ops.relgraph.wired.default if torch.compiler.is_compiling() else _compute
        return compute(wanted, a, b, shape, *layer)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        three = list(ctx.saved_tensors)
        three.insert(ctx.wanted, given[0].contiguous())
        roles = [role for role in (OUTPUTS, INPUTS, WEIGHTS) if role != ctx.wanted]
        gradients = [
            _Product.apply(role, *three[:role], *three[role + 1 :], three[role].shape, *ctx.layer)
            if is_needed
            else None
            for role, is_needed in zip(roles, ctx.needs_input_grad[1:3], strict=True)
        ]
        return None, *gradients, None, *[None] * len(ctx.layer)
