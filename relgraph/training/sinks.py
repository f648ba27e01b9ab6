"""Sinks that keep a run's metrics and its best weights, or hand them to the user."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from relgraph.common.files import write_text
from relgraph.common.scores import LOSS, VAL_LOSS, Scoring
from relgraph.training.checkpoints import Checkpoints, DamagedCheckpoint
from relgraph.training.learner import Learner
from relgraph.training.loop import Progress, Record, Sink, evaluations

log = logging.getLogger(__name__)


class Evaluation(dict[str, Any]):
    """What a callback is given. A copy, or a pickle, is a plain dict."""

    def __init__(self, record: Record, model: Callable[[], nn.Module]) -> None:
        super().__init__(record)
        self._model = model

    @cached_property
    def model(self) -> nn.Module:
        return self._model()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


Callback = Callable[[Evaluation], object]


class MetricsFile(Sink):
    """A JSON line for each evaluation."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_start(self, progress: Progress) -> None:
        write_text(self.path, self._lines(progress.history))

    def on_epoch(self, progress: Progress) -> None:
        with self.path.open("a") as file:
            file.write(self._lines(progress.history[-1:]))

    @staticmethod
    def _lines(history: Sequence[Record]) -> str:
        return "".join(json.dumps(record) + "\n" for record in evaluations(history))


class TensorBoard(Sink):
    """A train and an eval writer, whose steps are epochs unless the run counts in steps."""

    def __init__(
        self,
        folder: Path,
        scoring: Scoring,
        constants: Mapping[str, float],
        name: str,
        hparams: Mapping[str, Any],
    ) -> None:
        """`constants`, such as FLOPs, go beside every epoch's figures.

        The view of hyperparameters averages the runs of one `name`.
        """
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from torch.utils.tensorboard import SummaryWriter

        # The history is written anew on resuming. Marking the lost epochs with `purge_step`
        # would hide them from TensorBoard, but not from other readers of its files.
        for stale in folder.rglob("events.out.tfevents.*"):
            stale.unlink()
        with SummaryWriter(str(folder)) as writer:
            writer._get_file_writer().add_summary(hparams_pb(dict(hparams), name))
        names = [score.on(validation=v) for v in (False, True) for score in scoring.scores]
        self.tags = {
            "train": {"train_loss": "loss", "lr": "lr", "train_seconds": "seconds"},
            "eval": {prefix + name: prefix + name for name in names for prefix in ("", "ema_")}
            | {LOSS: "loss", VAL_LOSS: VAL_LOSS},
        }
        self.writers = {name: SummaryWriter(str(folder / name)) for name in self.tags}
        self.constants = constants

    def on_start(self, progress: Progress) -> None:
        self._write(progress.history)

    def on_epoch(self, progress: Progress) -> None:
        self._write(progress.history[-1:])

    def close(self) -> None:
        for writer in self.writers.values():
            writer.close()

    def _write(self, history: Sequence[Record]) -> None:
        for name, writer in self.writers.items():
            for record in history:
                scalars = {tag: record[f] for f, tag in self.tags[name].items() if f in record}
                if scalars.get("loss", scalars.get(VAL_LOSS)) is not None:
                    for tag, value in {**scalars, **self.constants}.items():
                        writer.add_scalar(tag, value, place_of(record), walltime=record["time"])
            writer.flush()


def place_of(record: Record) -> int:
    return int(record["step" if "step" in record else "epoch"])


class BestWeights(Sink):
    """Saves the weights of the evaluation with the best leading score."""

    def __init__(
        self, checkpoints: Checkpoints, learner: Learner, scoring: Scoring, validates: bool
    ) -> None:
        self.checkpoints, self.learner = checkpoints, learner
        self.standing, self.measure = scoring.standing, scoring.lead.on(validation=validates)
        self.record: Record | None = None

    def on_start(self, progress: Progress) -> None:
        path = self.checkpoints.folder.best_checkpoint
        if progress.history and path.exists():
            try:
                self.record = self.checkpoints.read(path)["record"]
            except DamagedCheckpoint as error:
                log.warning("%s; the best is now chosen among the remaining epochs", error)

    def on_epoch(self, progress: Progress) -> None:
        for record in evaluations(progress.history[-1:]):
            if self.record is None or self.standing([record]) < self.standing([self.record]):
                self.record = record
                self.checkpoints.save_best({**self.learner.weights(), "record": record})


class CallbackSink(Sink):
    """Hands each new evaluation to a function, which may ask for a pause."""

    def __init__(self, callback: Callback | None, seed: int, model: nn.Module) -> None:
        self.callback, self.seed, self.model = callback, seed, model
        self.wants_pause = False

    def on_epoch(self, progress: Progress) -> None:
        for record in evaluations(progress.history[-1:]):
            given = Evaluation({**record, "train_seed": self.seed}, lambda: self.model)
            if self.callback and self.callback(given):
                self.wants_pause = True
