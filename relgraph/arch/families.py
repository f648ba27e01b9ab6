"""The model families, by their `MODEL.TYPE`."""

from collections.abc import Callable
from dataclasses import dataclass

from relgraph.arch.cnn import cnn
from relgraph.arch.efficientnet import efficientnet
from relgraph.arch.mlp import mlp
from relgraph.arch.mobilenet import mobilenet
from relgraph.arch.plan import Node
from relgraph.arch.resnet import resnet
from relgraph.arch.spec import ModelSpec
from relgraph.arch.vgg import vgg


@dataclass(frozen=True)
class Family:
    """A function that writes plans, the config keys that it heeds, and its default stems."""

    plan: Callable[[ModelSpec], Node]
    keys: tuple[str, ...] = ()
    small_stem: int = 16
    large_stem: int = 16


FAMILIES = {
    "mlpnet": Family(mlp, ("MODEL.LAYERS",)),
    "cnn": Family(cnn, ("MODEL.LAYERS", "RGRAPH.STEM_MODE")),
    "resnet": Family(resnet, ("MODEL.DEPTH", "MODEL.BLOCK"), large_stem=64),
    "efficientnet": Family(efficientnet, ("EFFICIENT_NET.",), small_stem=32, large_stem=32),
    "vgg": Family(vgg, small_stem=64, large_stem=64),
    "mobilenet": Family(mobilenet, small_stem=32, large_stem=32),
}


def plan_of(spec: ModelSpec) -> Node:
    return FAMILIES[spec.family].plan(spec)
