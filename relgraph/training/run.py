"""One run: it builds the model, resumes it, and hands the loop its evaluation and its sinks."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from relgraph.common.problems import LOSS, VAL_LOSS
from relgraph.datasets.dataset import Dataset
from relgraph.fitting.build import build_model
from relgraph.loaders.batches import EvalBatches
from relgraph.loaders.loader import Data
from relgraph.models.structures import MOVE_PERIOD, moving_share
from relgraph.nn.structured import moving_layers
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec
from relgraph.runs.record import Result
from relgraph.runs.weights import InitialWeights
from relgraph.training.criteria import Objective, criterion_of, tallies, update_norm_statistics
from relgraph.training.learner import Learner
from relgraph.training.loop import Diverged, Loop, Periods, Progress, Sink, evaluations
from relgraph.training.ranks import World
from relgraph.training.recorder import Recorder
from relgraph.training.runtime import Turns
from relgraph.training.sinks import Callback, CallbackSink

log = logging.getLogger(__name__)


class Run:
    """One seed of a fitted model, on every rank, in a folder that the caller has locked."""

    def __init__(
        self,
        spec: RunSpec,
        folder: RunFolder,
        dataset: Dataset,
        data: Data,
        weights: InitialWeights | None,
        objective: Objective | None,
        world: World,
    ) -> None:
        self.spec, self.data, self.world = spec, data, world
        self.config = config = spec.fit.given
        model = build_model(spec.fit, spec.seed)
        if weights:
            model.load_state_dict(weights.state, strict=False)
        device, self.criterion = (
            data.train.device,
            criterion_of(spec.fit.data.problem, data.normalization),
        )
        objective = objective or self.criterion.objective(config.train)
        self.learner = Learner(model.to(device), config.optim, config.train, world, objective)
        self.recorder = Recorder(spec, folder, dataset, data, weights, self.learner, world.size)
        steps = self.recorder.length.steps
        if moving_layers(model) and not moving_share(MOVE_PERIOD, steps):
            log.warning("in only %d steps, %s moves no weight", steps, config.model.structure)
        self._tallies: dict[str, Tensor] = {}
        """The latest test's row for each example, by the prefix of the model's scores."""

    def train(self, callback: Callback | None, out_of_time: Callable[[], bool]) -> Turns[Result]:
        progress, train = self._resume(), self.config.train
        last_epoch = progress.epochs_done + (train.stop_after_epochs or float("inf"))
        user = CallbackSink(callback, self.spec.seed, self.learner.model)

        def wants_pause(progress: Progress) -> bool:
            return user.wants_pause or progress.epochs_done >= last_epoch or out_of_time()

        with ExitStack() as stack:
            sinks = [*self.recorder.sinks(), user] if self.world.is_main else []
            for sink in sinks:
                stack.callback(sink.close)
            if self.learner.graphs:
                stack.callback(self.learner.graphs.clear)
            outcome = yield from self._outcome(self._loop(progress, sinks, wants_pause))
            examples = self._examples() if outcome["status"] == "finished" else {}
        rows, classes = self._tallies.get(""), self.recorder.dataset.classes
        if outcome["status"] == "finished" and rows is not None:
            per_class = self.criterion.per_class(rows, classes)
            outcome |= {"per_class": per_class} if per_class else {}
        return self.world.on_main(lambda: self.recorder.conclude(outcome, progress, examples))

    def rehearse(self, epochs: int) -> list[dict[str, Any]]:
        """Train the first epochs without touching the folder, and return their figures."""
        loop = self._loop(Progress(), [], lambda progress: progress.epochs_done >= epochs)
        loop.save = lambda progress: None
        loop.run()
        return loop.progress.history

    def _resume(self) -> Progress:
        state = self.world.on_main(self.recorder.begin)
        if state is None:
            return Progress()
        self.learner.load_state_dict(state)
        return Progress(**state["progress"])

    def _loop(
        self, progress: Progress, sinks: list[Sink], wants_pause: Callable[[Progress], bool]
    ) -> Loop:
        train = self.config.train
        return Loop(
            learner=self.learner,
            batches=self.data.train,
            seed=self.spec.seed,
            optim=self.config.optim,
            periods=Periods(
                log_steps=self.config.log_period,
                eval_epochs=train.eval_period,
                save_epochs=train.checkpoint_period,
                save_seconds=60 * train.checkpoint_minutes,
            ),
            evaluate=self.evaluate,
            save=lambda progress: self.world.on_main(lambda: self.recorder.save(progress)),
            wants_pause=wants_pause,
            sinks=sinks,
            progress=progress,
            world=self.world,
        )

    def _outcome(self, loop: Loop) -> Turns[dict[str, Any]]:
        try:
            status = "finished" if (yield from loop.turns()) else "paused"
        except Diverged as diverged:
            scores = self.criterion.scoring.scores
            names = [*(score.name for score in scores), LOSS] if self.data.test else []
            return {
                "status": "diverged",
                "diverged_step": diverged.step,
                "epoch": loop.progress.epochs_done,
                **dict.fromkeys(names),
            }
        return {"status": status, **evaluations(loop.progress.history)[-1]}

    def _models(self) -> dict[str, nn.Module]:
        """Return the model and any average of it, by the prefix of their scores."""
        ema = self.learner.ema
        return {"": self.learner.model} | ({"ema_": ema.model} if ema else {})

    def evaluate(self, epoch: int) -> dict[str, float]:
        """Score the model, and any average of its weights, after so many epochs."""
        each = (self._scores(model, epoch, prefix) for prefix, model in self._models().items())
        return {name: value for scores in each for name, value in scores.items()}

    def _examples(self) -> dict[str, Tensor]:
        """Return each test example's scores. A run that resumed at its end is scored again."""
        found: dict[str, Tensor] = {}
        if test := self.data.test:
            for prefix, model in self._models().items():
                if prefix not in self._tallies:
                    self._tallies[prefix] = tallies(model, test, self.criterion, self.world)
                scores = self.criterion.per_example(self._tallies[prefix])
                found |= {prefix + name: values for name, values in scores.items()}
        return found

    def _scores(self, model: nn.Module, epoch: int, prefix: str) -> dict[str, float]:
        """Give the model its own norm statistics, and score it on each held-out split."""
        bn = self.config.bn
        if bn.use_precise_stats:
            sample = self.data.train.sample(self.spec.seed, epoch, bn.num_samples_precise)
            update_norm_statistics(model, sample, self.world)
        else:
            self.world.copy_main_statistics(model)
        record, scoring = {}, self.criterion.scoring
        if self.data.test:
            self._tallies[prefix], test = self._scored(model, self.data.test)
            count = test.pop(scoring.examples)
            record = {prefix + name: value for name, value in test.items()}
            record[f"test_{scoring.examples}"] = count
        if self.data.validation:
            _, scores = self._scored(model, self.data.validation)
            record |= {prefix + s.on(validation=True): scores[s.name] for s in scoring.scores}
            record[prefix + VAL_LOSS] = scores.get(LOSS, math.nan)
        return record

    def _scored(self, model: nn.Module, split: EvalBatches) -> tuple[Tensor, dict[str, float]]:
        """Score a split on the main rank, so that all agree on what a user's function gives."""
        rows = tallies(model, split, self.criterion, self.world, self.learner.graphs)
        return rows, self.world.on_main(lambda: self.criterion.scores(rows))
