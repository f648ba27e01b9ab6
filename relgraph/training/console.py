"""Tells a person how a run is going: a bar on a terminal, plain lines anywhere else."""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from relgraph.training.loop import Progress, Record, Sink

MAX_SILENT_SECONDS = 30


class Console(Sink):
    """Writes each line to the run's log, and unless `quiet` to standard output."""

    def __init__(
        self, log: Path, name: str, epochs: int, steps_per_epoch: int, quiet: bool
    ) -> None:
        self.log, self.name, self.quiet = log, name, quiet
        self.epochs, self.steps_per_epoch = epochs, steps_per_epoch
        self.bar: tqdm[Any] | None = None
        self.last_spoken = time.monotonic()

    def say(self, text: str, *, aloud: bool = True) -> None:
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")
        if aloud and not self.quiet:
            tqdm.write(text)
            sys.stdout.flush()
        self.last_spoken = time.monotonic()

    def on_start(self, progress: Progress) -> None:
        if not self.quiet and sys.stdout.isatty():
            self.bar = tqdm(
                desc=self.name,
                total=self.epochs * self.steps_per_epoch,
                initial=progress.steps_done(self.steps_per_epoch),
                file=sys.stdout,
                unit="step",
                leave=False,
                dynamic_ncols=True,
            )

    def on_steps(self, progress: Progress) -> None:
        loss = f"loss {statistics.fmean(progress.losses):.4f}"
        if self.bar is not None:
            self.bar.set_postfix_str(loss, refresh=False)
            self.bar.update(progress.steps_done(self.steps_per_epoch) - self.bar.n)
        if time.monotonic() - self.last_spoken > MAX_SILENT_SECONDS:
            step = f"step {len(progress.losses)}/{self.steps_per_epoch}"
            line = f"{self._epoch(progress.epochs_done + 1)}  {step}  {loss}"
            self.say(line, aloud=self.bar is None)

    def on_epoch(self, progress: Progress) -> None:
        record = progress.history[-1]
        self.say("  ".join([self._epoch(record["epoch"]), *_figures(record)]))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def _epoch(self, epoch: int) -> str:
        return f"epoch {epoch:>{len(str(self.epochs))}}/{self.epochs}"


def _figures(record: Record) -> list[str]:
    figures = []
    if "top1_err" in record:
        figures.append("top-1 error {top1_err:5.2f}%  top-5 {top5_err:5.2f}%".format(**record))
    for prefix in ("ema", "val"):
        if f"{prefix}_top1_err" in record:
            figures.append(f"{prefix} {record[f'{prefix}_top1_err']:5.2f}%")
    if record["epoch"]:
        figures.append(
            "train loss {train_loss:.4f}  lr {lr:<8.3g} {train_seconds:.1f} s".format(**record)
        )
    return figures
