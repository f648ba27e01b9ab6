"""`relgraph.sweep`, and reading what `train` returns."""

import json
from pathlib import Path

import networkx as nx
import pytest

import relgraph
from relgraph import InputError, analysis, train
from tests.helpers import TINY_RUN, tiny_config
from tests.processes import finish, start

SCRIPT = """
import networkx as nx, numpy as np, relgraph, torch
from torch import nn

class Mine(nn.Sequential):
    def __init__(self, widths):
        sizes = zip([4, *widths * 2], [*widths * 2, 2])
        super().__init__(nn.Flatten(), *(nn.Linear(*each) for each in sizes))

x = np.random.default_rng(0).normal(size=(400, 4))
relgraph.register_model("mine", Mine)
relgraph.register_dataset("signs", lambda root: {"x": x, "y": x[:, 0] > 0})
relgraph.register_generator("ring", lambda nodes, *_: nx.cycle_graph(nodes))
config = {"MODEL.TYPE": "mine", "TRAIN.DATASET": "signs", "RGRAPH.DIM_LIST": [64]}
config |= {"RGRAPH.MESSAGE_TYPE": "ring", "RGRAPH.GROUP_NUM": 4, "OPTIM.MAX_EPOCH": 3}
results = relgraph.sweep(config, "LAUNCH.WORKERS 1 DEVICE cpu", tune=2)
results.runs.to_json("runs.json")
"""


def test_what_an_unguarded_script_defines_reaches_the_workers(write):
    finish(start(write("script.py", SCRIPT)))
    runs = json.loads(Path("runs.json").read_text())
    assert list(runs["graph"].values()) == ["dense", "ring-4-0.5-0-1"]
    assert max(runs["top1_err"].values()) < 20


def test_a_sweep_takes_graphs_and_returns_only_its_own_runs(in_process):
    train(tiny_config({"OPTIM.MAX_EPOCH": 1}))
    options = {"seeds": range(1, 3), "controls": "mask", "budgets": ["20k"]}
    graphs = {"ring": nx.cycle_graph(8), "star": nx.star_graph(7)}
    planned = relgraph.sweep("digits/mlp", TINY_RUN, graphs=graphs, dry_run=True, **options)
    assert list(planned.runs["status"]) == ["not started"] * 10
    results = relgraph.sweep([tiny_config()], graphs=graphs, **options)
    assert list(results.runs["status"]) == ["finished"] * 10
    assert set(results.runs["graph"]) == {"dense", "ring", "ring-mask", "star", "star-mask"}
    assert list(analysis.controls_table(results)["graph"][1:].sort_values()) == ["ring", "star"]
    unnamed = relgraph.sweep(tiny_config(), graphs=list(graphs.values()), dry_run=True)
    assert list(unnamed.runs["graph"]) == ["dense", "graph1", "graph2"]
    with pytest.raises(InputError, match="graph 1"):
        relgraph.sweep(tiny_config(), graphs=["ws16_12"], seeds=None)
    with pytest.raises(InputError, match="graphs"):
        relgraph.sweep(tiny_config(), graphs=iter([]))


def test_what_train_returns_is_read_for_any_score():
    trained = [
        train(tiny_config({"RGRAPH.ENABLED": wired, "RGRAPH.SEED_TRAIN_END": 3}))
        for wired in (False, True)
    ]
    results = analysis.read_results(trained[0], *trained[1], error="test_loss")
    losses = [sum(result.record["test_loss"] for result in each) / 2 for each in trained]
    summary = analysis.summary_table(results).iloc[0]
    assert summary[["baseline_err", "best_err"]].tolist() == pytest.approx(losses)
    page = analysis.write_report(results, "report").read_text()
    assert f"{losses[0]:.4f}" in page
    assert f"{losses[0]:.2f}%" not in page
