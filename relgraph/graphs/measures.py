"""Numbers that describe a graph. Self-loops never count."""

import numpy as np
from numpy.typing import NDArray

from relgraph.graphs.graph import Graph


def clustering(graph: Graph) -> float:
    """The mean local clustering coefficient; for a directed graph, Fagiolo's (2007)."""
    links = graph.adjacency.astype(np.float32)
    both_ways = links + links.T
    triangles = ((both_ways @ both_ways) * both_ways).sum(axis=1, dtype=np.float64)
    degrees = both_ways.sum(axis=1, dtype=np.float64)
    possible = 2 * (degrees * (degrees - 1) - 2 * (links * links.T).sum(axis=1))
    return float(np.mean(triangles / np.maximum(possible, 1)))


def distances(graph: Graph) -> NDArray[np.float64]:
    """Steps from each node to each other; infinite where there is no path."""
    from scipy.sparse.csgraph import shortest_path

    return np.asarray(shortest_path(graph.adjacency, unweighted=True))


def path_length(graph: Graph) -> float:
    """The mean shortest path over the pairs of distinct nodes that a path joins."""
    steps = distances(graph)
    joined = steps[(steps > 0) & np.isfinite(steps)]
    return float(joined.mean()) if len(joined) else 0.0
