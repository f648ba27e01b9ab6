"""A family is given a `ModelSpec`, and returns a plan or a `Factory` of torch modules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from relgraph.common.errors import InputError
from relgraph.common.problems import IMAGE_CLASSIFICATION, Problem
from relgraph.models.nodes import ImageShape


@dataclass(frozen=True)
class EfficientNetSpec:
    """These fields hold the `EFFICIENT_NET` keys. The defaults describe EfficientNet-B0."""

    depths: tuple[int, ...] = (1, 2, 2, 3, 3, 4, 1)
    widths: tuple[int, ...] = (16, 24, 40, 80, 112, 192, 320)
    exp_ratios: tuple[int, ...] = (1, 6, 6, 6, 6, 6, 6)
    kernels: tuple[int, ...] = (3, 3, 5, 3, 5, 5, 3)
    strides: tuple[int, ...] = (1, 2, 2, 2, 1, 2, 1)
    expansion: str = "fixed"
    head_w: int = 1280
    se_enabled: bool = True
    se_ratio: float = 0.25
    act_fun: Literal["relu", "swish"] = "swish"
    dc_ratio: float = 0.0
    dropout_ratio: float = 0.0


@dataclass(frozen=True)
class ModelSpec:
    """A spec holds everything that a family needs to know to describe one model.

    `image` and `classes` come from the data. `widths` and `stem` begin as `RGRAPH.DIM_LIST` and
    `RGRAPH.DIM_FIRST`, and a fit varies them. `wired` is false for a dense model, and `large` is
    true for the form meant for large images. Most other fields are the `MODEL` keys of their name.
    """

    family: str
    image: ImageShape
    classes: int
    widths: tuple[int, ...]
    stem: int
    wired: bool = False
    large: bool = False
    layers: int = 3
    depth: int = 0
    block: str = "basic"
    pool_stem: bool = False
    efficient_net: EfficientNetSpec = EfficientNetSpec()
    wire_attention: bool = False
    args: str = ""
    heads: int = 4
    problem: Problem = IMAGE_CLASSIFICATION

    @property
    def tokens(self) -> int:
        return self.problem.tokens

    def stage_widths(self, count: int) -> tuple[int, ...]:
        """Return the widths, after checking that there is one for each of `count` stages."""
        if len(self.widths) != count:
            example = [64 * 2**stage for stage in range(count)]
            raise InputError(
                f"RGRAPH.DIM_LIST is {list(self.widths)}, but this {self.family} takes "
                f"{count} width{'s' if count > 1 else ''}, such as {example}"
            )
        return self.widths

    def wire(self, position: int) -> int | None:
        """Return the `block` for a layer in the block at this position, or None if it is dense."""
        return position if self.wired else None


Select = Callable[[str, Any], bool]
"""Such a function is given a layer's name and module, and says whether to wire it."""


@dataclass(frozen=True)
class Factory:
    """A factory makes a torch module from widths. It also says how to wire and count that."""

    make: Callable[..., Any] | str
    """A string such as `zoo.zoo_model` names a function in `relgraph.nn`, which imports torch."""
    select: Select | None = None
    keep_ends: bool = True
    operators: Mapping[str, Any] = field(default_factory=dict)
    multiples: tuple[int, ...] = ()
    """Each width must be a multiple of its entry here."""
    stem_multiple: int = 1
    hint: str = ""
    """This advice is added to the error when the model does not accept its input."""
