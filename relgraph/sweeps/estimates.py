"""What a plan will take, in time and on disk."""

import statistics
from itertools import islice

from relgraph.config.length import Length, epochs_of
from relgraph.fitting.fitted import Fit
from relgraph.runs.folder import RunFolder
from relgraph.runs.states import State, state_of
from relgraph.sweeps.plan import Plan, TaskPlan

# One core, until a task has finished runs to measure.
ASSUMED_FLOPS_PER_SECOND = 20e9
ASSUMED_STEP_SECONDS = 0.003
MEASURED_RUNS = 20
RECORD_BYTES, BYTES_PER_EPOCH = 50_000, 1000


class Timing:
    """Estimates the training time of a task's runs, by any that have finished."""

    def __init__(self, task: TaskPlan) -> None:
        self.images, self.factor = task.data.training_images if task.data else 0, 1.0
        files = ((m, f) for m in task.models for f in m.path.glob("*/result.json"))
        states = ((model, *state_of(RunFolder(file.parent))) for model, file in files)
        finished = ((model, record) for model, state, record in states if state is State.FINISHED)
        ratios = [
            record["total_train_seconds"] / self.seconds(model.fit, record["epoch"])
            for model, record in islice(finished, MEASURED_RUNS if task.data else 0)
        ]
        self.factor, self.is_measured = statistics.median(ratios or [1]), bool(ratios)

    def seconds(self, fit: Fit, epochs: int | None = None) -> float:
        """A training step costs about three forward passes."""
        flops = min(fit.dense_flops, 2 * fit.flops)  # Masked, or in the kernel.
        batch = fit.given.train.batch_size
        step = (
            3 * flops * fit.model.tokens * batch / ASSUMED_FLOPS_PER_SECOND + ASSUMED_STEP_SECONDS
        )
        length = Length(fit.given.optim, self.images // batch)
        return self.factor * step * (length.after(epochs) if epochs else length.steps)


def _run_bytes(fit: Fit) -> int:
    """The last checkpoint with the optimiser's state, the best weights, and the records."""
    optim = fit.given.optim
    copies = 2 * (1 + bool(optim.ema_decay)) + (1 if optim.optimizer == "sgd" else 2)
    return 4 * copies * fit.params + RECORD_BYTES + BYTES_PER_EPOCH * epochs_of(optim)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


def describe_cost(plan: Plan) -> str:
    """Halving makes it less."""
    timings = {id(task): Timing(task) for task in plan.tasks}
    runs = [(t, m.fit, m.folder(seed)) for t in plan.tasks for m in t.models for seed in t.seeds]
    runs += [(s.task, trial.spec.fit, trial.folder) for s in plan.studies for trial in s.trials]
    due = {folder: (timings[id(t)], fit) for t, fit, folder in runs if not folder.result.exists()}
    seconds = sum(timing.seconds(fit) for timing, fit in due.values())
    size, missing = sum(_run_bytes(fit) for _, fit in due.values()), len(due)
    measured = all(timing.is_measured for timing in timings.values())
    basis = "going by the finished runs" if measured else "a rough guess for one CPU core"
    time = f"{duration(seconds)} of one worker ({basis})"
    if any(task.data is None for task in plan.tasks):
        time = "unknown without the data"
    return f"{missing:,} to train\nestimated time: {time}\nestimated disk: {size / 1e6:,.0f} MB"
