"""Describes a traced module as the layers of a plan."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from relgraph.common.errors import InputError
from relgraph.models.layers import Layer
from relgraph.nn.calls import Example, evaluating
from relgraph.nn.counting import count_call
from relgraph.nn.factored import DenseLayer
from relgraph.nn.operators import Operators
from relgraph.nn.structured import sizes_of

_LAYER_FUNCTIONS = (F.linear, F.conv1d, F.conv2d, F.conv3d)


class _Uses(TorchFunctionMode):
    """How often each weight is used, also where a parent reads it without calling its layer."""

    def __init__(self, layers: dict[str, DenseLayer]) -> None:
        super().__init__()
        self.names = {id(layer.weight): name for name, layer in layers.items()}
        self.positions: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs)):
            if (name := self.names.get(id(leaf))) and any(
                map(torch.is_tensor, tree_leaves(result))
            ):
                if func not in _LAYER_FUNCTIONS:
                    raise InputError(
                        f"the weight of {name} goes into {getattr(func, '__name__', func)}, where "
                        "its dead part cannot be counted; leave that layer dense, with select"
                    )
                self.positions[name] += result.numel() // len(leaf)
        return result


def traced_layers(
    model: nn.Module, example: Example, wired: dict[str, DenseLayer], operators: Operators
) -> tuple[Layer, ...]:
    """The layers to wire, then one for all else, so that one trace serves every graph."""
    uses, total = _Uses(wired), count_call(model, example, operators)
    if wired:
        with evaluating(model, example), uses:
            model(*example.args, **example.kwargs)
    layers, flops, params, acts = [], total.flops, total.params, total.acts
    for block, (name, layer) in enumerate(wired.items()):
        layers.append(sizes := sizes_of(layer, name, block, uses.positions[name]))
        flops -= sizes.dense_weights * sizes.positions
        params -= sizes.dense_weights
        acts -= sizes.outputs * sizes.positions
    # One weight that is used so often stands for the remaining products.
    rest = Layer("all else", "dense", 0, 0, None, 1, 1, flops, params - 1, acts)
    return (*layers, rest)
