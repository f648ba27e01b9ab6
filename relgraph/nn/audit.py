"""Counts the cost of a real module with fvcore."""

import warnings

import torch
from torch import nn

from relgraph.common.errors import InputError, nearest
from relgraph.fitting.fitted import Fit
from relgraph.models.cost import Cost
from relgraph.models.families import Factory, plan_of
from relgraph.models.nodes import Shape
from relgraph.nn.build import build_model
from relgraph.nn.wired import WiredLayer

_COUNTED = ("conv", "linear")
# Operators with multiply-adds that the definition of FLOPs does not cover.
_UNCOUNTED = ("matmul", "bmm", "einsum", "attention")


def measure_cost(model: nn.Module, image: Shape) -> Cost:
    """fvcore's convolution and linear counts, less the dead weights of wired layers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # fvcore uses torch.jit, which warns that it is old.
        from fvcore.nn import FlopCountAnalysis

        was_training = model.training
        example = next(model.parameters()).new_zeros(1, *image)
        analysis = FlopCountAnalysis(model.eval(), example)  # Tracing must not move BN statistics.
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        try:
            counts = analysis.by_module_and_operator()
        finally:
            model.train(was_training)

    operators = (*counts[""], *analysis.unsupported_ops())
    if uncounted := [name for name in operators if any(word in name for word in _UNCOUNTED)]:
        raise InputError(
            f"the model uses {uncounted[0]}, but only convolutions and linear layers are counted; "
            "give its budget as a number, in MATCH.TARGET"
        )

    def flops_of(name: str) -> int:
        return sum(int(counts[name][operator]) for operator in _COUNTED)

    dead_flops = 0
    for name, layer in model.named_modules():
        if isinstance(layer, WiredLayer):
            dead_flops += (
                flops_of(name) * (layer.dense_size - layer.live.numel()) // layer.dense_size
            )
    params = sum(parameter.numel() for parameter in model.parameters())
    return Cost(flops_of("") - dead_flops, params, flops_of(""))


def audit(fit: Fit) -> str:
    """Hold a fit's cost against its built model, and say that they agree."""
    if isinstance(plan_of(fit.model), Factory):
        return "audit   not needed: fvcore counted this model for the fit"
    measured = measure_cost(build_model(fit), fit.model.image)
    if measured != fit.cost:
        raise RuntimeError(f"fvcore counts {measured}, but the plan gives {fit.cost}")
    return f"audit   fvcore agrees: {measured.flops:,} FLOPs, {measured.params:,} params"


def torchvision_cost(name: str, image: Shape, classes: int) -> Cost:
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
