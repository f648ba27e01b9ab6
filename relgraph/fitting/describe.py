"""Fits and results in words and tables, for a terminal or a log."""

import statistics
from collections.abc import Sequence

from relgraph.fitting.budget import in_words
from relgraph.fitting.fitted import Fit, gaps, graph_name
from relgraph.graphs.graph import is_connected
from relgraph.graphs.measures import clustering, path_length
from relgraph.graphs.wiring import Wiring
from relgraph.models.cost import layers_of, price
from relgraph.runs.records import Result


def aligned(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """A plain table. The first `left` columns are flush left, the rest flush right."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def graph_measures(fit: Fit) -> dict[str, float]:
    """Means over the fit's graphs. A dense model is the complete graph, which has 1 and 1."""
    return {
        measure.__name__: statistics.fmean(map(measure, fit.graphs)) if fit.graphs else 1.0
        for measure in (clustering, path_length)
    }


def describe_fit(fit: Fit) -> str:
    start, model, given = fit.start, fit.model, fit.given
    image = "x".join(map(str, model.image))
    stem = f"{start.stem} -> {model.stem}" if start.stem != model.stem else model.stem
    side = "at or above" if given.rgraph.upper else "at or below"
    method = {"none": "not fitted", "tilt": "both metrics"}.get(fit.method, f"{fit.method}, {side}")
    rows = [
        ("model", f"{model.family} on {fit.data.name} ({image}, {model.classes} classes)"),
        ("graph", _graph_in_words(fit)),
        ("widths", f"{list(start.widths)} -> {list(model.widths)}, stem {stem}"),
        ("budget", f"{in_words(fit.budget.amounts)} ({fit.budget.origin})"),
        ("gap", f"{gaps_in_words(fit)} ({method})"),
        ("FLOPs", f"{fit.flops:,}"),
        ("params", f"{fit.params:,}"),
        ("masked", f"{fit.dense_flops:,} FLOPs, dead weights included"),
    ]
    return aligned(rows, left=2)


def gaps_in_words(fit: Fit) -> str:
    return ", ".join(f"{gap:+.4%}" for gap in gaps(fit).values())


def _graph_in_words(fit: Fit) -> str:
    if not fit.graphs:
        return "none (dense)"
    graph, measures = fit.graphs[0], graph_measures(fit)
    edges = f"{len(graph.edges):,} {'directed ' * graph.directed}edges"
    return (
        f"{graph_name(fit)}: {graph.nodes} nodes, {edges}, "
        f"clustering {measures['clustering']:.3f}, path length {measures['path_length']:.3f}"
        + ("" if is_connected(graph.adjacency | graph.adjacency.T) else " (not connected)")
    )


def describe_layers(fit: Fit) -> str:
    layers, wirings = layers_of(fit.model), [Wiring(graph) for graph in fit.graphs]
    rows: list[Sequence[object]] = [("layer", "kind", "in", "out", "live", "FLOPs", "params")]
    for layer in layers:
        if layer.kind != "norm":
            flops, params, dense_flops = price([layer], wirings)
            live = "dense" if layer.block is None else f"{flops / max(1, dense_flops):.1%}"
            rows.append(
                (
                    layer.name,
                    layer.kind,
                    layer.inputs or "",
                    layer.outputs or "",
                    live,
                    flops,
                    params,
                )
            )
    if norms := price(layer for layer in layers if layer.kind == "norm").params:
        rows.append(("all norms", "", "", "", "", 0, norms))
    rows.append(("total", "", "", "", "", fit.flops, fit.params))
    return aligned(rows, left=2)


def describe_results(results: Sequence[Result]) -> str:
    """Mean and sample deviation over the seeds that finished, and a line for each that did not."""
    finished = [result for result in results if result.status == "finished"]
    lines = [
        f"seed {result.train_seed} {result.status} and is not counted"
        for result in results
        if result.status != "finished"
    ]
    if finished:
        top1, top5 = (
            _spread([r.record[name] for r in finished]) for name in ("top1_err", "top5_err")
        )
        seeds = f"{len(finished)} seeds" if len(finished) > 1 else "1 seed, so no deviation"
        lines.append(f"top-1 error {top1}, top-5 error {top5} ({seeds})")
        for prefix, what in (
            ("ema_", "with averaged weights"),
            ("val_", "on the validation images"),
        ):
            if f"{prefix}top1_err" in finished[0].record:
                lines.append(
                    f"{what}: {_spread([r.record[f'{prefix}top1_err'] for r in finished])}"
                )
    if len({result.record["hardware"]["ranks"] for result in finished}) > 1:
        lines.append("these seeds trained on different numbers of ranks, which changes batch norm")
    return "\n".join(lines)


def _spread(errors: list[float]) -> str:
    deviation = f" +/- {statistics.stdev(errors):.2f}" if len(errors) > 1 else ""
    return f"{statistics.fmean(errors):.2f}{deviation}%"
