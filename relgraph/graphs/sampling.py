"""Samples WS-flex graphs that spread over the plane of clustering and path length."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relgraph.common.errors import InputError
from relgraph.common.seeding import keyed_generator
from relgraph.graphs.generators import ws_flex
from relgraph.graphs.graph import check_node_count
from relgraph.graphs.measures import clustering, path_length

GRID, BATCH, EXPLORING_SHARE, MAX_CANDIDATES = 135, 500, 0.15, 5_000_000


class Sample(NamedTuple):
    """The arguments of a WS-flex graph, and its two measures."""

    nodes: int
    sparsity: float
    p: float
    graph_seed: int
    clustering: float
    path_length: float


def sample_graphs(
    nodes: int = 64,
    size: int | None = None,
    *,
    seed: int = 0,
    min_sparsity: float | None = None,
    candidates: int | None = None,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> list[Sample]:
    """Return WS-flex graphs that are spread evenly over a grid of clustering and path length.

    They are `size` graphs that lie far apart, or by default one for each cell that was reached.
    Most candidates vary a graph of a seldom-hit cell, as in MAP-Elites (Mouret and Clune, 2015).
    """
    check_node_count(nodes)
    if min_sparsity is None:
        min_sparsity = min(max(0.125, 4 / nodes), (nodes - 1) / nodes)
    if candidates is None:  # Large graphs take longer, so fewer are tried.
        for_64_nodes = 200_000 if size is None else min(200_000, 4000 + 75 * size)
        candidates = max(round(for_64_nodes * min(1, (64 / nodes) ** 2)), 4 * (size or 25))
    if not 1 <= (1 if size is None else size) <= candidates <= MAX_CANDIDATES or seed < 0:
        raise InputError(
            f"need 1 <= size ({size}) <= candidates ({candidates}) <= {MAX_CANDIDATES:,}, "
            "and a seed of 0 or more"
        )
    # No graph has much longer paths than the sparsest ring. For the paper's, this gives 4.5.
    path_range = max(0.5, math.ceil(2 * path_length(ws_flex(nodes, min_sparsity, 0))) / 2 - 1)
    # The square roots of sparsity and p are varied, as small values matter most.
    low, high = np.sqrt([(min_sparsity, 0), (max(min_sparsity, (nodes - 1) / nodes), 1)])
    rng = keyed_generator(seed, "sample graphs")
    cells: dict[tuple[int, ...], Sample] = {}
    hits: Counter[tuple[int, ...]] = Counter()
    distinct: dict[tuple[float, float], Sample] = {}
    for done in range(0, candidates, BATCH):
        on_progress(done, candidates)
        count = min(BATCH, candidates - done)
        seeds, roots = rng.integers(10**6, size=count), rng.uniform(low, high, (count, 2))
        if cells:
            rarity = np.array([hits[cell] for cell in cells], dtype=float) ** -2
            known = np.sqrt([(sample.sparsity, sample.p) for sample in cells.values()])
            parents = rng.choice(known, count, p=rarity / rarity.sum())
            children = np.clip(parents + rng.normal(0, (0.006, 0.03), (count, 2)), low, high)
            roots = np.where(rng.random((count, 1)) < EXPLORING_SHARE, roots, children)
        numbers = np.round(roots**2, 6).tolist()  # As a catalogue stores them.
        for (sparsity, p), graph_seed in zip(numbers, seeds.tolist(), strict=True):
            try:
                graph = ws_flex(nodes, sparsity, p, graph_seed)
            except InputError:  # So sparse that it stayed disconnected.
                continue
            sample = Sample(nodes, sparsity, p, graph_seed, clustering(graph), path_length(graph))
            shares = sample.clustering, (sample.path_length - 1) / path_range
            cell = tuple(min(int(GRID * share), GRID - 1) for share in shares)
            cells.setdefault(cell, sample)
            hits[cell] += 1
            distinct.setdefault((round(sample.clustering, 9), sample.path_length), sample)
    if size is None:
        return sorted(cells.values())
    return _far_apart(list((cells if size <= len(cells) else distinct).values()), size, path_range)


def _far_apart(pool: list[Sample], size: int, path_range: float) -> list[Sample]:
    """Choose `size` graphs, each time the one that is farthest from those already chosen."""
    if len(pool) < size:
        raise InputError(f"found only {len(pool):,} graphs; lower --size or raise --candidates")
    x, y = np.transpose([(each.clustering, (each.path_length - 1) / path_range) for each in pool])
    gaps, chosen = np.full(len(pool), np.inf), []
    index = int(np.argmin((x - x.mean()) ** 2 + (y - y.mean()) ** 2))
    for _ in range(size):
        chosen.append(pool[index])
        gaps = np.minimum(gaps, (x - x[index]) ** 2 + (y - y[index]) ** 2)
        index = int(gaps.argmax())
    return sorted(chosen)
