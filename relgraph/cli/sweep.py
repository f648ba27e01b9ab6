"""Train graphs, structures, families, budgets and seeds; run it again to do what is missing."""

import argparse
import re
from itertools import takewhile
from typing import Any

from relgraph.cli.options import accept_overrides
from relgraph.common.errors import InputError

CONTROLS = "mask", "shuffle", "unfitted"
"""The schema's, whose import would slow `--help` down."""


def define(parser: argparse.ArgumentParser) -> None:
    accept_overrides(parser)
    add = parser.add_argument
    add("--cfg", action="append", required=True, help="a config or a sweep file; may be repeated")
    add("--graphs", metavar="CATALOG", help="a catalogue: a file or a name")
    add("--structures", nargs="+", action="append", help="such as low_rank:0.25 monarch:4 rigl:0.2")
    add("--budgets", nargs="+", action="append", help="such as 1M 4M, in MATCH.METRIC")
    add("--seeds", nargs="+", action="append", help="training seeds, such as 1 2 3")
    add("--tune", metavar="TRIALS", help="give every model so many trials, and train the best")
    add(
        "--controls",
        nargs="*",
        action="append",
        help=f"add some of {', '.join(CONTROLS)}, or all three",
    )
    add(
        "--halving",
        nargs="+",
        action="append",
        metavar="EPOCH",
        help="prune the worse graphs or trials after these",
    )
    add("--executor", help="`local` (the default) or `slurm`")
    add("--dry-run", action="store_true", help="print the plan, and train nothing")
    add(
        "--retry",
        action="store_true",
        help="try diverged runs again too, as failed ones always are",
    )
    add("--detach", action="store_true", help="submit to Slurm, and do not wait")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from relgraph.sweeps.running import run_sweep

    lists = {
        "SWEEP.STRUCTURES": arguments.structures,
        "SWEEP.BUDGETS": arguments.budgets,
        "SWEEP.SEEDS": arguments.seeds,
        "SWEEP.CONTROLS": arguments.controls,
        "SWEEP.HALVING_EPOCHS": arguments.halving,
    }
    words: list[Any] = list(arguments.overrides)
    for name, uses in lists.items():
        values: list[str] = []
        for given in uses or ():
            # argparse hands a list option the KEY VALUE pairs that follow it, too.
            own = list(takewhile(lambda word: not _starts_override(word), given))
            if not own and name != "SWEEP.CONTROLS":
                raise InputError(f"the option for {name} has no values")
            values += own or CONTROLS
            words += given[len(own) :]
        words += [name, ",".join(values)] if uses else []
    for name, value in (
        ("SWEEP.GRAPHS", arguments.graphs),
        ("TUNE.TRIALS", arguments.tune),
        ("LAUNCH.EXECUTOR", arguments.executor),
    ):
        words += [name, value] if value is not None else []
    swept = run_sweep(
        arguments.cfg,
        words,
        dry_run=arguments.dry_run,
        retry=arguments.retry,
        detach=arguments.detach,
    )
    return int(not swept.is_sound)


def _starts_override(word: str) -> bool:
    """Keys are in capitals or have a section; values are numbers or plain words."""
    from relgraph.config.tree import KEYS

    return bool(re.match(r"\s*\{|[A-Za-z_]+[.=]|[A-Z_]+$", word)) or word.upper() in KEYS
