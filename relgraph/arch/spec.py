"""What a family needs to know to write a plan."""

from dataclasses import dataclass

from relgraph.arch.plan import Shape
from relgraph.errors import InputError


@dataclass(frozen=True)
class ModelSpec:
    """A model's description, with nothing left to a default."""

    family: str
    image: Shape
    classes: int
    widths: tuple[int, ...]
    stem: int
    wired: bool = False
    large: bool = False
    layers: int = 3
    depth: int = 0
    block: str = "basic"
    pool_stem: bool = False

    def stage_widths(self, count: int) -> tuple[int, ...]:
        """The widths, checked to be one for each of the family's `count` stages."""
        if len(self.widths) != count:
            example = [64 * 2**stage for stage in range(count)]
            raise InputError(
                f"RGRAPH.DIM_LIST is {list(self.widths)}, but this {self.family} takes "
                f"{count} width{'s' * (count > 1)}, such as {example}"
            )
        return self.widths

    def wire(self, position: int) -> int | None:
        """The `block` of a layer that the graph wires, in the block at this position."""
        return position if self.wired else None
