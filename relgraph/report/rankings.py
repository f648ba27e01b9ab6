"""Tables of tasks and of their graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from relgraph.common.arguments import public
from relgraph.report.columns import PLANE, STATUSES
from relgraph.report.results import Results, task_of, tasks_of
from relgraph.report.stats.noise import seeds_needed
from relgraph.report.task import Task, once_a_task

DIFFERENCES = (0.1, 0.25, 0.5, 1.0, 2.0)


@once_a_task
def task_summary(task: Task) -> dict[str, Any]:
    """A task's entry in `summary.json`. What the runs cannot tell is None."""
    baseline = None if task.baseline is None else float(task.baseline["error"])
    held_out = task.held_out and task.held_out.error
    gain = None if baseline is None or held_out is None else baseline - held_out
    margins = task.intervals or (None, None, None)
    best = task.differences.iloc[0].dropna().to_dict() if len(task.graphs) else {}
    counts = task.runs["status"].value_counts()
    return {
        "graphs": len(task.graphs),
        "seeds": task.compared_errors.shape[1],
        "runs": {status: int(counts[status]) for status in STATUSES if status in counts},
        "baseline_err": baseline,
        "baseline_interval": _around(baseline, margins[0]),
        "best_graph": None if task.best is None else task.best.name,
        "chosen_on": "validation" if task.chosen_by else "test",
        "best_err": None if task.best is None else float(task.best["error"]),
        "best_difference": best.get("difference"),
        "best_difference_interval": [best["low"], best["high"]] if "low" in best else None,
        "best_beats_baseline": task.best_beats_baseline,
        "held_out_err": held_out,
        "held_out_interval": _around(held_out, margins[1]),
        "held_out_gain": gain,
        "held_out_gain_interval": _around(gain, margins[2]),
        "seed_deviation": task.noise and task.noise.std,
        "noise_share": task.spread and task.spread.noise_share,
        "graphs_differ_p": task.spread and task.spread.p_value,
        "sweet_spot": task.sweet_spot
        and {n: list(v) for n, v in task.sweet_spot._asdict().items()},
    }


def _around(value: float | None, margin: float | None) -> list[float] | None:
    return None if value is None or margin is None else [value - margin, value + margin]


@public
def summary_table(results: Results) -> pd.DataFrame:
    """A row for each task, with the fields of `summary.json`. Ranges become two columns."""
    rows = []
    for task in tasks_of(results):
        summary = task_summary(task)
        del summary["runs"], summary["chosen_on"]
        box = summary.pop("sweet_spot") or dict.fromkeys(PLANE)
        row = {}
        for name, value in (summary | {f"{n}_interval": box[n] for n in PLANE}).items():
            if (stem := name.removesuffix("_interval")) != name:
                row[f"{stem}_low"], row[f"{stem}_high"] = value or (np.nan, np.nan)
            else:
                row[name] = np.nan if value is None else value
        rows.append(row)
    table = pd.DataFrame(rows, pd.Index(results.tasks, name="task"))
    return table.astype({"best_beats_baseline": "boolean"})


@public
def graph_table(results: Results, task: str | None = None) -> pd.DataFrame:
    """A task's graphs, the best first, with each one's difference from the baseline.

    The intervals hold for all graphs at once. `near_best` marks those that span the sweet spot.
    """
    chosen = task_of(results, task)
    columns = list(dict.fromkeys([*results.measures, "live_share", "first_width"]))
    graphs = chosen.graphs[["error", "deviation", "seeds"]].join(chosen.differences)
    return graphs.assign(near_best=chosen.near_best).join(chosen.graphs[columns])


@public
def seeds_table(results: Results, differences: Sequence[float] = DIFFERENCES) -> pd.DataFrame:
    """For each task whose noise is known, the seeds that each difference in points needs."""
    noises = {task.name: task.noise.std for task in tasks_of(results) if task.noise}
    rows = [[seeds_needed(size, noise) for size in differences] for noise in noises.values()]
    return pd.DataFrame(rows, pd.Index(noises, name="task"), list(differences))
