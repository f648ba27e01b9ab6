"""Time and memory of `relgraph analyze`, beside pandas merely reading the same table.

python benchmarks/analysis.py [TABLE]

Without a table it makes one of 200 tasks: 20 families at 10 budgets, with 12 graphs and 3 seeds.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from processes import measure


def many_tasks(path: Path) -> str:
    axes = {"family": range(20), "budget": 10**6 * np.arange(1, 11), "number": range(13)}
    axes |= {"train_seed": range(3), "epoch": range(1, 7)}
    runs = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
    number, rng = runs.pop("number"), np.random.default_rng(0)
    runs = runs.assign(
        task=runs["family"].astype(str) + " " + runs["budget"].astype(str),
        graph="g" + number.astype(str),
        baseline=number == 0,
        clustering=rng.uniform(0, 1, 13)[number],
        path_length=rng.uniform(1, 4, 13)[number],
        first_width=rng.integers(64, 256, 13)[number],
        top1_err=20 + number / 10 + 9 / runs["epoch"] + rng.normal(0, 0.2, len(runs)),
    )
    runs.to_csv(path, index=False)
    return str(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (table,) = sys.argv[1:] or [many_tasks(Path(folder, "tasks.csv"))]
        plain = measure("timeit", "-n1", "-r1", f"import pandas; pandas.read_csv({table!r})")
        ours = measure("relgraph", "analyze", table, "--out", f"{folder}/report")
    for name, (seconds, megabytes) in (("pandas.read_csv", plain), ("relgraph analyze", ours)):
        ratios = f"{seconds / plain[0]:.1f} and {megabytes / plain[1]:.1f} times"
        print(f"{name}: {seconds:.1f} s, {megabytes:.0f} MB ({ratios})")
