"""The classic graphs. `sparsity` is always the density: the mean degree over the node count.

networkx is imported where it is used, because configs list these names and must load at once.
"""

import math

import numpy as np

from relgraph.common.errors import InputError
from relgraph.common.seeding import keyed_generator
from relgraph.graphs.graph import Graph, as_graph
from relgraph.graphs.transforms import shuffled


def erdos_renyi(nodes: int, sparsity: float, seed: int) -> Graph:
    """G(n, m): exactly as many edges as WS-flex has, anywhere (Erdős and Rényi, 1959)."""
    pairs = math.comb(nodes, 2)
    edges = min(round(_degree(nodes, sparsity) * nodes / 2), pairs)
    return _from_pairs(nodes, keyed_generator(seed, "er").permutation(pairs) < edges)


def gilbert(nodes: int, sparsity: float, seed: int) -> Graph:
    """G(n, p): every pair is joined with the same chance (Gilbert, 1959)."""
    chance = _degree(nodes, sparsity) / (nodes - 1)
    return _from_pairs(nodes, keyed_generator(seed, "random").random(math.comb(nodes, 2)) < chance)


def barabasi_albert(nodes: int, sparsity: float, seed: int) -> Graph:
    """Preferential attachment (Barabási and Albert, 1999), with the nearest count of edges."""
    import networkx as nx

    wanted = _degree(nodes, sparsity) * nodes / 2
    if sparsity > 0.5:
        raise InputError(f"a ba graph is at most half dense; lower RGRAPH.SPARSITY ({sparsity:g})")
    attached = min(range(1, nodes // 2 + 1), key=lambda m: abs(m * (nodes - m) - wanted))
    return as_graph(nx.barabasi_albert_graph(nodes, attached, seed=seed))


def ring_lattice(nodes: int, sparsity: float) -> Graph:
    """Every node is joined to its nearest on a ring; an odd degree adds the one opposite."""
    degree = round(_degree(nodes, sparsity))
    if degree % 2 and nodes % 2:
        raise InputError(
            f"{nodes} nodes cannot all have the odd degree {degree}; "
            f"set RGRAPH.SPARSITY to {(degree + 1) / nodes:.6g}"
        )
    ahead = (np.arange(nodes) - np.arange(nodes)[:, None]) % nodes
    opposite = (2 * ahead == nodes) & bool(degree % 2)
    return Graph((np.minimum(ahead, nodes - ahead) <= degree // 2) | opposite)


def random_regular(nodes: int, sparsity: float, seed: int) -> Graph:
    """A random graph whose nodes all have one degree, which makes it an expander."""
    return shuffled(ring_lattice(nodes, sparsity), seed)


def communities(nodes: int, sparsity: float, p: float, seed: int, count: int) -> Graph:
    """Stochastic blocks of equal size, with the share `p` of all edges between blocks."""
    block = np.arange(nodes) * count // nodes
    first, second = np.triu_indices(nodes, 1)
    crosses = block[first] != block[second]
    edges = round(_degree(nodes, sparsity) * nodes / 2)
    between = round(p * edges)
    rng, chosen = keyed_generator(seed, "communities"), np.zeros(len(crosses), dtype=bool)
    for where, pairs, wanted in (
        ("between", crosses, between),
        ("within", ~crosses, edges - between),
    ):
        if wanted > pairs.sum():
            raise InputError(
                f"{wanted} edges do not fit {where} {count} communities of {nodes} nodes, which "
                f"have room for {pairs.sum()}; change RGRAPH.SPARSITY, P or COMMUNITIES"
            )
        chosen[pairs] = rng.permutation(pairs.sum()) < wanted
    return _from_pairs(nodes, chosen)


def tree(nodes: int, seed: int) -> Graph:
    """Any of the labelled trees, with equal chance."""
    import networkx as nx

    sequence = keyed_generator(seed, "tree").integers(nodes, size=nodes - 2)
    return as_graph(nx.from_prufer_sequence(sequence.tolist()))


def cycle(nodes: int) -> Graph:
    return Graph.from_edges(nodes, ((node, (node + 1) % nodes) for node in range(nodes)))


def grid(nodes: int) -> Graph:
    """The squarest rectangle of so many nodes, without wrapping round."""
    rows = max(size for size in range(1, math.isqrt(nodes) + 1) if nodes % size == 0)
    if rows == 1:
        raise InputError(f"{nodes} nodes make no grid; choose a RGRAPH.GROUP_NUM that is not prime")
    row, column = np.divmod(np.arange(nodes), nodes // rows)
    return Graph(np.abs(row - row[:, None]) + np.abs(column - column[:, None]) == 1)


def hypercube(nodes: int) -> Graph:
    if nodes.bit_count() != 1:
        raise InputError(f"a hypercube needs a power of two as RGRAPH.GROUP_NUM, not {nodes}")
    return Graph(np.bitwise_count(np.arange(nodes) ^ np.arange(nodes)[:, None]) == 1)


def star(nodes: int) -> Graph:
    return Graph.from_edges(nodes, ((0, leaf) for leaf in range(1, nodes)))


def complete(nodes: int) -> Graph:
    return Graph(np.ones((nodes, nodes), dtype=bool))


def _degree(nodes: int, sparsity: float) -> float:
    if nodes * sparsity < 1:
        raise InputError(
            f"a sparsity of {sparsity:g} gives {nodes} nodes less than one neighbour each; "
            f"raise RGRAPH.SPARSITY to {1 / nodes:.6g} or more"
        )
    return min(nodes * sparsity, nodes - 1)


def _from_pairs(nodes: int, joined: np.ndarray) -> Graph:
    """`joined` has an entry for each pair of nodes, in the order of the upper triangle."""
    upper = np.zeros((nodes, nodes), dtype=bool)
    upper[np.triu_indices(nodes, 1)] = joined
    return Graph(upper | upper.T)
