"""Model families side by side at equal cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from relgraph.common.arguments import public
from relgraph.report.columns import BASELINE, SAME_COST, STRUCTURE
from relgraph.report.results import Results, tasks_of
from relgraph.report.task import Task

MAX_LISTED_GRAPHS = 3
_OF_A_MODEL = ["error", "deviation", "seeds", "widths", "flops", "params", "gap", "train_seconds"]
_COLUMNS = [*SAME_COST, "family", "task", "model", "graph", *_OF_A_MODEL]
_COLUMNS += ["held_out_err", "difference", "low", "high"]


@public
def family_table(results: Results) -> pd.DataFrame:
    """A row for each family's dense and wired models at each budget, for the tasks that have one.

    Of more than three graphs only the best is listed, with the held-out error beside its own.
    `difference` is from the same family's dense model, and its interval allows for selection.
    """
    rows = [row for task in tasks_of(results) for row in _rows(task)]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table = table[table["budget"].notna()].infer_objects()
    return table.sort_values([*SAME_COST, "family"], kind="stable", ignore_index=True)


def _rows(task: Task) -> Iterator[dict[str, Any]]:
    is_search = len(task.graphs) > MAX_LISTED_GRAPHS
    listed = task.graphs[:1] if is_search else task.graphs
    dense, structures = (task.models[task.models["role"] == r] for r in (BASELINE, STRUCTURE))
    models = pd.concat([dense, listed, structures])
    for name, model in models.join(task.differences).iterrows():
        row = model.to_dict() | {"task": task.name, "model": name, "graph": name}
        row["family"] = row["family"] or task.name
        if is_search and name in task.graphs.index:
            row["model"] = f"best of {len(task.graphs):,}"
            row["held_out_err"] = task.held_out.error if task.held_out else np.nan
        yield row


def fair_errors(table: pd.DataFrame) -> pd.Series:
    """The best of many graphs competes with its held-out error, or not at all."""
    return table["error"].where(table["model"] == table["graph"], table["held_out_err"])
