"""μP scales initial weights and learning rates, so one recipe suits all widths and densities.

This joins μP (Yang et al., 2022) and its sparse form (Dey et al., 2024). Every parameter is
compared with the one of the same name in a dense base model.
"""

import math
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from relgraph.common.errors import InputError
from relgraph.models.plans import ModelSpec
from relgraph.nn.build import blank_inputs
from relgraph.nn.counting import Example, evaluating
from relgraph.nn.rewiring import Attention, is_gpt2_linear, owner_counts
from relgraph.nn.structured import Factored, gain_of, rms
from relgraph.nn.wired import WiredLayer

_LAYERS = (nn.Linear, _ConvNd, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


class Fans(NamedTuple):
    """These are a parameter's outputs and live fan-in, each divided by that in the base model."""

    outputs: float
    fan_in: float

    def lr_scale(self, optimizer: str) -> float:
        return (self.outputs if optimizer == "sgd" else 1) / self.fan_in


class _Sizes(NamedTuple):
    name: str
    parameter: Any  # A tensor, or a whole `Factored` layer.
    outputs: int
    inputs: int  # 0 for anything but a layer's matrix: a bias, a norm's scale, an embedding.
    fan_in: float
    taps: int


def fans_of(model: nn.Module) -> dict[str, Fans]:
    """Return the fans of each named parameter. There are none unless the model is under μP."""
    return dict(getattr(model, "mup_fans", {}))


@torch.no_grad()
def parameterize(model: nn.Module, base: nn.Module, spec: ModelSpec) -> None:
    """Scale the initial weights to those of `base`, and note the fans for the optimiser."""
    own, base_sizes = _sizes(model), _sizes(base)
    head = _classifier(base, base_sizes, spec)
    fans: dict[str, Fans] = {}
    for name, sized in own.items():
        in_base = base_sizes.get(name)
        found = _fans(sized, in_base) if in_base else _shortcut_fans(name, own, base_sizes)
        if isinstance(sized.parameter, Factored):
            fans |= _factor_fans(sized, found)
            if in_base:
                sized.parameter.set_gain(gain_of(in_base.parameter))
            continue
        fans[sized.name] = found
        # A layer that the base lacks keeps its own size, which its widths have set.
        if in_base and (size := rms(sized.parameter)):
            wanted = rms(in_base.parameter) / found.fan_in ** (1 if name == head else 0.5)
            sized.parameter.mul_(wanted / size)
    vars(model)["mup_fans"] = fans
    base_modules = dict(base.named_modules())
    for name, module in model.named_modules():
        if hasattr(module, "head_dim") and hasattr(base_modules.get(name), "head_dim"):
            factor = math.sqrt(base_modules[name].head_dim / module.head_dim)
            if isinstance(module, nn.MultiheadAttention | Attention):
                module.register_forward_pre_hook(partial(_scale_keys, factor), with_kwargs=True)
            elif isinstance(keys := getattr(module, "k_norm", None), nn.Module):  # As in timm.
                keys.register_forward_hook(partial(_scale_output, factor))


def _sizes(model: nn.Module) -> dict[str, _Sizes]:
    """Return each parameter's sizes by its name in a dense model. Factors count as one weight."""
    sizes = {}
    layers = {n: module for n, module in model.named_modules() if isinstance(module, Factored)}
    for name, parameter in model.named_parameters():
        owner = name.partition(".factors.")[0]
        if layer := layers.get(owner):
            taps = math.prod(layer.kernel)
            sized = _Sizes(owner, layer, layer.outputs, layer.inputs, layer.inputs * taps, taps)
            sizes[f"{owner}.weight"] = sized
            continue
        owner, _, leaf = name.rpartition(".")
        module, shape = model.get_submodule(owner), tuple(parameter.shape)
        dense_name, outputs, inputs, kernel = name, parameter.numel(), 0, shape[2:]
        if isinstance(module, WiredLayer) and leaf == "live":
            dense_name, outputs, inputs = f"{owner}.weight", module.outputs, module.inputs
            kernel = module.kernel
        elif "weight" in leaf and (is_gpt2_linear(module) or getattr(module, "transposed", False)):
            inputs, outputs = shape[0], shape[1] * getattr(module, "groups", 1)
        elif "weight" in leaf and isinstance(module, _LAYERS) and len(shape) > 1:
            outputs, inputs = shape[:2]
        fan_in = parameter.numel() / outputs
        sizes[dense_name] = _Sizes(name, parameter, outputs, inputs, fan_in, math.prod(kernel))
    return sizes


def _factor_fans(layer: _Sizes, whole: Fans) -> dict[str, Fans]:
    """Return the fans of each factor, relative to the dense layer at the base widths."""
    fans = {}
    for name, parameter in layer.parameter.factors.named_parameters():
        module = layer.parameter.factors.get_submodule(name.rpartition(".")[0])
        if parameter.dim() > 1:
            fan_in = parameter[0].numel() if isinstance(module, _ConvNd) else parameter.shape[-1]
            outputs = parameter.numel() / fan_in / layer.outputs
            found = Fans(whole.outputs * outputs, whole.fan_in * fan_in / layer.fan_in)
        else:
            found = Fans(whole.outputs * parameter.numel() / layer.outputs, 1)
        fans[f"{layer.name}.factors.{name}"] = found
    return fans


def _fans(own: _Sizes, base: _Sizes) -> Fans:
    if own.inputs:
        return Fans(own.outputs / base.outputs, own.fan_in / base.fan_in)
    # Any other parameter is a matrix only if it grows in two directions.
    shapes = zip(own.parameter.shape, base.parameter.shape, strict=False)
    first, *others = [ours / theirs for ours, theirs in shapes if ours != theirs] or [1]
    return Fans(first, math.prod(others))


def _shortcut_fans(name: str, own: dict[str, _Sizes], base: dict[str, _Sizes]) -> Fans:
    """Return fans for a shortcut that the base lacks, from the nearest layers of equal sizes."""
    sized = own[name]
    parts = name.split(".")

    def distance(other: str) -> list[bool]:
        return [ours != theirs for ours, theirs in zip_longest(parts, other.split("."))]

    near = sorted((other for other in own if other in base), key=distance)

    def growth(side: str) -> float:
        sizes = ((getattr(own[n], side), getattr(base[n], side)) for n in near)
        return next((ours / theirs for ours, theirs in sizes if ours == getattr(sized, side)), 1.0)

    if not sized.inputs:
        return Fans(growth("outputs"), 1)
    density = min(1, sized.fan_in / sized.taps / sized.inputs)
    return Fans(growth("outputs"), growth("inputs") * density)


def _classifier(model: nn.Module, sizes: dict[str, _Sizes], spec: ModelSpec) -> str:
    """Return the weight's name in the last layer to run that has an output for each class."""
    classes, example = spec.classes, Example((blank_inputs(spec),))
    heads = [name for name, sized in sizes.items() if sized.inputs and sized.outputs == classes]
    if len(heads) > 1:
        for name in list(heads):
            layer = model.get_submodule(name.rpartition(".")[0])
            layer.register_forward_hook(lambda *_, name=name: heads.append(name))
        with evaluating(model, example):
            model(*example.args)
    if not heads or owner_counts(model)[id(sizes[heads[-1]].parameter)] > 1:
        raise InputError(f"MODEL.PARAMETERIZATION mup needs an untied {classes}-way classifier")
    return heads[-1]


def _scale_output(factor: float, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output * factor


def _scale_keys(factor: float, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Make attention scores go as 1 / head width. The keys' bias cancels in the softmax."""
    if "key" in kwargs:
        return args, kwargs | {"key": kwargs["key"] * factor}
    return (args[0], args[1] * factor, *args[2:]), kwargs
