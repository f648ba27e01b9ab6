"""Graphs made from other graphs."""

import numpy as np
from numpy.typing import NDArray

from relgraph.common.seeding import keyed_generator
from relgraph.graphs.graph import Graph, is_connected

MIXING_ROUNDS = 30
MAX_EXTRA_ROUNDS = 100


def oriented(graph: Graph) -> Graph:
    """Keep one direction of each edge: the one that goes the shorter way round the ring."""
    index = np.arange(graph.nodes)
    twice_ahead = 2 * ((index - index[:, None]) % graph.nodes)
    opposite = (twice_ahead == graph.nodes) & (index > index[:, None])
    return Graph(graph.adjacency & ((twice_ahead < graph.nodes) | opposite), graph.name)


def shuffled(graph: Graph, seed: int) -> Graph:
    """A random graph in which every node keeps its degree, or its in- and out-degree.

    Pairs of nodes trade neighbours, as in Curveball (Carstens, Berger and Strona, 2018). If the
    graph was connected, trading goes on for a bounded time until it is so again.
    """
    rng, adjacency = keyed_generator(seed, "shuffle"), graph.adjacency.copy()
    was_connected = is_connected(adjacency | adjacency.T)
    for rounds_done in range(MIXING_ROUNDS + MAX_EXTRA_ROUNDS):
        is_mixed = rounds_done >= MIXING_ROUNDS
        if is_mixed and (not was_connected or is_connected(adjacency | adjacency.T)):
            break
        order = rng.permutation(graph.nodes).tolist()
        for u, v in zip(order[::2], order[1::2], strict=False):
            _trade(adjacency, u, v, rng)
            if not graph.directed:
                adjacency[:, [u, v]] = adjacency[[u, v]].T
    return Graph(adjacency, graph.name)


def _trade(adjacency: NDArray[np.bool_], u: int, v: int, rng: np.random.Generator) -> None:
    """Deal out anew the targets that only one of the two nodes has."""
    tradable = adjacency[u] != adjacency[v]
    tradable[[u, v]] = False
    to_u = rng.permutation(adjacency[u, tradable])
    adjacency[u, tradable], adjacency[v, tradable] = to_u, ~to_u


def strongest_connected(scores: NDArray[np.floating], edges: int, name: str) -> Graph:
    """The connected graph with so many edges whose symmetric scores add up to the most."""
    from scipy.sparse.csgraph import minimum_spanning_tree

    first, second = np.triu_indices(len(scores), 1)
    order = np.argsort(-scores[first, second], kind="stable")
    ranks = np.zeros(scores.shape)
    ranks[first[order], second[order]] = 1 + np.arange(len(order))
    in_tree = minimum_spanning_tree(ranks).toarray()[first, second] > 0
    chosen = order[np.argsort(~in_tree[order], kind="stable")][:edges]
    return Graph.from_edges(len(scores), zip(first[chosen], second[chosen], strict=True), name=name)
