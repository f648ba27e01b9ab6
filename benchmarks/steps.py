"""Training steps side by side: the plain loop, and relgraph masked, on `auto` and dense.

python benchmarks/steps.py [--only WORD] [KEY VALUE ...]

Each contender has a process of its own, for its peak memory. They take turns, so that a machine's
drift falls on all alike, and each ratio is the median over the turns. Pixels are random.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import plain
import torch

import relgraph
from relgraph.datasets.dataset import Normalization
from relgraph.loaders.batches import Augmentation, Batch, Normalize, TrainBatches
from relgraph.loaders.pixels import Resident
from relgraph.nn.wired import WiredLayer
from relgraph.training.learner import Learner
from relgraph.training.runtime import device_name, pick_device, synchronize, training_setup

DENSITIES = (0.125, 0.25, 0.5, 0.75, 1)
WORKERS = (0, 1, 2, 4)
PIXELS = 50_000 * 3 * 32 * 32


class Case(NamedTuple):
    config: str
    overrides: tuple = ()
    steps: int = 1
    """In each turn."""
    turns: int = 10
    plain: bool = False


CASES = {
    "MLP, best graph": Case("cifar10/mlp_best", steps=39, plain=True),  # One epoch.
    "CNN-6, best graph": Case("imagenet/cnn6_best", ("TRAIN.BATCH_SIZE", 32)),
    "ResNet-34, best graph": Case("imagenet/resnet34_best", ("TRAIN.BATCH_SIZE", 16), turns=3),
    **{
        f"{name}, density {density}": case._replace(
            overrides=(*case.overrides, "RGRAPH.SPARSITY", density)
        )
        for name, case in {
            "MLP": Case("cifar10/mlp_best", steps=8, turns=15, plain=True),
            "CIFAR CNN": Case("cifar10/cnn", ("TRAIN.BATCH_SIZE", 32), turns=15),
        }.items()
        for density in DENSITIES
    },
}


def resident_batches(fit, images, labels, device):
    channels = fit.data.image.channels
    return TrainBatches(
        Resident(images, device),
        labels,
        fit.config.train.batch_size,
        Augmentation(flip=True, pad=plain.PAD),
        Normalize(Normalization((125.0,) * channels, (63.0,) * channels)).to(device),
        device,
    )


class Contender:
    """The state of one process."""

    @classmethod
    def start(cls, config, name, workers=0):
        fit = relgraph.fit(config)
        cls.device, shape = pick_device(config.device), fit.data.image
        rng = np.random.default_rng(0)
        count = min(50_000, PIXELS // np.prod(shape))
        images, labels = (
            rng.integers(256, size=(count, *shape), dtype=np.uint8),
            rng.integers(10, size=count),
        )
        if name == "plain":
            warnings.filterwarnings("ignore", "This DataLoader will create")
            cls.steps = plain.steps(fit, images, labels, cls.device, workers)
        else:
            cls.steps = cls.own_steps(fit, images, labels)
        cls.turn(2)

    @classmethod
    def own_steps(cls, fit, images, labels):
        config, batches = fit.config, resident_batches(fit, images, labels, cls.device)
        learner = Learner(relgraph.build_model(fit).to(cls.device), config.optim, config.train)
        with training_setup(cls.device, config):
            for epoch in itertools.count():
                for batch in batches.raw_epoch(1, epoch):
                    yield learner.step(batch, lr=0.01, seed=0)

    @classmethod
    def turn(cls, steps):
        """Seconds for each step."""
        started = time.perf_counter()
        for _ in range(steps):
            next(cls.steps)
        synchronize(cls.device)
        return (time.perf_counter() - started) / steps

    @classmethod
    def finish(cls):
        """The peak in megabytes: of the GPU, or of this process without its loader's workers."""
        cls.steps.close()
        if cls.device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def race(contenders, steps, turns):
    """Each contender's seconds a step in every turn, and its peak memory."""
    context = multiprocessing.get_context("forkserver")
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contenders}
        for name, arguments in contenders.items():
            pools[name].submit(Contender.start, *arguments).result()
        seconds = {name: [] for name in pools}
        for _, (name, pool) in itertools.product(range(turns), pools.items()):
            time.sleep(0.02)  # The last contender's threads spin for a moment.
            seconds[name].append(pool.submit(Contender.turn, steps).result())
        return seconds, {
            name: pool.submit(Contender.finish).result() for name, pool in pools.items()
        }


def best_workers(config):
    seconds, _ = race({count: (config, "plain", count) for count in WORKERS}, steps=20, turns=3)
    return min(WORKERS, key=lambda count: statistics.median(seconds[count]))


def row(name, case, overrides, workers):
    def config(*words):
        return relgraph.load_config(
            case.config, list(map(str, (*case.overrides, *overrides, *words)))
        )

    contenders = {
        **({"plain": (config(), "plain", workers)} if case.plain else {}),
        "masked": (config("RGRAPH.BACKEND", "masked"), "own"),
        "auto": (config(), "own"),
        "dense": (config("RGRAPH.ENABLED", "false"), "own"),
    }
    seconds, peaks = race(contenders, case.steps, case.turns)

    def ratio(slower, faster):
        return (
            f"{np.median(np.divide(seconds[slower], seconds[faster])):.2f}"
            if slower in seconds
            else ""
        )

    cells = [name, f"{1000 * statistics.median(seconds['auto']):,.1f}"]
    cells += [ratio("plain", "auto"), ratio("masked", "auto"), ratio("auto", "dense")]
    cells += [
        f"{peaks[n]:,.0f}" if n in peaks else "" for n in ("plain", "masked", "auto", "dense")
    ]
    return f"| {' | '.join(cells)} |"


def short_steps(density, overrides):
    """masked / auto on digits, in one process: steps this short vary by 15% between processes."""
    fit = relgraph.fit(
        relgraph.load_config("digits/mlp", [*overrides, "RGRAPH.SPARSITY", str(density)])
    )
    config, device = fit.config, pick_device(fit.config.device)
    learner = Learner(relgraph.build_model(fit).to(device), config.optim, config.train)
    batch = Batch(torch.randn(64, *fit.data.image).to(device), torch.randint(10, (64,)).to(device))
    layers = [layer for layer in learner.model.modules() if isinstance(layer, WiredLayer)]
    seconds = {"masked": [], "auto": []}
    for _, backend in itertools.product(range(300), seconds):
        for layer in layers:
            layer.backend = backend
        started = time.perf_counter()
        learner.step(batch, lr=0.01, seed=0)
        synchronize(device)
        seconds[backend].append(time.perf_counter() - started)
    return np.median(np.divide(*seconds.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    arguments, overrides = parser.parse_known_args()
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
    cases = {name: case for name, case in CASES.items() if arguments.only in name}
    first = relgraph.load_config("cifar10/mlp_best", overrides)
    workers = best_workers(first) if any(case.plain for case in cases.values()) else 0
    machine = f"{device_name(pick_device(first.device))}, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}; the plain loop has {workers} loader workers\n")
    print("| Work | auto, ms a step | plain / auto | masked / auto | auto / dense |", end="")
    print(" Peak MB: plain | masked | auto | dense |\n|---" + "|--:" * 8 + "|")
    for name, case in cases.items():
        print(row(name, case, overrides, workers), flush=True)
    if arguments.only in "digits":
        ratios = ", ".join(f"{short_steps(density, overrides):.2f}" for density in DENSITIES)
        print(f"\nmasked / auto for the digits MLP at the same densities: {ratios}")


if __name__ == "__main__":
    main()
