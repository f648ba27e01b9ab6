"""Successive halving: after a few epochs, only the best share of the graphs goes on."""

import logging
import math
import statistics
from contextlib import suppress

from relgraph.common.errors import InputError
from relgraph.runs.records import write_record
from relgraph.runs.scores import SCORING
from relgraph.runs.states import State, evaluations_in, state_of
from relgraph.sweeps.planning import Model, TaskPlan

log = logging.getLogger(__name__)


def prune(task: TaskPlan, models: list[Model], epoch: int, keep: float) -> list[Model]:
    """The models that go on; the runs of the others are marked.

    The baseline always goes on, and a control goes with its graph. The choice is made anew from
    the metrics each time, so a larger share, or none, continues pruned runs.
    """
    errors = {m.path: _mean_error(task, m, epoch) for m in models if m.role == "graph"}
    ranked = sorted((error, path) for path, error in errors.items() if error is not None)
    if len(ranked) < max(2, len(errors)):
        log.warning(
            "%s: halving at epoch %d can rank only %d of %d graph(s); the others go on",
            *(task.label, epoch, len(ranked), len(errors)),
        )
    count = math.ceil(round(keep * len(ranked), 9))
    dropped = {path: rank for rank, (_, path) in enumerate(ranked, start=1) if rank > count}
    for model in models:
        for folder in map(model.folder, task.seeds if model.parent in dropped else ()):
            if folder.path.exists() and not (folder.result.exists() or folder.pruned.exists()):
                place = {"epoch": epoch, "rank": dropped[model.parent], "of": len(ranked)}
                write_record(folder.pruned, place)
    return [model for model in models if model.parent not in dropped]


def _mean_error(task: TaskPlan, model: Model, epoch: int) -> float | None:
    """On the validation images if there are any. None if no seed has that evaluation."""
    lead, measure = SCORING.lead, SCORING.lead.on(validation=task.config.train.validate)
    errors = []
    for folder in map(model.folder, task.seeds):
        with suppress(InputError):  # The sweep's summary names a damaged run.
            found = [lead.rank(r[measure]) for r in evaluations_in(folder) if r["epoch"] == epoch]
            errors += found or ([math.inf] if state_of(folder)[0] is State.DIVERGED else [])
    return statistics.fmean(errors) if errors else None
