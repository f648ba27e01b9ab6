"""Counts the cost of real modules, to check a plan or to give a budget."""

import copy

import torch
from torch import nn

from relgraph.common.errors import InputError, nearest
from relgraph.fitting.fitted import Fit
from relgraph.models.cost import METRICS, Cost
from relgraph.models.families import Factory, plan_of
from relgraph.models.nodes import ImageShape
from relgraph.nn.build import build_model
from relgraph.nn.counting import traced_layers
from relgraph.nn.operators import Example
from relgraph.nn.wired import WiredLayer


def measure_cost(model: nn.Module, image: ImageShape) -> Cost:
    """Of a model that may be wired already."""
    wired = {name: m for name, m in model.named_modules() if isinstance(m, WiredLayer)}
    model = copy.deepcopy(model) if wired else model
    dense = {name: layer.to_dense() for name, layer in wired.items()}
    for name, layer in dense.items():
        model.set_submodule(name, layer)
    layers = traced_layers(model, Example((torch.zeros(1, *image),)), dense, {})
    live = [wired[x.name].live.numel() if x.name in wired else x.dense_weights for x in layers]
    return {name: sum(map(metric.of_layer, layers, live)) for name, metric in METRICS.items()}


def audit(fit: Fit) -> str:
    """Hold a fit's cost against its built model, and say that they agree."""
    if isinstance(plan_of(fit.model), Factory):
        return "audit   not needed: fvcore counted this model for the fit"
    measured = measure_cost(build_model(fit), fit.model.image)
    if measured != fit.cost:
        raise RuntimeError(f"fvcore counts {measured}, but the plan gives {fit.cost}")
    return f"audit   fvcore agrees: {fit.flops:,} FLOPs, {fit.params:,} params"


def torchvision_cost(name: str, image: ImageShape, classes: int) -> Cost:
    """The cost of one of torchvision's classifiers on these images, with so many classes."""
    from torchvision import models

    name, known = name.strip().lower(), models.list_models(models)
    if name not in known:
        hint = f"did you mean {guess}?" if (guess := nearest(name, known)) else "try resnet50"
        raise InputError(f"MATCH.BASELINE: torchvision has no classifier named {name!r}; {hint}")
    # The auxiliary heads of these two serve training only.
    options = dict.fromkeys(("aux_logits", "init_weights"), False)
    with torch.random.fork_rng(devices=[]):
        model = models.get_model(
            name, num_classes=classes, **(options if name in ("googlenet", "inception_v3") else {})
        )
    try:
        return measure_cost(model, image)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"MATCH.BASELINE: torchvision's {name} cannot take images of {tuple(image)} "
            f"({str(error).splitlines()[0]}); adjust DATA.CHANNELS or TRAIN.IM_SIZE"
        ) from None
