"""Real training processes, for tests that signal or kill them."""

import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from relgraph.training.learner import Learner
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


class Forked(multiprocessing.context.ForkServerProcess):
    """A server that has torch imported forks this process, which saves seconds on each."""

    def start(self):
        slow_imports = ["tests.sweeping", "torch._dynamo", "torch.utils.tensorboard"]
        multiprocessing.set_forkserver_preload(slow_imports)
        self.environment = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        super().run()


def fork(target, *arguments):
    process = Forked(target=target, args=arguments)
    process.start()
    return process


def exit_status(process):
    process.join(TIMEOUT)
    return process.exitcode


def fork_instead_of_spawning(monkeypatch):
    """The ranks and workers that relgraph spawns from this process are forked instead."""
    monkeypatch.setattr(multiprocessing.context.SpawnContext, "Process", Forked)


def signal_at(kind, count, number=signal.SIGKILL):
    """This process signals itself in its `count`-th "step" or "write". Returns their counter."""
    torch.set_num_threads(1)
    owner, name = (Learner, "step") if kind == "step" else (os, "fsync")
    original, calls = getattr(owner, name), itertools.count(1)

    def signalling(*arguments):
        if next(calls) == count:
            if kind == "write":  # Leave the file half written.
                os.ftruncate(arguments[0], os.fstat(arguments[0]).st_size // 2)
            os.kill(os.getpid(), number)
        return original(*arguments)

    setattr(owner, name, signalling)
    return calls
