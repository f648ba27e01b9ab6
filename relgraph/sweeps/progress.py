"""One display for a whole sweep: a bar on a terminal or in a notebook, else plain lines."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import Self

from tqdm import tqdm

from relgraph.common.problems import scoring_in
from relgraph.runs.folder import RunFolder
from relgraph.runs.states import State, latest_progress, state_of
from relgraph.sweeps.estimates import duration
from relgraph.sweeps.work import SweepRun

LOOK_SECONDS = 15
MAX_SILENT_SECONDS = 300
MAX_LISTED = 8


class Display:
    """The time left weighs each run by its estimate, and counts the epochs of unfinished ones."""

    def __init__(self, works: Sequence[SweepRun]) -> None:
        self.count, self.ended = len(works), 0
        self.begun = {work.folder: work.share_done() for work in works}
        self.resumed = sum(map(bool, self.begun.values()))
        self.seconds = sum(self._seconds(work, 1) for work in works)
        self.seconds_ended = 0.0
        self.under_way: dict[RunFolder, float] = {}
        self.started = self.last_look = self.last_spoken = time.monotonic()
        is_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        self.bar = tqdm(
            total=self.count,
            file=sys.stdout,
            disable=False if is_notebook else None,
            mininterval=1,
            leave=False,
            dynamic_ncols=True,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} runs [{elapsed}{postfix}]",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def tick(self, handed_out: Iterable[SweepRun]) -> None:
        now = time.monotonic()
        if now - self.last_look >= LOOK_SECONDS:
            self.last_look = now
            moved = [(w, s) for w in handed_out if (s := self._seconds(w, w.share_done()))]
            self.under_way = {work.folder: seconds for work, seconds in moved}
            self.bar.set_postfix_str(self._time_left(), refresh=False)
            if self.bar.disable and now - self.last_spoken >= MAX_SILENT_SECONDS:
                for work, _ in moved[:MAX_LISTED]:
                    self._report(work, latest_progress(work.folder).line)
        self.bar.update(0)

    def run_ended(self, work: SweepRun) -> None:
        self.ended += 1
        self.seconds_ended += self._seconds(work, 1)
        self.under_way.pop(work.folder, None)
        self.bar.set_postfix_str(self._time_left(), refresh=False)
        self.bar.update()
        state, record = state_of(work.folder)
        if "error" in record:
            self._report(work, f"{state.in_status}: {record['error']}")
        elif self.bar.disable:
            lead = scoring_in(record).lead
            words = lead.in_words(record) if state is State.FINISHED else "paused"
            self._report(work, words)

    def say(self, text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()
        self.last_spoken = time.monotonic()

    def _report(self, work: SweepRun, text: str) -> None:
        name = work.label + ("" if work.fit.given.tuned.trial else f" seed {work.seed}")
        self.say(f"[{self.ended}/{self.count}, {self._time_left()}] {name}: {text}")

    def _seconds(self, work: SweepRun, share: float) -> float:
        """The estimate for the way from where this command found the run to that share of it."""
        return work.seconds * max(0, share - self.begun[work.folder])

    def _time_left(self) -> str:
        done = self.seconds_ended + sum(self.under_way.values())
        if not done:
            return "ETA unknown"
        pace = (time.monotonic() - self.started) / done
        return f"ETA {duration(max(0, pace * (self.seconds - done)))}"
