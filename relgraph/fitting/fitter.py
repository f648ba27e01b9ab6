"""Fits a config's model to its budget."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located
from relgraph.config.loading import load_config
from relgraph.config.precedence import GRAPH_KEYS
from relgraph.config.schema import MAX_WIDTH, Config, MatchConfig
from relgraph.config.shipped import find_config
from relgraph.config.tree import KEYS, updated
from relgraph.fitting.budget import Budget, budget_from_cost, in_words, own_budget
from relgraph.fitting.config_graphs import block_graphs, controlled
from relgraph.fitting.fitted import Fit, gaps, graph_name
from relgraph.fitting.searches import Found, search
from relgraph.fitting.searches.goal import Goal, Widths
from relgraph.fitting.specs import base_spec, data_spec, starting_spec, warn_of_idle_keys
from relgraph.graphs.graph import Graph, GraphLike, as_graph
from relgraph.graphs.types import reads_file
from relgraph.models.cost import block_count, count_cost, forget_users_layers, layers_of, too_narrow
from relgraph.models.layers import Layer
from relgraph.models.spec import ModelSpec
from relgraph.models.structures import Structure, wired_by

log = logging.getLogger(__name__)

SMALL_ROUNDS, LARGE_ROUNDS = 15, 9


@public
def fit(config: Config, graph: GraphLike | None = None) -> Fit:
    """Scale the config's widths until its model meets the budget.

    A `graph` (relgraph's, networkx's, or an adjacency matrix) replaces the config's own.
    """
    fitter = Fitter(config)
    return fitter.fit() if graph is None else fitter.fit_graph(as_graph(graph))


class Fitter:
    """Fits one config's model to one budget, wired by any number of graphs in turn."""

    def __init__(self, config: Config, baseline_of: tuple[Path, ...] = ()) -> None:
        warn_of_idle_keys(config)
        forget_users_layers(config.model.type)
        self.config = config
        self.data = data_spec(config)
        self.start = starting_spec(config, self.data)
        base_spec(config, self.start)
        self.budget = own_budget(config.match, self.start) or self._baseline_budget(baseline_of)

    def fit(self, graph_values: Mapping[str, Any] | None = None) -> Fit:
        """`graph_values` replace the config's `RGRAPH` keys, as a catalogue's row does."""
        config = self.config
        if graph_values is not None:
            config = updated(config, {"RGRAPH.ENABLED": True, **graph_values})
        graphs = block_graphs(config.rgraph, self.blocks) if config.rgraph.enabled else ()
        is_read = graphs and config.rgraph.file and reads_file(config.rgraph.message_type)
        content = Path(config.rgraph.file).read_bytes() if is_read else b""
        fit = self._fit(config, graphs)
        return replace(fit, graph_file=content) if content else fit

    @cached_property
    def blocks(self) -> int:
        return block_count(replace(self.start, wired=True))

    def fit_graph(self, graph: Graph, values: Mapping[str, Any] | None = None) -> Fit:
        own_graph = {"RGRAPH.ENABLED": True, "RGRAPH.MESSAGE_TYPE": "file"}
        defaults = {name: KEYS[name].default for name in (*GRAPH_KEYS, "RGRAPH.NAME")}
        return self._fit(
            updated(self.config, {**defaults, **own_graph, **(values or {})}), (graph,)
        )

    def _baseline_budget(self, baseline_of: tuple[Path, ...]) -> Budget:
        match = self.config.match
        with located("MATCH.BASELINE"):
            path = find_config(match.baseline).resolve()
            if path in baseline_of:
                raise InputError(f"{path} is its own baseline; break the circle")
            baseline = Fitter(load_config(path), (*baseline_of, path)).fit()
        if baseline.data.image != self.data.image:
            sizes = ("x".join(map(str, data.image)) for data in (baseline.data, self.data))
            log.warning("MATCH.BASELINE is counted on %s images, and this model on %s", *sizes)
        return budget_from_cost(match, baseline.cost, match.baseline)

    def _fit(self, config: Config, graphs: tuple[Graph, ...]) -> Fit:
        control = config.rgraph.control if graphs else "none"
        graphs = controlled(graphs, control, config.rgraph.seed_graph)
        is_fitted = config.train.auto_match and control != "unfitted"
        start = replace(self.start, wired=bool(graphs))
        structure, match, stages = wired_by(graphs), config.match, len(start.widths)
        model, method, met = start, "none", True

        def resized(widths: Widths) -> ModelSpec:
            return _resized(start, widths[:stages], widths[-1] if match.scale_stem else start.stem)

        if is_fitted:
            widths, method, met = fit_widths(
                lambda widths: layers_of(resized(widths)),
                start.widths,
                structure,
                self.budget.amounts,
                match,
                upper=config.rgraph.upper,
                stem=start.stem if match.scale_stem else None,
                rounds=LARGE_ROUNDS if start.large else SMALL_ROUNDS,
            )
            model = resized(widths)
        cost = count_cost(layers_of(model), structure)
        result = Fit(config, self.data, start, model, self.budget, cost, graphs, method)
        _judge(result, met, structure)
        return result


def fit_widths(
    layers_at: Callable[[Widths], Sequence[Layer]],
    start: Widths,
    structure: Structure,
    budgets: Mapping[str, int],
    match: MatchConfig,
    *,
    upper: bool,
    stem: int | None = None,
    rounds: int = SMALL_ROUNDS,
) -> Found:
    """A `stem` scales too, as one more width. The searches count in steps of `match.multiple`."""
    depths = [stage / max(1, len(start) - 1) for stage in range(len(start))]
    if stem is not None:
        start, depths = (*start, stem), [*depths, 0.0]

    def widths(steps: Widths) -> Widths:
        return tuple(count * match.multiple for count in steps)

    @cache
    def costs(steps: Widths) -> tuple[int, ...]:
        return tuple(count_cost(layers_at(widths(steps)), structure, budgets).values())

    goal = Goal(
        costs,
        tuple(budgets.values()),
        upper,
        max_width=MAX_WIDTH // match.multiple,
        allows=lambda steps: not too_narrow(layers_at(widths(steps)), structure),
    )
    first = tuple(max(1, round(width / match.multiple)) for width in start)
    found = search(
        goal, first, method=match.method, tolerance=match.tolerance, rounds=rounds, depths=depths
    )
    return found._replace(widths=widths(found.widths))


@lru_cache(maxsize=4096)
def _resized(spec: ModelSpec, widths: Widths, stem: int) -> ModelSpec:
    return replace(spec, widths=widths, stem=stem)


def _judge(fit: Fit, met: bool, structure: Structure) -> None:
    """Refuse a fit that misses its budget or cannot be wired; say if it took another method."""
    match, nodes = fit.given.match, structure.min_channels
    narrow = too_narrow(layers_of(fit.model), structure)
    too_narrow_text = narrow and (
        f"at widths {list(fit.dim_list)}, the wired layer {narrow.name} has {narrow.inputs} "
        f"inputs and {narrow.outputs} outputs, too few for {nodes} nodes; use a wider stem "
        "(RGRAPH.DIM_FIRST), wider stages or a larger budget, or fewer nodes (RGRAPH.GROUP_NUM)"
    )
    if not met:
        raise InputError(_missed(fit) + (f". Also, {too_narrow_text}" if narrow else ""))
    if too_narrow_text:
        raise InputError(too_narrow_text)
    if fit.method == "tight" and match.method == "stepwise":
        log.warning(
            "%s %s at %s: stepwise missed MATCH.TOLERANCE (%g), so the fit went on with tight",
            *(graph_name(fit), fit.model.family, in_words(fit.budget.amounts), match.tolerance),
        )


def _missed(fit: Fit) -> str:
    match = fit.given.match
    nearest = in_words({metric: fit.cost[metric] for metric in fit.budget.amounts})
    misses = ", ".join(f"{gap:+.2%}" for gap in gaps(fit).values())
    remedies = ["change the budget", f"raise MATCH.TOLERANCE ({match.tolerance:g})"]
    if match.multiple > 1:
        remedies.append("lower MATCH.MULTIPLE")
    if not match.scale_stem:
        remedies.append("set MATCH.SCALE_STEM true")
    if match.metric == "both":
        remedies.append("match one metric only")
    else:
        remedies.append(f"set RGRAPH.UPPER {str(not fit.given.rgraph.upper).lower()}")
    cannot_tilt = match.metric == "both" and len(fit.dim_list) == 1
    return (
        f"cannot meet the budget of {in_words(fit.budget.amounts)}"
        + (", as a family with one width cannot tilt its stages" if cannot_tilt else "")
        + f": the nearest cost is {nearest} ({misses}), at widths {list(fit.dim_list)}; "
        + f"{', '.join(remedies[:-1])} or {remedies[-1]}"
    )
