"""A language model. `nn.gpt` has its module."""

from typing import Any

from relgraph.common.errors import InputError
from relgraph.models.families.factory import Factory
from relgraph.models.spec import ModelSpec


def gpt(spec: ModelSpec) -> Factory:
    if not (spec.form and spec.form.examples == "tokens" and spec.form.dtype == "int64"):
        raise InputError("a gpt takes token ids, as TRAIN.DATASET text gives them")
    if len(spec.widths) != 2 or (spec.widths[0] % spec.heads):
        raise InputError(
            f"RGRAPH.DIM_LIST is {list(spec.widths)}, but a gpt takes an embedding that "
            f"MODEL.HEADS ({spec.heads}) divides, and a hidden width, such as "
            f"{[32 * spec.heads, 128 * spec.heads]}"
        )
    return Factory("gpt.GPT", _is_in_a_block, keep_ends=False, multiples=(spec.heads, 1))


def _is_in_a_block(name: str, layer: Any) -> bool:
    return name != "head"
