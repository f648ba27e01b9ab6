"""The graphs behind a results table, and the measures that it lacks."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from relgraph.common.errors import InputError
from relgraph.graphs.generators import ws_flex
from relgraph.graphs.graph import Graph
from relgraph.graphs.measures import clustering, measures_of, path_length
from relgraph.report.columns import GENERATOR_NUMBERS, GRAPH, PLANE

SAME_MEASURE = 0.006
"""Allows for a table with two decimals."""

KnownGraphs = Mapping[str, tuple[Graph, ...]]


def graphs_of(name: str, model: pd.Series, known: KnownGraphs) -> tuple[Graph, ...]:
    """The stored edges, or else the WS-flex graph of the model's numbers if its measures agree."""
    if name in known:
        return known[name]
    if model["generator"] not in ("ws", "") or model[GENERATOR_NUMBERS].isna().any():
        return ()
    try:
        graph = ws_flex(
            int(model["nodes"]), model["sparsity"], model["p"], int(model["graph_seed"])
        )
    except InputError:
        return ()
    for measure in (clustering, path_length):
        stated = model[measure.__name__]
        if not np.isnan(stated) and abs(measure(graph) - stated) > SAME_MEASURE:
            return ()
    return (graph,)


def with_measures(runs: pd.DataFrame, names: Sequence[str], known: KnownGraphs) -> pd.DataFrame:
    """Fills the measures that are missing, for the graphs whose edges can be had."""
    runs = runs.assign(**{name: np.nan for name in names if name not in runs})
    lacks = runs[list(names)].isna().any(axis=1) & (runs["role"] == GRAPH)
    identity = ["graph", "generator", *GENERATOR_NUMBERS, *PLANE]
    groups = runs[lacks].groupby(identity, dropna=False, sort=False).ngroup()
    found = {}
    for row, group in groups.drop_duplicates().items():
        model = runs.loc[row]
        each = [_measures(graph, names) for graph in graphs_of(model["graph"], model, known)]
        found[group] = [statistics.fmean(values) for values in zip(*each, strict=True)]
    for position, name in enumerate(names):
        values = groups.map({group: row[position] for group, row in found.items() if row})
        runs[name] = runs[name].fillna(values.astype(float))
    return runs


def _measures(graph: Graph, names: Sequence[str]) -> list[float]:
    if list(names) == PLANE:
        return [clustering(graph), path_length(graph)]
    values = measures_of(graph, modularity="modularity" in names, curvature="curvature" in names)
    return [np.nan if (value := values[name]) is None else value for name in names]
