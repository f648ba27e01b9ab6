"""The columns of a results table, which has a row for each run."""

from collections.abc import Iterable

from relgraph.graphs.measures import STRUCTURAL_MEASURES

BASELINE, GRAPH = "baseline", "graph"
FINISHED = "finished"
STATUSES = (FINISHED, "diverged", "pruned", "failed", "unfinished", "no result", "not started")
"""In the order in which one copy of a run is preferred to another."""

RUN = ["task", "graph", "train_seed"]
"""What identifies a run."""
GENERATOR_NUMBERS = ["nodes", "sparsity", "p", "graph_seed"]
PLANE = ["clustering", "path_length"]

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
}
OF_A_TASK = ["dataset", "family", "metric", "budget"]
PLAIN_MEASURES = ("nodes", "sparsity", "p", "live_share", "first_width")
"""What can be plotted against without the graph's edges."""

_LABELS = {
    "clustering": "clustering coefficient",
    "path_length": "average path length",
    "p": "rewiring probability",
    "top1_err": "top-1 error",
    "top5_err": "top-5 error",
    "flops": "FLOPs",
    "params": "parameters",
}


def is_error(column: str) -> bool:
    return column.endswith("_err")


def error_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if is_error(column)]


def type_of(column: str) -> type | None:
    """None for a column that is not read."""
    return float if is_error(column) or column in STRUCTURAL_MEASURES else COLUMNS.get(column)


def label(column: str) -> str:
    return _LABELS.get(column, column if is_error(column) else column.replace("_", " "))


PREFIXES = {"G": 1e9, "M": 1e6, "k": 1e3}


def with_prefix(amount: float) -> str:
    """1.5M, as a budget is typed."""
    for prefix, unit in PREFIXES.items():
        if amount >= unit:
            return f"{amount / unit:.4g}{prefix}"
    return f"{amount:.4g}"
