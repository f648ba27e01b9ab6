"""`python -m relgraph.fit_and_train --cfg CFG [KEY VALUE ...]` is the same as `relgraph train`."""

import sys

from relgraph.cli.main import COMMANDS, Parser, run

if __name__ == "__main__":
    parser = Parser(prog="python -m relgraph.fit_and_train")
    COMMANDS["train"].define(parser)
    raise SystemExit(run(parser, sys.argv[1:]))
