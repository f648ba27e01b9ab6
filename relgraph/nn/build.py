"""Builds the module that a plan describes."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import assert_never

import numpy as np
import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.common.seeding import keyed_generator, keyed_seed
from relgraph.config.schema import NormConfig
from relgraph.fitting.fitted import Fit, mask_seed
from relgraph.graphs.graph import Graph
from relgraph.graphs.wiring import Wiring
from relgraph.models import nodes
from relgraph.models.cost import layers_of, wiring_of
from relgraph.models.families import Factory, plan_of
from relgraph.models.spec import ModelSpec
from relgraph.nn import containers
from relgraph.nn.backends.max_pool import MaxPool
from relgraph.nn.factories import dense_model, wire_fresh
from relgraph.nn.layout import Window
from relgraph.nn.wired import WiredConv, WiredLayer, WiredLinear

LINEAR_DEVIATION = 0.01
MAX_DENSE_WEIGHTS = 2_000_000_000
ACTIVATIONS = {"relu": nn.ReLU, "swish": nn.SiLU, "sigmoid": nn.Sigmoid}


def build_model(fit: Fit, seed: int = 1) -> nn.Module:
    """The fitted model on the CPU, with the weights from which training with this seed starts."""
    return build(
        fit.model, fit.graphs, fit.given.bn, seed, mask_seed(fit), fit.given.rgraph.backend
    )


def build(
    spec: ModelSpec,
    graphs: Sequence[Graph],
    norm: NormConfig,
    seed: int,
    mask_seed: int | None = None,
    backend: str = "auto",
) -> nn.Module:
    weights = sum(layer.connections * layer.kernel_area for layer in layers_of(spec))
    if weights > MAX_DENSE_WEIGHTS:
        raise InputError(
            f"at widths {list(spec.widths)} the model has {weights:,} weights, dead ones included; "
            f"the limit is {MAX_DENSE_WEIGHTS:,}. Lower RGRAPH.DIM_LIST or the budget"
        )
    wirings = [Wiring(graph) for graph in graphs]
    if isinstance(described := plan_of(spec), Factory):
        dense = dense_model(described, spec, keyed_seed(seed, "weights"))
        return wire_fresh(described, dense, wirings, backend, mask_seed)
    builder = _Builder(
        wirings,
        norm,
        keyed_generator(seed, "weights"),
        mask_seed,
        backend,
    )
    # torch's layers draw initial weights of their own; the caller's generator must not notice.
    with torch.random.fork_rng(devices=[]):
        return builder.module(described)


class _Builder:
    def __init__(
        self,
        wirings: list[Wiring],
        norm: NormConfig,
        rng: np.random.Generator,
        mask_seed: int | None,
        backend: str,
    ) -> None:
        self.wirings, self.norm, self.rng, self.mask_seed = wirings, norm, rng, mask_seed
        self.backend, self.positions = backend, itertools.count()

    def module(self, node: nodes.Node) -> nn.Module:
        match node:
            case nodes.Chain(steps):
                return nn.Sequential(OrderedDict((name, self.module(step)) for name, step in steps))
            case nodes.Conv():
                return self._conv(node)
            case nodes.Linear():
                return self._linear(node)
            case nodes.Norm():
                return self._norm(node)
            case nodes.Activation(kind):
                return ACTIVATIONS[kind]()
            case nodes.Dropout(rate):
                return nn.Dropout(rate)
            case nodes.Residual(branch, shortcut, drop):
                return containers.Residual(
                    self.module(branch), self.module(shortcut) if shortcut else nn.Identity(), drop
                )
            case nodes.Gate(branch):
                return containers.Gate(self.module(branch))
            case nodes.MaxPool(kernel, stride, padding):
                return MaxPool(kernel, stride, padding)
            case nodes.AveragePool():
                return nn.AdaptiveAvgPool2d(1)
            case nodes.Flatten():
                return nn.Flatten()
            case _:
                assert_never(node)

    def _conv(self, conv: nodes.Conv) -> nn.Module:
        window = Window(*((n, n) for n in (conv.kernel, conv.stride, conv.kernel // 2)))
        layer: nn.Conv2d | WiredConv
        if conv.block is None:
            groups = conv.inputs if conv.depthwise else 1
            layer = nn.Conv2d(conv.inputs, conv.outputs, *window, groups=groups, bias=conv.bias)
            live_share = 1.0
        else:
            wiring = wiring_of(conv.block, self.wirings)
            layer = WiredConv(conv.inputs, conv.outputs, window, wiring, conv.bias, self.backend)
            live_share = len(layer.live) / (conv.inputs * conv.outputs)
        return self._initialised(layer, math.sqrt(2 / (conv.kernel**2 * conv.outputs * live_share)))

    def _linear(self, linear: nodes.Linear) -> nn.Module:
        layer: nn.Linear | WiredLinear
        if linear.block is None:
            layer = nn.Linear(linear.inputs, linear.outputs, linear.bias)
        else:
            wiring = wiring_of(linear.block, self.wirings)
            layer = WiredLinear(linear.inputs, linear.outputs, wiring, linear.bias, self.backend)
        return self._initialised(layer, LINEAR_DEVIATION)

    def _norm(self, norm: nodes.Norm) -> nn.Module:
        kind = nn.BatchNorm1d if norm.flat else nn.BatchNorm2d
        module = kind(norm.channels, eps=self.norm.eps, momentum=self.norm.mom)
        if norm.ends_branch and self.norm.zero_init_final_gamma:
            nn.init.zeros_(module.weight)
        return module

    @torch.no_grad()
    def _initialised(
        self, layer: nn.Conv2d | nn.Linear | WiredLayer, deviation: float
    ) -> nn.Module:
        if isinstance(layer, WiredLayer) and self.mask_seed is not None:
            layer.scatter_at_random(keyed_seed(self.mask_seed, "mask", next(self.positions)))
        weights: Tensor = layer.live if isinstance(layer, WiredLayer) else layer.weight
        draws = self.rng.standard_normal(weights.shape, dtype=np.float32)
        weights.copy_(torch.from_numpy(draws) * deviation)
        if layer.bias is not None:
            layer.bias.zero_()
        return layer
