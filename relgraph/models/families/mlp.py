"""The multi-layer perceptron."""

import math

from relgraph.models.families.parts import Slot, normed, stages
from relgraph.models.nodes import Flatten, Linear, Node, chain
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
