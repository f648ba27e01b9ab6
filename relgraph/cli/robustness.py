"""Score a run, or every run of a sweep, on corrupted images."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from relgraph.cli.options import accept_overrides

if TYPE_CHECKING:
    from relgraph.runs.robustness_errors import Robustness


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run's folder, or any folder above runs")
    accept_overrides(parser)
    parser.epilog = "KEY VALUE pairs set the ROBUSTNESS keys, as in ROBUSTNESS.ADAPT none,bn"
    parser.add_argument("--json", action="store_true", help="print one JSON object for each run")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.runs.stored import finished_runs, open_run, overridden

    finished = finished_runs(Path(arguments.path).expanduser())
    overridden(open_run(finished[0].path).fit.given, arguments.overrides)

    from relgraph.methods.robustness import score_robustness

    for folder, studies in score_robustness(finished, arguments.overrides):
        if arguments.json:
            columns = {name: error for study in studies for name, error in study.columns().items()}
            print(json.dumps({"folder": str(folder), **columns}), flush=True)
        else:
            print(folder, *map(_table, studies), sep="\n", end="\n\n", flush=True)


def _table(study: "Robustness") -> str:
    from relgraph.common.text import aligned

    def percent(error: float | None) -> str:
        return "diverged" if error is None else f"{error:.2f}%"

    severities = map(str, study.protocol["ROBUSTNESS.SEVERITIES"])
    title = f"  {study.mean_column}: {percent(study.columns()[study.mean_column])}"
    rows = [
        (f"    {name}", *map(percent, errors.values())) for name, errors in study.errors.items()
    ]
    return aligned([(title, *severities), *rows])
