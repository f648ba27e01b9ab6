"""Time and memory of a short run of each problem, at its data's size and at ten times that.

python benchmarks/problems.py TEXT HOUSING_CSV CAMVID_FOLDER
"""

import sys
import tempfile
from pathlib import Path

from processes import measure


def text(source, copy, times):
    copy.write_text(source.read_text() * times)


def table(source, copy, times):
    header, rows = source.read_text().split("\n", 1)
    copy.write_text(f"{header}\n{rows * times}")


def masks(source, copy, times):
    for file in source.glob("*/*/*.*"):
        (folder := copy / file.parent.relative_to(source)).mkdir(parents=True, exist_ok=True)
        for number in range(times):
            (folder / f"{number}-{file.name}").symlink_to(file.resolve())


PROBLEMS = {"shakespeare/gpt": text, "housing/mlp": table, "camvid/unet": masks}
SHORT = ("OPTIM.MAX_STEPS", 20, "OPTIM.EVAL_STEPS", 20, "OPTIM.WARMUP_STEPS", 0)

for (config, repeat), source in zip(PROBLEMS.items(), map(Path, sys.argv[1:]), strict=True):
    figures = []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            repeat(source, copy := Path(scratch, source.name), times)
            words = "--cfg", config, *SHORT, "DATA.ROOT", copy, "OUT_DIR", Path(scratch, "runs")
            figures.append(measure("relgraph", "train", *words))
    (seconds, megabytes), (longer, more) = figures
    print(
        f"{config}: {seconds:.1f} s and {megabytes:,.0f} MB; at ten times the data, "
        f"{longer / seconds:.1f} times as long and {more / megabytes:.2f} times the memory"
    )
