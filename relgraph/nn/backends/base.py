"""What a back end is: one way to multiply a wired layer's live weights."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from relgraph.nn.layout import Blocks, Padding, Window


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
