"""Edge lists: a source, a target and perhaps a weight on each line."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from relgraph.errors import InputError
from relgraph.graphs.files.listing import Listing, from_named_edges
from relgraph.tables import Row, as_number, column_name

_ENDING = "(_?(node|id|name|neuron))*"
_SOURCE = f"(source|src|from|pre|presynaptic|sender){_ENDING}"
_TARGET = f"(target|tgt|dst|dest|destination|to|post|postsynaptic|receiver){_ENDING}"
# These could also be the names of nodes.
_NODE = "(node|vertex|id|neuron)_?"
_FIRST, _SECOND = f"{_NODE}[1a]|u|i|start|origin", f"{_NODE}[2b]|v|j|end"
_WEIGHT = r"(edge_?)?(weights?|w|value|strength|count|synapses)"
_NO_WEIGHT = r"|id|index|key|type|label|time|timestamp|date|year|layer"


class Columns(NamedTuple):
    source: int = 0
    target: int = 1
    weight: int | None = None


def find_columns(cells: list[str], *, unmistakable: bool = False) -> Columns | None:
    """The columns that a header names, or None if these cells are no such header.

    `node1, node2` could also be an edge, so it is not `unmistakable`.
    """
    names = [column_name(cell) for cell in cells]

    def find(pattern: str) -> int | None:
        return next((i for i, name in enumerate(names) if re.fullmatch(pattern, name)), None)

    source = find(_SOURCE if unmistakable else f"{_SOURCE}|{_FIRST}")
    target = find(_TARGET if unmistakable else f"{_TARGET}|{_SECOND}")
    if source is None or target is None:
        return None
    return Columns(source, target, find(_WEIGHT))


def parse_edge_list(head: list[Row], rest: Iterator[Row]) -> Listing:
    """`head` holds the first rows, which are enough to find the header and the weights."""
    has_header = _has_header(head)
    header, body = (head[0].cells, head[1:]) if has_header else ([], head)
    if not body:
        raise InputError("the file lists no edges")
    columns = _columns(header, body)
    width = len(header) or len(body[0].cells)
    if not has_header and _counts_the_rest(head):
        raise InputError(
            f"line {head[0].line} may count the nodes and edges, or be an edge; start it with # "
            "if it counts them, or else head the columns source and target"
        )

    def edges() -> Iterator[tuple[str, str, float]]:
        for row in chain(body, rest):
            if row.cells != header:
                yield _edge(row, columns, width, exact=not has_header)

    listing = from_named_edges("edge list", edges())
    if has_header and find_columns(header, unmistakable=True) is None:
        listing.notes.append(f"line {head[0].line} taken as the header")
    unused = [str(i + 1) for i in range(width) if i not in columns]
    listing.notes += [f"column {', '.join(unused)} not used"] * bool(unused)
    return listing


def _has_header(rows: list[Row]) -> bool:
    first, later = rows[0].cells, rows[1:]
    recurs = any({*first[:2]} & {*row.cells[:2]} for row in later if row.cells != first)
    if find_columns(first, unmistakable=True):
        return True
    if not later or recurs or all(as_number(cell) is not None for cell in first[:2]):
        return False
    for column, cell in enumerate(first):
        below = [row.cells[column] for row in later if column < len(row.cells)]
        if below and as_number(cell) is None and all(as_number(c) is not None for c in below):
            return True
    if len(first) > 2 and as_number(first[2]) is not None:
        return False
    if find_columns(first) and not re.match(r"node|vertex|id|neuron", later[0].cells[0].lower()):
        return True
    raise InputError(
        f"line {rows[0].line} ({', '.join(first)}) may be a header, or an edge between two nodes "
        "that have no other; head the columns source and target"
    )


def _columns(header: list[str], body: list[Row]) -> Columns:
    columns = find_columns(header) or Columns()
    if columns.weight is not None:
        return columns
    width = len(header) or len(body[0].cells)
    numeric = [
        column
        for column in range(width)
        if column not in columns
        and any(as_number(row.cells[column]) is not None for row in body if column < len(row.cells))
        and not (header and re.fullmatch(_NO_WEIGHT, column_name(header[column])))
    ]
    if header and (len(numeric) > 1 or (header[0] == "" and columns.source == 0)):
        raise InputError("cannot tell its columns apart; head them source, target and weight")
    return columns._replace(weight=numeric[0] if numeric else None)


def _counts_the_rest(rows: list[Row]) -> bool:
    nodes = {cell for row in rows[1:] for cell in row.cells[:2]}
    first = rows[0].cells
    return len(rows) > 3 and first[0] == str(len(nodes)) and first[-1] == str(len(rows) - 1)


def _edge(row: Row, columns: Columns, width: int, *, exact: bool) -> tuple[str, str, float]:
    cells = row.cells
    needed = [column for column in columns if column is not None]
    if len(cells) > width or (exact and len(cells) < width) or max(needed) >= len(cells):
        raise InputError(f"line {row.line} has {len(cells)} cell(s), where {width} are expected")
    weight = 1.0 if columns.weight is None else as_number(cells[columns.weight])
    if weight is None:
        raise InputError(f"line {row.line}: the weight {cells[needed[-1]]!r} is not a number")
    try:
        return _node(cells[columns.source]), _node(cells[columns.target]), weight
    except InputError as error:
        raise InputError(f"line {row.line}: {error}") from None


@lru_cache(maxsize=2**14)
def _node(cell: str) -> str:
    """One spelling for each node: 7, 07, 7.0 and 7e+00 are the same."""
    if cell.isascii() and cell.isdigit():
        return cell.lstrip("0") or "0"
    if not cell or cell.lower() in ("nan", "n/a", "#n/a", "null"):
        raise InputError("a node is missing")
    if re.fullmatch(r"[1-9]\d{0,2}([.,' ]\d{3})+", cell):
        raise InputError(f"the node {cell} may be thousands or a decimal; write digits only")
    if re.fullmatch(r"[-+]?\d+[.,]\d*([eE][-+]?\d+)?", cell):
        number = as_number(cell)
        if number is None or not number.is_integer():
            raise InputError(f"{cell} is not the id of a node; is the first column a weight?")
        return str(int(number))
    if re.fullmatch(r"[\d.]+([\s,;]+[\d.]+)+", cell):
        raise InputError(f"{cell!r} holds several numbers; use one delimiter throughout")
    return unicodedata.normalize("NFKC", cell)
