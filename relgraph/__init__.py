"""Compare neural networks fairly: wire them by relational graphs, fit them to one budget, train.

The names in `__all__`, `relgraph.analysis` and `relgraph.plan` are the public API; the other
modules are not. Each is imported when it is first used, so that what needs no torch starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from relgraph.common.moved import keep_former_paths
from relgraph.common.torch_hooks import TORCH_HOOKS
from relgraph.version import __version__

if TYPE_CHECKING:
    from relgraph.common.errors import InputError as InputError
    from relgraph.config.loading import load_config as load_config
    from relgraph.config.schema import Config as Config
    from relgraph.fitting.config_graphs import make_graph as make_graph
    from relgraph.fitting.fitted import Fit as Fit
    from relgraph.fitting.fitter import fit as fit
    from relgraph.graphs.drawing import draw_graph as draw_graph
    from relgraph.graphs.files import read_graph as read_graph
    from relgraph.graphs.graph import Graph as Graph
    from relgraph.graphs.measures import measure_graph as measure_graph
    from relgraph.graphs.wsflex import ws_flex as ws_flex
    from relgraph.inference.trained import TrainedModel as TrainedModel
    from relgraph.inference.trained import load_run as load_run
    from relgraph.methods.graph_search.learning_graphs import search as search
    from relgraph.nn.build import build_model as build_model
    from relgraph.nn.counting import Count as Count
    from relgraph.nn.counting import count as count
    from relgraph.nn.match import Match as Match
    from relgraph.nn.match import match as match
    from relgraph.nn.regrowth import regrowing as regrowing
    from relgraph.nn.rewiring import wire as wire
    from relgraph.registry import register_cost as register_cost
    from relgraph.registry import register_dataset as register_dataset
    from relgraph.registry import register_family as register_family
    from relgraph.registry import register_generator as register_generator
    from relgraph.registry import register_model as register_model
    from relgraph.registry import register_optimizer as register_optimizer
    from relgraph.registry import register_problem as register_problem
    from relgraph.registry import register_structure as register_structure
    from relgraph.runs.records import Result as Result
    from relgraph.sweeps.api import sweep as sweep
    from relgraph.trainer import train as train

_HOMES = {
    "Config": "config.schema",
    "Count": "nn.counting",
    "Fit": "fitting.fitted",
    "Graph": "graphs.graph",
    "InputError": "common.errors",
    "Match": "nn.match",
    "Result": "runs.records",
    "TrainedModel": "inference.trained",
    "build_model": "nn.build",
    "count": "nn.counting",
    "draw_graph": "graphs.drawing",
    "fit": "fitting.fitter",
    "load_config": "config.loading",
    "load_run": "inference.trained",
    "make_graph": "fitting.config_graphs",
    "match": "nn.match",
    "measure_graph": "graphs.measures",
    "read_graph": "graphs.files",
    "register_cost": "registry",
    "register_dataset": "registry",
    "register_family": "registry",
    "register_generator": "registry",
    "register_model": "registry",
    "register_optimizer": "registry",
    "register_problem": "registry",
    "register_structure": "registry",
    "regrowing": "nn.regrowth",
    "search": "methods.graph_search.learning_graphs",
    "sweep": "sweeps.api",
    "train": "trainer",
    "wire": "nn.rewiring",
    "ws_flex": "graphs.wsflex",
}
__all__ = ["__version__"]
__all__ += list(_HOMES)


def _on_call(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return lambda *given: getattr(import_module(f"relgraph.{module}"), name)(*given)


TORCH_HOOKS.update(
    spec_layers=_on_call("nn.factories.spec_layers"),
    own_widths=_on_call("nn.zoo.own_widths"),
    fingerprint=_on_call("nn.fingerprint.fingerprint"),
    structure_fingerprint=_on_call("nn.fingerprint.structure_fingerprint"),
    gives_a_mask=_on_call("nn.structured.gives_a_mask"),
    audit=_on_call("nn.audit.audit"),
    problem_digest=_on_call("training.digests.problem_digest"),
    optimizer_digest=_on_call("training.digests.optimizer_digest"),
    whole_digest=_on_call("training.initial_weights.whole"),
    measured_cost=_on_call("inference.measured_fits.MeasuredCost"),
)
keep_former_paths()


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker should still notice a misspelt name.

    def __getattr__(name: str) -> Any:
        if name in ("analysis", "plan"):
            return import_module(f"relgraph.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'relgraph' has no attribute {name!r}")
        return getattr(import_module(f"relgraph.{_HOMES[name]}"), name)
