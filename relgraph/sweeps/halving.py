"""Successive halving: after a few epochs, only the best share of the graphs or trials goes on."""

import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from relgraph.common.errors import InputError
from relgraph.common.problems import Scoring
from relgraph.runs.folder import RunFolder
from relgraph.runs.records import write_record
from relgraph.runs.states import State, evaluations_in, state_of
from relgraph.sweeps.plan import Model, Study, TaskPlan, Trial

log = logging.getLogger(__name__)

K = TypeVar("K")


def prune(task: TaskPlan, models: list[Model], epoch: int, keep: float) -> list[Model]:
    """The models that go on: the baseline always, and a control with its graph."""
    graphs = {m.path: list(map(m.folder, task.seeds)) for m in models if m.role == "graph"}
    dropped = _dropped(task.label, graphs, task.models[0].scoring, epoch, keep)
    for model in models:
        if model.parent in dropped:
            _mark(map(model.folder, task.seeds), dropped[model.parent])
    return [model for model in models if model.parent not in dropped]


def prune_trials(study: Study, trials: list[Trial], epoch: int, keep: float) -> list[Trial]:
    """The config's own recipe always goes on, to show what tuning gains."""
    label = f"{study.task.label} {study.model.name}"
    folders = {trial.number: [trial.folder] for trial in trials}
    dropped = _dropped(label, folders, study.model.scoring, epoch, keep)
    dropped.pop(1, None)
    for number, place in dropped.items():
        _mark([study.trials[number - 1].folder], place)
    return [trial for trial in trials if trial.number not in dropped]


def _dropped(
    label: str, entrants: Mapping[K, list[RunFolder]], scoring: Scoring, epoch: int, keep: float
) -> dict[K, dict[str, int]]:
    """Chosen anew from the metrics each time, so a larger share, or none, continues pruned runs."""
    places = {key: _standing_at(folders, scoring, epoch) for key, folders in entrants.items()}
    ranked = sorted((place, key) for key, place in places.items() if place)
    if len(ranked) < max(2, len(places)):
        log.warning(
            "%s: halving at epoch %d can rank only %d of %d; the others go on",
            *(label, epoch, len(ranked), len(places)),
        )
    count = math.ceil(round(keep * len(ranked), 9))
    return {
        key: {"epoch": epoch, "rank": rank, "of": len(ranked)}
        for rank, (_, key) in enumerate(ranked, start=1)
        if rank > count
    }


def _standing_at(
    folders: list[RunFolder], scoring: Scoring, epoch: int
) -> tuple[float, float] | None:
    """None if no seed has that evaluation."""
    records: list[dict[str, Any]] = []
    for folder in folders:
        with suppress(InputError):  # The sweep's summary names a damaged run.
            found = [record for record in evaluations_in(folder) if record["epoch"] == epoch]
            if not found and state_of(folder)[0] is State.DIVERGED:
                return math.inf, math.inf
            records += found
    return scoring.standing(records) if records else None


def _mark(folders: Iterable[RunFolder], place: dict[str, int]) -> None:
    for folder in folders:
        if folder.path.exists() and not (folder.result.exists() or folder.pruned.exists()):
            write_record(folder.pruned, place)
            with suppress(InputError), folder.locked():  # This clears what a kill left.
                pass
