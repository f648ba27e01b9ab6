import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import relgraph
from relgraph import analysis
from tests.helpers import REPOSITORY, metrics_of, tiny_words


def test_fit_shows_widths_budget_gap_and_costs(cli):
    outcome = cli("fit", "--cfg", "cifar10/mlp_best", "--layers")
    assert outcome.status == 0
    for shown in ("[512] -> [1522]", "2,364,416", "stage1.block3.layer"):
        assert shown in outcome.out
    assert f"{3072 * 512 + 512 * 1522 + 2 * 1522**2 + 15220:,}" in outcome.out


def test_overrides_may_stand_anywhere(cli):
    words = ["MATCH.TARGET", "80k", "--cfg", "digits/mlp", "RGRAPH.UPPER=false", "--json"]
    (record,) = cli("fit", *words, '{"RGRAPH": {"DIM_FIRST": 64}}').json_lines()
    assert (record["target"], record["dim_first"]) == (80_000, 64)
    assert record["gap"] == (record["flops"] - 80_000) / 80_000 < 0


def test_a_catalogue_wires_a_dense_config_and_a_bad_graph_keeps_its_line(cli, write):
    rows = "nodes,sparsity,p,graph_seed\n64,0.128001,0.128063,4\n64,0.01,0,1\n64,1,0,1"
    words = ("fit", "--cfg", "cifar10/mlp_dense", "--graphs", write("g.csv", rows))
    outcome = cli(*words, "--json")
    assert [line.get("dim_list") for line in outcome.json_lines()] == [[1522], None, [512]]
    assert re.search("1 of 3.*g.csv, line 3", outcome.refusal())
    assert "[1522]" in cli(*words).out


def test_configs_lists_what_cfg_accepts(cli):
    names = [line.split()[0] for line in cli("configs").out.splitlines()]
    assert {"digits/mlp", "cifar10/mlp_best"} <= set(names)
    assert "ws64_52" in names
    assert not any("_base" in name for name in names)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["OPTIM.BASE_RL", "1"], "OPTIM.BASE_LR"),
        (["OPTIM.MAX_EPOCH", "many"], "OPTIM.MAX_EPOCH.*many"),
        (["OPTIM.BASE_LR", "-1e-4"], "OPTIM.BASE_LR.*-1e-4"),
        (["OPTIM.MAX_EPOCH"], "OPTIM.MAX_EPOCH"),
        (["--cfg", "digits/cnn"], "--cfg.*_BASE_"),
        (['{"OPTIM": 1'], "JSON"),
        (["NUM_GPUS", "4000", "TRAIN.BATCH_SIZE", "8000"], "NUM_GPUS.*4000"),
        (["TRAIN.ACCUMULATE", "5"], "TRAIN.BATCH_SIZE 64.*TRAIN.ACCUMULATE 5"),
        (["TRAIN.WEIGHTS", "absent.pt"], "TRAIN.WEIGHTS.*absent.pt"),
        (["--epochs", "3"], "--epochs"),
        (["RGRAPH.DIM_LIST", "[]"], "RGRAPH.DIM_LIST.* 1 "),
        (["RGRAPH.DIM_LIST", "[64, 64]"], "RGRAPH.DIM_LIST.* 1 "),
        (["RGRAPH.SPARSITY", "0.01"], "RGRAPH.SPARSITY.*0.125"),
        (["MODEL.NUM_CLASSES", "7"], "MODEL.NUM_CLASSES.* 10"),
        (["OUT_DIR", "file/runs"], "OUT_DIR file/runs"),
        (["TRAIN.BATCH_SIZE", "5000"], "1,442.*TRAIN.BATCH_SIZE"),
        (["DEVICE", "cuda:99"], "DEVICE.*cuda:99"),
        (["TRAIN.DATASET", "imagenet"], "DATA.ROOT.*train/.*val/"),
        (
            ["MODEL.TYPE", "cnn", "MODEL.LAYERS", "4", "RGRAPH.DIM_LIST", "32,32,32"],
            "MODEL.LAYERS.* 4.* 3",
        ),
        (["MODEL.TYPE", "resnet", "MODEL.DEPTH", "18"], "MODEL.DEPTH.*MODEL.FORM"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, write, words, cause):
    write("file", "")
    assert re.search(cause, cli("train", "--cfg", "digits/mlp", *words).refusal())
    assert [path.name for path in Path().iterdir()] == ["file"]


def test_the_main_job_runs_in_a_process_of_its_own_without_warnings():
    command = [sys.executable, "-m", "relgraph.fit_and_train", *tiny_words()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert "epoch 2/2" in done.stdout
    assert "\r" not in done.stdout
    (result,) = Path("runs").rglob("result.json")
    assert [line["epoch"] for line in metrics_of(result.parent)] == [0, 1, 2]


def test_fitting_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "relgraph", "fit", "--cfg", "digits/cnn"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "budget" in done.stdout
    assert "torch" not in done.stderr.split()


@pytest.mark.parametrize(
    "words",
    [
        "--help",
        "train --cfg digits/mlp TRAIN.ACCUMULATE 5",
        "sweep --cfg digits/mlp RGRAPH.DIM_LIST 8,8",
        "time --cfg digits/mlp MATCH.TARGET 1",
        "search --cfg digits/search --out g.csv RGRAPH.DIM_LIST 8,8",
        "eval STORED OPTIM.BASE_LR 1",
        "robustness STORED ROBUSTNESS.ADAPT all",
        "predict nowhere STORED/log.txt",
        "export nowhere --out m.pt2",
    ],
)
def test_help_and_refusals_import_nothing_slow(words):
    stored = str(REPOSITORY / "tests/stored_runs/v1/finished")
    command = [sys.executable, "-X", "importtime", "-m", "relgraph"]
    command += [word.replace("STORED", stored) for word in words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (0 if words == "--help" else 2)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "pandas", "scipy", "sklearn", "matplotlib", "networkx"}


def test_every_public_name_resolves():
    for name in set(relgraph.__all__) - {"__version__"}:
        assert getattr(relgraph, name).__name__ == name


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("OPTIM.LR 1", "OPTIM.BASE_LR"),
        ("OPTIM.EPOCHS 1", "OPTIM.MAX_EPOCH"),
        ("RGRAPH.DIM_LIST [1,024]", "024"),
        ("--budgets 500,000", "000"),
        ("SWEEP.GRID.MATCH.TARGET 50,000", "000"),
        ("--graphs many.csv --seeds " + " ".join(map(str, range(50))), "40,000 rows"),
    ],
    ids=lambda words: words[:20],
)
def test_a_slip_is_named(cli, write, words, named):
    write("many.csv", "nodes,sparsity,p,graph_seed\n" + "16,0.25,0.2,1\n" * 40_001)
    assert named in cli("sweep", "--cfg", "digits/mlp", *words.split()).refusal()


def test_a_mistyped_flag_gets_its_nearest(cli):
    assert "--seeds" in cli("sweep", "--cfg", "digits/mlp", "--seed", 1).refusal()


@pytest.mark.parametrize("module", [relgraph, analysis], ids=["relgraph", "analysis"])
def test_every_public_function_refuses_arguments_of_the_wrong_kind(module):
    for function in filter(inspect.isfunction, (getattr(module, n) for n in module.__all__)):
        needed = [
            p for p in inspect.signature(function).parameters.values() if p.default is p.empty
        ]
        with pytest.raises(relgraph.InputError):
            function(*(object() for _ in needed))
