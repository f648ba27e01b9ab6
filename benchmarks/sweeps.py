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
from relgraph.runs.folder import RunFolder, read_json, write_json
from relgraph.runs.record import RunRecord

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


def status(scratch, run, scale):
    """Over copies of one real run, each of which the plan lists as another graph's."""
    out_dir, record = scratch / f"status{scale}", RunRecord.read(RunFolder(run))
    manifest, models = read_json(record.folder.manifest, ()), []
    for name in (f"g{number}" for number in range(4000 * scale)):
        variant = {"name": name, "role": "graph", "control_of": ""}
        models.append({"folder": f"task/{name}", "variant": variant, "trial": 0, "seeds": SEEDS})
        for seed in SEEDS:
            folder = RunFolder(out_dir / "task" / name / f"seed{seed}")
            settings = record.settings | {"graphs": [name]}
            write_json(folder.manifest, manifest | {"settings": settings, "train_seed": seed})
            shutil.copyfile(record.folder.result, folder.result)
    task = {"label": "task", "name": "task", "settings": record.task_settings, "models": models}
    write_json(out_dir / SWEEPS / "plan-0.json", {"tasks": [task], "skipped": []})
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
        run = next(scratch.glob("sweep/*/ws*/seed1"))
        for job, given in ((planning, graphs_of(catalog)), (status, run)):
            small, large = (job(scratch, given, scale) for scale in (1, 10))
            for runs, seconds, megabytes in (small, large):
                print(f"{job.__name__}, {runs:,} runs: {seconds:.1f} s, {megabytes:.0f} MB")
            print(
                f"{job.__name__}: ten times the runs take {large[1] / small[1]:.1f} times as long"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
