"""Lists the layers of any module as a plan would, so that one trace serves every graph."""

import math
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from relgraph.common.errors import InputError
from relgraph.models.layers import Layer
from relgraph.nn.operators import Example, Operators, count_flops
from relgraph.nn.structured import DenseLayer, channels_of

_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d)


class _Uses(TorchFunctionMode):
    """How often each weight is used, also where a parent reads it without calling its layer."""

    def __init__(self, layers: dict[str, DenseLayer]) -> None:
        super().__init__()
        self.names = {id(layer.weight): name for name, layer in layers.items()}
        self.positions: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs)):
            if (name := self.names.get(id(leaf))) and isinstance(result, Tensor):
                if func not in _PRODUCTS:
                    raise InputError(
                        f"the weight of {name} goes into {getattr(func, '__name__', func)}, where "
                        "its dead part cannot be counted; leave that layer dense, with select"
                    )
                self.positions[name] += result.numel() // len(leaf)
        return result


def traced_layers(
    model: nn.Module, example: Example, wired: dict[str, DenseLayer], operators: Operators
) -> tuple[Layer, ...]:
    """The layers to wire, then one for all else. `model` is dense, and `example` one sample."""
    modes = {module: module.training for module in model.modules()}
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    try:
        # The fast path would hide a whole block in one operator.
        torch.backends.mha.set_fastpath_enabled(False)
        flops = count_flops(model.eval(), example, operators)
        with torch.no_grad(), _Uses(wired) as uses:
            model(*example.args, **example.kwargs)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        for module, training in modes.items():
            module.training = training

    layers, params = [], sum(parameter.numel() for parameter in model.parameters())
    for block, (name, layer) in enumerate(wired.items()):
        (inputs, outputs), kernel = channels_of(layer), layer.weight.shape[2:]
        kind = f"conv {'x'.join(map(str, kernel))}" if kernel else "linear"
        sizes = inputs * outputs, math.prod(kernel), uses.positions[name]
        layers.append(Layer(name, kind, inputs, outputs, block, *sizes))
        flops -= math.prod(sizes)
        params -= layer.weight.numel()
    # One weight that is used so often stands for the remaining products.
    rest = Layer("all else", "dense", 0, 0, None, 1, positions=flops, other_params=params - 1)
    return (*layers, rest)
