"""A wired layer's three products as one torch operator, with gradients of any order.

Summed over everything, outputs × (inputs ⋆ weights) is linear in each of the three. Its derivative
by the first is the layer, and by the others are the layer's gradients. So one operator gives any of
the three from the other two, and is its own derivative.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relgraph.nn.tracing import is_batched

OUTPUTS, INPUTS, WEIGHTS = range(3)

Product = Callable[..., Tensor]
"""Takes the role that is wanted, the other two in their order, its shape, and the layer."""


def allocate(wanted: int, a: Tensor, b: Tensor, shape: list[int], *_: object) -> Tensor:
    """The gradient by the weights has at least single precision."""
    dtype = torch.promote_types(a.dtype, torch.float32) if wanted == WEIGHTS else a.dtype
    return a.new_empty(shape, dtype=dtype)


def differentiable(name: str, layer_schema: str, compute: Product) -> Product:
    """Defines `relgraph::<name>`. `compute` is given contiguous tensors."""
    schema = f"(int wanted, Tensor a, Tensor b, SymInt[] shape, {layer_schema}) -> Tensor"

    def on_contiguous(wanted: int, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        return compute(wanted, a.contiguous(), b.contiguous(), *rest)

    torch.library.define(f"relgraph::{name}", schema)
    torch.library.impl(f"relgraph::{name}", "default", on_contiguous)
    torch.library.register_fake(f"relgraph::{name}", allocate)
    operator = getattr(torch.ops.relgraph, name).default

    def save(ctx: Any, inputs: Any, output: Any = None) -> None:
        ctx.wanted, a, b, _, *ctx.layer = inputs
        ctx.save_for_backward(a, b)

    def derive(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        run: Product = operator if is_batched(given) else Wired.apply
        three = list(ctx.saved_tensors)
        three.insert(ctx.wanted, given.contiguous())
        roles = [role for role in (OUTPUTS, INPUTS, WEIGHTS) if role != ctx.wanted]
        gradients = [
            run(role, *three[:role], *three[role + 1 :], three[role].shape, *ctx.layer)
            if is_needed
            else None
            for role, is_needed in zip(roles, ctx.needs_input_grad[1:3], strict=True)
        ]
        return None, *gradients, None, *[None] * len(ctx.layer)

    torch.library.register_autograd(f"relgraph::{name}", derive, setup_context=save)

    class Wired(torch.autograd.Function):
        """This costs less for each call than the operator, which only torch's transforms need."""

        @staticmethod
        def forward(ctx: Any, wanted: int, a: Tensor, b: Tensor, shape: Any, *layer: Any) -> Any:
            ctx.wanted, ctx.layer = wanted, layer
            ctx.save_for_backward(a, b)
            run = operator if torch.compiler.is_compiling() else on_contiguous
            return run(wanted, a, b, shape, *layer)

        @staticmethod
        def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
            return derive(ctx, given[0])

    def product(*arguments: Any) -> Tensor:
        result: Tensor = Wired.apply(*arguments)
        return result

    return product
