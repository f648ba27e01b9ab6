"""The sweep of 12 graphs and 2 seeds that local and Slurm tests both must arrive at."""

import json
from pathlib import Path

import torch

from relgraph.launch.work import Worker
from tests.helpers import tiny_words
from tests.processes import start

RECIPE = {
    "OPTIM.MAX_EPOCH": 3,
    "TRAIN.BATCH_SIZE": 128,
    "MATCH.TOLERANCE": 0.05,
    "TENSORBOARD": False,
}


def sweep_words(*words, **overrides):
    return [
        "sweep",
        *tiny_words(RECIPE | {k.replace("__", "."): v for k, v in overrides.items()}),
        *words,
    ]


def start_sweep(*words, **overrides):
    return start("-m", "relgraph", *sweep_words(*words, **overrides))


def results_in(out_dir):
    """By folder, without what depends on the clock."""
    records = {
        file.parent.relative_to(out_dir).as_posix(): json.loads(file.read_text())
        for file in Path(out_dir).glob("*/*/*/result.json")
    }
    names = ("top1_err", "test_loss", "train_loss", "graph", "train_seed", "epoch")
    return {folder: [record[name] for name in names] for folder, record in records.items()}


class InProcess:
    """The pool's job without its processes, for tests of what is run rather than how."""

    def __init__(self, slots):
        self.worker = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def run(self, works, display):
        self.worker = self.worker or Worker(torch.get_num_threads())
        for work in works:
            self.worker.do(work)
            display.run_ended(work)


TWELVE_BY_TWO = ("--graphs", "ws16_12", "--seeds", 1, 2)
