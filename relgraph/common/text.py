"""Words and tables for a terminal."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


def aligned(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """A plain table. The first `left` columns are flush left, the rest flush right."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def plain_name(text: str) -> str:
    """CIFAR-10, cifar_10 and Cifar10 are one name."""
    return re.sub(r"[-_\s]", "", text.lower())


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


@contextmanager
def noted() -> Iterator[list[str]]:
    """What is logged meanwhile, to be kept with a run. It is shown as ever."""
    notes: list[str] = []

    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notes.append(record.getMessage())
            is_alone = LOGGER.handlers == [self] and not logging.root.handlers
            if is_alone and logging.lastResort:  # Any handler silences Python's own.
                logging.lastResort.handle(record)

    LOGGER.addHandler(keeper := Keeper(logging.WARNING))
    try:
        yield notes
    finally:
        LOGGER.removeHandler(keeper)


@contextmanager
def each_once() -> Iterator[None]:
    """For a long call from Python, unless its caller has set logging up."""
    notes = logging.NullHandler() if LOGGER.hasHandlers() else Notes()
    LOGGER.addHandler(notes)
    try:
        yield
    finally:
        LOGGER.removeHandler(notes)


@contextmanager
def muted() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def said_so_far() -> set[str]:
    """For a child process, which should not repeat them."""
    return {note for each in LOGGER.handlers if isinstance(each, Notes) for note in each.said}
