"""Counts the cost of real modules, to check a plan or to give a budget."""

import torch
from torch import nn

from relgraph.common.errors import InputError, nearest
from relgraph.fitting.fitted import Fit
from relgraph.models.cost import METRICS, Cost
from relgraph.models.families import Factory, plan_of
from relgraph.models.nodes import ImageShape
from relgraph.nn.build import build_model
from relgraph.nn.calls import Example, evaluating
from relgraph.nn.counting import count
from relgraph.nn.operators import Operators


def measure_cost(model: nn.Module, image: ImageShape, operators: Operators | None = None) -> Cost:
    counted = count(model, image, operators=operators)
    return {name: getattr(counted, name) for name in METRICS}


def audit(fit: Fit) -> str:
    """Hold a fit's cost against its built model, and say that they agree."""
    plan, model, image = plan_of(fit.model), build_model(fit), fit.model.image
    if isinstance(plan, Factory):  # fvcore miscounts attention and `einsum`.
        judge, measured = "the built model", measure_cost(model, image, plan.operators)
    else:
        by_fvcore = {"dense_flops": _fvcore_flops(model, torch.zeros(1, *image))}
        judge, measured = "fvcore", {**measure_cost(model, image), **by_fvcore}
    if measured != fit.cost:
        raise RuntimeError(f"{judge} gives {measured}, but the plan gives {fit.cost}")
    return f"audit   {judge} agrees: {fit.flops:,} FLOPs, {fit.params:,} params"


def _fvcore_flops(model: nn.Module, images: torch.Tensor) -> int:
    with evaluating(model, Example((images,))):
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(model, images).unsupported_ops_warnings(False)
        counts = analysis.uncalled_modules_warnings(False).by_operator()
    return int(counts["conv"] + counts["linear"])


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
    except InputError as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise InputError(
            f"MATCH.BASELINE: torchvision's {name} cannot take images of {tuple(image)} "
            f"({reason}); adjust DATA.CHANNELS or TRAIN.IM_SIZE"
        ) from None
