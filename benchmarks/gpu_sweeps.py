"""Runs an hour of a sweep on one GPU, against the plain loop's. Pixels are random.

python benchmarks/gpu_sweeps.py [--layouts 1x1 1x8 ...] [--epochs N] [KEY VALUE ...]

A layout is workers × streams. Its sweep has the dense MLP and fifteen graphs like the paper's best.
The clock runs from the first run's start to the last one's end, and so counts building, evaluation
and checkpoints. The plain loop is charged for its training steps alone.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from gpu_steps import plain_step
from processes import measure

RUNS, TRAINING, HELD_OUT, BATCH = 16, 50_000, 10_000, 128
SWEEP = (
    "sweep --cfg cifar10/mlp_best TRAIN.DATASET npz DATA.AUGMENT flip_crop "
    "TRAIN.CUDA_GRAPHS true TRAIN.MIXED_PRECISION bf16"
)


def write_inputs(scratch):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", TRAINING), ("test", HELD_OUT)):
        arrays[f"x_{split}"] = rng.integers(256, size=(count, 3, 32, 32), dtype=np.uint8)
        arrays[f"y_{split}"] = rng.integers(10, size=count)
    np.savez(scratch / "data.npz", **arrays)
    rows = "".join(f"64,0.128001,0.128063,{seed}\n" for seed in range(1, RUNS))
    (scratch / "graphs.csv").write_text(f"nodes,sparsity,p,graph_seed\n{rows}")
    return "DATA.ROOT", scratch / "data.npz", "--graphs", scratch / "graphs.csv"


def seconds_an_epoch(out_dir, words, epochs):
    measure("relgraph", *SWEEP.split(), *words, "OPTIM.MAX_EPOCH", epochs, "OUT_DIR", out_dir)
    begun, ended = (
        [file.stat().st_mtime for file in out_dir.rglob(name)]
        for name in ("run.json", "result.json")
    )
    return (max(ended) - min(begun)) / len(ended) / epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", default=["1x4", "4x4"])
    parser.add_argument("--epochs", type=int, default=20)
    arguments, overrides = parser.parse_known_args()
    plain = plain_step() / 1000 * (TRAINING // BATCH)
    print(f"The plain loop takes {plain:.2f} s an epoch. Runs have {arguments.epochs} epochs.\n")
    print("| Workers × streams | ms an epoch of a run | Runs an hour, over the plain loop's |")
    print("|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        inputs = write_inputs(Path(name))
        for layout in arguments.layouts:
            workers, streams = layout.split("x")
            words = *inputs, "LAUNCH.RUNS_PER_GPU", workers, "LAUNCH.STREAMS", streams, *overrides
            ours = seconds_an_epoch(Path(name, layout), words, arguments.epochs)
            print(f"| {workers} × {streams} | {1000 * ours:.0f} | {plain / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
