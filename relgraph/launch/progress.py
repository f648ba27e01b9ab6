"""One display for a whole sweep: a bar on a terminal, a line for each run anywhere else."""

import sys
import time
from collections.abc import Sequence
from typing import Self

from tqdm import tqdm

from relgraph.launch.estimates import duration
from relgraph.launch.work import Work
from relgraph.runs.states import state_of


class Display:
    def __init__(self, works: Sequence[Work]) -> None:
        self.count, self.ended = len(works), 0
        self.seconds_left, self.seconds_done = sum(work.seconds for work in works), 0.0
        self.started = time.monotonic()
        self.bar = tqdm(
            total=self.count,
            file=sys.stdout,
            disable=None,
            leave=False,
            dynamic_ncols=True,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} runs [{elapsed}{postfix}]",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def tick(self) -> None:
        self.bar.update(0)

    def run_ended(self, work: Work) -> None:
        """The time left weighs each run by its estimate, as sparse graphs take far longer."""
        self.ended += 1
        self.seconds_done += work.seconds
        self.seconds_left -= work.seconds
        pace = (time.monotonic() - self.started) / self.seconds_done
        left = f"ETA {duration(max(0, pace * self.seconds_left))}"
        self.bar.set_postfix_str(left, refresh=False)
        self.bar.update()

        state, record = state_of(work.folder)
        if self.bar.disable or "error" in record:
            outcome = f"top-1 error {record['top1_err']:.2f}%" if state == "done" else "paused"
            outcome = f"{state}: {record['error']}" if "error" in record else outcome
            self.say(f"[{self.ended}/{self.count}, {left}] {work.folder.path}: {outcome}")

    def say(self, text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()
