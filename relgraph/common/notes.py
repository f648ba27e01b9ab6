"""Prints what relgraph logs as notes."""

import logging
from collections.abc import Iterable

LOGGER = logging.getLogger("relgraph")


class Notes(logging.StreamHandler):  # type: ignore[type-arg]
    """A sweep meets the same thing for every task and in every worker, but says it once."""

    def __init__(self, said: Iterable[str] = ()) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("note: %(message)s"))
        self.said = set(said)

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.said:
            self.said.add(record.getMessage())
            super().emit(record)


def said_so_far() -> set[str]:
    """For a child process, which should not repeat them."""
    return {note for each in LOGGER.handlers if isinstance(each, Notes) for note in each.said}
