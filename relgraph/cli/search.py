"""Learn a graph from the training images, and write it to a file."""

import argparse
import shlex

from relgraph.cli.options import accept_config, output_path


def define(parser: argparse.ArgumentParser) -> None:
    accept_config(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="a new .csv, for the edges")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.common.files import write_text
    from relgraph.config.loading import load_config
    from relgraph.fits import make_fitter
    from relgraph.runs.folder import check_writable

    out = output_path(arguments.out, (".csv",), overwrite=False)
    config = load_config(arguments.cfg, arguments.overrides)
    check_writable(str(out.parent))
    make_fitter(config)  # Refuses an impossible model or budget.

    from relgraph.methods.graph_search import search

    graph = search(config)
    write_text(out, "source,target\n" + "".join(f"{a},{b}\n" for a, b in graph.edges))
    print(f"wrote {graph.nodes} nodes and {len(graph.edges)} edges to {out}; train it afresh with")
    words = "--cfg", arguments.cfg, *arguments.overrides, "RGRAPH.FILE", str(out)
    print("relgraph train", shlex.join(words))
