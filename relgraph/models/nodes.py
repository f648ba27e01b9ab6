"""The vocabulary in which a model is described, once.

`models.cost` counts a plan and `nn.build` builds it, so that cost and model cannot drift apart.
A layer's `block` is None where it is dense; otherwise it is the position of the block whose graph
wires it.
"""

from collections.abc import Callable, Iterable, Sequence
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


RELU = Activation("relu")
STEM_POOL = MaxPool(kernel=3, stride=2, padding=1)


class Slot(NamedTuple):
    """The place of one block in a model; stages and positions count from 0."""

    inputs: int
    outputs: int
    stride: int
    stage: int
    position: int


def normed(
    layer: Conv | Linear, activation: Activation | None = RELU, *, ends_branch: bool = False
) -> Chain:
    """A layer, its batch norm and its activation."""
    norm = Norm(layer.outputs, flat=isinstance(layer, Linear), ends_branch=ends_branch)
    return chain(layer=layer, norm=norm, act=activation)


def stages(
    stem: int,
    widths: Sequence[int],
    depths: Iterable[int],
    strides: Iterable[int],
    make_block: Callable[[Slot], Node],
) -> dict[str, Node]:
    """Stages of blocks; the first block of each takes the stage's stride and width."""
    made: dict[str, Node] = {}
    inputs, position = stem, 0
    for stage, (width, depth, stride) in enumerate(zip(widths, depths, strides, strict=True)):
        blocks = {}
        for index in range(depth):
            slot = Slot(inputs, width, stride if index == 0 else 1, stage, position)
            blocks[f"block{index + 1}"] = make_block(slot)
            inputs, position = width, position + 1
        made[f"stage{stage + 1}"] = chain(**blocks)
    return made


def pooled_head(inputs: int, classes: int) -> Chain:
    classifier = Linear(inputs, classes, bias=True)
    return chain(pool=AveragePool(), flatten=Flatten(), classifier=classifier)
