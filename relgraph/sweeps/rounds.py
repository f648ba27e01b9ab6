"""Which runs a sweep trains next. Halving and tuning make each round depend on the earlier ones."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from relgraph.common.errors import InputError
from relgraph.common.problems import Scoring
from relgraph.config.schema import SweepAxes
from relgraph.config.space import in_words
from relgraph.config.variants import GRAPH
from relgraph.runs.folder import RunFolder, write_json
from relgraph.runs.identity import RunSpec
from relgraph.runs.record import State, state_of
from relgraph.sweeps.plan import Model, Study, Sweep, SweepRun, TaskPlan, Trial
from relgraph.sweeps.progress import Timing
from relgraph.sweeps.tuning import final_runs

log = logging.getLogger(__name__)

K = TypeVar("K")


class Rounds:
    """Yields the runs up to each halving epoch, then to their end, and after trials the finals."""

    def __init__(self, sweep: Sweep, axes: SweepAxes) -> None:
        self.sweep, self.keep = sweep, axes.halving_keep
        self.epochs = (*sorted(set(axes.halving_epochs)), None)
        self.timings = {id(task): Timing(task) for task in sweep.tasks}
        self.conflicts: list[str] = []
        """A message for each stored final run whose trials now choose another recipe."""

    def __iter__(self) -> Iterator[list[SweepRun]]:
        tried: set[RunFolder] = set()
        for due in self._tuned() if self.sweep.studies else self._untuned():
            works = {  # Tasks may share a model.
                work.folder: work
                for work in due
                if not (work.is_done() or (work.folder in tried and work.folder.failure.exists()))
            }
            for folder in works:
                folder.failure.unlink(missing_ok=True)
            tried.update(works)
            if works:
                yield list(works.values())

    def _work(
        self, task: TaskPlan, spec: RunSpec, folder: RunFolder, epoch: int | None, label: str
    ) -> SweepRun:
        seconds = self.timings[id(task)].seconds(spec.fit, epoch)
        return SweepRun(
            spec.fit, spec.seed, folder, epoch, seconds, label, spec.digest, spec.tuning
        )

    def _untuned(self) -> Iterator[Iterable[SweepRun]]:
        active = [(task, task.models) for task in self.sweep.tasks]
        for epoch in self.epochs:
            yield [work for task, models in active for work in self._seeds(task, models, epoch)]
            if epoch:
                active = [(task, self._halve_graphs(task, own, epoch)) for task, own in active]

    def _seeds(self, task: TaskPlan, models: list[Model], epoch: int | None) -> Iterator[SweepRun]:
        """Yield the runs seed by seed, so that an unfinished sweep has seen every graph.

        The last seed's longest runs go first, so that the workers end together.
        """
        works = [
            (m, self._work(task, m.spec, m.folder.run(0), epoch, self.sweep.label(task, m)))
            for m in models
        ]
        for seed in task.seeds:
            if seed == task.seeds[-1] != task.seeds[0]:
                works.sort(key=lambda each: -each[1].seconds)
            for model, work in works:
                yield work._replace(seed=seed, folder=model.folder.run(seed))

    def _tuned(self) -> Iterator[Iterable[SweepRun]]:
        active = [(study, study.trials) for study in self.sweep.studies]
        for epoch in self.epochs:
            yield [self._trial(study, trial, epoch) for study, trials in active for trial in trials]
            if epoch:
                active = [(study, self._halve_trials(study, own, epoch)) for study, own in active]
        finals = [
            self._work(task, run, model.folder.run(run.seed), None, self.sweep.label(task, model))
            for study, trials in active
            for task, model, run in final_runs(study, trials, self.conflicts)
        ]
        yield sorted(finals, key=lambda work: work.seed)

    def _trial(self, study: Study, trial: Trial, epoch: int | None) -> SweepRun:
        model = self.sweep.label(study.task, study.model)
        label = f"{model} trial {trial.number} ({in_words(trial.values)})"
        return self._work(study.task, trial.spec, trial.folder, epoch, label)

    def _halve_graphs(self, task: TaskPlan, models: list[Model], epoch: int) -> list[Model]:
        """Return the models that go on. The baseline always does, and a control with its graph."""
        graphs = {m.folder.path: task.folders(m) for m in models if m.variant.role == GRAPH}
        dropped = self._dropped(task.label, graphs, task.models[0].fit.data.problem.scoring, epoch)
        for model in models:
            if model.parent in dropped:
                _mark_pruned(task.folders(model), dropped[model.parent])
        return [model for model in models if model.parent not in dropped]

    def _halve_trials(self, study: Study, trials: list[Trial], epoch: int) -> list[Trial]:
        """Return the trials that go on. The config's own recipe does, to show what tuning gains."""
        label = f"{study.task.label} {study.model.variant.name}"
        folders = {trial.number: [trial.folder] for trial in trials}
        dropped = self._dropped(label, folders, study.model.fit.data.problem.scoring, epoch)
        dropped.pop(1, None)
        for number, place in dropped.items():
            _mark_pruned(folders[number], place)
        return [trial for trial in trials if trial.number not in dropped]

    def _dropped(
        self, label: str, entrants: Mapping[K, list[RunFolder]], scoring: Scoring, epoch: int
    ) -> dict[K, dict[str, int]]:
        """Return the rank of each entrant that is not among the best share at this epoch.

        They are ranked anew each time, so a sweep that keeps a larger share continues pruned runs.
        """
        places = {key: _standing_at(folders, scoring, epoch) for key, folders in entrants.items()}
        ranked = sorted((place, key) for key, place in places.items() if place)
        if len(ranked) < max(2, len(places)):
            log.warning(
                "%s: halving at epoch %d can rank only %d of %d; the others go on",
                *(label, epoch, len(ranked), len(places)),
            )
        count = math.ceil(round(self.keep * len(ranked), 9))
        return {
            key: {"epoch": epoch, "rank": rank, "of": len(ranked)}
            for rank, (_, key) in enumerate(ranked, start=1)
            if rank > count
        }


def _standing_at(
    folders: list[RunFolder], scoring: Scoring, epoch: int
) -> tuple[float, float] | None:
    """Return what sorts an entrant by its seeds' scores, or None if no seed has that epoch."""
    evaluations: list[dict[str, Any]] = []
    for folder in folders:
        with suppress(InputError):  # The sweep's summary names a damaged run.
            found = [each for each in folder.read_evaluations() if each["epoch"] == epoch]
            if not found and state_of(folder)[0] is State.DIVERGED:
                return math.inf, math.inf
            evaluations += found
    return scoring.standing(evaluations) if evaluations else None


def _mark_pruned(folders: Iterable[RunFolder], place: dict[str, int]) -> None:
    for folder in folders:
        if folder.path.exists() and not (folder.result.exists() or folder.pruned.exists()):
            write_json(folder.pruned, place)
            with suppress(InputError), folder.locked():  # Locking clears what a kill left.
                pass
