"""Sinks that keep a run's metrics in files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from relgraph.engine.loop import Progress, Record, Sink, evaluations
from relgraph.files import write_text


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
    """A train and an eval writer, whose steps are epochs."""

    TAGS: Mapping[str, Mapping[str, str]] = {
        "train": {"train_loss": "loss", "lr": "lr", "train_seconds": "seconds"},
        "eval": {"test_loss": "loss", "top1_err": "top1_err", "top5_err": "top5_err"},
    }

    def __init__(self, folder: Path, constants: Mapping[str, float]) -> None:
        """`constants`, such as FLOPs, go beside every epoch's figures."""
        from torch.utils.tensorboard import SummaryWriter

        # The history is written anew on resuming. Marking the lost epochs with `purge_step`
        # would hide them from TensorBoard, but not from other readers of its files.
        for stale in folder.glob("*/events.out.tfevents.*"):
            stale.unlink()
        self.writers = {name: SummaryWriter(str(folder / name)) for name in self.TAGS}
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
                scalars = {tag: record.get(field) for field, tag in self.TAGS[name].items()}
                if scalars["loss"] is not None:
                    for tag, value in {**scalars, **self.constants}.items():
                        writer.add_scalar(tag, value, record["epoch"], walltime=record["time"])
            writer.flush()
