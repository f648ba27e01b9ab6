"""Catalogues: tables with a row of `RGRAPH` keys for each graph."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relgraph.config.tree import KEYS
from relgraph.errors import InputError, located
from relgraph.files import check_file, read_text
from relgraph.tables import (
    COMMENT_MARKS,
    DELIMITERS,
    Row,
    column_name,
    split_rows,
    with_decimal_point,
)

MAX_MEGABYTES = 64
MAX_TITLE_ROWS = 20
DECIMALS = 6

COLUMNS = {
    "nodes": "RGRAPH.GROUP_NUM",
    "sparsity": "RGRAPH.SPARSITY",
    "p": "RGRAPH.P",
    "graph_seed": "RGRAPH.SEED_GRAPH",
}
_ALIASES = {"group_num": "nodes", "seed_graph": "graph_seed"}


class Entry(NamedTuple):
    place: str
    """The file and line, for messages."""
    values: dict[str, Any]
    """Checked values, by config key."""


def read_catalog(path: Path) -> list[Entry]:
    """The rows of a CSV catalogue, or of one of graph2nn's `.npy` tables."""
    rows = _array_rows(path) if path.suffix.lower() == ".npy" else _text_rows(path)
    entries = []
    for place, cells in rows:
        with located(place):
            entries.append(Entry(place, _values(cells)))
    if not entries:
        raise InputError(f"{path} lists no graphs")
    return entries


def _array_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    check_file(path, MAX_MEGABYTES)
    try:
        table = np.load(path, allow_pickle=False, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is not a NumPy table of numbers") from None
    if table.ndim != 2 or not 4 <= table.shape[1] <= 6:
        raise InputError(
            f"{path} has shape {table.shape}; a catalogue has rows of {', '.join(COLUMNS)} "
            "and up to two measures"
        )
    for number, row in enumerate(table.tolist(), start=1):
        yield f"{path}, row {number}", dict(zip(COLUMNS, map(str, row), strict=False))


def _text_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    text = read_text(path, MAX_MEGABYTES)
    with located(path):
        delimiter, header = _find_header(text)
        rows = [row for row in split_rows(text, delimiter) if row.line > header.line]
    for row in rows:
        place = f"{path}, line {row.line}"
        if row.cells[0].startswith(COMMENT_MARKS) or _names(row) == header.cells:
            continue
        if len(row.cells) > len(header.cells):
            raise InputError(
                f"{place} has {len(row.cells)} cells under {len(header.cells)} column names; "
                "if commas part the cells, write decimals with a point"
            )
        yield place, dict(zip(header.cells, row.cells, strict=False))


def _names(row: Row) -> list[str]:
    return [_ALIASES.get(name, name) for name in map(column_name, row.cells)]


def _find_header(text: str) -> tuple[str, Row]:
    """The delimiter and the early row that together name the most known columns."""
    candidates = [
        (delimiter, Row(row.line, _names(row)))
        for delimiter in DELIMITERS
        for row in islice(split_rows(text[:20_000], delimiter), MAX_TITLE_ROWS)
    ]
    delimiter, header = max(
        candidates,
        key=lambda candidate: len(COLUMNS.keys() & candidate[1].cells),
        default=(",", Row(1, [])),
    )
    if missing := [column for column in COLUMNS if column not in header.cells]:
        raise InputError(
            f"there is no column {missing[0]}; a catalogue's header names {', '.join(COLUMNS)}"
        )
    if repeated := [column for column in COLUMNS if header.cells.count(column) > 1]:
        raise InputError(f"line {header.line} names the column {repeated[0]} twice; keep one")
    return delimiter, header


def _values(cells: dict[str, str]) -> dict[str, Any]:
    values = {}
    for column, name in COLUMNS.items():
        cell = cells.get(column, "")
        with located(column):
            if not cell:
                raise InputError("the cell is empty")
            if KEYS[name].type is int and re.fullmatch(r"\d{1,3}[.,]\d{3}", cell):
                raise InputError(f"{cell} may be thousands or a decimal; write it in digits only")
            values[name] = round(KEYS[name].convert(with_decimal_point(cell)), DECIMALS)
    return values
