"""Real sweeps and runs as the input of an analysis."""

import json
import shutil
import statistics
from pathlib import Path

import pandas as pd
import pytest

import relgraph
from relgraph import analysis
from relgraph.report.conclusions import task_caveats
from tests.helpers import REPOSITORY, metrics_of, tiny_config
from tests.sweeping import sweep_in_process

QUICK = {"OPTIM.MAX_EPOCH": 1, "TENSORBOARD": False, "LOG_DEST": "file", "MATCH.TOLERANCE": 0.05}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    catalog = folder / "graphs.csv"
    catalog.write_text("name,nodes,sparsity,p,graph_seed\na,8,0.5,0.2,1\nb,8,0.3,0.9,2\n")
    words = ("--graphs", catalog, "--seeds", 1, 2, "--controls", "mask")
    sweep_in_process(*words, OUT_DIR=folder / "runs", OPTIM__MAX_EPOCH=2)
    return folder / "runs"


@pytest.fixture
def sweep(swept):
    return Path(shutil.copytree(swept, "runs"))


def run_of(name, seed):
    return next(Path("runs").glob(f"*/{name}-????????????/seed{seed}"))


def train(overrides, graph=None):
    (result,) = relgraph.train(relgraph.fit(tiny_config(QUICK | overrides), graph))
    return result


def test_every_number_is_that_of_the_runs_own_files(sweep):
    results = analysis.read_results(sweep)
    assert len(results.runs) == 10
    for run in results.runs.itertuples():
        record = json.loads(Path(run.folder, "result.json").read_text())
        for name in ("top1_err", "flops", "params", "gap", "clustering", "path_length", "graph"):
            assert getattr(run, name) == pytest.approx(record[name])
        assert (run.control_of, run.widths) == (
            record.get("control_of", ""),
            str(record["dim_list"]),
        )
    curve = results.curves.query("graph == 'a' and train_seed == 2")["top1_err"]
    assert curve.tolist() == [line["top1_err"] for line in metrics_of(run_of("a", 2))]
    errors = [metrics_of(run_of("a-mask", seed))[-1]["top1_err"] for seed in (1, 2)]
    controls = analysis.controls_table(results).set_index("graph")
    assert controls["control_err"]["a"] == pytest.approx(statistics.mean(errors))


def test_a_sweep_reads_alike_without_its_plan_or_in_parts(sweep):
    whole = analysis.read_results(sweep).runs
    parts = analysis.read_results(*sweep.glob("digits*/*"), run_of("a", 1) / "result.json")
    pd.testing.assert_frame_equal(parts.runs, whole)
    assert len(analysis.read_results(run_of("a", 1).parent).runs) == 2
    shutil.rmtree(sweep / "sweeps")
    pd.testing.assert_frame_equal(analysis.read_results(sweep).runs, whole)


def test_a_report_reads_like_its_sweep(sweep, cli):
    assert cli("analyze", sweep, "--out", "runs/report", "--measure", "entropy").status == 0
    original = analysis.read_results(sweep, measures=["entropy"])
    again = analysis.read_results("runs/report")
    pd.testing.assert_frame_equal(again.runs, original.runs)
    pd.testing.assert_frame_equal(again.curves, original.curves)
    assert len(analysis.read_results(sweep, "runs/report").runs) == 10


def test_an_unfinished_sweep_states_every_run_that_it_lacks(sweep):
    shutil.rmtree(run_of("a", 1))
    for name, seed in (("a", 2), ("b", 1), ("b", 2)):
        (run_of(name, seed) / "result.json").unlink()
    with (run_of("a", 2) / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"epoch": 3, "to')
    (run_of("b", 1) / "pruned.json").write_text("{}")
    (run_of("b", 2) / "failure.json").write_text('{"format_version": 1, "error": "full"}')
    (run_of("dense", 2) / "result.json").write_text("{")
    results = analysis.read_results(sweep)
    stated = " ".join([*task_caveats(results.task()), *results.notes])
    for words in (
        "not started (a seed 1)",
        "unfinished (a seed 2)",
        "halving (b seed 1)",
        "failed (b seed 2, dense seed 2)",
        "result.json is damaged",
    ):
        assert words in stated
    assert analysis.graph_table(results).empty
    assert analysis.write_report(results, "report").exists()


def test_a_diverged_run_is_listed_without_an_error():
    train({"OPTIM.BASE_LR": 1e9})
    runs = analysis.read_results("runs").runs
    assert runs["status"].tolist() == ["diverged"]
    assert runs["top1_err"].isna().all()


def test_single_runs_form_tasks_by_their_settings():
    dense = train({"RGRAPH.ENABLED": False})
    tight = train({"MATCH.METHOD": "tight"})
    faster = train({"OPTIM.BASE_LR": 0.01})
    larger = train({"MATCH.TARGET": "20k"})
    summary = analysis.summary_table(analysis.read_results("runs"))
    assert sorted(summary["best_err"]) == sorted(run.top1_err for run in (tight, faster, larger))
    (with_baseline,) = summary.dropna(subset="baseline_err").itertuples()
    assert (with_baseline.baseline_err, with_baseline.best_err) == (dense.top1_err, tight.top1_err)
    assert sum("OPTIM.BASE_LR=0.01" in name for name in summary.index) == 1
    assert sum("20k FLOPs" in name for name in summary.index) == 1


def test_two_graphs_of_one_name_stay_apart():
    for seed in (1, 2):
        graph = relgraph.Graph(relgraph.ws_flex(8, 0.4, 0.9, seed).adjacency, "mine")
        train({"RGRAPH.SEED_TRAIN_START": seed, "RGRAPH.SEED_TRAIN_END": seed + 1}, graph)
    graphs = analysis.graph_table(analysis.read_results("runs"))
    assert graphs["seeds"].tolist() == [1, 1]
    assert graphs.index.str.fullmatch("mine #[0-9a-f]{6}").all()


@pytest.mark.parametrize("version", [1, 2])
def test_stored_runs_of_every_format_version_are_read(version):
    runs = analysis.read_results(REPOSITORY / f"tests/stored_runs/v{version}").runs
    assert sorted(runs["status"]) == ["finished", "unfinished"]


def test_a_folder_without_results_is_refused(cli):
    Path("empty").mkdir()
    assert "empty holds no results" in cli("analyze", "empty", "--out", "report").refusal()
    assert "cannot read missing" in cli("analyze", "missing", "--out", "report").refusal()
    assert not Path("report").exists()
