"""`python -m relgraph.fit_and_train --cfg CFG [KEY VALUE ...]`, the same as `relgraph train`."""

import sys

from relgraph.cli import main, train

if __name__ == "__main__":
    parser = main.Parser(prog="python -m relgraph.fit_and_train", description=train.__doc__)
    train.define(parser)
    raise SystemExit(main.run(parser, sys.argv[1:]))
