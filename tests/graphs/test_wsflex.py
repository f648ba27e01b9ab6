import random

import networkx as nx
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from relgraph import Graph, InputError, ws_flex
from relgraph.graphs.measures import clustering, path_length


def by_the_definition(nodes, sparsity, p, seed):
    """WS-flex step by step, on networkx and `random.choice`."""
    count = round(nodes * sparsity * nodes / 2)
    ring = [
        (u, (u + step) % nodes)
        for u in range(nodes)
        for step in range(1, count // nodes + (u < count % nodes) + 1)
    ]
    rng = random.Random(seed)
    while True:
        graph = nx.Graph(ring)
        for u, v in ring:
            if rng.random() < p:
                w = rng.choice(range(nodes))
                while w == u or graph.has_edge(u, w):
                    w = rng.choice(range(nodes))
                    if graph.degree(u) == nodes - 1:
                        break
                else:
                    graph.remove_edge(u, v)
                    graph.add_edge(u, w)
        if nx.is_connected(graph):
            return Graph.from_edges(nodes, graph.edges)


@given(st.integers(4, 40), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_equals_the_definition(nodes, share, p, seed):
    sparsity = (2.3 + share * (nodes - 3.4)) / nodes
    assume(nodes * sparsity < nodes - 1)
    assert ws_flex(nodes, sparsity, p, seed) == by_the_definition(nodes, sparsity, p, seed)


@pytest.mark.parametrize("seed", range(10))
def test_saturated_nodes_and_retries_draw_as_defined(seed):
    for numbers in ((8, 0.8, 1.0, seed), (12, 2 / 12, 1.0, seed)):
        assert ws_flex(*numbers) == by_the_definition(*numbers)


def test_without_rewiring_it_is_a_ring_lattice():
    lattice = nx.circulant_graph(12, [1, 2])
    assert ws_flex(12, 4 / 12, 0) == Graph.from_edges(12, lattice.edges)


def test_it_is_complete_from_degree_n_minus_1():
    graph = ws_flex(8, 7 / 8, 0.5)
    assert (len(graph.edges), clustering(graph), path_length(graph)) == (28, 1, 1)


def test_a_published_graph_has_its_published_measures():
    graph = ws_flex(np.int64(64), 0.125, 0.006443, np.int64(28))
    assert clustering(graph) == pytest.approx(0.632813, abs=1e-6)
    assert path_length(graph) == pytest.approx(3.915179, abs=1e-6)


def test_the_papers_catalogue_has_its_measures(shared):
    for row in np.load(shared / "reference/graph2nn/catalogs/graphs_n64_52.npy"):
        graph = ws_flex(int(row[0]), round(row[1], 6), round(row[2], 6), int(row[3]))
        assert (clustering(graph), path_length(graph)) == pytest.approx(row[4:], abs=1e-6)


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [((64, 0.01, 0), "SPARSITY to 0.03125"), ((10**6, 0.5, 0), "4,096"), ((8, 0.5, 2), "between")],
)
def test_impossible_graphs_are_refused(numbers, cause):
    with pytest.raises(InputError, match=cause):
        ws_flex(*numbers)
