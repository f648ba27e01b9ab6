"""Compare neural networks fairly: wire them by relational graphs, fit them to one budget, train.

The names in `__all__`, `relgraph.analysis` and `relgraph.plan` are the public API; the other
modules are not. Each is imported when it is first used, so that what needs no torch starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from relgraph.version import __version__

if TYPE_CHECKING:
    from relgraph.config.loading import load_config as load_config
    from relgraph.config.schema import Config as Config
    from relgraph.errors import InputError as InputError
    from relgraph.graphs.drawing import draw_graph as draw_graph
    from relgraph.graphs.files import read_graph as read_graph
    from relgraph.graphs.graph import Graph as Graph
    from relgraph.graphs.measures import measure_graph as measure_graph
    from relgraph.graphs.wsflex import ws_flex as ws_flex
    from relgraph.nn.build import build_model as build_model
    from relgraph.nn.rewiring import wire as wire
    from relgraph.registry import register_dataset as register_dataset
    from relgraph.registry import register_family as register_family
    from relgraph.registry import register_generator as register_generator
    from relgraph.registry import register_model as register_model
    from relgraph.runs.fit import Fit as Fit
    from relgraph.runs.fitter import fit as fit
    from relgraph.runs.graphs import make_graph as make_graph
    from relgraph.runs.records import Result as Result
    from relgraph.workflows.match import Match as Match
    from relgraph.workflows.match import match as match
    from relgraph.workflows.search import search as search
    from relgraph.workflows.train import train as train
    from relgraph.workflows.trained import TrainedModel as TrainedModel
    from relgraph.workflows.trained import load_run as load_run

_HOMES = {
    "Config": "config.schema",
    "Fit": "runs.fit",
    "Graph": "graphs.graph",
    "InputError": "errors",
    "Match": "workflows.match",
    "Result": "runs.records",
    "TrainedModel": "workflows.trained",
    "build_model": "nn.build",
    "draw_graph": "graphs.drawing",
    "fit": "runs.fitter",
    "load_config": "config.loading",
    "load_run": "workflows.trained",
    "make_graph": "runs.graphs",
    "match": "workflows.match",
    "measure_graph": "graphs.measures",
    "read_graph": "graphs.files",
    "register_dataset": "registry",
    "register_family": "registry",
    "register_generator": "registry",
    "register_model": "registry",
    "search": "workflows.search",
    "train": "workflows.train",
    "wire": "nn.rewiring",
    "ws_flex": "graphs.wsflex",
}
__all__ = ["__version__"]
__all__ += list(_HOMES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker should still notice a misspelt name.

    def __getattr__(name: str) -> Any:
        if name in ("analysis", "plan"):
            return import_module(f"relgraph.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'relgraph' has no attribute {name!r}")
        return getattr(import_module(f"relgraph.{_HOMES[name]}"), name)
