"""Wires the layers of any module by a graph."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast, get_args

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, not_one_of
from relgraph.config.schema import BACKENDS
from relgraph.graphs.graph import GraphLike, as_graph
from relgraph.models.spec import Select
from relgraph.models.structures import (
    DENSE,
    Relational,
    Sparse,
    Structure,
    named_structure,
    wired_by,
)
from relgraph.nn.attention import leave_fused_paths, open_attention
from relgraph.nn.factored import DenseLayer, Factored
from relgraph.nn.structured import Position, sizes_of, structured
from relgraph.nn.wired import WiredLayer

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

_OTHERS = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)


@public
def wire(
    model: M,
    graph: GraphLike | str,
    *,
    select: Select | None = None,
    keep_ends: bool = True,
    rescale: bool = False,
    backend: str = "auto",
    attention: bool = False,
) -> M:
    """Replace the model's linear and convolution layers by wired ones, in place, and return it.

    The first and the last stay dense unless `keep_ends` is false, and so do those for which
    `select(name, layer)` is false. `model.left_dense` then maps each such layer to the reason.
    Live weights keep their values; `rescale` enlarges them, so that a fresh layer's outputs keep
    their variance. `graph` may also name a structure, as "low_rank:0.25" does. `attention` takes
    in the projections of `nn.MultiheadAttention`.
    """
    if backend not in BACKENDS:
        raise InputError(f"the backend {not_one_of(backend, BACKENDS)}")
    structure = structure_for(graph)
    if attention:
        open_attention(model)
    chosen, left = survey(model, select, keep_ends)
    for name, layer in list(chosen.items()):
        if reason := structure.misfit(sizes_of(layer)):
            left[name] = reason
            del chosen[name]
    if not chosen:
        raise InputError(f"no layer can be wired: {_in_words(left) or 'there is none'}")
    restructure(model, chosen, structure, Position(0, 0, fresh_seed(structure), backend, rescale))
    model.left_dense = left  # type: ignore[assignment]
    if left:
        total = sum(p.numel() for p in model.parameters() if not is_lazy(p))
        wired = sum(p.numel() for name in chosen for p in model.get_submodule(name).parameters())
        log.warning(
            "wired %d layer(s), with %.0f%% of the parameters, and left dense: %s",
            *(len(chosen), 100 * wired / total, _in_words(left)),
        )
    return model


def structure_for(graph: GraphLike | str | None) -> Structure:
    if not isinstance(graph, str):
        return wired_by([] if graph is None else [as_graph(graph)])
    structure = named_structure(graph)
    if isinstance(structure, Sparse) and structure.growth:
        log.warning("the weights of %s move only in steps that relgraph.regrowing encloses", graph)
    return structure


def fresh_seed(structure: Structure) -> int:
    """From torch's generator, which a structure that draws nothing leaves as it is."""
    draws = structure is not DENSE and not isinstance(structure, Relational)
    return int(torch.randint(2**32, ())) if draws else 0


def restructure(
    model: nn.Module, layers: dict[str, DenseLayer], structure: Structure, how: Position
) -> None:
    """Each layer is a block of its own."""
    replace(model, layers, lambda n, x: structured(structure, x, how._replace(block=n, number=n)))
    if any(isinstance(module, Factored) for module in model.modules()):
        leave_fused_paths(model)


def survey(
    model: nn.Module, select: Select | None, keep_ends: bool
) -> tuple[dict[str, DenseLayer], dict[str, str]]:
    """By name, the layers to wire, and why each other is not. The order is that of definition."""
    kinds = (nn.Linear, _ConvNd, WiredLayer, Factored, *_OTHERS)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, kinds) or is_gpt2s(m)}
    if any(isinstance(layer, WiredLayer | Factored) for layer in layers.values()):
        raise InputError("the model is wired already; start from a dense one")
    owners = owner_counts(model)
    names, chosen, left = list(layers), {}, {}
    for name, layer in layers.items():
        if keep_ends and name in (names[0], names[-1]):
            left[name] = "the first layer" if name == names[0] else "the last layer"
        elif not name or not (type(layer) in get_args(DenseLayer) or is_gpt2s(layer)):
            left[name] = f"a {type(layer).__name__}" + (
                ", which is the whole model" if not name else ""
            )
        elif getattr(layer, "groups", 1) > 1:
            left[name] = "grouped"
        elif owners[id(layer.weight)] != 1 or _has_hooks(layer):
            left[name] = "tied weights, or hooks"
        elif select and not select(name, layer):
            left[name] = "not selected"
        elif layer.weight.is_meta:
            raise InputError(f"{name} lies on the meta device; give the model weights first")
        else:
            chosen[name] = _as_linear(layer) if is_gpt2s(layer) else cast(DenseLayer, layer)
    return chosen, left | _other_weights(model, layers.values())


def owner_counts(model: nn.Module) -> Counter[int]:
    """By the `id` of a parameter. More than one module holds a tied one."""
    return Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))


def _other_weights(model: nn.Module, layers: Iterable[nn.Module]) -> dict[str, str]:
    """Matrices that no such layer holds: embeddings, experts, and whatever a user has written."""
    known, others = {part for layer in layers for part in layer.modules()}, {}
    for name, module in model.named_modules():
        for own, parameter in module.named_parameters(recurse=False):
            if module not in known and not is_lazy(parameter) and parameter.dim() > 1:
                others[name or own] = f"weights of a {type(module).__name__}"
    return others


def is_gpt2s(layer: nn.Module) -> bool:
    """Hugging Face's `Conv1D` is a linear layer whose weight is transposed."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _as_linear(layer: Any) -> nn.Linear:
    linear = nn.Linear(len(layer.weight), layer.nf, device="meta").train(layer.training)
    linear.weight = nn.Parameter(layer.weight.detach().T, layer.weight.requires_grad)
    linear.bias = layer.bias
    return linear


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


def replace(
    model: nn.Module, layers: Mapping[str, Any], make: Callable[[int, Any], nn.Module]
) -> None:
    """A layer that has several names is replaced under all of them."""
    made = {
        id(model.get_submodule(name)): make(number, layer)
        for number, (name, layer) in enumerate(layers.items())
    }
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if id(module) in made:
            model.set_submodule(name, made[id(module)])


def unwire(model: nn.Module, make: Callable[[WiredLayer], nn.Module]) -> None:
    wired = {name: layer for name, layer in model.named_modules() if isinstance(layer, WiredLayer)}
    replace(model, wired, lambda _, layer: make(layer))


def _in_words(left: dict[str, str]) -> str:
    by_reason = defaultdict(list)
    for name, reason in left.items():
        by_reason[reason].append(name)
    return "; ".join(
        f"{names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''} ({reason})"
        for reason, names in by_reason.items()
    )
