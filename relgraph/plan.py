"""These are the parts from which a model family is written; see `relgraph.register_family`."""

from relgraph.models.nodes import (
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
    Slot,
    chain,
    normed,
    pooled_head,
    stages,
)
from relgraph.models.spec import ModelSpec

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
