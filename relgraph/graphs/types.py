"""The sources of graphs, by their `RGRAPH.MESSAGE_TYPE`."""

from collections.abc import Callable
from typing import NamedTuple

from relgraph.graphs import generators
from relgraph.graphs.graph import GraphLike
from relgraph.graphs.wsflex import ws_flex


class GraphType(NamedTuple):
    generate: Callable[..., GraphLike] | None = None
    """None where the graph is read from a file."""
    keys: tuple[str, ...] = ()
    """The `RGRAPH` keys whose values are its arguments."""


ALL_NUMBERS = ("GROUP_NUM", "SPARSITY", "P", "SEED_GRAPH")
_SEEDED = ("GROUP_NUM", "SPARSITY", "SEED_GRAPH")
_FIXED = ("GROUP_NUM",)

GRAPH_TYPES = {
    "ws": GraphType(ws_flex, ALL_NUMBERS),
    "er": GraphType(generators.erdos_renyi, _SEEDED),
    "random": GraphType(generators.gilbert, _SEEDED),
    "ba": GraphType(generators.barabasi_albert, _SEEDED),
    "expander": GraphType(generators.random_regular, _SEEDED),
    "communities": GraphType(generators.communities, (*ALL_NUMBERS, "COMMUNITIES")),
    "regular": GraphType(generators.ring_lattice, ("GROUP_NUM", "SPARSITY")),
    "tree": GraphType(generators.tree, ("GROUP_NUM", "SEED_GRAPH")),
    "cycle": GraphType(generators.cycle, _FIXED),
    "grid": GraphType(generators.grid, _FIXED),
    "hypercube": GraphType(generators.hypercube, _FIXED),
    "star": GraphType(generators.star, _FIXED),
    "complete": GraphType(generators.complete, _FIXED),
    "file": GraphType(),
    **{name + raw: GraphType() for name in ("cat", "mcvisual", "mcwhole") for raw in ("", "raw")},
}


def reads_file(message_type: str) -> bool:
    return GRAPH_TYPES[message_type].generate is None
