"""Families whose model is any torch module, made by a function of the widths."""

import importlib
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from relgraph.common.errors import InputError
from relgraph.common.problems import IMAGE_CLASSIFICATION
from relgraph.models.families import is_zoo
from relgraph.models.spec import Factory, ModelSpec
from relgraph.models.structures import DENSE, Layer, Structure
from relgraph.nn.attention import open_attention
from relgraph.nn.calls import Example, blank_inputs, evaluating
from relgraph.nn.counting import Operators, count_call
from relgraph.nn.factored import DenseLayer
from relgraph.nn.rewiring import replace, restructure, survey
from relgraph.nn.structured import Position, sizes_of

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
    if spec.problem != IMAGE_CLASSIFICATION:
        offered |= {"input_shape": spec.problem.shape, "vocabulary": spec.problem.vocabulary}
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
    shape = spec.problem.output_shape(spec.classes)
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
