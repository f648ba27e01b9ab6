"""Show which runs of a sweep are done, running, failed or pending, and who leads."""

import argparse
import json
from pathlib import Path


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="an OUT_DIR, or a folder above or in it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.sweeps.run_status import folder_status
    from relgraph.sweeps.summary import describe_status, summarize

    summary = summarize(folder_status(Path(arguments.dir).expanduser()))
    print(json.dumps(summary) if arguments.json else describe_status(summary))
