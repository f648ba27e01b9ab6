"""The plain convolutional network of the paper."""

from relgraph.common.errors import InputError
from relgraph.models.families.parts import STEM_POOL, Slot, normed, pooled_head, stages
from relgraph.models.nodes import Conv, Node, chain
from relgraph.models.spec import ModelSpec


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
