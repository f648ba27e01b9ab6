"""VGG (Simonyan and Zisserman, 2015), with batch norm and a pooled head."""

from relgraph.models.families.parts import Slot, normed, pooled_head, stages
from relgraph.models.nodes import Conv, MaxPool, Node, chain
from relgraph.models.spec import ModelSpec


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
