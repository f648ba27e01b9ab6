"""Real training processes, for tests that signal or kill them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(REPOSITORY)}
TIMEOUT = 180


def start(*command, env=None):
    """In a process group of its own, with both streams in one pipe."""
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=ENVIRONMENT | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    """The output. The pipe closes only when every descendant is gone too."""
    output = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == status, output
    return output


def wait_for(condition, is_alive):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert is_alive() or condition()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def only_run(out_dir="runs"):
    (manifest,) = Path(out_dir).rglob("run.json")
    return manifest.parent


def result_of(folder):
    return json.loads((folder / "result.json").read_text())
