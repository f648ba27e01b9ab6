"""The graphs that a config asks for."""

from dataclasses import replace

from relgraph.config.schema import Config, GraphConfig
from relgraph.graphs.graph import Graph
from relgraph.graphs.wsflex import ws_flex
from relgraph.seeding import keyed_seed


def make_graph(config: Config) -> Graph:
    """The graph that a config's `RGRAPH` keys describe."""
    return _graph(config.rgraph)


def block_graphs(rgraph: GraphConfig, blocks: int) -> tuple[Graph, ...]:
    """One graph for all blocks, or with `KEEP_GRAPH: false` one for each."""
    if rgraph.keep_graph:
        return (_graph(rgraph),)
    seeds = (keyed_seed(rgraph.seed_graph, "block graph", block) for block in range(blocks))
    return tuple(_graph(replace(rgraph, seed_graph=seed)) for seed in seeds)


def _graph(rgraph: GraphConfig) -> Graph:
    return ws_flex(rgraph.group_num, rgraph.sparsity, rgraph.p, rgraph.seed_graph)
