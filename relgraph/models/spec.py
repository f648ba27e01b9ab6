"""What a family needs to know to write a plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from relgraph.common.errors import InputError
from relgraph.common.problems import IMAGE_CLASSIFICATION, Problem
from relgraph.models.nodes import ImageShape


@dataclass(frozen=True)
class EfficientNetSpec:
    """The `EFFICIENT_NET` keys. The defaults are B0's."""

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
    """A model's description, with nothing left to a default."""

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
        """The widths, checked to be one for each of the family's `count` stages."""
        if len(self.widths) != count:
            example = [64 * 2**stage for stage in range(count)]
            raise InputError(
                f"RGRAPH.DIM_LIST is {list(self.widths)}, but this {self.family} takes "
                f"{count} width{'s' if count > 1 else ''}, such as {example}"
            )
        return self.widths

    def wire(self, position: int) -> int | None:
        """The `block` of a layer that the graph wires, in the block at this position."""
        return position if self.wired else None


Select = Callable[[str, Any], bool]
"""Given a layer's name and module, says whether to wire it."""


@dataclass(frozen=True)
class Factory:
    """A function from widths to a torch module, and how that is wired and counted."""

    make: Callable[..., Any] | str
    """`module.name` stands for one in `relgraph.nn`, which needs torch."""
    select: Select | None = None
    keep_ends: bool = True
    operators: Mapping[str, Any] = field(default_factory=dict)
    multiples: tuple[int, ...] = ()
    """Of which each width must be."""
    stem_multiple: int = 1
    hint: str = ""
    """What may help if the model does not take the input."""
