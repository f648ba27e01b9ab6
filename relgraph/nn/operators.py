"""What each of torch's operators costs, in multiply-adds. None is free by default."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shapes = list[list[int] | None]
Operators = Mapping[str, int | Callable[[Shapes, Shapes], int]]
"""By name, a count, or a function of the shapes of the inputs and of the outputs."""


class Product(NamedTuple):
    flops: int
    acts: int
    factors: tuple[Tensor, ...] = ()
    """The tensors of which every element is used equally often."""


def _matrices(result: Tensor, a: Tensor, b: Tensor, *_: Any) -> Product:
    return Product(a.numel() * (b.shape[-1] if b.dim() > 1 else 1), result.numel(), (a, b))


def _convolution(result: Tensor, maps: Tensor, weight: Tensor, *options: Any) -> Product:
    spread = maps if options[4] else result  # A transposed one spreads each input.
    return Product(spread.numel() * math.prod(weight.shape[1:]), result.numel(), (weight,))


def _attention(result: Tensor, queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Product:
    scores = math.prod(result.shape[:-1]) * keys.shape[-2]
    return Product(scores * (keys.shape[-1] + values.shape[-1]), scores + result.numel())


def _bilinear(result: Tensor, a: Tensor, b: Tensor, weight: Tensor, *_: Any) -> Product:
    return Product(result.numel() * math.prod(weight.shape[1:]), result.numel(), (weight,))


_PRODUCTS: dict[str, Callable[..., Product]] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "grouped_mm", "int_mm"], _matrices),
    **dict.fromkeys(
        ["addmm", "addmv", "addbmm", "baddbmm"],
        lambda result, bias, *factors: _matrices(result, *factors),
    ),
    "convolution": _convolution,
    "scaled_dot_product_attention": _attention,
    "bilinear": _bilinear,
}
"""Linear layers, recurrent cells, `matmul` and `einsum` are made of these."""

_FREE_WORDS = """
    norm pool softmax upsample dropout pad embedding shuffle index scatter unique _like new_ assert
    copy _loss as_strided resize squeeze transpose
"""
_FREE = """
    all amax amin aminmax any argmax argmin bernoulli bincount block_diag bucketize cat clone
    col2im count_nonzero cummax cummin cumprod cumsum diag_embed equal exponential fill flip
    floor_divide gather gelu glu grid_sampler_2d grid_sampler_3d hardshrink hardsigmoid hardswish
    hardtanh histc im2col isin kthvalue leaky_relu local_scalar_dense log_sigmoid_forward
    logcumsumexp logsumexp masked_fill masked_select max mean median min mish mode multinomial
    nanmedian nansum nonzero nonzero_static pack_padded_sequence prelu_kernel prod put random
    repeat repeat_interleave roll rot90 rrelu_with_noise searchsorted set silu softplus softshrink
    sort stack std std_mean sum take threshold topk trace tril triu uniform unsafe_split
    unsafe_split_with_sizes unsafe_view var var_mean where zero elu celu addr complex polar
"""


def plain_name(operator: Any) -> str:
    """`add` for `aten::add_.Tensor`. Other libraries' operators keep their prefix."""
    name: str = operator._schema.name
    return name.removeprefix("aten::").strip("_")


def product_rule(operator: Any) -> Callable[..., Product] | None:
    return _PRODUCTS.get(plain_name(operator))


@cache
def is_free(operator: Any) -> bool:
    """Of one that is not made of others: norms, pooling, pointwise work, and moving data."""
    if operator.namespace != "aten":
        return operator.namespace in ("prim", "profiler", "c10d")
    name, arguments = plain_name(operator), operator._schema.arguments
    packet = getattr(torch.ops.aten, name, operator.overloadpacket)
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    tags |= set(operator.tags)  # Only the in-place form of a view is tagged as one.
    return (
        bool(torch.Tag.pointwise in tags or torch.Tag.inplace_view in tags or operator.is_view)
        or not any("Tensor" in str(argument.type) for argument in arguments)
        or name in _FREE.split()
        or any(word in name for word in _FREE_WORDS.split())
    )
