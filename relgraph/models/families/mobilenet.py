"""MobileNet V1 (Howard et al., 2017)."""

from relgraph.models.families.parts import Slot, normed, pooled_head, stages
from relgraph.models.nodes import Conv, Node, chain
from relgraph.models.spec import ModelSpec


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
