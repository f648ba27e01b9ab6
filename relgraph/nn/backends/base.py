"""A back end is one way to multiply by a wired layer's live weights.

This module has the interface, and `differentiable`, which makes a torch operator of a kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from relgraph.nn.layout import Blocks, Padding, Window
from relgraph.nn.modes import is_batched


class Shape(NamedTuple):
    """These are a wired layer's sizes. `taps` is the kernel's area; `connections` are live."""

    inputs: int
    outputs: int
    taps: int
    connections: int
    nodes: int
    padding: Padding


class Workload(NamedTuple):
    """A workload describes one call of a layer. `pixels` counts those of one output map."""

    batch: int
    pixels: int
    device: str
    dtype: torch.dtype


class Operands(Protocol):
    """This is the part of a `WiredLayer` that a back end may use."""

    live: nn.Parameter
    bias: nn.Parameter | None
    shape: Shape
    blocks: Blocks

    @property
    def weight(self) -> Tensor: ...
    def indices(self, backend: str) -> tuple[Tensor, ...]: ...


class Backend:
    """A back end computes a layer's outputs, with gradients for its inputs and live weights."""

    fallback = "masked"
    """This back end is used instead wherever the present one cannot run."""

    def obstacle(self, device: str) -> str | None:
        """Return the reason why it cannot run on this kind of device, or None if it can."""
        return None

    def relative_time(self, shape: Shape, work: Workload) -> float | None:
        """Estimate a training step's time relative to `masked`; None keeps `auto` away from it."""
        return None

    def variant(self) -> str:
        """Name anything else that decides its rounding, so that a run can record it."""
        return ""

    def indices(self, blocks: Blocks, shape: Shape) -> tuple[Tensor, ...]:
        """Return the index tables that it needs. The layer keeps them on its device."""
        return ()

    def linear(self, layer: Operands, features: Tensor) -> Tensor:
        rows = self._linear(layer, features.reshape(-1, layer.shape.inputs))
        result = rows.view(*features.shape[:-1], layer.shape.outputs)
        return result if layer.bias is None else result + layer.bias.to(result.dtype)

    def conv2d(self, layer: Operands, maps: Tensor, window: Window) -> Tensor:
        result = self._conv2d(layer, maps, window)
        return result if layer.bias is None else result + layer.bias.to(result.dtype)[:, None, None]

    def _linear(self, layer: Operands, rows: Tensor) -> Tensor:
        return self._conv2d(layer, rows[:, :, None, None], Window())

    def _conv2d(self, layer: Operands, maps: Tensor, window: Window) -> Tensor:
        raise NotImplementedError


def product_type(inputs: Tensor) -> torch.dtype:
    """Return the dtype in which torch's own layers would multiply these inputs, under autocast."""
    device = inputs.device.type
    is_autocast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    if is_autocast and inputs.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return inputs.dtype


OUTPUTS, INPUTS, WEIGHTS = range(3)
Product = Callable[..., Tensor]
"""A product computes one of these three tensors from the other two: the outputs, or a gradient.
Its arguments are the wanted role, the other two tensors in order, the result's shape, and then
whatever describes the layer."""


def allocate(wanted: int, a: Tensor, b: Tensor, shape: list[int], *_: object) -> Tensor:
    """Return an empty result. The weights' gradient has at least single precision."""
    dtype = torch.promote_types(a.dtype, torch.float32) if wanted == WEIGHTS else a.dtype
    return a.new_empty(shape, dtype=dtype)


def differentiable(name: str, layer_schema: str, compute: Product) -> Product:
    """Define the operator `relgraph::<name>`, whose gradients are `compute` in its other roles."""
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

    def gradients_of(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        run: Product = operator if is_batched(grad) else Wired.apply
        tensors = list(ctx.saved_tensors)
        tensors.insert(ctx.wanted, grad.contiguous())
        roles = [role for role in (OUTPUTS, INPUTS, WEIGHTS) if role != ctx.wanted]
        gradients = [
            run(role, *tensors[:role], *tensors[role + 1 :], tensors[role].shape, *ctx.layer)
            if is_needed
            else None
            for role, is_needed in zip(roles, ctx.needs_input_grad[1:3], strict=True)
        ]
        return None, *gradients, None, *[None] * len(ctx.layer)

    torch.library.register_autograd(f"relgraph::{name}", gradients_of, setup_context=save)

    class Wired(torch.autograd.Function):
        """A call of this is cheaper than one of the operator, which only transforms need."""

        @staticmethod
        def forward(ctx: Any, wanted: int, a: Tensor, b: Tensor, shape: Any, *layer: Any) -> Any:
            ctx.wanted, ctx.layer = wanted, layer
            ctx.save_for_backward(a, b)
            run = operator if torch.compiler.is_compiling() else on_contiguous
            return run(wanted, a, b, shape, *layer)

        @staticmethod
        def backward(ctx: Any, *grad: Any) -> tuple[Tensor | None, ...]:
            return gradients_of(ctx, grad[0])

    def product(*arguments: Any) -> Tensor:
        result: Tensor = Wired.apply(*arguments)
        return result

    return product
