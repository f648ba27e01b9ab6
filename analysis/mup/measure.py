"""The best rate of an MLP at each width and density, with and without `mup`.

python analysis/mup/measure.py FASHION_MNIST_FOLDER
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

import relgraph

CELL = ["model", "optimizer", "rule", "width", "density"]
WIDTHS = (64, 256, 1024)
EXPONENTS = {
    ("plain", "sgd"): range(-6, 0),
    ("plain", "adamw"): range(-10, -4),
    ("mlpnet", "sgd"): range(-7, 2),
    ("mlpnet", "adamw"): range(-12, -3),
}
RECIPE = {
    "TRAIN.DATASET": "fashion_mnist",
    "TRAIN.AUTO_MATCH": False,
    "TRAIN.PORTION": 0.9,
    "TRAIN.VALIDATE": True,
    "OPTIM.MAX_EPOCH": 1,
    "OPTIM.LR_PER_STEP": True,
    "RGRAPH.MESSAGE_TYPE": "cycle",
    "RGRAPH.GROUP_NUM": 24,  # A node reads 3 of these.
    "TENSORBOARD": False,
}
MUP = {"MODEL.BASE_DIM_LIST": WIDTHS[:1], "MODEL.BASE_DIM_FIRST": WIDTHS[0]}


def plain(widths: list[int], stem: int) -> nn.Module:
    """`mlpnet` without its norms."""
    sizes = pairwise([28 * 28, stem, *widths * 3, 10])
    layers = [part for size in sizes for part in (nn.Linear(*size), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def measure(model: str, optimizer: str, rule: str) -> pd.DataFrame:
    own = {"MODEL.TYPE": model, "OPTIM.OPTIMIZER": optimizer, "MODEL.PARAMETERIZATION": rule}
    own |= RECIPE | (MUP if rule == "mup" else {}) | {"DATA.ROOT": sys.argv[1]}
    configs = [own | {"RGRAPH.DIM_LIST": [width], "RGRAPH.DIM_FIRST": width} for width in WIDTHS]
    grid = {"SWEEP.GRID.OPTIM.BASE_LR": [2.0**n for n in EXPONENTS[model, optimizer]]}
    runs = relgraph.sweep(configs, grid, seeds=[1, 2]).runs
    runs = runs.rename(columns={"first_width": "width", "OPTIM.BASE_LR": "lr"})
    density = runs["live_share"].round(3)
    runs = runs.assign(model=model, optimizer=optimizer, rule=rule, density=density)
    return runs[[*CELL, "lr", "train_seed", "val_loss"]]


if __name__ == "__main__":
    relgraph.register_model("plain", plain)
    table = pd.concat(measure(*each, rule) for each in EXPONENTS for rule in ("mup", "paper"))
    table.to_csv(Path(__file__).with_name("results.csv"), index=False, float_format="%.6g")
    losses = table.fillna(np.inf).groupby([*CELL, "lr"])["val_loss"].mean().unstack()
    print(np.log2(losses.idxmin(axis=1)).round().unstack(["density", "width"]).to_string())
