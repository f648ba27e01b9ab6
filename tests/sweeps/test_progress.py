"""What a sweep says of runs that take long."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from relgraph import fit, train
from relgraph.runs.folder import RunFolder, write_json
from relgraph.sweeps import progress
from relgraph.sweeps.plan import SweepRun
from relgraph.training import sinks
from tests.helpers import tiny_config


def test_progress_is_recorded_between_evaluations(cli, monkeypatch):
    monkeypatch.setattr(sinks, "MAX_SILENT_SECONDS", -1)
    monkeypatch.setattr(sinks, "RECORD_SECONDS", -1)
    seen = []

    def watched(path, record):
        write_json(path, record)
        seen.append(RunFolder(path.parent).read_progress().epochs)

    monkeypatch.setattr(sinks, "write_json", watched)
    pausing = {"OPTIM.MAX_EPOCH": 10, "TRAIN.EVAL_PERIOD": 10, "TRAIN.STOP_AFTER_EPOCHS": 2}
    folder = RunFolder(train(tiny_config(pausing | {"LOG_PERIOD": 1}))[0].folder)
    assert sorted(set(seen) - {0}) == pytest.approx([step / 5 for step in range(1, 11)])
    folder.log.unlink()
    assert folder.read_progress().epochs == 2
    assert "paused: runs" in cli("status", "runs").out
    with folder.locked():
        assert "seed1: epoch  2/10  train loss" in cli("status", "runs").out


def test_the_time_left_counts_only_the_epochs_that_this_command_trains(capsys, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    model = fit(tiny_config({"OPTIM.MAX_EPOCH": 100}))
    folders = RunFolder(Path("resumed")), RunFolder(Path("waiting"))

    def reach(epoch):
        write_json(folders[0].progress, {"epochs": epoch, "line": f"epoch {epoch}"})

    folders[0].path.mkdir()
    reach(50)
    works = [SweepRun(model, 1, folder, None, 7.0, folder.path.name) for folder in folders]
    display = progress.Display(works)
    with display.bar:
        for clock.now, epoch in ((60, 51), (600, 60), (660, 61)):
            reach(epoch)
            display.tick(works)
    # Ten epochs took ten minutes, and 40 + 100 are left.
    assert capsys.readouterr().out == "[0/2, ETA 2.3 h] resumed seed 1: epoch 60\n"
