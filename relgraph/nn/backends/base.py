"""What a back end is: one way to multiply a wired layer's live weights."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from relgraph.nn.layout import Blocks, Padding, Window
from relgraph.nn.modes import is_batched


class Shape(NamedTuple):
    inputs: int
    outputs: int
    taps: int
    connections: int
    """The live ones."""
    nodes: int
    padding: Padding


class Workload(NamedTuple):
    batch: int
    pixels: int
    """Of one output map."""
    device: str
    dtype: torch.dtype


class Operands(Protocol):
    """A wired layer, as a back end sees it."""

    @property
    def live(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor | None: ...
    @property
    def weight(self) -> Tensor: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def blocks(self) -> Blocks: ...
    def indices(self, backend: str) -> tuple[Tensor, ...]: ...


class Backend:
    """Its products must have gradients by the inputs and by `live`."""

    stand_in = "masked"
    """What serves where this one is asked for, but does not run."""

    def obstacle(self, device: str) -> str | None:
        """Why it does not run there, for the log."""
        return None

    def relative_time(self, shape: Shape, work: Workload) -> float | None:
        """Of a forward and backward pass, over `masked`'s. None where `auto` must not take it."""
        return None

    def variant(self) -> str:
        """What else decides its rounding, for the record."""
        return ""

    def indices(self, blocks: Blocks, shape: Shape) -> tuple[Tensor, ...]:
        """Tables that the layer keeps for it, on its device."""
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
    """The type in which torch's own layers would multiply these."""
    device = inputs.device.type
    is_cast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    is_cast = is_cast and inputs.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else inputs.dtype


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
