"""Counts the cost of any module, by watching the operators of one call."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.nn.calls import Example, evaluating, example_for, storage_of
from relgraph.nn.dead_weights import DeadWeights, pruned
from relgraph.nn.factored import Factored
from relgraph.nn.operators import Operators, Product, is_free, plain_name, product_rule


@dataclass(frozen=True)
class Count:
    """The cost of a module for one example."""

    flops: int
    """The multiply-adds of all its products, without those of dead weights."""
    params: int
    acts: int
    """The elements that those products give."""
    dense_flops: int


@public
def count(model: nn.Module, example: Any = None, *, operators: Operators | None = None) -> Count:
    """`example` is the shape of one input, or a tuple or dict of arguments for a batch of one.

    An operator whose cost is not known is refused, unless `operators` gives it.
    """
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module  # Its ranks would wait for each other.
    return count_call(model, example_for(model, example), operators or {})


def count_call(model: nn.Module, example: Example, operators: Operators) -> Count:
    counter = _Counter(DeadWeights(model), operators, example)
    # Below autograd, an operator such as `lstm` comes whole, before those that it is made of.
    with (
        evaluating(model, example),
        counter.watching_functions(),
        counter.watching_structures(model),
        torch._C._AutoDispatchBelowAutograd(),
        counter,
    ):
        model(*example.args, **example.kwargs)
    if counter.unknown:
        names = list(dict.fromkeys(counter.unknown))
        raise InputError(
            f"the cost of {', '.join(names)} is not known; give its multiply-adds, as in "
            f"operators={{{names[0]!r}: lambda input_shapes, output_shapes: ...}}"
        )
    dead = {id(own): int((mask == 0).sum()) for own, mask, _ in pruned(model)}
    used = (p for p in model.parameters() if not nn.parameter.is_lazy(p))
    params = sum(parameter.numel() - dead.get(id(parameter), 0) for parameter in used)
    return Count(counter.flops, params, counter.acts, counter.dense_flops)


class _Counter(TorchDispatchMode):
    def __init__(self, dead: DeadWeights, given: Operators, example: Example) -> None:
        super().__init__()
        self.dead = dead
        self.given = {name.removeprefix("aten::").strip("_"): v for name, v in given.items()}
        self.flops = self.dense_flops = self.acts = self.computations = 0
        self.unknown: list[str] = []
        self.in_structure = False
        self.of_the_input = _by_storage(example)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, rule = plain_name(func), kwargs or {}, product_rule(func)
        if not rule and name not in self.given:
            known = len(self.unknown)
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                if self.unknown[known:]:  # The user knows it by its outermost name.
                    self.unknown[known:] = [func._schema.name]
                return result
        result = func(*args, **kwargs)
        self.computations += not (func.is_view or "empty" in name or "copy" in name)
        if not self.of_the_input.keys().isdisjoint(_by_storage(args)):
            self.of_the_input |= _by_storage(result)
        if name in self.given:
            later = (kwargs.get(argument.name) for argument in func._schema.arguments[len(args) :])
            self._add_given(name, (*args, *later), result)
        elif rule:
            self._add(rule(result, *args))
        elif name in ("mul", "addcmul") and self._is_product(args[-2:], result):
            self._add(Product(result.numel(), result.numel()))
        elif is_free(func):
            self.dead.follow(name, args, result)
        else:
            self.unknown.append(func._schema.name)
        return result

    def _is_product(self, factors: Sequence[Any], result: Tensor) -> bool:
        """Whether a pointwise product is a layer's work, and not a gate or a norm's gain."""
        if not all(isinstance(factor, Tensor) and factor.numel() > 1 for factor in factors):
            return False
        inputs = [factor for factor in factors if storage_of(factor) in self.of_the_input]
        spreads = bool(inputs) and all(result.numel() > factor.numel() for factor in inputs)
        return spreads or (self.in_structure and len(inputs) == 1)

    def _add(self, product: Product) -> None:
        self.flops += round(product.flops * math.prod(map(self.dead.live_share, product.factors)))
        self.dense_flops += product.flops
        self.acts += product.acts

    def _add_given(self, name: str, inputs: Sequence[Any], result: Any) -> None:
        shapes = (
            [list(value.shape) if isinstance(value, Tensor) else None for value in values]
            for values in (inputs, result if isinstance(result, tuple) else [result])
        )
        cost = self.given[name]
        self._add(Product(int(cost(*shapes) if callable(cost) else cost), 0))

    @contextmanager
    def watching_structures(self, model: nn.Module) -> Iterator[None]:
        def note(is_inside: bool, *_: Any) -> None:
            self.in_structure = is_inside

        with ExitStack() as undo:
            for layer in (m.factors for m in model.modules() if isinstance(m, Factored)):
                undo.enter_context(layer.register_forward_pre_hook(partial(note, True)))
                undo.enter_context(layer.register_forward_hook(partial(note, False)))
            yield

    @contextmanager
    def watching_functions(self) -> Iterator[None]:
        """An autograd `Function` may compute where torch does not see it, as a CUDA kernel does."""
        with ExitStack() as undo:
            for function in torch.autograd.Function.__subclasses__():
                if function.__module__.partition(".")[0] not in ("torch", "relgraph"):
                    name = f"prim::PythonOp.{function.__name__}"
                    watched = staticmethod(partial(self._call, name, function.forward))
                    undo.enter_context(mock.patch.object(function, "forward", watched))
            yield

    def _call(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = vars(self) | {"unknown": list(self.unknown)}
        result = forward(*args, **kwargs)
        if name in self.given:
            for total in ("flops", "dense_flops", "unknown"):
                setattr(self, total, before[total])
            self._add_given(name, [arg for arg in args if isinstance(arg, Tensor)], result)
        elif self.computations == before["computations"] and not _is_view(result, args):
            self.unknown.append(name)
        return result


def _by_storage(values: Any) -> dict[int, Tensor]:
    """Keeping a tensor keeps its storage's number from being used again."""
    return {storage_of(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}


def _is_view(result: Any, args: Sequence[Any]) -> bool:
    places = {arg.data_ptr() for arg in args if isinstance(arg, Tensor)}
    return isinstance(result, Tensor) and result.data_ptr() in places
