import csv
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from relgraph import InputError, draw_graph, ws_flex
from relgraph.config.variants import shipped_catalogs
from relgraph.graphs.graph import Wiring
from relgraph.graphs.sampling import sample_graphs


def rows_of(text):
    lines = (line for line in text.splitlines() if not line.startswith("#"))
    return [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(lines)]


def assert_measures_are_true(row):
    graph = ws_flex(int(row["nodes"]), row["sparsity"], row["p"], int(row["graph_seed"]))
    graph = graph.to_networkx()
    measured = nx.average_clustering(graph), nx.average_shortest_path_length(graph)
    assert (row["clustering"], row["path_length"]) == pytest.approx(measured, abs=1e-6)


def filled_cells(rows):
    """On the paper's grid."""
    points = [[row[name] for row in rows] for name in ("clustering", "path_length")]
    assert min(row["sparsity"] for row in rows) >= 0.125
    return np.count_nonzero(np.histogram2d(*points, 135, [(0, 1), (1, 4.5)])[0])


def test_a_sample_is_seeded_true_to_its_rows_and_usable(cli):
    words = ("graphs", "sample", "--nodes", 16, "--size", 10, "--candidates", 600)
    assert cli(*words, "--out", "mine.csv").status == 0
    text = Path("mine.csv").read_text()
    assert text == cli(*words).out != cli(*words, "--seed", 1).out
    for row in rows_of(text):
        assert_measures_are_true(row)
    fits = cli("fit", "--cfg", "digits/mlp", "--graphs", "mine.csv", "--json").json_lines()
    assert len({fit["graph"] for fit in fits}) == 10
    assert "exists already" in cli(*words, "--out", "mine.csv").refusal()


def test_a_sample_is_spread_out():
    points = [(s.clustering, s.path_length / 3.5) for s in sample_graphs(64, 20, candidates=1500)]
    assert pdist(points).min() > 0.08


def test_more_graphs_than_exist_are_refused():
    with pytest.raises(InputError, match="found only"):
        sample_graphs(5, 100, candidates=500)


@pytest.mark.parametrize("name", shipped_catalogs())
def test_shipped_catalogues_are_what_they_say(name):
    rows = rows_of(shipped_catalogs()[name].read_text())
    assert name in (f"ws{rows[0]['nodes']:g}_{len(rows)}", "ws64_all")
    for row in rows[:: len(rows) // 6]:
        assert_measures_are_true(row)
    assert name != "ws64_all" or filled_cells(rows) >= 3942


@pytest.mark.slow
def test_sampling_fills_as_many_cells_as_the_paper(cli):
    assert filled_cells(rows_of(cli("graphs", "sample", "--seed", 1).out)) >= 3942


def test_a_drawing_shows_every_edge_and_the_mask(cli):
    graph = ws_flex(16, 0.25, 0.3)
    graph.name = r"costs $\x$ 5"
    figure = draw_graph(graph, 40)
    figure.savefig("direct.png")
    assert len(figure.axes[0].collections[0].get_segments()) == 32
    assert np.array_equal(figure.axes[1].images[0].get_array(), Wiring(graph).mask(40, 40))
    assert cli("graphs", "draw", "--cfg", "digits/mlp", "--directed", "--out", "g.pdf").status == 0
    assert Path("g.pdf").read_bytes().startswith(b"%PDF")
