"""Sample a catalogue of graphs, or measure or draw one graph."""

import argparse
import json
import re
import sys
from typing import TYPE_CHECKING

from relgraph.cli.options import accept_overrides, output_path
from relgraph.common.errors import InputError

if TYPE_CHECKING:
    from relgraph.graphs.graph import Graph


def define(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    sampling, measuring, drawing = (
        commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        for run in (sample, measure, draw)
    )
    sampling.set_defaults(run=sample)
    sampling.add_argument("--nodes", type=int, default=64, help="nodes of each graph (64)")
    sampling.add_argument("--size", type=int, help="how many graphs (one for each grid cell)")
    sampling.add_argument("--seed", type=int, default=0, help="seed of the search (0)")
    sampling.add_argument("--min-sparsity", type=float, help="the lowest density (0.125)")
    sampling.add_argument("--candidates", type=int, help="how many graphs to try")
    sampling.add_argument("--out", metavar="FILE", help="a new CSV file (standard output)")

    measuring.set_defaults(run=measure)
    _accept_graph(measuring)
    measuring.add_argument("--json", action="store_true", help="print one JSON object")
    measuring.add_argument("--curvature", action="store_true", help="add Ollivier-Ricci curvature")

    drawing.set_defaults(run=draw)
    _accept_graph(drawing)
    drawing.add_argument("--width", type=int, help="width of the layer whose mask is drawn")
    drawing.add_argument("--out", default="graph.png", help="a PNG, PDF or SVG file (graph.png)")


def _accept_graph(parser: argparse.ArgumentParser) -> None:
    accept_overrides(parser)
    parser.usage = "%(prog)s [FILE | --cfg CFG] [options] [KEY VALUE ...]"
    parser.epilog = "Without a file, RGRAPH keys give the graph, as in: RGRAPH.MESSAGE_TYPE ba"
    parser.add_argument("--cfg", help="take the graph from a config")
    direction = parser.add_mutually_exclusive_group()
    direction.add_argument(
        "--directed", action="store_true", default=None, help="keep the direction of edges"
    )
    direction.add_argument(
        "--undirected", action="store_false", dest="directed", help="let all edges go both ways"
    )
    parser.add_argument("--threshold", help="drop edges whose weight is at most this in size")
    parser.add_argument("--layout", help="read a table as `edges`, a `matrix` or an `adjlist`")
    parser.add_argument("--weight", help="the column or attribute that holds the weights")


def _graph(arguments: argparse.Namespace) -> "Graph":
    from relgraph.config.loading import load_config
    from relgraph.config.tree import KEYS
    from relgraph.fitting.config_graphs import make_graph

    words = list(arguments.overrides)
    if not (words or arguments.cfg):
        raise InputError("name a graph file, or give --cfg or RGRAPH keys")
    if words and not re.match(r"(?i)RGRAPH\.|\s*\{", words[0]) and words[0] not in KEYS:
        words.insert(0, "RGRAPH.FILE")
    options = {
        "RGRAPH.ENABLED": True,
        "RGRAPH.DIRECTED": arguments.directed,
        "RGRAPH.THRESHOLD": arguments.threshold,
        "RGRAPH.FILE_LAYOUT": arguments.layout,
        "RGRAPH.WEIGHT": arguments.weight,
    }
    words += [f"{name}={value}" for name, value in options.items() if value is not None]
    return make_graph(load_config(arguments.cfg or {}, words))


def sample(arguments: argparse.Namespace) -> None:
    """Make a catalogue of WS-flex graphs, spread evenly over clustering and path length."""
    from tqdm import tqdm

    from relgraph.common.files import write_text
    from relgraph.graphs.sampling import Sample, sample_graphs

    out = arguments.out and output_path(arguments.out, overwrite=False)
    with tqdm(unit="graph", disable=None, leave=False) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        samples = sample_graphs(
            arguments.nodes,
            arguments.size,
            seed=arguments.seed,
            min_sparsity=arguments.min_sparsity,
            candidates=arguments.candidates,
            on_progress=show,
        )
    rows = [Sample._fields, *([round(value, 6) for value in row] for row in samples)]
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    if out:
        write_text(out, text)
        print(f"wrote {len(samples):,} graphs to {out}")
    else:
        sys.stdout.write(text)


def measure(arguments: argparse.Namespace) -> None:
    """Print a graph's measures."""
    from relgraph.common.text import aligned
    from relgraph.graphs.measures import measure_graph

    measures = measure_graph(_graph(arguments), curvature=arguments.curvature)
    if arguments.json:
        print(json.dumps(measures))
        return
    words = {"None": "undefined", "True": "yes", "False": "no"}
    print(aligned([(name, words.get(str(v)) or f"{v:.6g}") for name, v in measures.items()]))


def draw(arguments: argparse.Namespace) -> None:
    """Picture a graph beside its weight mask."""
    from relgraph.graphs.drawing import draw_graph

    out = output_path(arguments.out, (".png", ".pdf", ".svg", ".jpg"))
    draw_graph(_graph(arguments), arguments.width).savefig(out)
    print(f"wrote {out}")
