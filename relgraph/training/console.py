"""The console shows a run's progress, and writes it to the run's log."""

import math
import statistics
import sys
import time
from typing import Any

from tqdm import tqdm

from relgraph.common.problems import LOSS, VAL_LOSS, Scoring
from relgraph.config.schema import Length
from relgraph.runs.folder import RecordedProgress, RunFolder, write_json
from relgraph.training.loop import Progress, Record, Sink

MAX_SILENT_SECONDS = 30
RECORD_SECONDS = 2
"""Progress is written to its file at most this often, as each write waits for the disk."""


class Console(Sink):
    """The console writes each line to the run's log and, unless `quiet`, to standard output.

    It also keeps the latest line of progress in a file, which `relgraph status` reads.
    """

    def __init__(
        self, folder: RunFolder, name: str, length: Length, scoring: Scoring, quiet: bool
    ) -> None:
        self.folder, self.name, self.quiet = folder, name, quiet
        self.length, self.scoring = length, scoring
        self.bar: tqdm[Any] | None = None
        self.last_spoken, self.last_recorded = time.monotonic(), -math.inf
        self.unrecorded: RecordedProgress | None = None

    def say(self, text: str, *, aloud: bool = True) -> None:
        with self.folder.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")
        if aloud and not self.quiet:
            tqdm.write(text)
            sys.stdout.flush()
        self.last_spoken = time.monotonic()

    def on_start(self, progress: Progress) -> None:
        if not self.quiet and sys.stdout.isatty():
            self.bar = tqdm(
                desc=self.name,
                total=self.length.steps,
                initial=progress.steps_done(self.length),
                file=sys.stdout,
                unit="step",
                leave=False,
                dynamic_ncols=True,
            )

    def on_steps(self, progress: Progress) -> None:
        loss = f"loss {statistics.fmean(progress.losses):.4f}"
        if self.bar is not None:
            self.bar.set_postfix_str(loss, refresh=False)
            self.bar.update(progress.steps_done(self.length) - self.bar.n)
        if time.monotonic() - self.last_spoken > MAX_SILENT_SECONDS:
            place = self._place(progress)
            if not self.length.optim.max_steps:
                place += f"  step {len(progress.losses)}/{self.length.period}"
            self._report(progress, f"{place}  {loss}", aloud=self.bar is None)

    def on_epoch(self, progress: Progress) -> None:
        figures = _figures(progress.history[-1], self.scoring)
        self._report(progress, "  ".join([self._place(progress), *figures]))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self._record()

    def _report(self, progress: Progress, line: str, *, aloud: bool = True) -> None:
        self.say(line, aloud=aloud)
        epochs = progress.steps_done(self.length) / self.length.period
        self.unrecorded = RecordedProgress(epochs, line)
        if time.monotonic() - self.last_recorded > RECORD_SECONDS:
            self._record()

    def _record(self) -> None:
        if latest := self.unrecorded:
            self.unrecorded = None
            self.last_recorded = time.monotonic()
            write_json(self.folder.progress, latest._asdict())

    def _place(self, progress: Progress) -> str:
        unit, now, last = "epoch", progress.epochs_done + bool(progress.losses), self.length.epochs
        if self.length.optim.max_steps:
            unit, now, last = "step", progress.steps_done(self.length), self.length.steps
        return f"{unit} {now:>{len(str(last))}}/{last}"


def _figures(record: Record, scoring: Scoring) -> list[str]:
    figures = []
    if LOSS in record:
        lead, *others = scoring.scores
        figures.append(lead.in_words(record, 5))
        figures += [f"{s.label.split()[0]} {s.show(record[s.name], 5)}" for s in others]
        for prefix, name in (("ema", f"ema_{lead.name}"), ("val", lead.on(validation=True))):
            if (value := record.get(name)) is not None:
                figures.append(f"{prefix} {lead.show(value, 5)}")
    elif VAL_LOSS in record:
        figures.append(scoring.lead.in_words(record, 5))
    if record["epoch"]:
        training = "train loss {train_loss:.4f}  lr {lr:<8.3g} {train_seconds:.1f} s"
        figures.append(training.format(**record))
    return figures
