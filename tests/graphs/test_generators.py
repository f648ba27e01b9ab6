from collections import Counter

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relgraph import Graph, InputError, load_config, make_graph
from relgraph.graphs.generators import GRAPH_TYPES, reads_file, shuffled
from tests.helpers import fit, graphs

GENERATORS = [name for name in GRAPH_TYPES if not reads_file(name)]


def make(kind, nodes=64, sparsity=0.125, **more):
    keys = {"MESSAGE_TYPE": kind, "GROUP_NUM": nodes, "SPARSITY": sparsity, "P": 0.25, **more}
    return make_graph(load_config({"RGRAPH": keys}))


@pytest.mark.parametrize(
    ("kind", "nodes", "sparsity", "expected"),
    [
        ("cycle", 9, 0.5, nx.cycle_graph(9)),
        ("grid", 12, 0.5, nx.grid_2d_graph(3, 4)),
        ("hypercube", 16, 0.5, nx.hypercube_graph(4)),
        ("star", 7, 0.5, nx.star_graph(6)),
        ("complete", 5, 0.5, nx.complete_graph(5)),
        ("regular", 16, 0.25, nx.circulant_graph(16, [1, 2])),
        ("regular", 10, 0.3, nx.circulant_graph(10, [1, 5])),
    ],
)
def test_fixed_graphs_are_networkxs(kind, nodes, sparsity, expected):
    assert nx.is_isomorphic(make(kind, nodes, sparsity).to_networkx(), expected)


@pytest.mark.parametrize(
    ("kind", "slack"), [("er", 0), ("expander", 0), ("communities", 0), ("ba", 16), ("random", 45)]
)
def test_sparsity_means_the_same_density_everywhere(kind, slack):
    assert len(make(kind).edges) == pytest.approx(256, abs=slack)


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_graph_follows_its_seed_if_it_has_one(kind):
    assert make(kind) == make(kind)
    is_seeded = "SEED_GRAPH" in GRAPH_TYPES[kind].keys
    assert (make(kind) != make(kind, SEED_GRAPH=2)) == is_seeded


@pytest.mark.parametrize("kind", GENERATORS)
def test_the_directed_form_keeps_one_direction_of_each_edge(kind):
    arcs = make(kind, DIRECTED=True).adjacency
    assert not (arcs & arcs.T).any()
    assert Graph(arcs | arcs.T) == make(kind)


def test_a_directed_cycle_goes_round():
    assert make("cycle", 4, DIRECTED=True).edges == [(0, 1), (1, 2), (2, 3), (3, 0)]


def test_a_tree_is_a_tree_and_preferential_attachment_makes_hubs():
    assert nx.is_tree(make("tree").to_networkx())
    assert make("ba", 256, 1 / 64).adjacency.sum(axis=0).max() > 20


def test_an_expander_is_regular_and_nearly_ramanujan():
    adjacency = make("expander", 256, 6 / 256).adjacency
    assert set(adjacency.sum(axis=0)) == {6}
    assert np.linalg.eigvalsh(adjacency)[-2] < 2 * 5**0.5 + 0.15


def test_communities_have_the_asked_share_of_edges_between_them():
    assert sum(u // 16 != v // 16 for u, v in make("communities").edges) == 64


@given(graphs(max_nodes=14), st.integers(0, 9))
def test_a_shuffle_keeps_every_degree(graph, seed):
    other = shuffled(graph, seed)
    for axis in (0, 1):
        assert np.array_equal(other.adjacency.sum(axis), graph.adjacency.sum(axis))
    assert graph.directed or not other.directed


def test_a_shuffle_reaches_every_connected_graph_about_equally():
    # Five labelled nodes make 12 different cycles.
    counts = Counter(shuffled(make("cycle", 5), seed) for seed in range(480))
    assert len(counts) == 12
    assert min(counts.values()) > 22


def test_a_shuffle_destroys_clustering():
    assert nx.average_clustering(make("regular", SHUFFLE=True).to_networkx()) < 0.15


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("hypercube", 12), "power of two"),
        (("grid", 13), "not prime"),
        (("er", 16, 0.01), "SPARSITY to 0.0625"),
        (("expander", 9, 1 / 3), "SPARSITY to 0.444444"),
        (("communities", 16, 0.9), "do not fit within"),
        (("ba", 16, 0.9), "half dense"),
        (("file",), "set RGRAPH.FILE"),
    ],
)
def test_impossible_graphs_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        make(*arguments)


def test_a_graph_without_a_seed_cannot_differ_by_block():
    with pytest.raises(InputError, match="only one graph"):
        fit("digits/mlp", "RGRAPH.MESSAGE_TYPE cycle RGRAPH.KEEP_GRAPH false")
