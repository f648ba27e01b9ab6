"""Fits a config's model to its budget."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located
from relgraph.common.torch_hooks import TORCH_HOOKS
from relgraph.config.loading import load_config
from relgraph.config.precedence import GRAPH_KEYS, OF_ONE_FAMILY
from relgraph.config.schema import Config
from relgraph.config.shipped import find_config
from relgraph.config.tree import KEYS, updated
from relgraph.fitting.budget import Budget, metrics_of
from relgraph.fitting.config_graphs import block_graphs, controlled
from relgraph.fitting.data_specs import DataSpec, data_spec
from relgraph.fitting.fitted import Fit
from relgraph.fitting.judging import judge
from relgraph.fitting.measurement import Measurement
from relgraph.fitting.searches import Found
from relgraph.fitting.searches.goal import Widths
from relgraph.fitting.specs import base_spec, starting_spec, warn_of_idle_keys
from relgraph.fitting.suitability import check_family, check_recipe
from relgraph.fitting.widths import LARGE_ROUNDS, SMALL_ROUNDS, WidthSearch
from relgraph.graphs.graph import Graph, GraphLike, as_graph, graphs_record
from relgraph.graphs.types import reads_file
from relgraph.models.cost import MEASURES, block_count, count_cost, forget_users_layers, layers_of
from relgraph.models.families import plan_of
from relgraph.models.families.factory import Factory
from relgraph.models.families.zoo import is_zoo
from relgraph.models.spec import ModelSpec
from relgraph.models.structures import DENSE, named_structure, wired_by

log = logging.getLogger(__name__)

_WIRED = {"RGRAPH.ENABLED": True, "MODEL.STRUCTURE": ""}
_DENSE = _WIRED | {"RGRAPH.ENABLED": False}


@public
def fit(config: Config, graph: GraphLike | None = None) -> Fit:
    """Scale the config's widths until its model meets the budget.

    A `graph` (relgraph's, networkx's, or an adjacency matrix) replaces the config's own.
    """
    fitter = Fitter(config)
    if graph is None:
        return fitter.fit()
    control = {
        "RGRAPH.CONTROL": config.rgraph.control,
        "RGRAPH.SEED_GRAPH": config.rgraph.seed_graph,
    }
    return fitter.fit_graph(as_graph(graph), None if config.rgraph.control == "none" else control)


class Fitter:
    """Fits one config's model to one budget, wired by any number of graphs in turn."""

    def __init__(self, config: Config, baseline_of: tuple[Path, ...] = ()) -> None:
        warn_of_idle_keys(config)
        forget_users_layers(config.model.type)
        self.config = config
        self.data = data_spec(config)
        self.start = starting_spec(config, self.data)
        check_recipe(config, self.data.form)
        check_family(self.start)
        base_spec(config, self.start)
        self._baseline_of = baseline_of
        self.budget = self._budget()

    def fit(self, graph_values: Mapping[str, Any] | None = None) -> Fit:
        """`graph_values` replace the config's `RGRAPH` keys, as a catalogue's row does."""
        config = self.config
        if graph_values is not None:
            config = updated(config, _WIRED | dict(graph_values))
        graphs = block_graphs(config.rgraph, self.blocks) if config.rgraph.enabled else ()
        is_read = graphs and config.rgraph.file and reads_file(config.rgraph.message_type)
        content = Path(config.rgraph.file).read_bytes() if is_read else b""
        fit = self._fit(config, graphs)
        return replace(fit, graph_file=content) if content else fit

    @cached_property
    def blocks(self) -> int:
        return block_count(replace(self.start, wired=True))

    def fit_graph(self, graph: Graph, values: Mapping[str, Any] | None = None) -> Fit:
        own_graph = _WIRED | {"RGRAPH.MESSAGE_TYPE": "file"}
        defaults = {name: KEYS[name].default for name in (*GRAPH_KEYS, "RGRAPH.NAME")}
        config = updated(self.config, {**defaults, **own_graph, **(values or {})})
        fit = self._fit(config, (graph,))
        if config.rgraph.control == "none":
            return fit
        # The run's own graph.json is the control's, which its config would control again.
        return replace(fit, graph_file=json.dumps(graphs_record([graph])).encode())

    def _budget(self) -> Budget:
        match, metrics = self.config.match, metrics_of(self.config.match.metric)
        if not self.start.widths:
            layers_of(self.start)  # A family that needs widths says so first.
            log.warning("%s has no widths to scale, and enters at its own cost", self.start.family)
        elif match.target:
            numbers = zip(metrics, (match.target, match.target_params), strict=False)
            return Budget(dict(numbers), "MATCH.TARGET")
        origin = (match.baseline or "dense twin") if self.start.widths else "its own"
        if match.metric in MEASURES:
            return Budget({match.metric: self._measured.of_the_reference}, origin)
        return Budget({metric: self._reference.cost[metric] for metric in metrics}, origin)

    @cached_property
    def _reference(self) -> Fit:
        """The baseline, or else the dense twin."""
        name = self.config.match.baseline if self.start.widths else ""
        if not name:
            return _unfitted(updated(self.config, _DENSE), self.data, self.start)
        with located("MATCH.BASELINE"):
            if is_zoo(name.lower()):
                published = _DENSE | {key: KEYS[key].default for key in OF_ONE_FAMILY}
                dense = load_config(updated(self.config, published), {"MODEL.TYPE": name})
                return _unfitted(dense, self.data, starting_spec(dense, self.data))
            path = find_config(name).resolve()
            if path in self._baseline_of:
                raise InputError(f"{path} is its own baseline; break the circle")
            baseline = Fitter(load_config(path), (*self._baseline_of, path)).fit()
        if baseline.data.image != self.data.image:
            sizes = ("x".join(map(str, data.image)) for data in (baseline.data, self.data))
            log.warning("MATCH.BASELINE is counted on %s inputs, and this model on %s", *sizes)
        return baseline

    @cached_property
    def _measured(self) -> Any:
        return TORCH_HOOKS["measured_cost"](self.config, self._reference)

    def _fit(self, config: Config, graphs: tuple[Graph, ...]) -> Fit:
        control, match = config.rgraph.control if graphs else "none", config.match
        graphs = controlled(graphs, control, config.rgraph.seed_graph)
        structure = wired_by(graphs) if graphs else named_structure(config.model.structure)
        start, stages = replace(self.start, wired=structure is not DENSE), len(self.start.widths)
        has_stem = match.scale_stem and start.stem > 0
        first = (*start.widths, start.stem)[: stages + has_stem]

        def resized(widths: Widths) -> ModelSpec:
            return _resized(start, widths[:stages], widths[-1] if has_stem else start.stem)

        def at(widths: Widths) -> Fit:
            cost = count_cost(layers_of(model := resized(widths)), structure)
            return Fit(config, self.data, start, model, self.budget, cost, graphs, "none")

        search = WidthSearch(
            lambda widths: layers_of(resized(widths)),
            first,
            self._multiples[: len(first)],
            structure,
            match,
            config.rgraph.upper,
            has_stem,
            LARGE_ROUNDS if start.large else SMALL_ROUNDS,
            is_dear=not start.stem,
        )
        is_fitted = config.train.auto_match and control != "unfitted" and start.widths
        if match.metric in MEASURES and (is_fitted or search.allows(first)):
            found, measurement = self._measured.fit(at, first, search if is_fitted else None)
            fit = _with_measurement(at(found.widths), measurement)
        else:
            found = search.counted(self.budget.amounts) if is_fitted else Found(first, "none", True)
            fit = at(found.widths)
        fit = replace(fit, method=found.method)
        judge(fit, found.met, structure)
        return fit

    @cached_property
    def _multiples(self) -> Widths:
        """Of which each width, and then the stem, must be."""
        plan, stages = plan_of(self.start), len(self.start.widths)
        if not isinstance(plan, Factory):
            return (1,) * (stages + 1)
        if len(plan.multiples) not in (0, stages):
            raise InputError(f"RGRAPH.DIM_LIST needs {len(plan.multiples)} widths for this model")
        return *(plan.multiples or [1] * stages), plan.stem_multiple


def _unfitted(config: Config, data: DataSpec, start: ModelSpec) -> Fit:
    dense = replace(start, wired=False)
    return Fit(config, data, dense, dense, Budget({}, ""), count_cost(layers_of(dense)), (), "none")


def _with_measurement(fit: Fit, measurement: Measurement) -> Fit:
    metric = fit.given.match.metric
    kept = measurement if MEASURES[metric].is_measured else None
    return replace(fit, cost={**fit.cost, metric: measurement.value}, measurement=kept)


@lru_cache(maxsize=4096)
def _resized(spec: ModelSpec, widths: Widths, stem: int) -> ModelSpec:
    return replace(spec, widths=widths, stem=stem)
