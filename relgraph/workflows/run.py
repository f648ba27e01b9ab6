"""Assembles the engine for one run, and writes what the run leaves behind."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from relgraph.data.loading import Data
from relgraph.datasets.dataset import Dataset
from relgraph.engine.checkpoints import Checkpoints
from relgraph.engine.console import Console
from relgraph.engine.evaluation import Scores, evaluate
from relgraph.engine.learner import Learner
from relgraph.engine.loop import Diverged, Loop, Periods, Progress, Sink, evaluations
from relgraph.engine.precise_bn import update_norm_statistics
from relgraph.engine.runtime import hardware, versions
from relgraph.engine.sinks import MetricsFile, TensorBoard
from relgraph.errors import InputError
from relgraph.nn.build import build_model
from relgraph.runs.describe import describe_fit, graph_measures
from relgraph.runs.fit import Fit, fit_record
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import settings_of, task_name
from relgraph.runs.records import Result, write_record


class Run:
    """One seed of a fitted model, in a folder that the caller has locked."""

    def __init__(
        self, fit: Fit, seed: int, folder: RunFolder, dataset: Dataset, data: Data
    ) -> None:
        self.fit, self.seed, self.folder, self.dataset, self.data = fit, seed, folder, dataset, data
        self.config = config = fit.config
        self.device = data.train.device
        self.learner = Learner(build_model(fit, seed).to(self.device), config.optim)
        self.checkpoints = Checkpoints(
            folder.checkpoints, {"settings": settings_of(fit), "train_seed": seed}
        )
        quiet = config.log_dest == "file"
        self.console = Console(
            folder.log, f"seed {seed}", config.optim.max_epoch, len(data.train), quiet
        )

    def train(self) -> Result:
        progress = self._resume()
        self._introduce(progress)
        config = self.config
        periods = Periods(
            config.log_period, config.train.eval_period, config.train.checkpoint_period
        )
        with ExitStack() as stack:
            sinks = self._sinks()
            for sink in sinks:
                stack.callback(sink.close)
            loop = Loop(
                learner=self.learner,
                batches=self.data.train,
                seed=self.seed,
                optim=config.optim,
                periods=periods,
                evaluate=self._evaluate,
                save=self._save,
                sinks=sinks,
                progress=progress,
            )
            try:
                loop.run()
                outcome = {"status": "finished", **evaluations(progress.history)[-1]}
            except Diverged as diverged:
                self.console.say(f"diverged: {diverged}; try a lower OPTIM.BASE_LR")
                outcome = {
                    "status": "diverged",
                    "diverged_step": diverged.step,
                    "epoch": progress.epochs_done,
                    **dict.fromkeys(Scores._fields),
                }
        return self._conclude(outcome, progress)

    def _resume(self) -> Progress:
        if self.checkpoints.files() and not self.config.train.auto_resume:
            raise InputError(
                f"{self.folder.path} holds an unfinished run and TRAIN.AUTO_RESUME is false; "
                "set it true to go on, or delete the folder to start over"
            )
        state = self.checkpoints.latest()
        if state is None:
            return Progress()
        self.learner.load_state_dict(state)
        return Progress(**state["progress"])

    def _introduce(self, progress: Progress) -> None:
        dataset, machine = self.dataset, hardware(self.device)
        data_record = {
            "origin": dataset.origin,
            "digest": dataset.digest,
            "classes": dataset.classes,
            **self.data.normalization._asdict(),
        }
        self.folder.describe(self.fit, self.seed, data_record)
        self.console.say(describe_fit(self.fit), aloud=False)
        self.console.say(
            f"\nseed {self.seed} on {machine['device']} ({machine['device_name']}): "
            f"{len(dataset.train):,} training and {len(dataset.test):,} held-out images "
            f"from {dataset.origin}; augmentation: {self.fit.data.augment}"
        )
        if progress.history:
            self.console.say(f"resuming after epoch {progress.epochs_done}")

    def _sinks(self) -> list[Sink]:
        sinks = [MetricsFile(self.folder.metrics), self.console]
        if self.config.tensorboard:
            costs = {"flops": self.fit.flops, "params": self.fit.params}
            sinks.append(TensorBoard(self.folder.tensorboard, costs))
        return sinks

    def _evaluate(self, epoch: int) -> dict[str, float]:
        model, bn = self.learner.model, self.config.bn
        if bn.use_precise_stats:
            sample = self.data.train.sample(self.seed, epoch, bn.num_samples_precise)
            update_norm_statistics(model, sample)
        return evaluate(model, self.data.test)._asdict()

    def _save(self, progress: Progress) -> None:
        state = {**self.learner.state_dict(), "progress": asdict(progress)}
        self.checkpoints.save(progress.steps_done(len(self.data.train)), state)

    def _conclude(self, outcome: dict[str, Any], progress: Progress) -> Result:
        record = {
            **outcome,
            "task": task_name(self.fit),
            "train_seed": self.seed,
            **fit_record(self.fit),
            **graph_measures(self.fit),
            "total_train_seconds": sum(epoch["train_seconds"] for epoch in progress.history),
            "versions": versions(),
            "hardware": hardware(self.device),
        }
        write_record(self.folder.result, record)
        self.checkpoints.keep_latest(1)
        return Result.read(self.folder.result)
