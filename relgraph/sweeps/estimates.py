"""What a plan will take, in time and on disk, and the table of a dry run."""

import statistics
from itertools import islice

from relgraph.common.text import aligned
from relgraph.fitting.describe import gaps_in_words
from relgraph.fitting.fitted import graph_name
from relgraph.runs.folder import RunFolder
from relgraph.runs.states import State, state_of
from relgraph.sweeps.planning import Model, Plan, TaskPlan

# One core, until a task has finished runs to measure.
ASSUMED_FLOPS_PER_SECOND = 20e9
ASSUMED_STEP_SECONDS = 0.003
MEASURED_RUNS = 20
RECORD_BYTES, BYTES_PER_EPOCH = 50_000, 1000
MAX_LISTED = 60


def _assumed_seconds(task: TaskPlan, model: Model) -> float:
    """A training step costs about three forward passes."""
    config, images = task.config, task.data.training_images if task.data else 0
    flops = min(model.fit.dense_flops, 2 * model.fit.flops)  # Masked, or in the kernel.
    per_image = 3 * flops / ASSUMED_FLOPS_PER_SECOND
    per_image += ASSUMED_STEP_SECONDS / config.train.batch_size
    return config.optim.max_epoch * images * per_image


def run_seconds(task: TaskPlan) -> tuple[list[float], bool]:
    """The training time of one run of each model, and whether finished runs went into it."""
    folders = ((m, RunFolder(f.parent)) for m in task.models for f in m.path.glob("*/result.json"))
    states = ((model, *state_of(folder)) for model, folder in folders)
    finished = ((model, record) for model, state, record in states if state is State.FINISHED)
    ratios = [
        record["total_train_seconds"] / _assumed_seconds(task, model)
        for model, record in islice(finished, MEASURED_RUNS if task.data else 0)
    ]
    factor = statistics.median(ratios) if ratios else 1
    return [factor * _assumed_seconds(task, model) for model in task.models], bool(ratios)


def _run_bytes(task: TaskPlan, model: Model) -> int:
    """The last checkpoint with the optimiser's state, the best weights, and the records."""
    optim = task.config.optim
    copies = 2 * (1 + bool(optim.ema_decay)) + (2 if optim.optimizer == "adamw" else 1)
    return 4 * copies * model.fit.params + RECORD_BYTES + BYTES_PER_EPOCH * optim.max_epoch


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


def describe_models(plan: Plan) -> str:
    parts = []
    for task in plan.tasks:
        shown = task.models[:MAX_LISTED]
        rows = [
            (
                graph_name(fit),
                list(fit.dim_list),
                fit.dim_first,
                gaps_in_words(fit),
                fit.flops,
                fit.params,
            )
            for fit in (model.fit for model in shown)
        ]
        table = aligned([("graph", "widths", "stem", "gap", "FLOPs", "params"), *rows], left=2)
        more = (
            f"\n... and {len(task.models) - len(shown):,} more"
            if len(shown) < len(task.models)
            else ""
        )
        seeds = ", ".join(map(str, task.seeds))
        parts.append(
            f"{task.label} (budget {task.models[0].fit.target:,}; seeds {seeds})\n{table}{more}\n"
        )
    return "\n".join(parts)


def describe_cost(plan: Plan) -> str:
    seconds, size, missing, measured = 0.0, 0, 0, True
    for task in plan.tasks:
        times, is_measured = run_seconds(task)
        measured &= is_measured
        for model, each in zip(task.models, times, strict=True):
            count = sum(not model.folder(seed).result.exists() for seed in task.seeds)
            seconds, size = seconds + count * each, size + count * _run_bytes(task, model)
            missing += count
    basis = "going by the finished runs" if measured else "a rough guess for one CPU core"
    time = f"{duration(seconds)} of one worker ({basis})"
    if any(task.data is None for task in plan.tasks):
        time = "unknown without the data"
    return f"{missing:,} to train\nestimated time: {time}\nestimated disk: {size / 1e6:,.0f} MB"
