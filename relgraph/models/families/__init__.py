"""The model families, by their `MODEL.TYPE`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relgraph.common.errors import InputError, not_one_of
from relgraph.common.text import plain_name
from relgraph.models.families.efficientnet import efficientnet
from relgraph.models.families.plain import cnn, mlp, mobilenet, vgg
from relgraph.models.families.resnet import resnet
from relgraph.models.families.zoo import is_zoo, zoo
from relgraph.models.nodes import Node
from relgraph.models.spec import Factory, ModelSpec


def gpt(spec: ModelSpec) -> Factory:
    if not (spec.problem.examples == "tokens" and spec.problem.dtype == "int64"):
        raise InputError("a gpt takes token ids, as TRAIN.DATASET text gives them")
    if len(spec.widths) != 2 or (spec.widths[0] % spec.heads):
        raise InputError(
            f"RGRAPH.DIM_LIST is {list(spec.widths)}, but a gpt takes an embedding that "
            f"MODEL.HEADS ({spec.heads}) divides, and a hidden width, such as "
            f"{[32 * spec.heads, 128 * spec.heads]}"
        )
    return Factory("architectures.GPT", _is_in_a_block, keep_ends=False, multiples=(spec.heads, 1))


def _is_in_a_block(name: str, layer: Any) -> bool:
    return name != "head"


@dataclass(frozen=True)
class Family:
    """What describes its models, the config keys that it heeds, and its default stems."""

    plan: Callable[[ModelSpec], Node | Factory] | Factory
    keys: tuple[str, ...] = ()
    small_stem: int = 16
    large_stem: int = 16
    is_users: bool = False
    """Then its code can change under one name."""
    revision: int = 1
    """Raise this number when the built-in family's behaviour changes, so that its runs get a new
    identity."""


HEADS = 4
"""Of the `transformer`."""
ATTENTION = "MODEL.WIRE_ATTENTION"
ZOO = Family(zoo, ("MODEL.ARGS", ATTENTION), 0, 0, is_users=True)


class _Families(dict[str, Family]):
    def __missing__(self, name: str) -> Family:
        if not is_zoo(name):
            raise KeyError(name)
        return ZOO


FAMILIES = _Families(
    {
        "mlpnet": Family(mlp, ("MODEL.LAYERS",)),
        "cnn": Family(cnn, ("MODEL.LAYERS", "RGRAPH.STEM_MODE")),
        "resnet": Family(resnet, ("MODEL.DEPTH", "MODEL.BLOCK"), large_stem=64),
        "efficientnet": Family(efficientnet, ("EFFICIENT_NET.",), small_stem=32, large_stem=32),
        "vgg": Family(vgg, small_stem=64, large_stem=64),
        "mobilenet": Family(mobilenet, small_stem=32, large_stem=32),
        "torchvision_resnet": Family(Factory("architectures.torchvision_resnet")),
        "transformer": Family(
            Factory("architectures.Transformer", stem_multiple=HEADS),
            ("MODEL.LAYERS", ATTENTION),
            64,
            192,
        ),
        "gpt": Family(gpt, ("MODEL.LAYERS", "MODEL.HEADS"), 0, 0),
        "unet": Family(Factory("architectures.UNet"), (), 0, 0),
    }
)


def family_name(text: str) -> str:
    """Its library checks a name of the zoo, when the model is fitted."""
    if is_zoo(name := text.lower().replace(" ", "")):
        return name
    for name in FAMILIES:
        if plain_name(name) == plain_name(text):
            return name
    raise InputError(not_one_of(text, [*FAMILIES, "timm:NAME", "torchvision:NAME"]))


def plan_of(spec: ModelSpec) -> Node | Factory:
    plan = FAMILIES[spec.family].plan
    return plan if isinstance(plan, Factory) else plan(spec)
