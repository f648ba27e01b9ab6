"""The model families, by their `MODEL.TYPE`."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from relgraph.common.errors import InputError, not_one_of
from relgraph.common.text import plain_name
from relgraph.models.built_in import cnn, efficientnet, mlp, mobilenet, resnet, vgg
from relgraph.models.nodes import Node
from relgraph.models.spec import Factory, ModelSpec

LIBRARIES = ("timm:", "torchvision:")
SIZE_HINT = "raise TRAIN.IM_SIZE, or adapt the model with MODEL.ARGS, as in patch_size=4"
_DENSE_PARTS = {"stem", "conv1", "patch_embed", "conv_head", "head", "heads", "classifier"}
_READ_FILES = ("pretrained", "weights", "checkpoint", "cache_dir")


def is_zoo(family: str) -> bool:
    return family.startswith(LIBRARIES)


def zoo(spec: ModelSpec) -> Factory:
    select = partial(_is_wirable, spec.wire_attention)
    return Factory("zoo.zoo_model", select, hint=SIZE_HINT)


def _is_wirable(attention: bool, name: str, layer: Any) -> bool:
    """As in the built-in families: no stem, squeeze-excitation or head."""
    first, *_ = parts = name.split(".")
    is_squeeze = "se" in parts or (first == "features" and parts[-1] in ("fc1", "fc2"))
    is_attention = any("attn" in part or "attention" in part for part in parts)
    return not (first in _DENSE_PARTS or is_squeeze or (is_attention and not attention))


def keyword_arguments(text: str) -> dict[str, Any]:
    """From `depth=4, patch_size=(2, 2)`. Only literals are read, so a config runs no code."""
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise ValueError
        found = {word.arg or "": ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(f"expected name=value, name=value with literals, not {text}") from None
    for name in (name for name in found if not name or name.startswith(_READ_FILES)):
        raise InputError(f"{name or '**'} is not taken; TRAIN.WEIGHTS gives initial weights")
    for name in found.keys() & {"num_classes", "in_chans"}:
        raise InputError(f"{name} is not taken; the data gives it")
    return found


def arguments_text(text: str) -> str:
    """One spelling for one meaning."""
    return ", ".join(f"{name}={v!r}" for name, v in sorted(keyword_arguments(text).items()))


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
