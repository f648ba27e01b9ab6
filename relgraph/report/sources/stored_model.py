"""What the files of a run say about its model. They are the same for each of its seeds."""

import statistics
from dataclasses import dataclass
from typing import Any

import yaml

from relgraph.common.errors import InputError
from relgraph.common.files import read_text
from relgraph.fitting.fitted import Conditions
from relgraph.graphs.generators import ALL_NUMBERS, GRAPH_TYPES, GraphType
from relgraph.graphs.graph import Graph
from relgraph.graphs.measures import clustering, path_length
from relgraph.report.columns import BASELINE, COSTS, GENERATOR_NUMBERS, GRAPH, STRUCTURE, USERS_COST
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import folder_name, unnamed_task
from relgraph.runs.measured import read_costs
from relgraph.runs.tasks import Settings, task_settings

# The config is not loaded as one, which would need the user's plugins and take far longer.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
UNVERIFIED = "(unverified)"


@dataclass(frozen=True)
class StoredModel:
    task_name: str
    task_settings: Settings
    name: str
    role: str
    graphs: tuple[Graph, ...]
    columns: dict[str, Any]
    structure_code: str

    @classmethod
    def read(
        cls, folder: RunFolder, settings: Settings, weights: str | None, result: dict[str, Any]
    ) -> "StoredModel":
        """`weights` is the manifest's digest of the initial weights' file, if it has one."""
        graphs, structure = folder.read_graphs(), settings.get("MODEL.STRUCTURE", "")
        if [graph.digest for graph in graphs] != settings["graphs"]:
            raise InputError(f"{folder.graphs} is not the graph that was trained")
        try:
            config = _dotted(yaml.load(read_text(folder.config, 1), _LOADER))
            task_name = (
                result.get("task")
                or config["TASK"]
                or unnamed_task(
                    settings["TRAIN.DATASET"], config["DATA.ROOT"], settings["MODEL.TYPE"]
                )
            )
            weights = _former_weights(settings, config, result) if weights is None else weights
            of_the_task = task_settings(settings, config, folder_name(task_name), weights)
            columns = _costs(settings) | _measured(read_costs(folder.path.parent))
            columns |= {} if structure else _graph_columns(graphs, config)
        except (yaml.YAMLError, KeyError, AttributeError, TypeError) as error:
            raise InputError(f"{folder.config} is damaged ({type(error).__name__})") from None
        plain = GRAPH if graphs else STRUCTURE if structure else BASELINE
        role = settings.get("RGRAPH.CONTROL", [plain])[0]
        name = graphs[0].name if graphs else structure or "dense"
        return cls(
            task_name, of_the_task, name, role, graphs, columns, settings.get("structure", "")
        )


def _former_weights(settings: Settings, config: dict[str, Any], result: dict[str, Any]) -> str:
    """Version 1 kept a digest of only those weights that the model took."""
    path, taken = config["TRAIN.WEIGHTS"], result.get("initial_weights")
    if not (path and config["TRAIN.PARTIAL_WEIGHTS"]):
        return str(settings.get("TRAIN.WEIGHTS", ""))
    from relgraph.training.checkpoints import whole

    return str((taken and whole(taken, path)) or f"{path} {UNVERIFIED}")


def _dotted(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= _dotted(value, f"{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _costs(settings: Settings) -> dict[str, Any]:
    metric, budget = next(iter(settings["budget"].items()))
    cost = settings.get("cost") or settings[metric]
    return {
        "first_width": next(iter(settings["RGRAPH.DIM_LIST"]), None),
        "widths": str(settings["RGRAPH.DIM_LIST"]),
        "flops": settings["flops"],
        "params": settings["params"],
        "cost": cost,
        "gap": (cost - budget) / budget,
    }


def _measured(record: dict[str, Any]) -> dict[str, Any]:
    if not record:
        return {}
    return {
        **{n if n in COSTS else USERS_COST + n: cost for n, cost in record["costs"].items()},
        "latency_noise": record["noise"]["latency"],
        "measured_on": str(Conditions(**record["conditions"])),
        "measured_in": record["pass"],
    }


def _graph_columns(graphs: tuple[Graph, ...], config: dict[str, Any]) -> dict[str, Any]:
    """Measures are means over the blocks' graphs. A dense model is the complete graph."""
    if not graphs:
        return {"live_share": 1.0, "clustering": 1.0, "path_length": 1.0}
    generator, nodes = config["RGRAPH.MESSAGE_TYPE"], graphs[0].nodes
    heeded = GRAPH_TYPES.get(generator, GraphType(keys=ALL_NUMBERS)).keys
    keys = zip(GENERATOR_NUMBERS, ALL_NUMBERS, strict=True)
    return {
        "generator": generator,
        **{column: config[f"RGRAPH.{key}"] for column, key in keys if key in heeded},
        "nodes": nodes,
        "live_share": statistics.fmean(graph.adjacency.mean() for graph in graphs) + 1 / nodes,
        "clustering": statistics.fmean(map(clustering, graphs)),
        "path_length": statistics.fmean(map(path_length, graphs)),
    }
