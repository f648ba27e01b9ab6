"""Which multiplications a model's wirable layers make. `nn.structured` has each one's layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from relgraph.graphs.graph import Graph
from relgraph.graphs.wiring import Wiring
from relgraph.models.layers import Layer


@dataclass(frozen=True)
class Structure:
    """This one is dense."""

    @property
    def min_channels(self) -> int:
        """The fewest inputs and outputs that a layer may have."""
        return 1

    def weights(self, layer: Layer) -> int:
        """The live ones of a wirable layer. Each is used once for an output position."""
        return layer.dense_weights


@dataclass(frozen=True)
class Relational(Structure):
    wirings: tuple[Wiring, ...]
    """One for each block, or a single one for all."""

    @property
    def min_channels(self) -> int:
        return self.wirings[0].graph.nodes

    def weights(self, layer: Layer) -> int:
        return self.wiring(layer.block or 0).count(layer.inputs, layer.outputs) * layer.kernel_area

    def wiring(self, block: int) -> Wiring:
        # At other widths, a factory may make more layers.
        return self.wirings[block % len(self.wirings)]


@dataclass(frozen=True)
class RandomMask(Relational):
    """As many weights as the graphs keep, but anywhere."""

    seed: int


DENSE = Structure()


def wired_by(graphs: Sequence[Graph], mask_seed: int | None = None) -> Structure:
    if not graphs:
        return DENSE
    wirings = tuple(map(Wiring, graphs))
    return Relational(wirings) if mask_seed is None else RandomMask(wirings, mask_seed)
