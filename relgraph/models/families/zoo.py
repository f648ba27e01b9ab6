"""`timm:NAME` and `torchvision:NAME`. `nn.zoo` builds them."""

import ast
from functools import partial
from typing import Any

from relgraph.common.errors import InputError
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
