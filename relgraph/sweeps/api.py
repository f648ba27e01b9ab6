"""A sweep from Python."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located
from relgraph.common.text import each_once
from relgraph.config.catalog import Entry
from relgraph.config.loading import ConfigSource, override_words
from relgraph.graphs.graph import Graph, GraphLike, as_graph
from relgraph.report.results import Results, results_of
from relgraph.report.sources.merge import merge
from relgraph.report.sources.run_folders import read_listing
from relgraph.sweeps.plan import listing
from relgraph.sweeps.running import run_sweep

Graphs = str | os.PathLike[str] | Sequence[GraphLike] | Mapping[str, GraphLike]


@public
def sweep(
    cfg: ConfigSource | Sequence[ConfigSource],
    overrides: Mapping[str, Any] | Sequence[Any] = (),
    *,
    graphs: Graphs | None = None,
    structures: Sequence[str] = (),
    budgets: Sequence[int | str] = (),
    seeds: Sequence[int] = (),
    tune: int = 0,
    controls: Sequence[str] = (),
    halving: Sequence[int] = (),
    executor: str = "",
    dry_run: bool = False,
    retry: bool = False,
    detach: bool = False,
) -> Results:
    """Do what `relgraph sweep` does, and return the results of this sweep's runs.

    `cfg` is whatever `load_config` takes, or a list of such. `graphs` is a catalogue, a list of
    graphs, or a mapping of names to graphs. What this process has registered reaches the workers.
    """
    is_catalog = isinstance(graphs, str | os.PathLike)
    options = {
        "SWEEP.GRAPHS": os.fspath(graphs) if isinstance(graphs, str | os.PathLike) else "",
        "SWEEP.STRUCTURES": _listed(structures),
        "SWEEP.BUDGETS": _listed(budgets),
        "SWEEP.SEEDS": _listed(seeds),
        "SWEEP.CONTROLS": _listed(controls),
        "SWEEP.HALVING_EPOCHS": _listed(halving),
        "TUNE.TRIALS": tune,
        "LAUNCH.EXECUTOR": executor,
    }
    words = override_words(overrides) + override_words({n: v for n, v in options.items() if v})
    sources = list(cfg) if isinstance(cfg, Sequence) and not isinstance(cfg, str) else [cfg]
    if not sources:
        raise InputError("a sweep needs at least one config")
    entries = None if graphs is None or is_catalog else _entries(graphs)
    with each_once():
        plan, _ = run_sweep(sources, words, entries, dry_run=dry_run, retry=retry, detach=detach)
        return results_of(
            merge([read_listing(plan.out_dir.resolve(), listing(plan), plan.skipped)])
        )


def _listed(values: Any) -> list[Any]:
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [] if values is None else [values]


def _entries(graphs: Any) -> list[Entry]:
    several = list(graphs) if isinstance(graphs, Sequence | Iterator) else [graphs]
    named = graphs if isinstance(graphs, Mapping) else dict(enumerate(several, start=1))
    if not named:
        raise InputError("graphs is empty; for the dense models alone, set RGRAPH.ENABLED false")
    entries = []
    for key, given in named.items():
        with located(f"graph {key}"):
            if isinstance(given, str | os.PathLike):
                raise InputError("give a catalogue by itself, and a file through read_graph")
            graph = as_graph(given)
        own = f"graph{key}" if graph.name == "graph" else graph.name
        name = str(key) if isinstance(graphs, Mapping) else own
        entries.append(Entry(f"graph {key}", {}, Graph(graph.adjacency, name)))
    return entries
