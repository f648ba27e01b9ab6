"""A training step of each structure over its dense twin's, at equal FLOPs, timed in turns.

python benchmarks/structures.py [KEY VALUE ...]
"""

import sys

import numpy as np

import relgraph
from relgraph.common.text import aligned
from relgraph.inference.measuring import Subject, conditions_of, measuring, seconds_of

CONFIGS = ("cifar10/mlp_dense", "cifar10/resnet8")
STRUCTURES = ("low_rank:0.5", "low_rank:0.25", "monarch:2", "monarch:4", "random:0.25", "rigl:0.25")
WARMUP, ROUNDS = 10, 40

for name in CONFIGS:
    dense = relgraph.load_config(name, ["RGRAPH.ENABLED", "false", *sys.argv[1:]])
    configs = [dense, *(relgraph.load_config(dense, {"MODEL.STRUCTURE": s}) for s in STRUCTURES)]
    fits, conditions = list(map(relgraph.fit, configs)), conditions_of(dense)
    with measuring(dense) as device:
        subjects = [Subject(fit, device, conditions.batch_size) for fit in fits]
        rounds = [[seconds_of(s.step, device) for s in subjects] for _ in range(WARMUP + ROUNDS)]
    times = np.array(rounds[WARMUP:])
    figures = 1000 * np.median(times, axis=0), np.median(times / times[:, :1], axis=0)
    rows = [
        (structure, list(fit.dim_list), f"{ms:.1f}", f"{ratio:.2f}")
        for structure, fit, ms, ratio in zip(("dense", *STRUCTURES), fits, *figures, strict=True)
    ]
    print(f"{name}, {conditions}", aligned([("", "widths", "ms", "ratio"), *rows], 2), sep="\n")
