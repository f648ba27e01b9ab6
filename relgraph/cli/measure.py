"""Measure the latency and peak memory of finished runs' models, in turns, for the report."""

import argparse
from pathlib import Path

from relgraph.cli.options import accept_overrides


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="an OUT_DIR, or a folder in it")
    accept_overrides(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.common.text import aligned
    from relgraph.fitting.fitted import in_words
    from relgraph.inference.cost_pass import measure_runs
    from relgraph.runs.measured import read_costs

    rows = []
    for model in measure_runs(Path(arguments.dir).expanduser(), arguments.overrides):
        costs = read_costs(model).get("costs", {})
        rows.append([model, *(in_words({name: cost}) for name, cost in costs.items())])
    print(aligned([row for row in rows if row[1:]]))
