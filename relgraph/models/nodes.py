"""A plan is a tree of the nodes in this file, and it describes a model without building it.

`models.cost` counts a plan and `nn.build` builds it, so the cost and the model cannot drift apart.
Stored runs hold digests of the nodes' class and field names, so those names must not change.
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
    """A convolution has an odd, square kernel, and is padded to keep the size at stride 1.

    It is dense if `block` is None. Pass `spec.wire(position)` to let a graph or structure wire it.
    """

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    block: int | None = None
    depthwise: bool = False
    bias: bool = False


@dataclass(frozen=True, slots=True)
class Linear:
    """A linear layer takes flat vectors. Its `block` wires it, as that of `Conv` does."""

    inputs: int
    outputs: int
    block: int | None = None
    bias: bool = False


@dataclass(frozen=True, slots=True)
class Norm:
    """A batch norm normalises feature maps, or vectors if it is `flat`.

    With `ends_branch`, its scale starts at zero under `BN.ZERO_INIT_FINAL_GAMMA`.
    """

    channels: int
    flat: bool = False
    ends_branch: bool = False


@dataclass(frozen=True, slots=True)
class Activation:
    """An activation applies a ReLU, a SiLU (`swish`) or a sigmoid to every element."""

    kind: Literal["relu", "swish", "sigmoid"] = "relu"


@dataclass(frozen=True, slots=True)
class Dropout:
    """Dropout zeroes each element with the probability `rate`, in training only."""

    rate: float


@dataclass(frozen=True, slots=True)
class MaxPool:
    """Max pooling keeps the largest value in each square window."""

    kernel: int
    stride: int
    padding: int = 0


@dataclass(frozen=True, slots=True)
class AveragePool:
    """Global average pooling reduces each channel to one pixel."""


@dataclass(frozen=True, slots=True)
class Flatten:
    """Flattening turns feature maps into the vector that a `Linear` takes."""


@dataclass(frozen=True, slots=True)
class Chain:
    """A chain applies named nodes in turn, like `nn.Sequential`."""

    steps: tuple[tuple[str, "Node"], ...]


@dataclass(frozen=True, slots=True)
class Residual:
    """A residual block computes `branch(x) + shortcut(x)`. The default shortcut is the identity."""

    branch: "Node"
    shortcut: "Node | None" = None
    drop: float = 0.0
    """Training skips the branch for each image with this probability (stochastic depth)."""


@dataclass(frozen=True, slots=True)
class Gate:
    """A gate computes `x * branch(x)`, as squeeze-and-excitation does."""

    branch: "Node"


_Leaf = Conv | Linear | Norm | Activation | Dropout | MaxPool | AveragePool | Flatten
Node = _Leaf | Chain | Residual | Gate
RELU = Activation("relu")


def chain(**steps: Node | None) -> Chain:
    """Return a chain of the steps that are not None. The keywords become the modules' names."""
    return Chain(tuple((name, node) for name, node in steps.items() if node is not None))


class Slot(NamedTuple):
    """A slot gives one block's channels and stride, and its place in the model.

    `stage` counts the stages from 0, and `position` counts the blocks of all stages from 0.
    """

    inputs: int
    outputs: int
    stride: int
    stage: int
    position: int


def normed(
    layer: Conv | Linear, activation: Activation | None = RELU, *, ends_branch: bool = False
) -> Chain:
    """Return a chain of the layer, a batch norm and the activation, if there is one."""
    norm = Norm(layer.outputs, flat=isinstance(layer, Linear), ends_branch=ends_branch)
    return chain(layer=layer, norm=norm, act=activation)


def stages(
    stem: int,
    widths: Sequence[int],
    depths: Iterable[int],
    strides: Iterable[int],
    make_block: Callable[[Slot], Node],
) -> dict[str, Node]:
    """Return `stage1`, `stage2` and so on for `chain`, with `make_block(slot)` for each block.

    The first block has `stem` inputs. Only the first block of each stage has the stage's stride.
    """
    by_name: dict[str, Node] = {}
    inputs, position = stem, 0
    for stage, (width, depth, stride) in enumerate(zip(widths, depths, strides, strict=True)):
        blocks = {}
        for index in range(depth):
            slot = Slot(inputs, width, stride if index == 0 else 1, stage, position)
            blocks[f"block{index + 1}"] = make_block(slot)
            inputs, position = width, position + 1
        by_name[f"stage{stage + 1}"] = chain(**blocks)
    return by_name


def pooled_head(inputs: int, classes: int) -> Chain:
    """Return a chain of global average pooling and a linear classifier."""
    classifier = Linear(inputs, classes, bias=True)
    return chain(pool=AveragePool(), flatten=Flatten(), classifier=classifier)
