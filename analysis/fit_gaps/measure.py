"""Print the largest gap of each search over a catalogue, for the paper's CNN and ResNets."""

import csv
import json
import subprocess
import sys

MODELS = ("cnn6", "resnet34", "resnet34sep", "resnet50")
SEARCHES = {"stepwise": [], "tight": ["MATCH.METHOD=tight"], "both": ["MATCH.METRIC=both"]}


def fits(config, *words):
    command = [sys.executable, "-m", "relgraph", "fit", "--cfg", config, "--json", *words]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def main(catalog):
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["model", "search", "graphs", "max_flops_gap_pct", "max_params_gap_pct"])
    for model in MODELS:
        config = f"imagenet/{model}_dense"
        (dense,) = fits(config)
        for search, overrides in SEARCHES.items():
            wired = fits(config, "--graphs", catalog, *overrides)
            gaps = [
                max(abs(f[cost] / dense[cost] - 1) for f in wired) for cost in ("flops", "params")
            ]
            table.writerow([model, search, len(wired), *(f"{100 * gap:.4f}" for gap in gaps)])


if __name__ == "__main__":
    main(*sys.argv[1:])
