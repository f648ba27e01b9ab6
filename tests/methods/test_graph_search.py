import itertools
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relgraph
from relgraph.graphs.generators import strongest_connected
from relgraph.methods.graph_search import Gates
from relgraph.plan import Flatten, Linear, chain, normed
from tests.helpers import tiny_words

NODES = 12
RING = np.random.default_rng(1).permutation(NODES)
PLANTED = relgraph.Graph.from_edges(NODES, zip(RING, np.roll(RING, 1), strict=True))


def planted_data(root):
    """The label is the sign of a sum, over the planted edges, of the product of two features."""
    features = np.random.default_rng(0).normal(size=(6000, NODES)).astype(np.float32)
    total = sum(
        (-1) ** n * features[:, a] * features[:, b] for n, (a, b) in enumerate(PLANTED.edges)
    )
    return {"x": features, "y": (total > 0).astype(int)}


def wired_on_the_features(spec):
    """With a dense stem, no node would stand for any feature."""
    (width,) = spec.stage_widths(1)
    hidden = normed(Linear(NODES, width, spec.wire(0)))
    return chain(flatten=Flatten(), hidden=hidden, classifier=Linear(width, 2, bias=True))


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_a_planted_wiring_is_recovered_far_beyond_chance(registry, seed):
    relgraph.register_dataset("planted", planted_data)
    relgraph.register_family("shallow", wired_on_the_features)
    settings = {"MODEL.TYPE": "shallow", "TRAIN.DATASET": "planted", "OPTIM.MAX_EPOCH": 10}
    settings |= {"RGRAPH.GROUP_NUM": NODES, "RGRAPH.SPARSITY": 2 / NODES, "RGRAPH.DIM_LIST": [40]}
    settings["RGRAPH.SEED_GRAPH"] = seed
    graph = relgraph.search(relgraph.load_config("digits/search", settings))
    # A random graph has 2.2 of the 12, and 9 or more less than once in 800,000.
    assert len(graph.edges) == 12
    assert len(set(graph.edges) & set(PLANTED.edges)) >= 9


@given(st.integers(0, 2**16), st.integers(4, 9))
def test_the_kept_edges_are_the_best_that_connect(seed, edges):
    scores = np.random.default_rng(seed).normal(size=(5, 5))
    scores += scores.T
    choices = itertools.combinations(itertools.combinations(range(5), 2), edges)
    connected = (c for c in choices if len(nx.Graph(c)) == 5 and nx.is_connected(nx.Graph(c)))
    best = max(connected, key=lambda choice: sum(scores[pair] for pair in choice))
    assert strongest_connected(scores, edges, "g").edges == list(best)


@pytest.mark.parametrize("temperature", [1, 0.2])
def test_the_gates_keep_to_the_budget_in_value_and_gradient(temperature):
    gates = Gates(6, 7, torch.device("cpu"))
    gates.scores.data = torch.linspace(-2, 3, 15)
    total = gates.opened(temperature).triu(1).sum()
    assert total.item() == pytest.approx(7, abs=1e-3)
    assert torch.autograd.grad(total, gates.scores)[0].abs().max() < 1e-5


def test_the_command_writes_a_graph_that_trains_and_never_sees_held_out_images(cli):
    rng = np.random.default_rng(0)
    train = {"x_train": rng.normal(size=(600, 6)), "y_train": np.arange(600) % 2}
    words = tiny_words({"TRAIN.DATASET": "npz", "MATCH.TOLERANCE": 0.1, "TRAIN.BATCH_SIZE": 64})
    for name in ("a", "b"):
        np.savez(name, **train, x_test=rng.normal(size=(50, 6)), y_test=np.arange(50) % 2)
        outcome = cli("search", *words, "DATA.ROOT", f"{name}.npz", "--out", f"{name}.csv")
    assert Path("a.csv").read_text() == Path("b.csv").read_text()
    graph = relgraph.read_graph("a.csv").to_networkx()
    assert (len(graph), len(graph.edges), nx.is_connected(graph)) == (16, 32, True)
    assert "--cfg digits/mlp" in outcome.out
    assert cli("train", *words, "DATA.ROOT", "a.npz", "RGRAPH.FILE", "a.csv").status == 0
    assert "a.csv" in cli("search", *words, "--out", "a.csv").refusal()


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("RGRAPH.SPARSITY=0.08", "15 to 119"),
        ("RGRAPH.DIRECTED=true", "RGRAPH.DIRECTED"),
        ("RGRAPH.ENABLED=false", "RGRAPH.ENABLED"),
        ("SEARCH.PORTION=0.99", "SEARCH.PORTION"),
        ("OPTIM.BASE_LR=1e9", "OPTIM.BASE_LR"),
    ],
)
def test_a_search_that_cannot_work_is_refused(cli, override, complaint):
    assert complaint in cli("search", *tiny_words(), override, "--out", "g.csv").refusal()
    assert not Path("g.csv").exists()
