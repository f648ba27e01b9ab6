"""Ollivier-Ricci curvature (Ollivier, 2009)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from relgraph.common.errors import InputError
from relgraph.graphs.graph import Graph

LAZINESS = 0.5
MAX_SECONDS = 90

Distances = Callable[[Graph], NDArray[np.float64]]


def ollivier_ricci(undirected: Graph, distances: Distances) -> float | None:
    """The mean over edges of 1 less the cost of moving one end's lazy walk to the other's."""
    degrees = undirected.adjacency.sum(axis=0)
    if not degrees.any():
        return None
    walks = (1 - LAZINESS) * undirected.adjacency / np.maximum(degrees, 1)[:, None]
    np.fill_diagonal(walks, LAZINESS)
    edges = np.argwhere(np.triu(undirected.adjacency))
    sample = (walks[u] - walks[v] for u, v in edges[:: max(1, len(edges) // 200)])
    if (seconds := len(edges) * np.mean(list(map(_seconds, sample)))) > MAX_SECONDS:
        raise InputError(
            f"the curvature of {len(edges):,} edges at a degree of up to {degrees.max()} would "
            f"take about {seconds / 60:,.0f} minutes; the limit is {MAX_SECONDS} seconds"
        )
    steps = distances(undirected)
    return 1 - float(np.mean([_transport(walks[u] - walks[v], steps) for u, v in edges]))


def _seconds(surplus: NDArray[np.float64]) -> float:
    """Of one edge. It is a fixed fit to timings, so that every machine refuses the same graphs."""
    return 0.004 + 2.5e-9 * float((np.sum(surplus > 1e-12) * np.sum(surplus < -1e-12)) ** 1.75)


def _transport(surplus: NDArray[np.float64], steps: NDArray[np.float64]) -> float:
    """The earth mover's distance. Mass that both walks put on a node need not move."""
    givers, takers = np.flatnonzero(surplus > 1e-12), np.flatnonzero(surplus < -1e-12)
    if not len(givers):
        return 0.0
    given = sparse.kron(sparse.eye(len(givers)), np.ones((1, len(takers))))
    taken = sparse.kron(np.ones((1, len(givers))), sparse.eye(len(takers)))
    plan = optimize.linprog(
        steps[np.ix_(givers, takers)].ravel(),
        A_eq=sparse.vstack([given, taken]),
        b_eq=np.abs(surplus[np.concatenate([givers, takers])]),
    )
    return float(plan.fun)
