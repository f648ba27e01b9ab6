"""Families whose model is any torch module, made by a function of the widths."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.models.families import Factory
from relgraph.models.layers import Layer
from relgraph.models.spec import ModelSpec
from relgraph.models.structures import DENSE, Structure
from relgraph.nn.calls import Example, evaluating
from relgraph.nn.counting import traced_layers
from relgraph.nn.rewiring import replace, survey
from relgraph.nn.structured import DenseLayer, Position, structured


def made(
    make: Callable[..., Any], widths: Sequence[int], seed: int = 0, **options: Any
) -> nn.Module:
    """With seeded weights. The caller's generator does not notice."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = make(list(widths), **options)
        except (AssertionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"the factory fails at the widths {list(widths)}: {error}. If it takes only "
                "multiples of some number, set that as MATCH.MULTIPLE or `multiple`"
            ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"the factory gives a {type(model).__name__}, not a torch module")
    return model


def settled(model: nn.Module, example: Example) -> nn.Module:
    """Lazy layers learn their sizes, and become plain ones, at their first call."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        seed = int(torch.randint(2**62, ()))
        with evaluating(model, example):
            torch.default_generator.manual_seed(seed)
            model(*example.args, **example.kwargs)
    return model


def factory_layers(
    factory: Factory, model: nn.Module, example: Example, wired: bool
) -> tuple[Layer, ...]:
    survey(settled(model, example), None, keep_ends=False)  # It refuses a model that is not dense.
    chosen = _chosen(factory, model) if wired else {}
    replace(model, chosen, lambda _, layer: layer)
    return traced_layers(model, example, chosen, factory.operators)


def _chosen(factory: Factory, model: nn.Module) -> dict[str, DenseLayer]:
    chosen, left = survey(model, factory.select, factory.keep_ends)
    if not chosen:
        raise InputError(f"the model has no layer to wire; it leaves dense {left}")
    return chosen


def with_structure(
    factory: Factory, model: nn.Module, structure: Structure, backend: str
) -> nn.Module:
    """Each wirable layer is a block of its own."""

    def make(number: int, dense: DenseLayer) -> nn.Module:
        return structured(structure, dense, Position(number, number), backend)

    if structure is not DENSE:
        replace(model, _chosen(factory, model), make)
    return model


def dense_model(factory: Factory, spec: ModelSpec, seed: int = 0) -> nn.Module:
    """The factory is given those values of the config that its signature names."""
    make = factory.make
    if isinstance(make, str):
        make = getattr(importlib.import_module("relgraph.nn.examples"), make)
    assert callable(make)
    offered = ("image", "classes", "stem", "layers", "depth")
    wanted = list(inspect.signature(make).parameters)[1:]
    if not spec.widths:
        raise InputError(f"RGRAPH.DIM_LIST is empty, but {spec.family} needs its widths")
    options = {name: getattr(spec, name) for name in offered if name in wanted}
    model = made(make, spec.widths, seed, **options)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return settled(model, Example((torch.zeros(1, *spec.image),)))


def spec_layers(factory: Factory, spec: ModelSpec) -> tuple[Layer, ...]:
    model, image = dense_model(factory, spec), torch.zeros(1, *spec.image)
    layers = factory_layers(factory, model, Example((image,)), spec.wired)
    with evaluating(model, Example((image,))):
        logits = model(image)
    given = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if given != (1, spec.classes):
        raise InputError(
            f"for one image, {spec.family} gives {given}, not logits of shape (1, {spec.classes}); "
            "let the factory take `classes`"
        )
    return layers
