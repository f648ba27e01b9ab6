"""What a sweep still has to train, in rounds of which each depends on those before it."""

from collections.abc import Iterable, Iterator

from relgraph.config.space import in_words
from relgraph.config.tree import SweepAxes
from relgraph.runs.folder import RunFolder
from relgraph.sweeps.choosing import final_runs
from relgraph.sweeps.estimates import Timing
from relgraph.sweeps.halving import prune, prune_trials
from relgraph.sweeps.plan import Model, Plan, Study, TaskPlan, Trial
from relgraph.sweeps.work import SweepRun


class Rounds:
    """Up to each halving epoch, then to the end, and after trials their final runs."""

    def __init__(self, plan: Plan, axes: SweepAxes) -> None:
        self.plan, self.keep = plan, axes.halving_keep
        self.epochs = (*sorted(set(axes.halving_epochs)), None)
        self.timings = {id(task): Timing(task) for task in plan.tasks}
        self.conflicts: list[str] = []
        """Final runs that are not those which their trials choose."""

    def __iter__(self) -> Iterator[list[SweepRun]]:
        tried: set[RunFolder] = set()
        for due in self._tuned() if self.plan.studies else self._untuned():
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

    def _untuned(self) -> Iterator[Iterable[SweepRun]]:
        active = [(task, task.models) for task in self.plan.tasks]
        for epoch in self.epochs:
            yield [work for task, models in active for work in self._seeds(task, models, epoch)]
            if epoch:
                active = [(task, prune(task, models, epoch, self.keep)) for task, models in active]

    def _seeds(self, task: TaskPlan, models: list[Model], epoch: int | None) -> Iterator[SweepRun]:
        """Seed by seed, so that an unfinished sweep has seen every graph.

        The last seed's longest runs go first, so that the workers end together.
        """
        seconds = {m.path: self.timings[id(task)].seconds(m.fit, epoch) for m in models}
        for seed in task.seeds:
            if seed == task.seeds[-1] != task.seeds[0]:
                models = sorted(models, key=lambda model: -seconds[model.path])
            for m in models:
                label = self.plan.label(task, m)
                yield SweepRun(m.fit, seed, m.folder(seed), epoch, seconds[m.path], label)

    def _tuned(self) -> Iterator[Iterable[SweepRun]]:
        active = [(study, study.trials) for study in self.plan.studies]
        for epoch in self.epochs:
            yield [self._trial(study, trial, epoch) for study, trials in active for trial in trials]
            if epoch:
                active = [(s, prune_trials(s, trials, epoch, self.keep)) for s, trials in active]
        finals = []
        for study, trials in active:
            for task, model, run in final_runs(study, trials, self.conflicts):
                seconds, label = (
                    self.timings[id(task)].seconds(run.fit),
                    self.plan.label(task, model),
                )
                finals.append(
                    SweepRun(run.fit, run.seed, model.folder(run.seed), None, seconds, label)
                )
        yield sorted(finals, key=lambda work: work.seed)

    def _trial(self, study: Study, trial: Trial, epoch: int | None) -> SweepRun:
        fit, model = trial.spec.fit, self.plan.label(study.task, study.model)
        label = f"{model} trial {trial.number} ({in_words(trial.values)})"
        seconds = self.timings[id(study.task)].seconds(fit, epoch)
        return SweepRun(fit, trial.spec.seed, trial.folder, epoch, seconds, label)
