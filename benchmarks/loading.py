"""The wait for data: a new process's first step, and each pass over streamed files.

python benchmarks/loading.py FOLDER    # class folders in train/ and test/, such as CIFAR-10's
"""

import itertools
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import relgraph
from relgraph.loaders.loader import Loader, view_of
from relgraph.loaders.reading import read_dataset

TURNS = 5
FIRST_STEP = """
import os, sys, relgraph
from relgraph.training.learner import Learner
step = Learner.step
Learner.step = lambda *given: (step(*given), os._exit(0))
relgraph.train(relgraph.load_config("cifar10/mlp_dense", sys.argv[1:]))
"""


def first_step(*overrides):
    with tempfile.TemporaryDirectory() as out_dir:
        command = [sys.executable, "-c", FIRST_STEP, "OUT_DIR", out_dir, *map(str, overrides)]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started


def read(root, *overrides):
    fit = relgraph.fit(relgraph.load_config("cifar10/mlp_dense", ["DATA.ROOT", root, *overrides]))
    return fit, read_dataset(fit.given, fit.data)


def first_batches(root):
    """Seconds until each of three passes gives a batch."""
    fit, dataset = read(root, "DATA.CACHE_MB", 0)
    data, waits = Loader(fit.given, fit.data, torch.device("cpu")).data(dataset), []
    for batches in (data.train.epoch(1, 0), data.train.sample(1, 0, 1024), iter(data.test)):
        started = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - started)
    return waits


def main(root):
    with tempfile.TemporaryDirectory() as scratch:
        (fit, dataset), npz = read(root), Path(scratch, "images.npz")
        arrays = {}
        for name, split in (("train", dataset.train), ("test", dataset.test)):
            arrays[f"x_{name}"] = view_of(fit.data).of_all(split.inputs)
            arrays[f"y_{name}"] = split.labels
        np.savez(npz, **arrays)
        ways = {
            "class folders, cached": ("DATA.ROOT", root, "DATA.DISK_CACHE", scratch),
            "one .npz": ("TRAIN.DATASET", "npz", "DATA.ROOT", npz, "DATA.AUGMENT", "flip_crop"),
        }
        seconds = {"class folders, first time": [first_step(*ways["class folders, cached"])]}
        for _, (name, words) in itertools.product(range(TURNS), ways.items()):
            seconds.setdefault(name, []).append(first_step(*words))
    print("| Data | Seconds to the first step | Over the .npz's |\n|---|--:|--:|")
    for name, own in seconds.items():
        ratio = np.median(np.divide(own, seconds["one .npz"]))
        print(f"| {name} | {statistics.median(own):.1f} | {ratio:.2f} |")
    # Spawned, as a sweep's worker is.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        waits = ", ".join(f"{wait:.2f}" for wait in pool.submit(first_batches, root).result())
    print(f"\nstreamed, seconds to the first batch of training, precise BN and test: {waits}")


if __name__ == "__main__":
    main(*sys.argv[1:])
