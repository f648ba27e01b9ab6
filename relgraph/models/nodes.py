"""The vocabulary in which a model is described, once.

`models.cost` counts a plan and `nn.build` builds it, so that cost and model cannot drift apart.
A layer's `block` is None where it is dense; otherwise it is the position of the block whose graph
wires it.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class ImageShape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True, slots=True)
class Conv:
    """A square convolution with an odd kernel, padded to keep the size at stride 1."""

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    block: int | None = None
    depthwise: bool = False
    bias: bool = False


@dataclass(frozen=True, slots=True)
class Linear:
    inputs: int
    outputs: int
    block: int | None = None
    bias: bool = False


@dataclass(frozen=True, slots=True)
class Norm:
    """Batch norm: over vectors if `flat`, otherwise over feature maps."""

    channels: int
    flat: bool = False
    ends_branch: bool = False


@dataclass(frozen=True, slots=True)
class Activation:
    kind: Literal["relu", "swish", "sigmoid"] = "relu"


@dataclass(frozen=True, slots=True)
class Dropout:
    rate: float


@dataclass(frozen=True, slots=True)
class MaxPool:
    kernel: int
    stride: int
    padding: int = 0


@dataclass(frozen=True, slots=True)
class AveragePool:
    """Averages each channel down to one pixel."""


@dataclass(frozen=True, slots=True)
class Flatten:
    pass


@dataclass(frozen=True, slots=True)
class Chain:
    """Named nodes, applied in turn."""

    steps: tuple[tuple[str, "Node"], ...]


@dataclass(frozen=True, slots=True)
class Residual:
    """The sum of a branch and a shortcut, which is the identity if None."""

    branch: "Node"
    shortcut: "Node | None" = None
    drop: float = 0.0
    """The chance that training leaves the branch out for an image."""


@dataclass(frozen=True, slots=True)
class Gate:
    """The input, multiplied by what a branch makes of it."""

    branch: "Node"


Node = (
    Conv
    | Linear
    | Norm
    | Activation
    | Dropout
    | MaxPool
    | AveragePool
    | Flatten
    | Chain
    | Residual
    | Gate
)


def chain(**steps: Node | None) -> Chain:
    """A chain of the steps that are not None."""
    return Chain(tuple((name, node) for name, node in steps.items() if node is not None))
