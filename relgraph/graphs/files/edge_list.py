"""Edge lists: a source, a target and perhaps a weight on each line."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

from relgraph.common.errors import InputError
from relgraph.common.tables import COMMENT_MARKS, Row, as_number
from relgraph.graphs.files.header import (
    NAME_THE_COLUMNS,
    Columns,
    choose_columns,
    declared_direction,
    find_columns,
    has_header,
)
from relgraph.graphs.files.matrix import IF_ADJLIST
from relgraph.graphs.files.raw_edges import Hints, RawEdges, from_named_edges, weight_among


def parse_edge_list(head: list[Row], rest: Iterator[Row], hints: Hints) -> RawEdges:
    """`head` holds the first rows, which are enough to find the header and the weights."""
    header, body = (head[0].cells, head[1:]) if has_header(head) else ([], head)
    if not body:
        raise InputError("the file lists no edges")
    trust_order = hints.layout == "edges"
    if not (header or trust_order) and _counts_the_rest(head):
        raise InputError(
            f"line {head[0].line} may count the nodes and edges, or be an edge; start it with # "
            f"if it counts them, or else {NAME_THE_COLUMNS}"
        )
    width = len(header) or len(body[0].cells)
    names = [header[i] if header and header[i] else str(i + 1) for i in range(width)]
    titles = header
    if hints.weight:  # It stands for the weight, and no other column does.
        chosen = weight_among(names, hints.weight)
        titles = ["weight" if name == chosen else name for name in names]
    columns = choose_columns(titles, body, trust_order=trust_order or bool(hints.weight))
    columns = columns._replace(weight=names.index(chosen)) if hints.weight else columns
    # Among codes such as EU and SA, NA is one more; elsewhere it is R's missing value.
    has_codes = any(re.fullmatch("(?!NA)[A-Z]{2}", c) for row in body for c in row.cells[:3])
    rows = (row for row in chain(body, rest) if row.cells != header)
    edges = (_edge(row, columns, width, exact=not header, has_codes=has_codes) for row in rows)

    raw = from_named_edges("edge list", edges)
    raw.directed = declared_direction(header, body)
    if header and find_columns(header, unmistakable=True) is None:
        raw.notes.append(f"line {head[0].line} taken as the header")
    if columns.weight is not None:
        raw.weight_name = f"column {names[columns.weight]}"
    if unused := [name for column, name in enumerate(names) if column not in columns]:
        raw.notes.append(f"column {', '.join(unused)} not used")
    return raw


def _counts_the_rest(rows: list[Row]) -> bool:
    nodes = {cell for row in rows[1:] for cell in row.cells[:2]}
    first = rows[0].cells
    return len(rows) > 3 and first[0] == str(len(nodes)) and first[-1] == str(len(rows) - 1)


def _edge(
    row: Row, columns: Columns, width: int, *, exact: bool, has_codes: bool
) -> tuple[str, str, float]:
    cells = row.cells
    needed = [column for column in columns if column is not None]
    if len(cells) > width or (exact and len(cells) < width) or max(needed) >= len(cells):
        raise InputError(
            f"line {row.line} has {len(cells)} cell(s), where {width} are expected; {IF_ADJLIST}"
        )
    weight = 1.0 if columns.weight is None else as_number(cells[columns.weight])
    if weight is None:
        raise InputError(f"line {row.line}: the weight {cells[needed[-1]]!r} is not a number")
    try:
        ends = cells[columns.source], cells[columns.target]
        return node_name(ends[0], has_codes), node_name(ends[1], has_codes), weight
    except InputError as error:
        raise InputError(f"line {row.line}: {error}") from None


@lru_cache(maxsize=2**14)
def node_name(cell: str, may_be_na: bool = True) -> str:
    """One spelling for each node: 7, 07, 7.0 and 7e+00 are the same."""
    if cell.isascii() and cell.isdigit():
        return cell.lstrip("0") or "0"
    if (cell == "NA" and not may_be_na) or cell.lower() in ("", "nan", "n/a", "#n/a", "null"):
        raise InputError(f"a node is missing ({cell or 'empty'})")
    if cell.startswith(COMMENT_MARKS):
        raise InputError(f"the node {cell} starts as a comment does; rename it")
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
