"""The parts from which a model family is written; see `relgraph.register_family`."""

from relgraph.arch.parts import Slot, normed, pooled_head, stages
from relgraph.arch.plan import (
    Activation,
    AveragePool,
    Conv,
    Dropout,
    Flatten,
    Gate,
    Linear,
    MaxPool,
    Node,
    Norm,
    Residual,
    chain,
)
from relgraph.arch.spec import ModelSpec

__all__ = [
    "Activation",
    "AveragePool",
    "Conv",
    "Dropout",
    "Flatten",
    "Gate",
    "Linear",
    "MaxPool",
    "ModelSpec",
    "Node",
    "Norm",
    "Residual",
    "Slot",
    "chain",
    "normed",
    "pooled_head",
    "stages",
]
