"""Splits delimited text into cells, however a person or a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from relgraph.common.errors import InputError

DELIMITERS = ("\t", ";", ",", "|", " ")
COMMENT_MARKS = ("#", "%")
MAX_TITLE_ROWS = 20
FORMULA_START = r"'*[=+\-@\t\r]"
"""Text that a spreadsheet would run. It is written behind an apostrophe, and read without."""
_TRUTH = {"true": 1.0, "false": 0.0}


class Row(NamedTuple):
    line: int
    cells: list[str]


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without the empty cells at their ends.

    A space as the delimiter stands for any run of spaces and tabs.
    """
    if delimiter == " ":
        text = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", text))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} cannot be split into cells ({error})") from None


def column_name(cell: str) -> str:
    """`Graph Seed`, `graph-seed` and `# graph_seed` are one column."""
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def column_names(row: Row, aliases: Mapping[str, str]) -> list[str]:
    return [aliases.get(name, name) for name in map(column_name, row.cells)]


def find_header(text: str, known: Collection[str], aliases: Mapping[str, str]) -> tuple[str, Row]:
    """The delimiter and the early row that together name the most known columns."""
    candidates = [
        (delimiter, Row(row.line, column_names(row, aliases)))
        for delimiter in DELIMITERS
        for row in islice(split_rows(text[:20_000], delimiter), MAX_TITLE_ROWS)
    ]
    return max(
        candidates,
        key=lambda candidate: len(set(known) & set(candidate[1].cells)),
        default=(",", Row(1, [])),
    )


def with_decimal_point(cell: str) -> str:
    """A spreadsheet's `0,125` or `12,5 %` as Python reads it."""
    if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?\s*%?", cell):
        cell = cell.replace(",", ".")
    return re.sub(r"^([-+]?[\d.]+)\s*%$", r"\1e-2", cell)


def as_number(cell: str) -> float | None:
    """None for a cell that is no number."""
    try:
        return float(with_decimal_point(cell.replace("\N{MINUS SIGN}", "-")))
    except ValueError:
        return _TRUTH.get(cell.lower())


def counts_up(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..., as an index is."""
    numbers = [as_number(cell) for cell in cells]
    return any(numbers == list(range(start, start + len(cells))) for start in (0, 1))


def without_thousands(rows: Iterable[Row]) -> Iterator[Row]:
    """Refuses them at their end, if every comma in a number may mark thousands."""
    marked: dict[bool, str] = {}
    for row in rows:
        for cell in (cell for cell in row.cells if re.fullmatch(r"[-+]?\d*,\d+", cell)):
            marked[bool(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell))] = cell
        yield row
    if marked.keys() == {True}:
        raise InputError(f"{marked[True]} may be thousands or a decimal; write it without a comma")
