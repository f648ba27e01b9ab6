"""Samples WS-flex graphs that are spread evenly over clustering and path length.

A grid over the generator's numbers, as in the paper, lands almost every graph in a crowded cell.
Here most new candidates are small changes to one that landed in a seldom-hit cell, which keeps the
search at the rim of the known region, as in MAP-Elites (Mouret and Clune, 2015).
"""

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

GRID = 135
BATCH = 500
EXPLORING_SHARE = 0.15
MAX_GRAPH_SEED = 10**6
MAX_CANDIDATES = 5_000_000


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
    """Return `size` graphs that lie far apart, or by default one for each cell that was reached.

    The density starts at `min_sparsity`: by default 0.125, or a degree of 4 if that is more.
    """
    check_node_count(nodes)
    if min_sparsity is None:
        min_sparsity = min(max(0.125, 4 / nodes), (nodes - 1) / nodes)
    if candidates is None:
        candidates = _default_candidates(nodes, size)
    if not 1 <= (1 if size is None else size) <= candidates <= MAX_CANDIDATES or seed < 0:
        raise InputError(
            f"need 1 <= size ({size}) <= candidates ({candidates}) <= {MAX_CANDIDATES:,}, "
            "and a seed of 0 or more"
        )
    space = _Space(nodes, min_sparsity, keyed_generator(seed, "sample graphs"))
    for done in range(0, candidates, BATCH):
        on_progress(done, candidates)
        space.explore(min(BATCH, candidates - done))
    chosen = list(space.cells.values()) if size is None else space.spread(size)
    return sorted(chosen)


def _default_candidates(nodes: int, size: int | None) -> int:
    """Return how many graphs to try, which is fewer for large graphs as they take longer."""
    for_64_nodes = 200_000 if size is None else min(200_000, 4000 + 75 * size)
    return max(round(for_64_nodes * min(1, (64 / nodes) ** 2)), 4 * (size or 25))


class _Space:
    """The graphs seen so far, on a grid over clustering and path length."""

    def __init__(self, nodes: int, min_sparsity: float, rng: np.random.Generator) -> None:
        self.nodes, self.rng = nodes, rng
        self.lowest = math.sqrt(max(0, min_sparsity))
        self.highest = max(self.lowest, math.sqrt((nodes - 1) / nodes))
        # No graph has much longer paths than the sparsest ring. For the paper's, this gives 4.5.
        self.path_range = max(
            0.5, math.ceil(2 * path_length(ws_flex(nodes, min_sparsity, 0))) / 2 - 1
        )
        self.cells: dict[tuple[int, int], Sample] = {}
        self.hits: Counter[tuple[int, int]] = Counter()
        self.distinct: dict[tuple[float, float], Sample] = {}

    def explore(self, count: int) -> None:
        seeds = self.rng.integers(MAX_GRAPH_SEED, size=count).tolist()
        for (sparsity, p), seed in zip(self._proposals(count).tolist(), seeds, strict=True):
            try:
                graph = ws_flex(self.nodes, sparsity, p, seed)
            except InputError:  # So sparse that it stayed disconnected.
                continue
            sample = Sample(self.nodes, sparsity, p, seed, clustering(graph), path_length(graph))
            x, y = (min(int(GRID * share), GRID - 1) for share in self._position(sample))
            self.cells.setdefault((x, y), sample)
            self.hits[x, y] += 1
            self.distinct.setdefault((round(sample.clustering, 9), sample.path_length), sample)

    def _position(self, sample: Sample) -> tuple[float, float]:
        return sample.clustering, (sample.path_length - 1) / self.path_range

    def _proposals(self, count: int) -> np.ndarray:
        """Return rows of sparsity and p, varying their square roots as small values matter most."""
        low, high = (self.lowest, 0), (self.highest, 1)
        roots = self.rng.uniform(low, high, (count, 2))
        if self.cells:
            rarity = np.array([self.hits[cell] for cell in self.cells], dtype=float) ** -2
            known = np.sqrt([(sample.sparsity, sample.p) for sample in self.cells.values()])
            parents = self.rng.choice(known, count, p=rarity / rarity.sum())
            children = np.clip(parents + self.rng.normal(0, (0.006, 0.03), (count, 2)), low, high)
            roots = np.where(self.rng.random((count, 1)) < EXPLORING_SHARE, roots, children)
        return np.round(roots**2, 6)  # As a catalogue stores them.

    def spread(self, size: int) -> list[Sample]:
        """Choose `size` graphs, each time the one that is farthest from those already chosen."""
        pool = list((self.cells if size <= len(self.cells) else self.distinct).values())
        if len(pool) < size:
            raise InputError(
                f"found only {len(pool):,} graphs of {self.nodes} nodes that differ in clustering "
                f"or path length, not {size:,}; ask for fewer, or try more candidates"
            )
        x, y = np.transpose([self._position(sample) for sample in pool])
        gaps, chosen = np.full(len(pool), np.inf), []
        index = int(np.argmin((x - x.mean()) ** 2 + (y - y.mean()) ** 2))
        for _ in range(size):
            chosen.append(pool[index])
            gaps = np.minimum(gaps, (x - x[index]) ** 2 + (y - y[index]) ** 2)
            index = int(gaps.argmax())
        return chosen
