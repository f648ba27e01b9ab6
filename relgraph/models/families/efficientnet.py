"""EfficientNet (Tan and Le, 2019)."""

from relgraph.common.errors import InputError
from relgraph.models.families.parts import Slot, normed, stages
from relgraph.models.nodes import (
    Activation,
    AveragePool,
    Conv,
    Dropout,
    Flatten,
    Gate,
    Linear,
    Node,
    Residual,
    chain,
)
from relgraph.models.spec import EfficientNetSpec, ModelSpec


def efficientnet(spec: ModelSpec) -> Node:
    net = spec.efficient_net
    _check(net)
    widths = spec.stage_widths(len(net.depths))
    activation = Activation(net.act_fun)

    def block(slot: Slot) -> Node:
        wire, ratio = spec.wire(slot.position), net.exp_ratios[slot.stage]
        is_fixed = spec.wired and net.expansion == "fixed" and ratio != 1
        inner = ratio * (net.widths[slot.stage] if is_fixed else slot.inputs)
        kernel = net.kernels[slot.stage]
        has_skip = slot.stride == 1 and slot.inputs == slot.outputs
        branch = chain(
            expand=normed(Conv(slot.inputs, inner, 1, 1, wire), activation) if ratio != 1 else None,
            depthwise=normed(Conv(inner, inner, kernel, slot.stride, depthwise=True), activation),
            se=_squeeze_excite(inner, int(slot.inputs * net.se_ratio), activation)
            if net.se_enabled and net.se_ratio
            else None,
            project=normed(Conv(inner, slot.outputs, 1, 1, wire), None, ends_branch=has_skip),
        )
        return Residual(branch, drop=net.dc_ratio) if has_skip else branch

    return chain(
        stem=normed(Conv(spec.image.channels, spec.stem, 3, stride=2), activation),
        **stages(spec.stem, widths, net.depths, net.strides, block),
        head=chain(
            widen=normed(Conv(widths[-1], net.head_w, 1), activation),
            pool=AveragePool(),
            flatten=Flatten(),
            dropout=Dropout(net.dropout_ratio) if net.dropout_ratio else None,
            classifier=Linear(net.head_w, spec.classes, bias=True),
        ),
    )


def _squeeze_excite(channels: int, squeezed: int, activation: Activation) -> Node:
    squeezed = max(1, squeezed)
    return Gate(
        chain(
            pool=AveragePool(),
            squeeze=Conv(channels, squeezed, 1, bias=True),
            act=activation,
            excite=Conv(squeezed, channels, 1, bias=True),
            sigmoid=Activation("sigmoid"),
        )
    )


def _check(net: EfficientNetSpec) -> None:
    for name in ("widths", "exp_ratios", "kernels", "strides"):
        if len(getattr(net, name)) != len(net.depths):
            raise InputError(
                f"EFFICIENT_NET.{name.upper()} has {len(getattr(net, name))} entries, but "
                f"EFFICIENT_NET.DEPTHS has {len(net.depths)}; give each one for every stage"
            )
    if not all(kernel % 2 for kernel in net.kernels):
        raise InputError(f"EFFICIENT_NET.KERNELS must be odd, unlike {list(net.kernels)}")
