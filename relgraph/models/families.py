"""This module holds the table of model families, by their `MODEL.TYPE`.

The names `timm:NAME` and `torchvision:NAME` all belong to one family, the zoo, whose models
`nn.zoo` builds.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relgraph.common.errors import InputError, not_one_of
from relgraph.common.text import plain_name
from relgraph.models.built_in import cnn, efficientnet, mlp, mobilenet, resnet, vgg
from relgraph.models.nodes import Node
from relgraph.models.spec import Factory, ModelSpec

TRANSFORMER_HEADS = 4
ATTENTION = "MODEL.WIRE_ATTENTION"
SIZE_HINT = "raise TRAIN.IM_SIZE, or adapt the model with MODEL.ARGS, as in patch_size=4"
_STEMS_AND_HEADS = {"stem", "conv1", "patch_embed", "conv_head", "head", "heads", "classifier"}


@dataclass(frozen=True)
class Family:
    """A family has a way to describe its models, the config keys it reads, and default stems."""

    plan: Callable[[ModelSpec], Node | Factory] | Factory
    keys: tuple[str, ...] = ()
    small_stem: int = 16
    large_stem: int = 16
    is_users: bool = False
    """The code of a user's or a library's family can change while its name stays the same."""
    revision: int = 1
    """Raise this when the built-in family's behaviour changes, so its runs get a new identity."""


def gpt(spec: ModelSpec) -> Factory:
    if not (spec.problem.examples == "tokens" and spec.problem.dtype == "int64"):
        raise InputError("a gpt takes token ids, as TRAIN.DATASET text gives them")
    if len(spec.widths) != 2 or (spec.widths[0] % spec.heads):
        raise InputError(
            f"RGRAPH.DIM_LIST is {list(spec.widths)}, but a gpt takes an embedding that "
            f"MODEL.HEADS ({spec.heads}) divides, and a hidden width, such as "
            f"{[32 * spec.heads, 128 * spec.heads]}"
        )
    return Factory("architectures.GPT", _is_not_head, keep_ends=False, multiples=(spec.heads, 1))


def _is_not_head(name: str, _: Any) -> bool:
    return name != "head"


def zoo(spec: ModelSpec) -> Factory:
    def is_wirable(name: str, _: Any) -> bool:
        # As in the built-in families, the stem, squeeze-and-excitation and the head stay dense.
        parts = name.split(".")
        is_squeeze = "se" in parts or (parts[0] == "features" and parts[-1] in ("fc1", "fc2"))
        if parts[0] in _STEMS_AND_HEADS or is_squeeze:
            return False
        return spec.wire_attention or not ("attn" in name or "attention" in name)

    return Factory("zoo.zoo_model", is_wirable, hint=SIZE_HINT)


def is_zoo(family: str) -> bool:
    return family.startswith(("timm:", "torchvision:"))


ZOO = Family(zoo, ("MODEL.ARGS", ATTENTION), 0, 0, is_users=True)
_TRANSFORMER = Factory("architectures.Transformer", stem_multiple=TRANSFORMER_HEADS)


class _Families(dict[str, Family]):
    def __missing__(self, name: str) -> Family:
        if not is_zoo(name):
            raise KeyError(name)
        return ZOO


FAMILIES = _Families(
    mlpnet=Family(mlp, ("MODEL.LAYERS",)),
    cnn=Family(cnn, ("MODEL.LAYERS", "RGRAPH.STEM_MODE")),
    resnet=Family(resnet, ("MODEL.DEPTH", "MODEL.BLOCK"), large_stem=64),
    efficientnet=Family(efficientnet, ("EFFICIENT_NET.",), small_stem=32, large_stem=32),
    vgg=Family(vgg, small_stem=64, large_stem=64),
    mobilenet=Family(mobilenet, small_stem=32, large_stem=32),
    torchvision_resnet=Family(Factory("architectures.torchvision_resnet")),
    transformer=Family(_TRANSFORMER, ("MODEL.LAYERS", ATTENTION), small_stem=64, large_stem=192),
    gpt=Family(gpt, ("MODEL.LAYERS", "MODEL.HEADS"), small_stem=0, large_stem=0),
    unet=Family(Factory("architectures.UNet"), small_stem=0, large_stem=0),
)


def family_name(text: str) -> str:
    """Return the canonical spelling. A name in the zoo is checked later, by its library."""
    if is_zoo(name := text.lower().replace(" ", "")):
        return name
    for name in FAMILIES:
        if plain_name(name) == plain_name(text):
            return name
    raise InputError(not_one_of(text, [*FAMILIES, "timm:NAME", "torchvision:NAME"]))


def plan_of(spec: ModelSpec) -> Node | Factory:
    plan = FAMILIES[spec.family].plan
    return plan if isinstance(plan, Factory) else plan(spec)


def keyword_arguments(text: str) -> dict[str, Any]:
    """Parse `MODEL.ARGS`, as in `depth=4, patch_size=(2, 2)`. Only literals pass: no code runs."""
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise ValueError
        arguments = {word.arg or "**": ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(f"expected name=value, name=value with literals, not {text}") from None
    for name in arguments:
        if name.startswith(("**", "pretrained", "weights", "checkpoint", "cache_dir")):
            raise InputError(f"{name} is not taken; TRAIN.WEIGHTS gives initial weights")
        if name in ("num_classes", "in_chans"):
            raise InputError(f"{name} is not taken; the data gives it")
    return arguments


def arguments_text(text: str) -> str:
    """Return the canonical spelling of `MODEL.ARGS`."""
    return ", ".join(f"{name}={v!r}" for name, v in sorted(keyword_arguments(text).items()))
