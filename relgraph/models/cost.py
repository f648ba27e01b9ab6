"""This module counts a plan's cost without building it, by following one image through it."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, assert_never

from relgraph.common.errors import InputError
from relgraph.models import plans
from relgraph.models.plans import ImageShape, Node
from relgraph.models.structures import DENSE, Layer, Structure

Cost = Mapping[str, int]
"""A cost maps names in `METRICS` to amounts."""


class Metric(NamedTuple):
    """A metric is a cost that can be added up over the layers of a plan."""

    unit: str
    of_layer: Callable[[Layer, Structure], int]
    is_budget: bool = True


METRICS = {
    "flops": Metric("FLOPs", lambda x, structure: structure.flops(x) * x.positions),
    "params": Metric("parameters", lambda x, structure: structure.params(x) + x.other_params),
    "dense_flops": Metric("FLOPs", lambda x, s: s.dense_flops(x) * x.positions, is_budget=False),
    "acts": Metric("activations", lambda x, s: s.acts(x) * x.positions + x.other_acts),
}


class Measure(NamedTuple):
    """A measure is a cost that only the built model shows, such as its latency."""

    unit: str
    is_noisy: bool = False
    function: Callable[[Any, Any], object] | None = None
    """A registered cost has the user's function, which takes the model and a batch of inputs."""

    @property
    def is_measured(self) -> bool:
        """Tell whether the cost is measured on a device, and so holds only for that device."""
        return self.is_noisy or self.function is None


MEASURES = {"latency": Measure("ns", is_noisy=True), "memory": Measure("bytes")}
BUDGET_METRICS = ChainMap[str, Any](
    {"both": None}, MEASURES, {name: m for name, m in METRICS.items() if m.is_budget}
).keys()
"""`MATCH.METRIC` takes these names. The view includes costs that are registered later."""


def count_cost(
    layers: Sequence[Layer], structure: Structure = DENSE, metrics: Iterable[str] = METRICS
) -> Cost:
    structures = [DENSE if layer.block is None else structure for layer in layers]
    cost = {name: sum(map(METRICS[name].of_layer, layers, structures)) for name in metrics}
    return per_token(cost, layers[0].tokens if layers else 1)


def per_token(cost: Cost, tokens: int) -> Cost:
    return {name: value if name == "params" else value // tokens for name, value in cost.items()}


def misfit(layers: Iterable[Layer], structure: Structure) -> str | None:
    """Describe the first wirable layer whose channels do not suit the structure, if any."""
    for layer in layers:
        if layer.block is not None and (reason := structure.misfit(layer)):
            channels = f"{layer.inputs} inputs and {layer.outputs} outputs"
            return f"the layer {layer.name} has {channels}, {reason}"
    return None


def list_layers(node: Node, image: ImageShape) -> list[Layer]:
    """Return the plan's layers that hold parameters, with their sizes for this image."""
    layers: list[Layer] = []
    _follow(node, image, "", layers)
    return layers


def _follow(node: Node, shape: ImageShape, name: str, layers: list[Layer]) -> ImageShape:
    """Add the layers of `node` to the list, and return the shape of its output."""
    match node:
        case plans.Chain(steps):
            for step_name, step in steps:
                shape = _follow(step, shape, _child(name, step_name), layers)
            return shape
        case plans.Conv():
            _check_channels(name, node.inputs, shape)
            shape = _slide(shape, node.outputs, node.kernel, node.stride, node.kernel // 2)
            layers.append(_conv_layer(name, node, shape))
            return shape
        case plans.Linear(inputs, outputs, block, bias):
            _check_channels(name, inputs, shape)
            size, biases = inputs * outputs, outputs * bias
            layers.append(Layer(name, "linear", inputs, outputs, block, size, other_params=biases))
            return ImageShape(outputs, 1, 1)
        case plans.Norm(channels):
            _check_channels(name, channels, shape)
            layers.append(Layer(name, "norm", channels, channels, other_params=2 * channels))
            return shape
        case plans.Activation() | plans.Dropout():
            return shape
        case plans.Residual(branch, shortcut):
            output = _follow(branch, shape, _child(name, "branch"), layers)
            if shortcut is not None:
                shape = _follow(shortcut, shape, _child(name, "shortcut"), layers)
            if output != shape:
                raise InputError(f"{name} adds a branch of {output} to a shortcut of {shape}")
            return output
        case plans.Gate(branch):
            _follow(branch, shape, _child(name, "branch"), layers)
            return shape
        case plans.MaxPool(kernel, stride, padding):
            return _slide(shape, shape.channels, kernel, stride, padding)
        case plans.AveragePool():
            return ImageShape(shape.channels, 1, 1)
        case plans.Flatten():
            return ImageShape(math.prod(shape), 1, 1)
        case _:
            assert_never(node)


def _conv_layer(name: str, conv: plans.Conv, output: ImageShape) -> Layer:
    return Layer(
        name,
        f"{'depthwise' if conv.depthwise else 'conv'} {conv.kernel}x{conv.kernel}",
        conv.inputs,
        conv.outputs,
        conv.block,
        connections=conv.outputs if conv.depthwise else conv.inputs * conv.outputs,
        kernel_area=conv.kernel**2,
        positions=output.height * output.width,
        other_params=conv.outputs * conv.bias,
    )


def _slide(shape: ImageShape, channels: int, kernel: int, stride: int, padding: int) -> ImageShape:
    margin = 2 * padding - kernel
    height, width = (shape.height + margin) // stride + 1, (shape.width + margin) // stride + 1
    if min(height, width) < 1:
        raise InputError(f"a window of {kernel} does not fit a map of {shape}; use larger images")
    return ImageShape(channels, height, width)


def _check_channels(name: str, expected: int, shape: ImageShape) -> None:
    if expected != shape.channels:
        raise InputError(f"layer {name} takes {expected} channels, but is given {shape.channels}")


def _child(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name
