"""How sweeps scale, and what they save over a shell loop. Run it on quiet cores (POSIX only).

python benchmarks/sweeps.py [CATALOG]
"""

import csv
import shutil
import sys
import tempfile
from pathlib import Path

from processes import measure

from relgraph.config.variants import read_catalog
from relgraph.runs.finding import SWEEPS
from relgraph.runs.folder import write_json

SHORT_RUN = ("--cfg", "digits/mlp", "OPTIM.MAX_EPOCH", "5")
GRAPH_KEYS = ("RGRAPH.GROUP_NUM", "RGRAPH.SPARSITY", "RGRAPH.P", "RGRAPH.SEED_GRAPH")
SEEDS = (1, 2, 3, 4, 5)


def graphs_of(catalog):
    return [[variant.overrides[key] for key in GRAPH_KEYS] for variant in read_catalog(catalog)]


def planning(scratch, graphs, scale):
    catalog = scratch / "graphs.csv"
    with catalog.open("w") as file:
        table = csv.writer(file)
        table.writerow(["nodes", "sparsity", "p", "graph_seed"])
        table.writerows([*row[:3], row[3] + 1000 * n] for n in range(scale) for row in graphs)
    words = ("--cfg", "cifar10/mlp_best", "--graphs", catalog, "--seeds", *SEEDS, "--dry-run")
    return len(graphs) * scale * len(SEEDS), *measure("relgraph", "sweep", *words)


def status(scratch, result, scale):
    """Over copies of one real result."""
    out_dir, models = scratch / f"status{scale}", [f"task/g{n}" for n in range(4000 * scale)]
    for folder in (out_dir / model / f"seed{seed}" for model in models for seed in SEEDS):
        folder.mkdir(parents=True)
        shutil.copyfile(result, folder / result.name)
    task = {
        "label": "",
        "key": "",
        "settings": {},
        "seeds": SEEDS,
        "models": [[m, m, "graph"] for m in models],
    }
    (out_dir / SWEEPS).mkdir()
    write_json(out_dir / SWEEPS / "plan-0.json", {"tasks": [task]})
    return len(models) * len(SEEDS), *measure("relgraph", "status", out_dir)


def shell_loop(out_dir):
    """A process for each model, which trains both its seeds."""
    models = [["RGRAPH.ENABLED=false"]] + [
        [f"{key}={value}" for key, value in zip(GRAPH_KEYS, row, strict=True)]
        for row in graphs_of("ws16_12")
    ]
    common = (*SHORT_RUN, "RGRAPH.SEED_TRAIN_END", 3, "OUT_DIR", out_dir)
    return sum(measure("relgraph.fit_and_train", *common, *words)[0] for words in models)


def main(catalog="ws64_all"):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        words = (*SHORT_RUN, "--graphs", "ws16_12", "--seeds", 1, 2, "OUT_DIR", scratch / "sweep")
        sweep, loop = measure("relgraph", "sweep", *words)[0], shell_loop(scratch / "loop")
        print(f"26 short runs: sweep {sweep:.1f} s, loop {loop:.1f} s, {loop / sweep:.1f} times")
        result = next(scratch.glob("sweep/*/*/*/result.json"))
        for job, given in ((planning, graphs_of(catalog)), (status, result)):
            small, large = (job(scratch, given, scale) for scale in (1, 10))
            for runs, seconds, megabytes in (small, large):
                print(f"{job.__name__}, {runs:,} runs: {seconds:.1f} s, {megabytes:.0f} MB")
            print(
                f"{job.__name__}: ten times the runs take {large[1] / small[1]:.1f} times as long"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
