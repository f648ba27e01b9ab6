"""A result is never found again, or pooled, for inputs that have changed."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import relgraph
from relgraph import analysis, load_config, load_run, plan, train
from relgraph.models.families import FAMILIES
from relgraph.runs.identity import model_contents
from relgraph.sweeps import running
from tests.helpers import REPOSITORY, tiny_config
from tests.sweeping import InProcess, sweep_words

pytestmark = pytest.mark.usefixtures("registry", "in_process")
DENSE = {"RGRAPH.ENABLED": False, "TENSORBOARD": False}


def runs_by_task(folder="runs"):
    runs = analysis.read_results(folder).runs.query("status == 'finished'")
    return sorted(runs.groupby("task").size())


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize(("seed", "tasks"), [(1, [2]), (2, [1, 1])], ids=["same", "replaced"])
def test_initial_weights_count_by_their_content(seed, tasks, partial):
    def start_from(seed, values):
        model = relgraph.build_model(relgraph.fit(tiny_config(DENSE)), seed)
        torch.save(model.state_dict(), "pre.pt")
        train(tiny_config({"TRAIN.WEIGHTS": "pre.pt", "TRAIN.PARTIAL_WEIGHTS": partial} | values))

    start_from(1, DENSE)
    complete = {"RGRAPH.MESSAGE_TYPE": "complete", "RGRAPH.GROUP_NUM": 4}
    second_seed = DENSE | {"RGRAPH.SEED_TRAIN_START": 2, "RGRAPH.SEED_TRAIN_END": 3}
    start_from(seed, complete if partial else second_seed)
    assert runs_by_task() == tasks


def save_arrays(classes=("cat", "dog"), seed=0):
    x = np.random.default_rng(seed).normal(size=(300, 8, 8))
    np.savez("d.npz", x=x, y=np.arange(300) % 2, classes=classes)
    return {"TRAIN.DATASET": "npz", "DATA.ROOT": "d.npz", "MATCH.TOLERANCE": 0.1}


def save_folders():
    for number in range(12):
        folder = Path("photos", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 0)).save(folder / f"{number}.png")
    return DENSE | {"TRAIN.DATASET": "folder", "DATA.ROOT": "photos", "TRAIN.BATCH_SIZE": 5}


def test_corrected_class_names_give_a_new_run():
    train(tiny_config(save_arrays() | DENSE))
    (result,) = train(tiny_config(save_arrays(("dog", "cat")) | DENSE))
    assert load_run(result.folder).classes == ("dog", "cat")
    train(tiny_config(values := save_folders()))
    Path("photos/b").rename("photos/bee")
    assert load_run(train(tiny_config(values))[0].folder).classes == ("a", "bee")
    assert runs_by_task() == [1, 1, 1, 1]


def test_one_changed_file_of_a_huge_set_gives_a_new_run(monkeypatch):
    monkeypatch.setattr("relgraph.datasets.dataset.MAX_DIGESTED_BYTES", 1)
    monkeypatch.setattr("relgraph.datasets.images.MAX_REREAD_BYTES", 1)
    config = tiny_config(save_folders())
    first, again = (train(config)[0].folder for _ in range(2))
    Image.new("RGB", (4, 4), "blue").save("photos/b/7.png")
    assert first == again != train(config)[0].folder


def mlp(activation=nn.ReLU, after=lambda model: None):
    def factory(widths):
        layers = nn.Linear(64, widths[0]), activation(), nn.Linear(widths[0], 10)
        after(model := nn.Sequential(nn.Flatten(), *layers))
        return model

    return factory


class HandMadeReLU(nn.Module):
    def forward(self, values):
        return torch.relu(values)


class DoubledGradient(nn.Module):
    def forward(self, values):
        if values.requires_grad:
            values.register_hook(lambda gradient: 2 * gradient)
        return torch.relu(values)


def code_of(factory):
    relgraph.register_model("mine", factory)
    return model_contents(relgraph.fit(tiny_config(DENSE | {"MODEL.TYPE": "mine"})))["model"]


def test_a_model_is_known_by_what_it_computes():
    edits = [
        mlp(),
        mlp(nn.Sigmoid),
        mlp(lambda: nn.LeakyReLU(0.1)),
        mlp(lambda: nn.LeakyReLU(0.2)),
        mlp(lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.1))),
        mlp(lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.2))),
        mlp(DoubledGradient),
        mlp(after=lambda model: nn.init.zeros_(model[3].weight)),
        mlp(after=lambda model: model[1].requires_grad_(False)),
        mlp(after=lambda model: model[3].bias.data.copy_(torch.tensor([1.0] * 10))),
        mlp(after=lambda model: model[3].bias.data.copy_(torch.tensor([2.0] * 10))),
    ]
    codes = list(map(code_of, edits))
    assert len(set(codes)) == len(edits)
    torch.manual_seed(5)
    assert list(map(code_of, edits)) == codes
    assert code_of(mlp(HandMadeReLU)) == codes[0]


def test_an_edited_model_is_trained_again_and_not_pooled(caplog):
    values = DENSE | {"MODEL.TYPE": "mine"}
    relgraph.register_model("mine", mlp())
    (old,) = train(tiny_config(values))
    relgraph.register_model("mine", mlp(nn.Sigmoid))
    new, _ = train(tiny_config(values | {"RGRAPH.SEED_TRAIN_END": 3}))
    assert new.record["test_loss"] != old.record["test_loss"]
    assert runs_by_task() == [1, 2]
    load_run(old.folder)
    assert str(old.folder) in caplog.text


def test_an_edited_family_is_trained_again():
    folders = set()
    for kind in ("relu", "swish", "relu"):

        def family(spec, kind=kind):
            return plan.chain(body=FAMILIES["mlpnet"].plan(spec), last=plan.Activation(kind))

        relgraph.register_family("mine", family)
        folders.add(train(tiny_config(DENSE | {"MODEL.TYPE": "mine"}))[0].folder)
    assert len(folders) == 2


def test_each_seed_keeps_the_graph_file_that_it_trained_on(write):
    def edit(record):
        write("g.csv", "0,1\n1,2\n2,3\n3,0\n0,2")

    ring = write("g.csv", "0,1\n1,2\n2,3\n3,0").read_bytes()
    values = {"RGRAPH.FILE": "g.csv", "RGRAPH.SEED_TRAIN_END": 3, "MATCH.TOLERANCE": 0.1}
    results = train(tiny_config(values), edit)
    assert [(result.folder / "input/g.csv").read_bytes() for result in results] == [ring, ring]


def test_data_that_changes_after_planning_fails_its_runs_in_their_planned_folders(cli, monkeypatch):
    words = sweep_words(**save_arrays())
    with monkeypatch.context() as patch:
        patch.setattr(running, "LocalPool", lambda slots: save_arrays(seed=1) and InProcess(slots))
        assert cli(*words).status == 1
    assert (len(list(Path().rglob("failure.json"))), list(Path().rglob("run.json"))) == (2, [])
    assert (cli(*words).status, runs_by_task()) == (0, [2])


@pytest.mark.parametrize("file", ["result.json", "run.json", "metrics.jsonl"])
def test_one_damaged_run_stops_no_other(cli, file):
    cli(*sweep_words("--seeds", 1))
    (damaged := next(Path().rglob(f"dense-*/seed1/{file}"))).write_text("" if "s" in file else "{")
    outcome = cli(*sweep_words("--seeds", 1, 2))
    assert len(list(Path().rglob("seed2/result.json"))) == 2
    assert outcome.status == (file != "metrics.jsonl")
    assert (str(damaged) in outcome.out) == (file != "metrics.jsonl")


def test_one_config_that_cannot_be_fitted_stops_no_other(cli, write):
    write("bad.yaml", "_BASE_: digits/resnet")
    outcome = cli(*sweep_words("--cfg", "bad.yaml"))
    assert ("skipped bad" in outcome.out, runs_by_task()) == (True, [2])


class TestVersion1:
    """Its sweep of a registered model on named classes, which recorded a digest of neither."""

    SWEEP = "sweep", "--cfg", "own.yaml", "--seeds", 1, 2

    @pytest.fixture(autouse=True)
    def stored(self):
        shutil.copytree(REPOSITORY / "tests/stored_sweeps/v1_own_model", ".", dirs_exist_ok=True)
        runpy.run_path("own.py")
        return {file: file.read_bytes() for file in Path().rglob("result.json")}

    def test_unchanged_inputs_are_found_and_pooled(self, cli, stored):
        assert cli(*self.SWEEP).status == 0
        assert set(Path().rglob("seed1/result.json")) == set(stored)
        assert runs_by_task() == [4]
        train(load_config("own.yaml", "RGRAPH.SPARSITY 0.75"))
        assert runs_by_task() == [5]
        assert {file: file.read_bytes() for file in stored} == stored
        (summary,) = cli("status", "runs", "--json").json_lines()
        assert (summary["pending"], summary["problems"]) == (0, [])

    def test_an_interrupted_sweep_is_completed(self, cli):
        shutil.rmtree(next(Path().rglob("ws-*")))
        next(Path().rglob("result.json")).unlink()
        assert (cli(*self.SWEEP).status, runs_by_task()) == (0, [4])
        assert len(analysis.read_results("runs").runs) == 4

    def test_edited_code_is_not_pooled_and_the_old_runs_still_open(self, cli, stored):
        Path("own.py").write_text(Path("own.py").read_text().replace("ReLU", "Sigmoid"))
        runpy.run_path("own.py")
        assert (cli(*self.SWEEP).status, runs_by_task()) == (0, [2, 4])
        assert all(load_run(file.parent).classes == ("low", "high") for file in stored)

    def test_renamed_classes_are_not_pooled(self, cli):
        np.savez("data.npz", **dict(np.load("data.npz")) | {"classes": ["lo", "hi"]})
        assert (cli(*self.SWEEP).status, runs_by_task()) == (0, [2, 4])

    def test_eval_gives_its_recorded_loss(self, cli, stored):
        for file, content in stored.items():
            (scores,) = cli("eval", file.parent, "--json").json_lines()
            assert scores["test_loss"] == pytest.approx(json.loads(content)["test_loss"], rel=1e-4)
