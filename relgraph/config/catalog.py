"""Catalogues: tables with a row of `RGRAPH` keys for each graph."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relgraph.common.errors import InputError, located, nearest
from relgraph.common.files import check_file
from relgraph.common.tables import column_name, read_cells, with_decimal_point
from relgraph.config.loading import from_words
from relgraph.config.schema import KEYS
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
    """One graph of a catalogue."""

    place: str
    """The file and line, for messages."""
    values: dict[str, Any]
    """The checked values, by config key."""
    graph: Graph | None = None
    """The graph itself, if it was given as an object."""


def read_catalog(path: Path, generator: str = "ws", most: int = MAX_RUNS) -> list[Entry]:
    """Return the rows of a catalogue, or of one of graph2nn's `.npy` tables.

    `generator` serves the rows that name neither one nor a file. Over `most` rows are refused.
    """
    generator = "ws" if reads_file(generator) else generator
    rows = _array_rows(path, most) if path.suffix.lower() == ".npy" else _table_rows(path, most)
    entries = []
    for place, cells in rows:
        with located(place):
            entries.append(Entry(place, _values(cells, path.parent, generator)))
    if not entries:
        raise InputError(f"{path} lists no graphs")
    return entries


def warn_of_lost_overrides(entries: list[Entry], overrides: Sequence[Any]) -> None:
    """Warn of each override that has no effect, because every row sets the same key."""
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


def _table_rows(path: Path, most: int) -> Iterator[tuple[str, dict[str, str]]]:
    table = read_cells(path, _KNOWN_COLUMNS, _ALIASES, MAX_MEGABYTES, _is_comment)
    missing = [column for column in COLUMNS if column not in table]
    if missing and "file" not in table:
        raise InputError(
            f"{path}: there is no column {missing[0]}; a catalogue's header names "
            f"{', '.join(COLUMNS)}, or file. To sweep the edges of one graph, give its file as "
            "RGRAPH.FILE instead"
        )
    for column in sorted(set(table) - _KNOWN_COLUMNS.keys()):
        if nearest(column, _KNOWN_COLUMNS) or column in ("type", "directed", "shuffle"):
            log.warning(
                "the column %s is not read; those are %s", column, ", ".join(_KNOWN_COLUMNS)
            )
    _check_size(path, len(table), most)
    columns = list(table)
    for line, *cells in table.itertuples(name=None):
        yield f"{path}, {table.index.name} {line}", dict(zip(columns, cells, strict=True))


def _is_comment(cells: list[str], header: list[str]) -> bool:
    """Say that a row which starts with # is a comment, unless that is a graph's name."""
    return column_name(header[0]) != "name" or len(cells) < len(COLUMNS)


def _values(cells: dict[str, str], folder: Path, generator: str) -> dict[str, Any]:
    """Return a row's config values. It may leave out only numbers that its generator ignores."""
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
