"""WS-flex graphs, from "Graph Structure of Neural Networks" (You et al., ICML 2020)."""

import operator
import random

import numpy as np
from numpy.typing import NDArray

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.graphs.graph import Graph, check_node_count, is_connected

MAX_TRIES = 100


@public
def ws_flex(nodes: int, sparsity: float, p: float, seed: int = 1) -> Graph:
    """A connected Watts-Strogatz graph whose mean degree, `nodes * sparsity`, may be fractional.

    Each edge of a ring lattice is rewired with probability `p`. The draws follow the paper's
    code, so the same four numbers give the same graph.
    """
    nodes, seed = operator.index(nodes), operator.index(seed)
    check_node_count(nodes)
    if not (0 < sparsity <= 1 and 0 <= p <= 1):
        raise InputError(f"sparsity ({sparsity}) and p ({p}) must lie between 0 and 1")
    name = f"ws-{nodes}-{sparsity:g}-{p:g}-{seed}"
    degree = nodes * sparsity
    if degree >= nodes - 1:
        return Graph(np.ones((nodes, nodes), dtype=bool), name)
    edges = round(degree * nodes / 2)
    if edges < nodes:
        raise InputError(
            f"a sparsity of {sparsity:g} gives {edges} edges, too few for a ring of {nodes} "
            f"nodes; raise RGRAPH.SPARSITY to {min(2, nodes - 1) / nodes:.6g} or more"
        )
    rng = random.Random(seed)
    for _ in range(MAX_TRIES):
        adjacency = _rewired_ring(nodes, edges, p, rng)
        if is_connected(adjacency):
            return Graph(adjacency, name)
    raise InputError(
        f"{name} came out disconnected {MAX_TRIES} times; raise RGRAPH.SPARSITY or lower RGRAPH.P"
    )


def _rewired_ring(nodes: int, edges: int, p: float, rng: random.Random) -> NDArray[np.bool_]:
    index = np.arange(nodes)
    reach = edges // nodes + (index < edges % nodes)
    ring = (index - index[:, None]) % nodes <= reach[:, None]

    # `rng.choice(range(nodes))` draws `bits` bits until they name a node. Marking the numbers
    # beyond the last node as taken folds that loop into ours: the same draws, several times faster.
    bits = nodes.bit_length()
    taken = [bytearray(row.tobytes().ljust(2**bits, b"\1")) for row in ring | ring.T]
    uniform, draw = rng.random, rng.getrandbits

    for u, (taken_by_u, steps) in enumerate(zip(taken, reach.tolist(), strict=True)):
        # Rewiring its own edges never changes a node's degree.
        is_saturated = 0 not in taken_by_u
        for step in range(1, steps + 1):
            if uniform() >= p:
                continue
            if is_saturated:  # The paper's code gives up after its second draw.
                rng.randrange(nodes)
                rng.randrange(nodes)
                continue
            while taken_by_u[w := draw(bits)]:
                pass
            v = (u + step) % nodes
            taken_by_u[v] = taken[v][u] = 0
            taken_by_u[w] = taken[w][u] = 1

    return np.frombuffer(b"".join(taken), dtype=bool).reshape(nodes, -1)[:, :nodes]
