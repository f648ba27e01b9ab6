"""The multi-layer perceptron."""

import math

from relgraph.common.errors import InputError
from relgraph.models.families.parts import STEM_POOL, Slot, normed, pooled_head, stages
from relgraph.models.nodes import Conv, Flatten, Linear, MaxPool, Node, chain
from relgraph.models.spec import ModelSpec


def mlp(spec: ModelSpec) -> Node:
    (width,) = spec.stage_widths(1)

    def layer(slot: Slot) -> Node:
        return normed(Linear(slot.inputs, slot.outputs, spec.wire(slot.position)))

    return chain(
        flatten=Flatten(),
        stem=normed(Linear(math.prod(spec.image), spec.stem)),
        **stages(spec.stem, [width], [spec.layers], [1], layer),
        head=chain(classifier=Linear(width, spec.classes, bias=True)),
    )


def cnn(spec: ModelSpec) -> Node:
    widths = spec.stage_widths(3)
    if spec.layers % 3:
        raise InputError(
            f"MODEL.LAYERS is {spec.layers}, but a cnn has three equal stages; use 3, 6, 9, ..."
        )

    def layer(slot: Slot) -> Node:
        return normed(Conv(slot.inputs, slot.outputs, 3, slot.stride, spec.wire(slot.position)))

    return chain(
        stem=normed(Conv(spec.image.channels, spec.stem, 3, stride=2 if spec.large else 1)),
        pool=STEM_POOL if spec.large or spec.pool_stem else None,
        **stages(spec.stem, widths, [spec.layers // 3] * 3, [2, 2, 2], layer),
        head=pooled_head(widths[-1], spec.classes),
    )


def vgg(spec: ModelSpec) -> Node:
    widths = spec.stage_widths(4)
    short_side = min(spec.image.height, spec.image.width)

    def layer(slot: Slot) -> Node:
        conv = normed(Conv(slot.inputs, slot.outputs, 3, 1, spec.wire(slot.position)))
        # Tiny images are down to one pixel before the last pools.
        pools = slot.stride == 2 and short_side >= 2**slot.stage
        return chain(pool=MaxPool(kernel=2, stride=2) if pools else None, conv=conv)

    return chain(
        stem=normed(Conv(spec.image.channels, spec.stem, 3)),
        **stages(spec.stem, [*widths, widths[-1]], [1, 2, 2, 2, 2], [1, 2, 2, 2, 2], layer),
        head=pooled_head(widths[-1], spec.classes),
    )


def mobilenet(spec: ModelSpec) -> Node:
    # As in graph2nn, no layer has the first width; the search only steps the others by it.
    _, *widths = spec.stage_widths(6)

    def pair(slot: Slot) -> Node:
        return chain(
            depthwise=normed(Conv(slot.inputs, slot.inputs, 3, slot.stride, depthwise=True)),
            pointwise=normed(Conv(slot.inputs, slot.outputs, 1, 1, spec.wire(slot.position))),
        )

    return chain(
        stem=normed(Conv(spec.image.channels, spec.stem, 3, stride=2)),
        **stages(spec.stem, widths, [1, 2, 2, 6, 2], [1, 2, 2, 2, 2], pair),
        head=pooled_head(widths[-1], spec.classes),
    )
