"""Follows an image through a plan, to list the layers that hold parameters."""

import math
from typing import NamedTuple, assert_never

from relgraph.common.errors import InputError
from relgraph.models import nodes
from relgraph.models.nodes import ImageShape, Node


class Layer(NamedTuple):
    """A layer's sizes. Its name is that of its module in the built model."""

    name: str
    kind: str
    inputs: int
    outputs: int
    block: int | None = None
    connections: int = 0
    """Pairs of an input and an output channel that have weights, before wiring."""
    kernel_area: int = 1
    positions: int = 1
    """How often each weight is used for one image."""
    other_params: int = 0
    """Biases, norm scales and norm shifts."""
    other_acts: int = 0
    tokens: int = 1
    """Of one example. They share its work."""

    @property
    def dense_weights(self) -> int:
        return self.connections * self.kernel_area


def list_layers(node: Node, image: ImageShape) -> list[Layer]:
    layers: list[Layer] = []
    _follow(node, image, "", layers)
    return layers


def _follow(node: Node, shape: ImageShape, name: str, layers: list[Layer]) -> ImageShape:
    """Add the layers of `node` to the list, and return the shape of its output."""
    match node:
        case nodes.Chain(steps):
            for step_name, step in steps:
                shape = _follow(step, shape, _child(name, step_name), layers)
            return shape
        case nodes.Conv():
            _check_channels(name, node.inputs, shape)
            shape = _slide(shape, node.outputs, node.kernel, node.stride, node.kernel // 2)
            layers.append(_conv_layer(name, node, shape))
            return shape
        case nodes.Linear(inputs, outputs, block, bias):
            _check_channels(name, inputs, shape)
            size, biases = inputs * outputs, outputs * bias
            layers.append(Layer(name, "linear", inputs, outputs, block, size, other_params=biases))
            return ImageShape(outputs, 1, 1)
        case nodes.Norm(channels):
            _check_channels(name, channels, shape)
            layers.append(Layer(name, "norm", channels, channels, other_params=2 * channels))
            return shape
        case nodes.Activation() | nodes.Dropout():
            return shape
        case nodes.Residual(branch, shortcut):
            output = _follow(branch, shape, _child(name, "branch"), layers)
            if shortcut is not None:
                shape = _follow(shortcut, shape, _child(name, "shortcut"), layers)
            if output != shape:
                raise InputError(f"{name} adds a branch of {output} to a shortcut of {shape}")
            return output
        case nodes.Gate(branch):
            _follow(branch, shape, _child(name, "branch"), layers)
            return shape
        case nodes.MaxPool(kernel, stride, padding):
            return _slide(shape, shape.channels, kernel, stride, padding)
        case nodes.AveragePool():
            return ImageShape(shape.channels, 1, 1)
        case nodes.Flatten():
            return ImageShape(math.prod(shape), 1, 1)
        case _:
            assert_never(node)


def _conv_layer(name: str, conv: nodes.Conv, output: ImageShape) -> Layer:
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
