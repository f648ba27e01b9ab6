"""Fits a config's model to its budget, whether the cost is counted or has to be measured."""

from typing import Any

from relgraph.common.arguments import public
from relgraph.config.schema import Config
from relgraph.fitting.fitted import Fit
from relgraph.fitting.fitter import Fitter
from relgraph.graphs.graph import GraphLike, as_graph


@public
def fit(config: Config, graph: GraphLike | None = None) -> Fit:
    """Scale the config's widths until its model meets the budget."""
    fitter = make_fitter(config)
    if graph is None:
        return fitter.fit()
    control = {
        "RGRAPH.CONTROL": config.rgraph.control,
        "RGRAPH.SEED_GRAPH": config.rgraph.seed_graph,
    }
    return fitter.fit_graph(as_graph(graph), None if config.rgraph.control == "none" else control)


def make_fitter(config: Config) -> Fitter:
    """Return a fitter for any cost. It imports torch only if it has something to measure."""
    return Fitter(config, _measured_cost)


def _measured_cost(config: Config, reference: Fit) -> Any:
    from relgraph.inference.measured_fits import MeasuredCost

    return MeasuredCost(config, reference)
