"""Fits a config's model to its budget."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located
from relgraph.common.seeding import keyed_seed
from relgraph.config.checks import GRAPH_KEYS, OF_ONE_FAMILY
from relgraph.config.loading import find_config, load_config
from relgraph.config.schema import KEYS, Config, GraphConfig, updated
from relgraph.config.variants import BASELINE, GRAPH, STRUCTURE, UNWIRED, WIRED, Variant
from relgraph.fitting.fitted import Budget, Fit, Measurement, gaps, in_words, metrics_of
from relgraph.fitting.searches import LARGE_ROUNDS, SMALL_ROUNDS, Found, Widths, WidthSearch
from relgraph.fitting.specs import (
    DataSpec,
    base_spec,
    block_count,
    check_family,
    check_recipe,
    data_spec,
    forget_users_layers,
    layers_of,
    starting_spec,
    warn_of_idle_keys,
    width_multiples,
)
from relgraph.graphs.files import read_connectome, read_graph
from relgraph.graphs.generators import GRAPH_TYPES, oriented, reads_file, shuffled
from relgraph.graphs.graph import Graph, as_graph, graphs_record
from relgraph.models.cost import MEASURES, count_cost, misfit
from relgraph.models.families import is_zoo, plan_of
from relgraph.models.plans import Factory, ModelSpec
from relgraph.models.structures import DENSE, Structure, UsersStructure, named_structure, wired_by

log = logging.getLogger(__name__)


class Fitter:
    """Fits one config's model to one budget, wired by any number of graphs in turn."""

    def __init__(
        self,
        config: Config,
        measure: Callable[[Config, Fit], Any],
        baseline_of: tuple[Path, ...] = (),
    ) -> None:
        """`measure` makes what measures latency and memory, which needs training code."""
        self._measure = measure
        warn_of_idle_keys(config)
        forget_users_layers(config.model.type)
        self.config = config
        self.data = data_spec(config)
        self.start = starting_spec(config, self.data)
        check_recipe(config, self.data.problem)
        check_family(self.start)
        base_spec(config, self.start)
        self._baseline_of = baseline_of
        self.budget = self._budget()

    def fit(self, variant: Variant) -> Fit:
        """Fit the model that the variant makes of the config."""
        if variant.graph:
            defaults = {name: KEYS[name].default for name in (*GRAPH_KEYS, "RGRAPH.NAME")}
            as_object = defaults | WIRED | {"RGRAPH.MESSAGE_TYPE": "file"}
            config = updated(self.config, as_object | dict(variant.overrides))
            fit = self._fit(config, (variant.graph,), variant)
            if not fit.variant.control_of:
                return fit
            # The run's own graph.json is the control's, which its config would control again.
            return replace(fit, graph_file=json.dumps(graphs_record([variant.graph])).encode())
        config = updated(self.config, variant.overrides)
        rgraph = config.rgraph
        fit = self._fit(
            config, block_graphs(rgraph, self.blocks) if rgraph.enabled else (), variant
        )
        if fit.graphs and rgraph.file and reads_file(rgraph.message_type):
            return replace(fit, graph_file=Path(rgraph.file).read_bytes())
        return fit

    @cached_property
    def blocks(self) -> int:
        return block_count(replace(self.start, wired=True))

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
            return _unfitted(updated(self.config, UNWIRED), self.data, self.start)
        with located("MATCH.BASELINE"):
            if is_zoo(name.lower()):
                published = UNWIRED | {key: KEYS[key].default for key in OF_ONE_FAMILY}
                dense = load_config(updated(self.config, published), {"MODEL.TYPE": name})
                return _unfitted(dense, self.data, starting_spec(dense, self.data))
            path = find_config(name).resolve()
            if path in self._baseline_of:
                raise InputError(f"{path} is its own baseline; break the circle")
            baseline = Fitter(load_config(path), self._measure, (*self._baseline_of, path)).fit(
                Variant()
            )
        if baseline.data.image != self.data.image:
            sizes = ("x".join(map(str, data.image)) for data in (baseline.data, self.data))
            log.warning("MATCH.BASELINE is counted on %s inputs, and this model on %s", *sizes)
        return baseline

    @cached_property
    def _measured(self) -> Any:
        return self._measure(self.config, self._reference)

    def _fit(self, config: Config, graphs: tuple[Graph, ...], variant: Variant) -> Fit:
        control, match = config.rgraph.control if graphs else "none", config.match
        variant = _named(variant, config, graphs)
        graphs = controlled(graphs, control, config.rgraph.seed_graph)
        structure = wired_by(graphs) if graphs else named_structure(config.model.structure)
        start, stages = replace(self.start, wired=structure is not DENSE), len(self.start.widths)
        has_stem = match.scale_stem and start.stem > 0
        first = (*start.widths, start.stem)[: stages + has_stem]

        def resized(widths: Widths) -> ModelSpec:
            return _resized(start, widths[:stages], widths[-1] if has_stem else start.stem)

        def at(widths: Widths) -> Fit:
            cost = count_cost(layers_of(model := resized(widths)), structure)
            return Fit(config, self.data, start, model, self.budget, cost, graphs, variant)

        search = WidthSearch(
            lambda widths: layers_of(resized(widths)),
            first,
            width_multiples(self.start)[: len(first)],
            structure,
            match,
            config.rgraph.upper,
            has_stem,
            LARGE_ROUNDS if start.large else SMALL_ROUNDS,
            is_slow_to_count=not start.stem,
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


def _named(variant: Variant, config: Config, graphs: tuple[Graph, ...]) -> Variant:
    """Fill in the name and role that a variant leaves to its graph or structure."""
    control, control_of = config.rgraph.control, ""
    if graphs and control != "none":
        name, role, control_of = f"{graphs[0].name}-{control}", control, graphs[0].name
    elif graphs:
        name, role = graphs[0].name, GRAPH
    elif config.model.structure:
        name, role = config.model.structure, STRUCTURE
    else:
        name, role = "dense", BASELINE
    given = variant.name or name, variant.role or role
    return Variant(*given, variant.overrides, variant.graph, variant.control_of or control_of)


def _unfitted(config: Config, data: DataSpec, start: ModelSpec) -> Fit:
    dense = replace(start, wired=False)
    cost = count_cost(layers_of(dense))
    return Fit(config, data, dense, dense, Budget({}, ""), cost, (), Variant("dense", BASELINE))


def _with_measurement(fit: Fit, measurement: Measurement) -> Fit:
    metric = fit.given.match.metric
    kept = measurement if MEASURES[metric].is_measured else None
    return replace(fit, cost={**fit.cost, metric: measurement.value}, measurement=kept)


@lru_cache(maxsize=4096)
def _resized(spec: ModelSpec, widths: Widths, stem: int) -> ModelSpec:
    return replace(spec, widths=widths, stem=stem)


def judge(fit: Fit, met: bool, structure: Structure) -> None:
    match, unsuited = fit.given.match, _unsuited(fit, structure)
    if not met and not match.nearest and not (unsuited and match.metric in MEASURES):
        raise InputError(f"{_missed(fit)}; {_remedies(fit)}" + (unsuited and f". Also, {unsuited}"))
    if unsuited:
        raise InputError(unsuited)
    check_planned_cost(fit)
    name = f"{fit.variant.name} {fit.model.family}"
    if not met:
        log.warning("%s %s; that is trained, as MATCH.NEAREST asks", name, _missed(fit))
    elif fit.method == "tight" and match.method == "stepwise":
        log.warning(
            "%s at %s: stepwise missed MATCH.TOLERANCE (%g), so the fit went on with tight",
            *(name, in_words(fit.budget.amounts), match.tolerance),
        )


def check_planned_cost(fit: Fit) -> None:
    """Where code that is not relgraph's could make the plan untrue, the built model is tried."""
    structure, is_factory = fit.given.model.structure, isinstance(plan_of(fit.model), Factory)
    may_peek = fit.model.tokens > 1 and fit.model.family != "gpt"
    if (
        may_peek
        or (structure and is_factory)
        or isinstance(named_structure(structure), UsersStructure)
    ):
        from relgraph.fitting.build import audit

        audit(fit)


def _unsuited(fit: Fit, structure: Structure) -> str:
    if not (reason := misfit(layers_of(fit.model), structure)):
        return ""
    remedy = (
        "a wider stem (RGRAPH.DIM_FIRST), wider stages or a larger budget, or fewer nodes "
        "(RGRAPH.GROUP_NUM)"
        if fit.graphs
        else f"another stem (RGRAPH.DIM_FIRST), or another structure than {fit.variant.name}"
    )
    return f"at widths {list(fit.dim_list)}, {reason}; use {remedy}"


def _missed(fit: Fit) -> str:
    nearest = in_words({metric: fit.cost[metric] for metric in fit.budget.amounts})
    misses = ", ".join(f"{gap:+.2%}" for gap in gaps(fit).values())
    cannot_tilt = fit.given.match.metric == "both" and len(fit.dim_list) == 1
    return (
        f"cannot meet the budget of {in_words(fit.budget.amounts)}"
        + (", as a family with one width cannot tilt its stages" if cannot_tilt else "")
        + f": the nearest cost is {nearest} ({misses}), at widths {list(fit.dim_list)}"
    )


def _remedies(fit: Fit) -> str:
    match = fit.given.match
    is_noisy = match.metric in MEASURES and MEASURES[match.metric].is_noisy
    remedies = {
        "change the budget": True,
        f"raise MATCH.TOLERANCE ({match.tolerance:g})": True,
        "lower MATCH.MULTIPLE": match.multiple > 1,
        "set MATCH.SCALE_STEM true": fit.dim_first and not match.scale_stem,
        "match one metric only": match.metric == "both",
        f"set RGRAPH.UPPER {str(not fit.given.rgraph.upper).lower()}": not (
            is_noisy or match.metric == "both"
        ),
    }
    listed = ", ".join(words for words, applies in remedies.items() if applies)
    return f"{listed}, or set MATCH.NEAREST true to train that, and compare along the curve"


@public
def make_graph(config: Config) -> Graph:
    """The graph that a config's `RGRAPH` keys describe."""
    return _labelled(_graph(config.rgraph), config.rgraph)


def block_graphs(rgraph: GraphConfig, blocks: int) -> tuple[Graph, ...]:
    """One graph for all blocks, or with `KEEP_GRAPH: false` one for each."""
    if rgraph.keep_graph:
        return (_labelled(_graph(rgraph), rgraph),)
    if "SEED_GRAPH" not in GRAPH_TYPES[rgraph.message_type].keys and not rgraph.shuffle:
        raise InputError(
            f"RGRAPH.KEEP_GRAPH is false, but MESSAGE_TYPE {rgraph.message_type} gives only one "
            "graph; set it true, or set RGRAPH.SHUFFLE true"
        )
    seeds = (keyed_seed(rgraph.seed_graph, "block graph", block) for block in range(blocks))
    graphs = (_graph(replace(rgraph, seed_graph=seed)) for seed in seeds)
    return tuple(_labelled(graph, rgraph) for graph in graphs)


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


def _labelled(graph: Graph, rgraph: GraphConfig) -> Graph:
    """With a label such as `ws-64-0.125-0.2-1`: the generator, and the numbers that it heeds."""
    kind = GRAPH_TYPES[rgraph.message_type]
    words = [graph.name if kind.generate is None else rgraph.message_type]
    words += [f"{getattr(rgraph, key.lower()):.10g}" for key in kind.keys]
    words += ["directed"] if rgraph.directed and kind.generate else []
    words += [f"shuffled-{rgraph.seed_graph}"] if rgraph.shuffle else []
    words += ["per-block"] if not rgraph.keep_graph else []
    return Graph(graph.adjacency, rgraph.name or "-".join(words))
