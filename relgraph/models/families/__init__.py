"""The model families, by their `MODEL.TYPE`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from relgraph.models.families.cnn import cnn
from relgraph.models.families.efficientnet import efficientnet
from relgraph.models.families.mlp import mlp
from relgraph.models.families.mobilenet import mobilenet
from relgraph.models.families.resnet import resnet
from relgraph.models.families.vgg import vgg
from relgraph.models.nodes import Node
from relgraph.models.spec import ModelSpec

Select = Callable[[str, Any], bool]
"""Given a layer's name and module, says whether to wire it."""


@dataclass(frozen=True)
class Factory:
    """A function from widths to a torch module, and how that is wired and counted."""

    make: Callable[..., Any] | str
    """A name stands for a function in `nn.examples`, which needs torch."""
    select: Select | None = None
    keep_ends: bool = True
    operators: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """What describes its models, the config keys that it heeds, and its default stems."""

    plan: Callable[[ModelSpec], Node] | Factory
    keys: tuple[str, ...] = ()
    small_stem: int = 16
    large_stem: int = 16
    is_users: bool = False
    """Then its code can change under one name."""


FAMILIES = {
    "mlpnet": Family(mlp, ("MODEL.LAYERS",)),
    "cnn": Family(cnn, ("MODEL.LAYERS", "RGRAPH.STEM_MODE")),
    "resnet": Family(resnet, ("MODEL.DEPTH", "MODEL.BLOCK"), large_stem=64),
    "efficientnet": Family(efficientnet, ("EFFICIENT_NET.",), small_stem=32, large_stem=32),
    "vgg": Family(vgg, small_stem=64, large_stem=64),
    "mobilenet": Family(mobilenet, small_stem=32, large_stem=32),
    "torchvision_resnet": Family(Factory("torchvision_resnet")),
    "transformer": Family(Factory("Transformer"), ("MODEL.LAYERS",), 64, 192),
}


def plan_of(spec: ModelSpec) -> Node | Factory:
    plan = FAMILIES[spec.family].plan
    return plan if isinstance(plan, Factory) else plan(spec)
