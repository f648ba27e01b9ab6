"""A run as a row of TensorBoard's table of hyperparameters."""

from typing import Any

from relgraph.config.space import in_words
from relgraph.config.tree import KEYS
from relgraph.fitting.fitted import graph_name
from relgraph.runs.identity import RunSpec, task_name


def hyperparameters(run: RunSpec) -> tuple[str, dict[str, Any]]:
    """Its name and its columns. Only the seeds of one model have the same name."""
    fit, optim = run.fit, run.fit.given.optim
    recipe = {"OPTIM.BASE_LR": optim.base_lr, "OPTIM.WEIGHT_DECAY": optim.weight_decay}
    name = fit.given.label or f"{task_name(fit)} {graph_name(fit)} {in_words(recipe)}"
    keys = {n: v for n, v in run.settings.items() if n in KEYS and n != "TUNED.PROCEDURE"}
    columns = {"graph": graph_name(fit), "budget": fit.target, **recipe, **keys}
    plain = {n: v if isinstance(v, int | float) else str(v) for n, v in columns.items()}
    return f"{name} #{run.digest[:4]}", plain
