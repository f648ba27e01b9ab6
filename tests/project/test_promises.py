"""What users' programs and folders may rely on. Single stored runs are in test_saved_runs."""

import json
import shutil
from pathlib import Path

import pytest

from relgraph import analysis
from scripts.public_surface import surface
from tests.helpers import REPOSITORY

SWEEP = "--graphs sweep.csv --seeds 1 --controls mask"


def test_the_public_surface_is_the_promised_one():
    """`make docs` records an addition. No line may lose a name, an argument or a default."""
    assert list(surface()) == (REPOSITORY / "tests/public_surface.txt").read_text().splitlines()


@pytest.fixture
def stored_sweep():
    """Version 1, after `relgraph sweep ... --halving 1` and `relgraph robustness runs`."""
    shutil.copytree(REPOSITORY / "tests/stored_sweeps/v1", ".", dirs_exist_ok=True)


def test_a_stored_sweep_is_reported_whole(cli, stored_sweep):
    assert "5 runs: 3 done, 0 running, 0 pending, 2 pruned" in cli("status", "runs").out
    runs = analysis.read_results("runs", error="corrupted_err").runs
    assert sorted(runs["role"]) == ["baseline", "graph", "graph", "mask", "mask"]
    for run in runs.query("status == 'finished'").itertuples():
        study = json.loads(Path(run.folder, "robustness/corrupted.json").read_text())
        assert run.corrupted_err == study["errors"]["noise"]["3"]
    reported = analysis.read_results("report").runs
    assert reported["top1_err"].tolist() == pytest.approx(runs["top1_err"].tolist())


def test_a_stored_sweep_goes_on_where_it_was_pruned(cli, stored_sweep):
    output = cli("sweep", "--cfg", "sweep.yaml", *SWEEP.split(), "LAUNCH.WORKERS", 1).out
    assert "2 left to train, 2 of them begun" in output
    assert "5 runs: 5 done" in output
    assert sum("resuming after epoch 1" in f.read_text() for f in Path().rglob("log.txt")) == 5
