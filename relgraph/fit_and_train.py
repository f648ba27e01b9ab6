"""`python -m relgraph.fit_and_train --cfg CFG [KEY VALUE ...]` is the same as `relgraph train`."""

import sys

from relgraph.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
