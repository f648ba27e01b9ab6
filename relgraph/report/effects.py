"""Is it the structure? Each measure with cost held fixed, and each graph against its controls."""

import numpy as np
import pandas as pd
from scipy import stats

from relgraph.common.arguments import public
from relgraph.config.schema import CONTROLS
from relgraph.report.results import Results, task_of
from relgraph.report.stats.noise import ALPHA, seed_noise
from relgraph.report.stats.regression import MIN_GRAPHS, Effect, effect, holm
from relgraph.report.task import Task, once_a_task

HELD_FIXED = ("nothing", "first_width", "live_share")
ALL_GRAPHS = "all graphs"


@public
def effects_table(results: Results, task: str | None = None) -> pd.DataFrame:
    """Each measure's effect on the graphs' errors: alone, and with width or live share held fixed.

    Sparser graphs get wider layers, so a measure may seem to matter only because it goes with
    these. The p-values allow for the whole table.
    """
    return measure_effects(task_of(results, task), results.measures)


@once_a_task
def measure_effects(task: Task, measures: tuple[str, ...]) -> pd.DataFrame:
    graphs, rows = task.graphs, []
    for measure in measures if len(graphs) >= MIN_GRAPHS else ():
        for held in (name for name in HELD_FIXED if name != measure):
            names = ["error", measure, *([held] if held != "nothing" else [])]
            values = np.column_stack(
                [graphs[name].to_numpy(float, na_value=np.nan) for name in names]
            )
            values = values[~np.isnan(values).any(axis=1) & (values[:, 2:] > 0).all(axis=1)]
            if found := effect(*values.T):
                rows.append((measure, held, len(values), *found))
    table = pd.DataFrame(rows, columns=["measure", "held_fixed", "graphs", *Effect._fields])
    return table.assign(p_value=holm(table["p_value"].to_numpy(float)))


@public
def controls_table(results: Results, task: str | None = None) -> pd.DataFrame:
    """Each graph's error minus its control's; below 0 the graph is the better.

    The single graphs' intervals hold all at once. The first rows, `all graphs`, average over the
    graphs, and their intervals hold at once for the kinds of control.
    """
    return _against_controls(task_of(results, task))


@once_a_task
def _against_controls(chosen: Task) -> pd.DataFrame:
    models = chosen.models
    controls = models[
        models["role"].isin(CONTROLS) & models["control_of"].isin(chosen.graphs.index)
    ]
    graphs = models.loc[controls["control_of"]]
    pairs = pd.DataFrame(
        {
            "control": controls["role"].to_numpy(),
            "graph": graphs.index,
            "graph_err": graphs["error"].to_numpy(),
            "control_err": controls["error"].to_numpy(),
            "margin": np.nan,
        }
    )
    if noise := seed_noise(chosen.errors.loc[graphs.index.unique().union(controls.index)]):
        variance = np.asarray(noise.of_mean(graphs)) + np.asarray(noise.of_mean(controls))
        pairs["margin"] = stats.t.isf(ALPHA / 2 / len(pairs), noise.dof) * np.sqrt(variance)
    pairs = pairs.sort_values(["control", "graph_err"], kind="stable")
    table = pd.concat([*_averages(pairs), pairs], ignore_index=True)
    difference, margin = table["graph_err"] - table["control_err"], table.pop("margin")
    return table.assign(difference=difference, low=difference - margin, high=difference + margin)


def _averages(pairs: pd.DataFrame) -> list[pd.DataFrame]:
    """Graphs are the unit here, so one seed for each suffices."""
    rows, kinds = [], pairs["control"].nunique()
    for control, group in pairs.groupby("control"):
        if len(group) > 1:
            std_error = (group["graph_err"] - group["control_err"]).sem() or np.nan
            margin = stats.t.isf(ALPHA / 2 / kinds, len(group) - 1) * std_error
            means = group[["graph_err", "control_err"]].mean().to_dict()
            row = {"control": control, "graph": ALL_GRAPHS, **means, "margin": margin}
            rows.append(pd.DataFrame([row]))
    return rows
