"""The columns of a results table, which has a row for each run."""

import re
from collections.abc import Iterable

from relgraph.config.schema import KEYS
from relgraph.graphs.measures import STRUCTURAL_MEASURES
from relgraph.report.scores import is_error, is_score, score_label

BASELINE, GRAPH, STRUCTURE = "baseline", "graph", "structure"
FINISHED = "finished"
STATUSES = (FINISHED, "diverged", "pruned", "failed", "unfinished", "no result", "not started")
"""In the order in which one copy of a run is preferred to another."""

RUN = ["task", "graph", "train_seed"]
"""What identifies a run."""
STUDY = ["task", "graph", "tune_repeat"]
"""What identifies the trials of one model."""
GENERATOR_NUMBERS = ["nodes", "sparsity", "p", "graph_seed"]
PLANE = ["clustering", "path_length"]
NO_WIDTHS = "[]"
"""Of a model that cannot be scaled, and enters at its own cost."""

COLUMNS: dict[str, type] = {
    "task": str,
    "graph": str,
    "role": str,
    "baseline": bool,
    "control_of": str,
    "train_seed": int,
    "status": str,
    "epoch": int,
    "top1_err": float,
    "top5_err": float,
    "test_images": int,
    "generator": str,
    "nodes": int,
    "sparsity": float,
    "p": float,
    "graph_seed": int,
    "live_share": float,
    "clustering": float,
    "path_length": float,
    "first_width": int,
    "widths": str,
    "flops": int,
    "params": int,
    "gap": float,
    "train_seconds": float,
    "dataset": str,
    "family": str,
    "metric": str,
    "budget": int,
    "recipe": str,
    "task_key": str,
    "machine": str,
    "folder": str,
    "tune_trials": int,
    "tune_scope": str,
    "tune_repeat": int,
    "tune_notes": str,
    "acts": int,
    "train_flops": float,
    "tune_flops": float,
    "latency": int,
    "latency_noise": float,
    "memory": int,
    "measured_on": str,
    "measured_in": str,
    "cost": int,
    "budget_on": str,
}
COSTS = ("flops", "params", "acts", "train_flops", "tune_flops", "latency", "memory")
MEASURED = ("latency", "memory")
USERS_COST = "cost_"
"""Begins the column of a registered cost."""
OF_A_TRIAL = {"trial": int, "chosen": bool}
_OF_SOME_RUNS = {"ranked_by": str, "step": int}
SAME_COST = ["dataset", "metric", "budget"]
OF_A_TASK = ["dataset", "family", "metric", "budget"]
PLAIN_MEASURES = ("nodes", "sparsity", "p", "live_share", "first_width")
"""What can be plotted against without the graph's edges."""

_LABELS = {
    "clustering": "clustering coefficient",
    "path_length": "average path length",
    "p": "rewiring probability",
    "flops": "FLOPs",
    "params": "parameters",
    "acts": "activations",
    "train_flops": "training FLOPs",
    "tune_flops": "tuning FLOPs",
    "memory": "peak memory",
}


def key_columns(columns: Iterable[str]) -> list[str]:
    """Those that hold the values of a config key."""
    return [column for column in columns if "." in column and column in KEYS]


def type_of(column: str) -> type | None:
    """None for a column that is not read. A config key's holds numbers if all its cells do."""
    if column in STRUCTURAL_MEASURES or is_score(column) or column.startswith(USERS_COST):
        return float
    return object if key_columns([column]) else COLUMNS.get(column) or _OF_SOME_RUNS.get(column)


def label(column: str) -> str:
    return _LABELS.get(
        column, score_label(column) if is_score(column) else column.replace("_", " ")
    )


def budget_in_words(budget: float, metric: str) -> str:
    unit = "FLOPs, parameters matched too" if metric == "both" else label(metric)
    return f"{cost_in_words(budget, metric)} {unit}".strip()


def cost_in_words(amount: float, metric: str) -> str:
    if metric == "latency":
        return f"{amount / 1e6:.4g} ms"
    text = with_prefix(amount)
    return re.sub(r"([A-Za-z]?)$", r" \1B", text, count=1) if metric == "memory" else text


PREFIXES = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3}


def with_prefix(amount: float) -> str:
    """1.5M, as a budget is typed."""
    for prefix, unit in PREFIXES.items():
        if amount >= unit:
            return f"{amount / unit:.4g}{prefix}"
    return f"{amount:.4g}"


def short_label(score: str) -> str:
    return "error" if is_error(score) else label(score)
