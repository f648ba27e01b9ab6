"""ResNets (He et al., 2016), in their ImageNet and CIFAR forms."""

from relgraph.common.errors import InputError
from relgraph.models.families.parts import RELU, STEM_POOL, Slot, normed, pooled_head, stages
from relgraph.models.nodes import Conv, Node, Residual, chain
from relgraph.models.spec import ModelSpec

LARGE_STAGE_DEPTHS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def resnet(spec: ModelSpec) -> Node:
    depths = _stage_depths(spec)
    widths = spec.stage_widths(len(depths))
    kernel, stride = (7, 2) if spec.large else (3, 1)

    def block(slot: Slot) -> Node:
        wire = spec.wire(slot.position)
        branch = BRANCHES[spec.block](slot, wire)
        shortcut = _shortcut(slot, None if spec.block == "bottleneck" else wire)
        return chain(sum=Residual(branch, shortcut), act=RELU)

    return chain(
        stem=normed(Conv(spec.image.channels, spec.stem, kernel, stride)),
        pool=STEM_POOL if spec.large else None,
        **stages(spec.stem, widths, depths, (1, 2, 2, 2)[: len(depths)], block),
        head=pooled_head(widths[-1], spec.classes),
    )


def _stage_depths(spec: ModelSpec) -> tuple[int, ...]:
    if spec.large:
        if spec.depth in LARGE_STAGE_DEPTHS:
            return LARGE_STAGE_DEPTHS[spec.depth]
        form, other, depths = "large", "small", ", ".join(map(str, LARGE_STAGE_DEPTHS))
    else:
        if spec.depth >= 8 and (spec.depth - 2) % 6 == 0:
            return ((spec.depth - 2) // 6,) * 3
        form, other, depths = "small", "large", "8, 14, 20, 26, ..."
    raise InputError(
        f"MODEL.DEPTH is {spec.depth}, but a {form} resnet has a depth of {depths}; "
        f"use one of those, or set MODEL.FORM to {other}"
    )


def _shortcut(slot: Slot, wire: int | None) -> Node | None:
    if slot.inputs == slot.outputs and slot.stride == 1:
        return None
    return normed(Conv(slot.inputs, slot.outputs, 1, slot.stride, wire), None)


def _basic(slot: Slot, wire: int | None) -> Node:
    return chain(
        a=normed(Conv(slot.inputs, slot.outputs, 3, slot.stride, wire)),
        b=normed(Conv(slot.outputs, slot.outputs, 3, 1, wire), None, ends_branch=True),
    )


def _separable(slot: Slot, wire: int | None) -> Node:
    return chain(
        a_depthwise=Conv(slot.inputs, slot.inputs, 3, slot.stride, depthwise=True),
        a=normed(Conv(slot.inputs, slot.outputs, 1, 1, wire)),
        b_depthwise=Conv(slot.outputs, slot.outputs, 3, depthwise=True),
        b=normed(Conv(slot.outputs, slot.outputs, 1, 1, wire), None, ends_branch=True),
    )


def _bottleneck(slot: Slot, wire: int | None) -> Node:
    inner = max(1, round(slot.outputs / 4))
    return chain(
        a=normed(Conv(slot.inputs, inner, 1, 1, wire)),
        b=normed(Conv(inner, inner, 3, slot.stride, wire)),
        c=normed(Conv(inner, slot.outputs, 1, 1, wire), None, ends_branch=True),
    )


BRANCHES = {"basic": _basic, "separable": _separable, "bottleneck": _bottleneck}
