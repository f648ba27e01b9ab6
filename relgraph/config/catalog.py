"""Catalogues: tables with a row of `RGRAPH` keys for each graph."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relgraph.common.errors import InputError, located, nearest
from relgraph.common.files import check_file
from relgraph.common.tables import (
    COMMENT_MARKS,
    Row,
    column_names,
    find_header,
    split_rows,
    table_text,
    with_decimal_point,
)
from relgraph.config.files import from_words
from relgraph.config.tree import KEYS
from relgraph.graphs.generators import GRAPH_TYPES, reads_file
from relgraph.graphs.graph import Graph

log = logging.getLogger(__name__)

MAX_MEGABYTES = 64
MAX_RUNS = 2_000_000
DECIMALS = 6

COLUMNS = {
    "nodes": "RGRAPH.GROUP_NUM",
    "sparsity": "RGRAPH.SPARSITY",
    "p": "RGRAPH.P",
    "graph_seed": "RGRAPH.SEED_GRAPH",
}
OPTIONAL_COLUMNS = {
    "generator": "RGRAPH.MESSAGE_TYPE",
    "file": "RGRAPH.FILE",
    "name": "RGRAPH.NAME",
}
_ALIASES = {"group_num": "nodes", "seed_graph": "graph_seed", "message_type": "generator"}
_KNOWN_COLUMNS = COLUMNS | OPTIONAL_COLUMNS


class Entry(NamedTuple):
    place: str
    """The file and line, for messages."""
    values: dict[str, Any]
    """Checked values, by config key."""
    graph: Graph | None = None
    """One that was given as an object."""


def read_catalog(path: Path, generator: str = "ws", most: int = MAX_RUNS) -> list[Entry]:
    """The rows of a CSV catalogue, or of one of graph2nn's `.npy` tables.

    `generator` serves the rows that name neither one nor a file. Over `most` rows are refused.
    """
    generator = "ws" if reads_file(generator) else generator
    rows = _array_rows(path, most) if path.suffix.lower() == ".npy" else _text_rows(path, most)
    entries = []
    for place, cells in rows:
        with located(place):
            entries.append(Entry(place, _values(cells, path.parent, generator)))
    if not entries:
        raise InputError(f"{path} lists no graphs")
    return entries


def warn_of_lost_overrides(entries: list[Entry], overrides: Sequence[Any]) -> None:
    """An override of a number that every row replaces would be lost."""
    for name in (setting.name.upper() for setting in from_words(overrides)):
        if name in COLUMNS.values() and all(name in entry.values for entry in entries):
            log.warning("%s has no effect, since the catalogue sets it", name)


def _check_size(path: Path, rows: int, most: int) -> None:
    if rows > most:
        raise InputError(
            f"with over {most:,} rows, {path} gives this sweep over {MAX_RUNS:,} runs, which is "
            "the limit; split it"
        )


def _array_rows(path: Path, most: int) -> Iterator[tuple[str, dict[str, str]]]:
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
    _check_size(path, len(table), most)
    for number, row in enumerate(table.tolist(), start=1):
        yield f"{path}, row {number}", dict(zip(COLUMNS, map(str, row), strict=False))


def _text_rows(path: Path, most: int) -> Iterator[tuple[str, dict[str, str]]]:
    text = table_text(path, MAX_MEGABYTES)
    with located(path):
        delimiter, header = _find_header(text)
    _check_size(path, len(re.findall(r"(?m)^[^\w\n#%]*\w", text)) - header.line, most)
    with located(path):
        rows = [row for row in split_rows(text, delimiter) if row.line > header.line]
    for row in rows:
        place = f"{path}, line {row.line}"
        is_named = header.cells[0] == "name" and len(row.cells) >= len(COLUMNS)
        if (row.cells[0].startswith(COMMENT_MARKS) and not is_named) or column_names(
            row, _ALIASES
        ) == header.cells:
            continue
        if len(row.cells) > len(header.cells):
            raise InputError(
                f"{place} has {len(row.cells)} cells under {len(header.cells)} column names; "
                "if commas part the cells, write decimals with a point"
            )
        yield place, dict(zip(header.cells, row.cells, strict=False))


def _find_header(text: str) -> tuple[str, Row]:
    delimiter, header = find_header(text, _KNOWN_COLUMNS, _ALIASES)
    missing = [column for column in COLUMNS if column not in header.cells]
    if missing and "file" not in header.cells:
        raise InputError(
            f"there is no column {missing[0]}; a catalogue's header names {', '.join(COLUMNS)}, "
            "or file. To sweep the edges of one graph, give its file as RGRAPH.FILE instead"
        )
    if repeated := [column for column in _KNOWN_COLUMNS if header.cells.count(column) > 1]:
        raise InputError(f"line {header.line} names the column {repeated[0]} twice; keep one")
    for column in set(header.cells) - _KNOWN_COLUMNS.keys():
        if nearest(column, _KNOWN_COLUMNS) or column in ("type", "directed", "shuffle"):
            log.warning(
                "the column %s is not read; those are %s", column, ", ".join(_KNOWN_COLUMNS)
            )
    return delimiter, header


def _values(cells: dict[str, str], folder: Path, generator: str) -> dict[str, Any]:
    """A row may leave out only the numbers that its generator ignores."""
    file = cells.get("file", "")
    kind = _convert("generator", cells.get("generator") or ("file" if file else generator))
    if bool(file) != reads_file(kind):
        raise InputError(f"the generator {kind} {'reads no' if file else 'needs a'} file")
    path = Path(_convert("file", file))
    values = {
        "RGRAPH.MESSAGE_TYPE": kind,
        "RGRAPH.FILE": file and str(folder / path if (folder / path).exists() else path),
        "RGRAPH.NAME": cells.get("name", ""),
    }
    for column, name in COLUMNS.items():
        if cells.get(column):
            values[name] = round(_convert(column, cells[column]), DECIMALS)
        elif name.removeprefix("RGRAPH.") in GRAPH_TYPES[kind].keys:
            raise InputError(f"{column}: the cell is empty")
    return values


def _convert(column: str, cell: str) -> Any:
    key = KEYS[_KNOWN_COLUMNS[column]]
    with located(column):
        if key.type is int and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
            raise InputError(f"{cell} may be thousands or a decimal; write it in digits only")
        return key.convert(cell if key.type is str else with_decimal_point(cell))
