"""What each operator of a traced model costs, in multiply-adds. None is free by default."""

import math
import warnings
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from relgraph.common.errors import InputError

Shapes = list[list[int] | None]
Operators = Mapping[str, int | Callable[[Shapes, Shapes], int]]
"""By name, a count, or a function of the shapes of the inputs and of the outputs."""

_COUNTED_BY_FVCORE = ("conv", "linear", "addmm", "mm", "bmm")
# With the pointwise operators, these are free by the definition of FLOPs.
_FREE_WORDS = ("norm", "pool", "softmax", "upsample", "dropout", "pad", "embedding", "shuffle")
_FREE = """
    all amax amin any argmax argmin as_strided broadcast_to bernoulli copy cumsum expand_as eye fill
    flip full full_like glu grid_sampler hardswish hardtanh im2col index_put index_select lift_fresh
    linspace max mean min movedim new_empty new_full new_ones new_zeros numpy_T one_hot ones
    ones_like prelu rand rand_like randn randn_like repeat repeat_interleave reshape_as roll scatter
    sort std sum swapaxes tile topk tril triu unbind unflatten unfold var var_mean view_as zero
    zeros zeros_like gather diagonal mT leaky_relu elu selu mish softplus relu6 gelu silu numel
    uniform normal
"""


def _attention(inputs: Any, outputs: Any) -> int:
    queries, keys, values = inputs[:3]
    return int(math.prod(queries[:-1]) * keys[-2] * (keys[-1] + values[-1]))


_OWN: Operators = {
    # fvcore's own count misses a left side that is broadcast.
    "matmul": lambda inputs, outputs: math.prod(outputs[0] or ()) * (inputs[0] or [0])[-1],
    "scaled_dot_product_attention": _attention,
    "baddbmm": lambda inputs, outputs: math.prod(outputs[0] or ()) * (inputs[1] or [0])[-1],
    "_convolution_mode": lambda ins, outs: math.prod([*(outs[0] or ()), *(ins[1] or ())[1:]]),
}


class Example(NamedTuple):
    """The arguments of a call with one sample."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = MappingProxyType({})


class _AllResults(nn.Module):
    """Returns all that the model computes, since a trace drops whatever feeds no output."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        super().__init__()
        self.model, self.example = model, example

    def forward(self) -> list[Tensor]:
        collector = _Collector()
        with collector:
            self.model(*self.example.args, **self.example.kwargs)
        return collector.results


class _Collector(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.results += [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        return result


def _einsum(inputs: list[Any], outputs: list[Any]) -> dict[str, int]:
    from fvcore.nn.jit_handles import einsum_flop_jit

    multiplies = len(list(inputs[1].node().inputs())) > 1
    return {"own": int(einsum_flop_jit(inputs, outputs)) if multiplies else 0}


def count_flops(model: nn.Module, example: Example, given: Operators) -> int:
    """With dead weights counted too. The model must be in evaluation mode."""
    with warnings.catch_warnings(action="ignore"):  # fvcore uses torch.jit, which warns.
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(_AllResults(model, example), ()).ancestor_mode("caller")
        analysis.set_op_handle("aten::einsum", _einsum)
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        for name, count in {**_OWN, **given}.items():
            analysis.set_op_handle(name if "::" in name else f"aten::{name}", _handle(count))
        counts, unknown = analysis.by_operator(), analysis.unsupported_ops()
    if uncounted := [name for name in unknown if not _is_free(name)]:
        raise InputError(
            f"the cost of {', '.join(uncounted)} is not known; give its multiply-adds, as in "
            f"operators={{{uncounted[0]!r}: 0}}"
        )
    return sum(int(counts[name]) for name in (*_COUNTED_BY_FVCORE, "own"))


def _handle(count: int | Callable[[Shapes, Shapes], int]) -> Callable[..., dict[str, int]]:
    def shapes(values: list[Any]) -> Shapes:
        return [value.type().sizes() if value.isCompleteTensor() else None for value in values]

    def handle(inputs: list[Any], outputs: list[Any]) -> dict[str, int]:
        return {"own": count(shapes(inputs), shapes(outputs)) if callable(count) else count}

    return handle


def _is_free(operator: str) -> bool:
    space, _, name = operator.partition("::")
    if space != "aten":
        return False
    name = name.strip("_")
    if name in _FREE.split() or any(word in name for word in _FREE_WORDS):
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
