"""Splits delimited text into cells, however a person or a spreadsheet saved it."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.files import MEGABYTE, check_file, read_text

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


MAX_UNPACKED_MEGABYTES = 32


def table_text(path: Path, max_megabytes: int, *, gzipped_too: bool = False) -> str:
    check_file(path, max_megabytes)
    with path.open("rb") as file:
        is_workbook = file.read(4) == b"PK\x03\x04"
    if not is_workbook:
        return read_text(path, max_megabytes, gzipped_too=gzipped_too)
    try:
        sheets = _filled_sheets(path)
    except Exception as error:  # A damaged one raises all manner of errors.
        raise InputError(f"{path} is no readable .xlsx workbook ({error}); use CSV") from None
    if len(sheets) > 1:
        raise InputError(f"{path} has the sheets {', '.join(sheets)}; keep one in each file")
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(next(iter(sheets.values()), ()))
    return text.getvalue()


def _filled_sheets(path: Path) -> dict[str, list[list[str]]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_MEGABYTES * MEGABYTE:
            raise ValueError(f"it unpacks to over {MAX_UNPACKED_MEGABYTES} MB, which is the limit")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        sheets = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs state a wrong size.
            sheets[sheet.title] = [list(map(_as_shown, row)) for row in sheet.iter_rows()]
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}


def _as_shown(cell: Any) -> str:
    if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * cell.value:.12g}%"
    return "" if cell.value is None else " ".join(str(cell.value).split())
