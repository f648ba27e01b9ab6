import math
import warnings

import networkx as nx
import numpy as np
import pytest
from hypothesis import given

from relgraph import Graph, InputError, measure_graph, ws_flex
from relgraph.graphs.measures import path_length
from tests.helpers import graphs


@given(graphs(max_nodes=12))
def test_measures_are_networkxs_on_any_graph(graph):
    theirs, measures = graph.to_networkx(), measure_graph(graph)
    undirected, pairs = theirs.to_undirected(), graph.nodes * (graph.nodes - 1)
    steps = [n for _, row in nx.all_pairs_shortest_path_length(theirs) for n in row.values() if n]
    degrees = [degree for _, degree in (theirs.in_degree if graph.directed else theirs.degree)]
    is_connected = nx.is_connected(undirected)
    expected = {
        "edges": theirs.number_of_edges(),
        "components": nx.number_connected_components(undirected),
        "degree_mean": np.mean(degrees),
        "degree_std": np.std(degrees),
        "clustering": nx.average_clustering(theirs),
        "path_length": np.mean(steps or [0]),
        "diameter": max(steps, default=0),
        "efficiency": sum(1 / n for n in steps) / pairs,
        "algebraic_connectivity": nx.laplacian_spectrum(undirected)[1],
        "spectral_gap": nx.normalized_laplacian_spectrum(undirected)[1] if is_connected else 0,
    }
    assert {name: measures[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    with warnings.catch_warnings(action="ignore"):
        assortativity = nx.degree_assortativity_coefficient(theirs) if steps else math.nan
    if measures["assortativity"] is not None or math.isfinite(assortativity):
        assert (measures["assortativity"] or 0) == pytest.approx(assortativity, abs=1e-6)


def test_large_sparse_graphs_have_networkxs_path_length():
    graph = ws_flex(200, 0.02, 0.1)
    assert path_length(graph) == pytest.approx(nx.average_shortest_path_length(graph.to_networkx()))


@pytest.mark.parametrize(
    ("graph", "name", "value"),
    [
        (nx.complete_graph(5), "entropy", 2),
        (nx.star_graph(8), "entropy", 1.5),
        (nx.complete_graph(5), "curvature", 5 / 8),
        (nx.cycle_graph(8), "curvature", 0),
        (nx.hypercube_graph(3), "curvature", 1 / 3),
        (nx.star_graph(4), "curvature", 1 / 4),
        (nx.cycle_graph(8, nx.DiGraph), "path_length", 4),
        (nx.disjoint_union(nx.complete_graph(4), nx.complete_graph(4)), "modularity", 0.5),
        (nx.disjoint_union(nx.complete_graph(4), nx.complete_graph(4)), "curvature", 2 / 3),
        (nx.barbell_graph(5, 0), "modularity", 20 / 21 - 0.5),
        (nx.cycle_graph(8), "assortativity", None),
        (nx.empty_graph(3), "modularity", None),
        (nx.empty_graph(3), "curvature", None),
    ],
)
def test_closed_forms(graph, name, value):
    assert measure_graph(graph, curvature=True)[name] == pytest.approx(value, abs=1e-7)


def test_curvature_has_a_size_limit():
    with pytest.raises(InputError, match="44,850 edges"):
        measure_graph(Graph(np.ones((300, 300))), curvature=True)


def test_the_command_measures_a_file_a_config_or_keys(cli, write):
    file = write("square.txt", "a b\nb c\nc d\nd a\n")
    (ring,) = cli("graphs", "measure", file, "--json").json_lines()
    assert (ring["nodes"], ring["edges"], ring["path_length"]) == (4, 4, pytest.approx(4 / 3))
    (arcs,) = cli("graphs", "measure", "--json", "--directed", file).json_lines()
    assert arcs["path_length"] == 2
    keys = ("RGRAPH.MESSAGE_TYPE", "cycle", "RGRAPH.GROUP_NUM=4")
    assert cli("graphs", "measure", "--json", *keys).json_lines() == [ring]
    assert "0.448" in cli("graphs", "measure", "--cfg", "cifar10/mlp_best").out
