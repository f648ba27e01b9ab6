"""Families whose model is any torch module, made by a function of the widths."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.models.families.factory import Factory
from relgraph.models.families.zoo import is_zoo
from relgraph.models.layers import Layer
from relgraph.models.spec import ModelSpec
from relgraph.models.structures import DENSE, Structure
from relgraph.nn.attention import open_attention
from relgraph.nn.calls import Example, evaluating
from relgraph.nn.factored import DenseLayer
from relgraph.nn.inputs import blank_inputs
from relgraph.nn.rewiring import replace, restructure, survey
from relgraph.nn.structured import Position
from relgraph.nn.traced_layers import traced_layers


def made(
    make: Callable[..., Any], widths: Sequence[int], seed: int = 0, **options: Any
) -> nn.Module:
    """With seeded weights. The caller's generator does not notice."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = make(list(widths), **options)
        except (AssertionError, ValueError, RuntimeError) as error:
            if isinstance(error, InputError) and "spec" in options:
                raise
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
    factory: Factory, model: nn.Module, structure: Structure, how: Position
) -> nn.Module:
    if structure is not DENSE:
        restructure(model, _chosen(factory, model), structure, how)
    return model


def dense_model(factory: Factory, spec: ModelSpec, seed: int = 0) -> nn.Module:
    """The factory is given those values of the config that its signature names."""
    make = factory.make
    if isinstance(make, str):
        module, _, name = make.partition(".")
        make = getattr(importlib.import_module(f"relgraph.nn.{module}"), name)
    assert callable(make)
    offered = {n: getattr(spec, n) for n in ("image", "classes", "stem", "layers", "depth")}
    offered |= {"spec": spec} if isinstance(factory.make, str) else {}
    if spec.form:
        offered |= {"input_shape": spec.form.shape, "vocabulary": spec.form.vocabulary}
    wanted = list(inspect.signature(make).parameters)[1:]
    if not (spec.widths or is_zoo(spec.family)):
        raise InputError(f"RGRAPH.DIM_LIST is empty, but {spec.family} needs its widths")
    model = made(make, spec.widths, seed, **{n: v for n, v in offered.items() if n in wanted})
    if spec.wire_attention:  # In the dense model too, so that the two have the same names.
        open_attention(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return settled(model, Example((blank_inputs(spec),)))


def spec_layers(factory: Factory, spec: ModelSpec) -> tuple[Layer, ...]:
    model, image = dense_model(factory, spec), blank_inputs(spec)
    try:
        with evaluating(model, Example((image,))):
            logits = model(image)
    except InputError as error:
        raise InputError("; ".join(filter(None, (str(error), factory.hint)))) from error.__cause__
    given = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    shape = spec.form.output_shape(spec.classes) if spec.form else (spec.classes,)
    if not isinstance(logits, Tensor) or (shape and given != (1, *shape)):
        remedy = (
            "let the factory take `classes`" if callable(factory.make) else "use another family"
        )
        raise InputError(
            f"for one example, {spec.family} gives {given}, not "
            f"{f'logits of shape {(1, *shape)}' if shape else 'a tensor'}; {remedy}"
        )
    layers = factory_layers(factory, model, Example((image,)), spec.wired)
    return tuple(layer._replace(tokens=spec.tokens) for layer in layers)
