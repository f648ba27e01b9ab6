"""Which weights of a layer a graph keeps."""

from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from relgraph.graphs.graph import Graph


@cache
def _remainder_rank(nodes: int) -> NDArray[np.int64]:
    """The order in which nodes get one of a layer's left-over channels, as in the paper."""
    return np.random.RandomState(1).permutation(nodes)


def channel_owners(width: int, nodes: int) -> NDArray[np.int64]:
    """The node that owns each of a layer's channels."""
    shares = width // nodes + (_remainder_rank(nodes) < width % nodes)
    return np.repeat(np.arange(nodes), shares)


class Wiring:
    """A graph applied to layers of any width."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._reads_from = graph.adjacency.T | np.eye(graph.nodes, dtype=bool)
        order = np.argsort(_remainder_rank(graph.nodes))
        # [r, s] counts the links into the first r nodes of that order from its first s.
        self._links = np.zeros((graph.nodes + 1, graph.nodes + 1), dtype=np.int32)
        self._links[1:, 1:] = self._reads_from[order][:, order].cumsum(0).cumsum(1)

    @cached_property
    def edges(self) -> NDArray[np.int64]:
        """Sorted (target, source) pairs, with every self-loop."""
        return np.ascontiguousarray(np.argwhere(self._reads_from))

    def mask(self, inputs: int, outputs: int) -> NDArray[np.bool_]:
        """An outputs × inputs matrix, true for live connections."""
        nodes = self.graph.nodes
        return self._reads_from[channel_owners(outputs, nodes)][:, channel_owners(inputs, nodes)]

    def count(self, inputs: int, outputs: int) -> int:
        """The sum of `mask`, in constant time."""
        nodes, links = self.graph.nodes, self._links.item
        each_in, extra_in = divmod(inputs, nodes)
        each_out, extra_out = divmod(outputs, nodes)
        return (
            each_out * each_in * links(nodes, nodes)
            + each_out * links(nodes, extra_in)
            + each_in * links(extra_out, nodes)
            + links(extra_out, extra_in)
        )
