"""Pieces that several families share."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from relgraph.models.nodes import (
    Activation,
    AveragePool,
    Chain,
    Conv,
    Flatten,
    Linear,
    MaxPool,
    Node,
    Norm,
    chain,
)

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
