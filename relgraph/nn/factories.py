"""A factory is a function from widths to any torch module. This builds, wires and prices one.

Its model is traced once, as a dense one, into a list of layers. `models.cost` can then price that
list under any graph or structure.
"""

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
from relgraph.nn.counting import count_call
from relgraph.nn.factored import DenseLayer
from relgraph.nn.rewiring import choose_layers, replace_layers, restructure
from relgraph.nn.structured import Position, sizes_of


def dense_model(factory: Factory, spec: ModelSpec, seed: int = 0) -> nn.Module:
    """Build the dense model. The factory is given those values that its signature names."""
    offered = {n: getattr(spec, n) for n in ("image", "classes", "stem", "layers", "depth")}
    if spec.problem != IMAGE_CLASSIFICATION:
        offered |= {"input_shape": spec.problem.shape, "vocabulary": spec.problem.vocabulary}
    if isinstance(factory.make, str):
        module, _, name = factory.make.partition(".")
        make = getattr(importlib.import_module(f"relgraph.nn.{module}"), name)
        offered["spec"] = spec
    else:
        make = factory.make
    wanted = list(inspect.signature(make).parameters)[1:]
    if not (spec.widths or is_zoo(spec.family)):
        raise InputError(f"RGRAPH.DIM_LIST is empty, but {spec.family} needs its widths")
    options = {name: value for name, value in offered.items() if name in wanted}
    model = call_factory(make, spec.widths, seed, **options)
    if spec.wire_attention:  # In the dense model too, so that the two have the same names.
        open_attention(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return initialize_lazy(model, Example((blank_inputs(spec),)))


def call_factory(
    make: Callable[..., Any], widths: Sequence[int], seed: int = 0, **options: Any
) -> nn.Module:
    """Return the model with seeded weights, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = make(list(widths), **options)
        except (AssertionError, ValueError, RuntimeError) as error:
            if isinstance(error, InputError) and "spec" in options:  # Ours are clear already.
                raise
            raise InputError(
                f"the factory fails at the widths {list(widths)}: {error}. If it takes only "
                "multiples of some number, set that as MATCH.MULTIPLE or `multiple`"
            ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"the factory gives a {type(model).__name__}, not a torch module")
    return model


def initialize_lazy(model: nn.Module, example: Example) -> nn.Module:
    """Call the model once if it has lazy layers, so that they learn their sizes."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        seed = int(torch.randint(2**62, ()))
        with evaluating(model, example):
            torch.default_generator.manual_seed(seed)
            model(*example.args, **example.kwargs)
    return model


def with_structure(
    factory: Factory, model: nn.Module, structure: Structure, at: Position
) -> nn.Module:
    if structure is not DENSE:
        restructure(model, _layers_to_wire(factory, model), structure, at)
    return model


def _layers_to_wire(factory: Factory, model: nn.Module) -> dict[str, DenseLayer]:
    chosen, left = choose_layers(model, factory.select, factory.keep_ends)
    if not chosen:
        raise InputError(f"the model has no layer to wire; it leaves dense {left}")
    return chosen


def spec_layers(factory: Factory, spec: ModelSpec) -> tuple[Layer, ...]:
    """Return the layers of the spec's model, after checking that its outputs suit the problem."""
    model, example = dense_model(factory, spec), Example((blank_inputs(spec),))
    try:
        with evaluating(model, example):
            logits = model(*example.args)
    except InputError as error:
        raise InputError("; ".join(filter(None, (str(error), factory.hint)))) from error.__cause__
    given = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    shape = spec.problem.output_shape(spec.classes)
    if not isinstance(logits, Tensor) or (shape and given != (1, *shape)):
        wanted = f"logits of shape {(1, *shape)}" if shape else "a tensor"
        fix = "let the factory take `classes`" if callable(factory.make) else "use another family"
        raise InputError(f"for one example, {spec.family} gives {given}, not {wanted}; {fix}")
    layers = trace_layers(factory, model, example, spec.wired)
    return tuple(layer._replace(tokens=spec.tokens) for layer in layers)


def trace_layers(
    factory: Factory, model: nn.Module, example: Example, wired: bool
) -> tuple[Layer, ...]:
    """Return the layers to wire, if `wired`, and then one that has the cost of everything else."""
    initialize_lazy(model, example)
    choose_layers(model, None, keep_ends=False)  # This refuses a model that is not dense.
    chosen = _layers_to_wire(factory, model) if wired else {}
    replace_layers(model, chosen)  # GPT-2's layers become the linear ones that were chosen.
    total, uses = count_call(model, example, factory.operators), _WeightUses(chosen)
    if chosen:
        with evaluating(model, example), uses:
            model(*example.args, **example.kwargs)
    layers = [
        sizes_of(layer, name, block, uses.positions[name])
        for block, (name, layer) in enumerate(chosen.items())
    ]
    flops = total.flops - sum(layer.dense_weights * layer.positions for layer in layers)
    params = total.params - sum(layer.dense_weights for layer in layers)
    acts = total.acts - sum(layer.outputs * layer.positions for layer in layers)
    # One weight that is used `flops` times stands for the remaining products.
    rest = Layer("all else", "dense", 0, 0, connections=1, positions=flops)
    return (*layers, rest._replace(other_params=params - 1, other_acts=acts))


class _WeightUses(TorchFunctionMode):
    """This counts each weight's uses, also where a parent reads it without calling its layer."""

    def __init__(self, layers: dict[str, DenseLayer]) -> None:
        super().__init__()
        self.names = {id(layer.weight): name for name, layer in layers.items()}
        self.positions: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs)):
            name = self.names.get(id(leaf))
            if not name or not any(map(torch.is_tensor, tree_leaves(result))):
                continue
            if func not in (F.linear, F.conv1d, F.conv2d, F.conv3d):
                raise InputError(
                    f"the weight of {name} goes into {getattr(func, '__name__', func)}, where "
                    "its dead part cannot be counted; leave that layer dense, with select"
                )
            self.positions[name] += result.numel() // len(leaf)
        return result
