"""What a sweep says of runs that take long."""

from types import SimpleNamespace

import pytest

from relgraph import fit, train
from relgraph.runs.folder import RunFolder
from relgraph.runs.states import latest_progress
from relgraph.sweeps import progress
from relgraph.sweeps.work import Work
from relgraph.training import console
from tests.helpers import tiny_config


def test_progress_is_read_from_a_real_log_between_evaluations(cli, monkeypatch):
    monkeypatch.setattr(console, "MAX_SILENT_SECONDS", -1)
    pausing = {"OPTIM.MAX_EPOCH": 10, "TRAIN.EVAL_PERIOD": 10, "TRAIN.STOP_AFTER_EPOCHS": 2}
    folder = RunFolder(train(tiny_config(pausing | {"LOG_PERIOD": 1}))[0].folder)
    assert latest_progress(folder).epochs == 2
    assert "paused: runs" in cli("status", "runs").out
    with folder.locked():
        assert "seed1: epoch  2/10  train loss" in cli("status", "runs").out
    log = folder.log.read_text()
    folder.log.write_text(log[: log.rindex("step 4/5")])  # With half a line at its end.
    assert latest_progress(folder).epochs == pytest.approx(1.6)


def test_the_time_left_counts_only_the_epochs_that_this_command_trains(capsys, monkeypatch, write):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    model = fit(tiny_config({"OPTIM.MAX_EPOCH": 100}))
    logs = write("resumed/log.txt", "epoch  50/100\n"), write("waiting/log.txt", "")
    works = [Work(model, 1, RunFolder(log.parent), None, 7.0) for log in logs]
    with progress.Display(works) as display:
        for clock.now, epoch in ((60, 51), (600, 60), (660, 61)):
            logs[0].write_text(f"epoch  {epoch}/100  train loss 1\n")
            display.tick(works)
    # Ten epochs took ten minutes, and 40 + 100 are left.
    assert capsys.readouterr().out == "[0/2, ETA 2.3 h] resumed: epoch  60/100  train loss 1\n"
