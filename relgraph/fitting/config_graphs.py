"""The graphs that a config asks for."""

from dataclasses import replace
from pathlib import Path

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.seeding import keyed_seed
from relgraph.config.schema import Config, GraphConfig
from relgraph.graphs.files import read_connectome, read_graph
from relgraph.graphs.generators import GRAPH_TYPES, oriented, shuffled
from relgraph.graphs.graph import Graph, as_graph


@public
def make_graph(config: Config) -> Graph:
    """The graph that a config's `RGRAPH` keys describe."""
    return _named(_graph(config.rgraph), config.rgraph)


def block_graphs(rgraph: GraphConfig, blocks: int) -> tuple[Graph, ...]:
    """One graph for all blocks, or with `KEEP_GRAPH: false` one for each."""
    if rgraph.keep_graph:
        return (_named(_graph(rgraph), rgraph),)
    if "SEED_GRAPH" not in GRAPH_TYPES[rgraph.message_type].keys and not rgraph.shuffle:
        raise InputError(
            f"RGRAPH.KEEP_GRAPH is false, but MESSAGE_TYPE {rgraph.message_type} gives only one "
            "graph; set it true, or set RGRAPH.SHUFFLE true"
        )
    seeds = (keyed_seed(rgraph.seed_graph, "block graph", block) for block in range(blocks))
    graphs = (_graph(replace(rgraph, seed_graph=seed)) for seed in seeds)
    return tuple(_named(graph, rgraph) for graph in graphs)


def controlled(graphs: tuple[Graph, ...], control: str, seed: int) -> tuple[Graph, ...]:
    """The graphs of a control run, which its name ties to the run that it controls."""
    if control == "none":
        return graphs
    if control == "shuffle":
        graphs = tuple(shuffled(graph, keyed_seed(seed, "control")) for graph in graphs)
    return tuple(Graph(graph.adjacency, f"{graph.name}-{control}") for graph in graphs)


def _graph(rgraph: GraphConfig) -> Graph:
    kind = GRAPH_TYPES[rgraph.message_type]
    if kind.generate is None:
        graph = _read(rgraph)
    else:
        graph = as_graph(kind.generate(*(getattr(rgraph, key.lower()) for key in kind.keys)))
        if graph.nodes != rgraph.group_num:
            raise InputError(
                f"{rgraph.message_type} gave {graph.nodes} nodes, but RGRAPH.GROUP_NUM is "
                f"{rgraph.group_num}"
            )
        if rgraph.directed and not graph.directed:
            graph = oriented(graph)
    return shuffled(graph, rgraph.seed_graph) if rgraph.shuffle else graph


def _read(rgraph: GraphConfig) -> Graph:
    kind, path = rgraph.message_type, Path(rgraph.file)
    if not rgraph.file:
        raise InputError(f"RGRAPH.MESSAGE_TYPE {kind} reads a file; set RGRAPH.FILE to its path")
    if kind != "file":
        if rgraph.directed and not kind.endswith("raw"):
            raise InputError(f"RGRAPH.DIRECTED is true, but {kind} is symmetric; use {kind}raw")
        return read_connectome(path, kind, rgraph.threshold)
    return read_graph(
        path,
        directed=rgraph.directed,
        threshold=rgraph.threshold,
        layout=rgraph.file_layout,
        weight=rgraph.weight,
    )


def _named(graph: Graph, rgraph: GraphConfig) -> Graph:
    """With a label such as `ws-64-0.125-0.2-1`: the generator, and the numbers that it heeds."""
    kind = GRAPH_TYPES[rgraph.message_type]
    words = [graph.name if kind.generate is None else rgraph.message_type]
    words += [f"{getattr(rgraph, key.lower()):.10g}" for key in kind.keys]
    words += ["directed"] if rgraph.directed and kind.generate else []
    words += [f"shuffled-{rgraph.seed_graph}"] if rgraph.shuffle else []
    words += ["per-block"] if not rgraph.keep_graph else []
    return Graph(graph.adjacency, rgraph.name or "-".join(words))
