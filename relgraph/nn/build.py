"""This module builds the torch module that a plan describes, with seeded initial weights."""

import itertools
import math
from collections import OrderedDict
from typing import assert_never

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.common.seeding import keyed_generator, keyed_seed
from relgraph.config.schema import NormConfig
from relgraph.models import nodes
from relgraph.models.families import plan_of
from relgraph.models.spec import Factory, ModelSpec
from relgraph.models.structures import Relational, Structure
from relgraph.nn.backends.cpu import FastMaxPool2d
from relgraph.nn.factored import DenseLayer
from relgraph.nn.factories import dense_model, with_structure
from relgraph.nn.structured import Position, structured

LINEAR_STD = 0.01
ACTIVATIONS = {"relu": nn.ReLU, "swish": nn.SiLU, "sigmoid": nn.Sigmoid}


class ResidualBlock(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module, drop: float) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut
        self.drop = drop

    def forward(self, features: Tensor) -> Tensor:
        added: Tensor = self.branch(features)
        if self.training and self.drop:
            one_per_example = added.new_ones(len(added), *[1] * (added.dim() - 1))
            added = added * F.dropout(one_per_example, self.drop)
        total: Tensor = added + self.shortcut(features)
        return total


class GatedBlock(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, features: Tensor) -> Tensor:
        gated: Tensor = features * self.branch(features)
        return gated


def build(
    spec: ModelSpec, structure: Structure, norm: NormConfig, seed: int, backend: str = "auto"
) -> nn.Module:
    if isinstance(plan := plan_of(spec), Factory):
        dense = dense_model(plan, spec, keyed_seed(seed, "weights"))
        return with_structure(plan, dense, structure, Position(0, 0, seed, backend))
    return _Builder(structure, norm, seed, backend).module(plan)


class _Builder:
    def __init__(self, structure: Structure, norm: NormConfig, seed: int, backend: str) -> None:
        self.structure, self.norm, self.seed, self.backend = structure, norm, seed, backend
        self.rng = keyed_generator(seed, "weights")
        self.numbers = itertools.count()

    def module(self, node: nodes.Node) -> nn.Module:
        match node:
            case nodes.Chain(steps):
                return nn.Sequential(OrderedDict((name, self.module(step)) for name, step in steps))
            case nodes.Conv(inputs, outputs, kernel, stride, block, depthwise, bias):
                groups = inputs if depthwise and block is None else 1
                sizes = inputs, outputs, kernel, stride, kernel // 2, 1, groups
                return self._layer(nn.Conv2d(*sizes, bias, device="meta"), block)
            case nodes.Linear(inputs, outputs, block, bias):
                return self._layer(nn.Linear(inputs, outputs, bias, device="meta"), block)
            case nodes.Norm():
                return self._norm(node)
            case nodes.Activation(kind):
                return ACTIVATIONS[kind]()
            case nodes.Dropout(rate):
                return nn.Dropout(rate)
            case nodes.Residual(branch, shortcut, drop):
                main = self.module(branch)  # The branch draws its weights first.
                skip = self.module(shortcut) if shortcut else nn.Identity()
                return ResidualBlock(main, skip, drop)
            case nodes.Gate(branch):
                return GatedBlock(self.module(branch))
            case nodes.MaxPool(kernel, stride, padding):
                return FastMaxPool2d(kernel, stride, padding)
            case nodes.AveragePool():
                return nn.AdaptiveAvgPool2d(1)
            case nodes.Flatten():
                return nn.Flatten()
            case _:
                assert_never(node)

    def _norm(self, norm: nodes.Norm) -> nn.Module:
        kind = nn.BatchNorm1d if norm.flat else nn.BatchNorm2d
        module = kind(norm.channels, eps=self.norm.eps, momentum=self.norm.mom)
        if norm.ends_branch and self.norm.zero_init_final_gamma:
            nn.init.zeros_(module.weight)
        return module

    def _layer(self, dense: DenseLayer, block: int | None) -> nn.Module:
        """Initialise and wire `dense`, which is on the `meta` device and so has no weights yet."""
        if block is None:
            return self._initialized(dense.to_empty(device="cpu"), dense)
        at = Position(block, next(self.numbers), self.seed, self.backend)
        if isinstance(self.structure, Relational):  # Only its live weights are ever drawn.
            return self._initialized(structured(self.structure, dense, at), dense)
        self._initialized(dense.to_empty(device="cpu"), dense)
        return structured(self.structure, dense, at)

    @torch.no_grad()
    def _initialized(self, layer: nn.Module, dense: DenseLayer) -> nn.Module:
        weights, *biases = layer.parameters()
        outputs, _, *kernel = dense.weight.shape
        std = LINEAR_STD
        if kernel:  # This is He's rule for the fan-out, counting live weights only.
            live_share = weights.numel() / dense.weight.numel()
            std = math.sqrt(2 / (math.prod(kernel) * outputs * live_share))
        weights.copy_(torch.from_numpy(self.rng.standard_normal(weights.shape, np.float32)) * std)
        for bias in biases:
            bias.zero_()
        return layer
