"""How a later file or override meets an earlier one.

It replaces the keys that it names. Where it gives the budget, graph, model or length in another way
than before, the earlier way is cleared, so that no left-over value is read with a new meaning.
"""

from typing import Any

from relgraph.common.errors import InputError
from relgraph.config.tree import KEYS
from relgraph.graphs.generators import reads_file
from relgraph.models.families import is_zoo

Values = dict[str, Any]

GENERATOR_KEYS = {"RGRAPH.GROUP_NUM", "RGRAPH.SPARSITY", "RGRAPH.P", "RGRAPH.COMMUNITIES"}
GRAPH_KEYS = GENERATOR_KEYS | {
    f"RGRAPH.{name}"
    for name in (
        "MESSAGE_TYPE",
        "SEED_GRAPH",
        "KEEP_GRAPH",
        "DIRECTED",
        "SHUFFLE",
        "CONTROL",
        "FILE",
    )
}
OF_ONE_FAMILY = (
    *("RGRAPH.DIM_LIST", "RGRAPH.DIM_FIRST", "MODEL.LAYERS", "MODEL.DEPTH", "MODEL.ARGS"),
    *("MODEL.BASE_DIM_LIST", "MODEL.BASE_DIM_FIRST"),
)


def laid_over(values: Values, layer: Values) -> Values:
    cleared = _budget_cleared(values, layer) | _graph_cleared(values, layer)
    if "OPTIM.MAX_EPOCH" in layer:
        cleared |= {"OPTIM.MAX_STEPS": 0, "OPTIM.EVAL_STEPS": 0}
    return values | cleared | _model_cleared(values, layer) | layer


def _value(values: Values, name: str) -> Any:
    return values.get(name, KEYS[name].default)


def _budget_cleared(values: Values, layer: Values) -> Values:
    metric, new_metric = (_value(v, "MATCH.METRIC") for v in (values, values | layer))
    if layer.get("MATCH.BASELINE") or layer.get("MATCH.TARGET") == 0:
        return {"MATCH.TARGET": 0, "MATCH.TARGET_PARAMS": 0}
    cleared: Values = {} if new_metric == "both" else {"MATCH.TARGET_PARAMS": 0}
    if layer.get("MATCH.TARGET"):
        return cleared | {"MATCH.BASELINE": ""}
    if (
        values.get("MATCH.TARGET")
        and {metric, new_metric} != {"flops", "both"}
        and metric != new_metric
    ):
        raise InputError(
            f"MATCH.TARGET {values['MATCH.TARGET']:,} was given for MATCH.METRIC {metric}; for "
            f"{new_metric}, set MATCH.TARGET too (0 takes it from the dense twin)"
        )
    return cleared


def _graph_cleared(values: Values, layer: Values) -> Values:
    cleared: Values = {}
    if layer.keys() & GRAPH_KEYS:
        cleared["RGRAPH.NAME"] = ""
    if layer.get("RGRAPH.FILE") and not reads_file(_value(values, "RGRAPH.MESSAGE_TYPE")):
        cleared["RGRAPH.MESSAGE_TYPE"] = "file"
    if "RGRAPH.MESSAGE_TYPE" in layer and not reads_file(layer["RGRAPH.MESSAGE_TYPE"]):
        cleared["RGRAPH.FILE"] = ""
    if layer.keys() & {"RGRAPH.ENABLED", "MODEL.BLOCK"}:
        cleared["RESNET.TRANS_FUN"] = None
    return cleared


def _model_cleared(values: Values, layer: Values) -> Values:
    """A structure and a graph take each other's place. A model of the zoo has its own widths."""
    cleared: Values = {}
    if layer.get("MODEL.STRUCTURE"):
        cleared |= {"RGRAPH.ENABLED": False, "RESNET.TRANS_FUN": None}
    if layer.get("RGRAPH.ENABLED"):
        cleared["MODEL.STRUCTURE"] = ""
    before, family = (_value(v, "MODEL.TYPE") for v in (values, values | layer))
    if family != before and (is_zoo(family) or is_zoo(before)):
        cleared |= {name: KEYS[name].default for name in OF_ONE_FAMILY}
    return cleared
