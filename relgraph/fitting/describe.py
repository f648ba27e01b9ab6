"""Fits and results in words and tables, for a terminal or a log."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from relgraph.common.problems import IMAGE_CLASSIFICATION
from relgraph.common.text import aligned, counted
from relgraph.config.tree import flatten
from relgraph.fitting.fitted import Fit, gaps, in_words, structure_of
from relgraph.fitting.specs import layers_of
from relgraph.graphs.generators import ALL_NUMBERS, GRAPH_TYPES
from relgraph.graphs.graph import Graph, is_connected
from relgraph.graphs.measures import clustering, path_length
from relgraph.models.cost import MEASURES, count_cost


def graph_facts(graphs: Sequence[Graph], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the generator, its numbers and the mean measures of a model's graphs.

    `config` is by dotted key. A dense model is the complete graph, and a structure has no graph.
    """
    if config.get("MODEL.STRUCTURE"):
        return {"clustering": None, "path_length": None}
    if not graphs:
        return {"live_share": 1.0, "clustering": 1.0, "path_length": 1.0}
    generator, nodes = config["RGRAPH.MESSAGE_TYPE"], graphs[0].nodes
    heeded = GRAPH_TYPES[generator].keys if generator in GRAPH_TYPES else ALL_NUMBERS
    numbers = {"sparsity": "SPARSITY", "p": "P", "graph_seed": "SEED_GRAPH"}
    return {
        "generator": generator,
        "nodes": nodes,
        **{name: config[f"RGRAPH.{key}"] for name, key in numbers.items() if key in heeded},
        "live_share": statistics.fmean(graph.adjacency.mean() for graph in graphs) + 1 / nodes,
        "clustering": statistics.fmean(map(clustering, graphs)),
        "path_length": statistics.fmean(map(path_length, graphs)),
    }


def describe_fit(fit: Fit) -> str:
    start, model, given = fit.start, fit.model, fit.given
    problem, data = model.problem, f"{'x'.join(map(str, model.image))}, {model.classes} classes"
    if problem != IMAGE_CLASSIFICATION:
        outputs = counted(model.classes, "output")
        data = f"{problem.name}: inputs of {'x'.join(map(str, problem.shape))}, {outputs}"
    stem = f"{start.stem} -> {model.stem}" if start.stem != model.stem else model.stem
    side = "at or above" if given.rgraph.upper else "at or below"
    side = "on either side" if fit.measurement and MEASURES[given.match.metric].is_noisy else side
    method = {"none": "not fitted", "tilt": "both metrics"}.get(fit.method, f"{fit.method}, {side}")
    widths = f"{list(start.widths)} -> {list(model.widths)}" if model.widths else "its own"
    rows = [
        ("model", f"{model.family} on {fit.data.name} ({data})"),
        ("layers", given.model.structure) if given.model.structure else ("graph", _in_words(fit)),
        ("widths", widths + (f", stem {stem}" if model.stem else "")),
        ("budget", f"{in_words(fit.budget.amounts)} ({fit.budget.origin})"),
        ("gap", f"{gaps_in_words(fit)} ({method})"),
        ("FLOPs", f"{fit.flops:,}" + (" a token" if model.tokens > 1 else "")),
        ("params", f"{fit.params:,}"),
        ("masked", f"{fit.dense_flops:,} FLOPs, dead weights included"),
    ]
    if (metric := given.match.metric) not in ("flops", "params", "both"):
        rows.append((metric, in_words({metric: fit.cost[metric]}) + measured_in_words(fit)))
    return aligned(rows, left=2)


def measured_in_words(fit: Fit) -> str:
    if not (found := fit.measurement):
        return ""
    return (f" ± {found.noise:.1%}" if found.noise else "") + f" for {found.conditions}"


def gaps_in_words(fit: Fit) -> str:
    return ", ".join(f"{gap:+.4%}" for gap in gaps(fit).values())


def _in_words(fit: Fit) -> str:
    if not fit.graphs:
        return "none (dense)"
    graph, measures = fit.graphs[0], graph_facts(fit.graphs, flatten(fit.given))
    edges = f"{len(graph.edges):,} {'directed ' if graph.directed else ''}edges"
    return (
        f"{fit.variant.name}: {graph.nodes} nodes, {edges}, "
        f"clustering {measures['clustering']:.3f}, path length {measures['path_length']:.3f}"
        + ("" if is_connected(graph.adjacency | graph.adjacency.T) else " (not connected)")
    )


def describe_layers(fit: Fit) -> str:
    layers, structure = layers_of(fit.model), structure_of(fit)
    rows: list[Sequence[object]] = [("layer", "kind", "in", "out", "live", "FLOPs", "params")]
    for layer in layers:
        if layer.kind != "norm":
            cost = count_cost([layer], structure)
            share = cost["flops"] * layer.tokens / max(1, layer.dense_weights * layer.positions)
            live = "dense" if layer.block is None else f"{share:.1%}"
            sizes = layer.inputs or "", layer.outputs or ""
            rows.append((layer.name, layer.kind, *sizes, live, cost["flops"], cost["params"]))
    if norms := count_cost([layer for layer in layers if layer.kind == "norm"])["params"]:
        rows.append(("all norms", "", "", "", "", 0, norms))
    rows.append(("total", "", "", "", "", fit.flops, fit.params))
    return aligned(rows, left=2)
