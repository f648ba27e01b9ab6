"""Reads edge lists and adjacency matrices from delimited text, and tells the two apart.

Neither needs a header, so the layout is worked out from the first rows. Where those allow two
readings, the file is refused with the remedy.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from relgraph.common.errors import InputError, located
from relgraph.common.tables import (
    COMMENT_MARKS,
    DELIMITERS,
    Row,
    as_number,
    column_name,
    convert_cells,
    find_column,
    place_of,
    read_body,
    split_rows,
)
from relgraph.graphs.graph import MAX_NODES, check_node_count
from relgraph.graphs.raw_edges import SET_WEIGHT, Hints, RawEdges

MAX_TITLE_ROWS = 10
CATALOGUE = "this is a catalogue of graphs, not a graph; give it to --graphs"
NAME_THE_COLUMNS = "head the columns source, target and weight"
SET_LAYOUT = "RGRAPH.FILE_LAYOUT (--layout)"
IF_ADJLIST = f"if a line is a node and its neighbours, set {SET_LAYOUT} adjlist"

_ENDING = "(_?(node|id|name|neuron))*"
_SOURCE = f"(source|src|from|pre|presynaptic|sender){_ENDING}"
_TARGET = f"(target|tgt|dst|dest|destination|to|post|postsynaptic|receiver){_ENDING}"
# These could also be the names of nodes.
_NODE = "(node|vertex|id|neuron)_?"
_FIRST = f"(.+_)?(source|from|pre)(_.+)?|{_NODE}[1a]|u|i|start|origin"
_SECOND = f"(.+_)?(target|to|post)(_.+)?|{_NODE}[2b]|v|j|end"
WEIGHT = r"(.+_)?(weights?|w|value|strength|count|synapses|nbr|score)"
NO_WEIGHT = r"|unnamed_\d+|(.+_)?(id|index|key|type|label|time|timestamp|date|year)|directed"


class Columns(NamedTuple):
    source: int = 0
    target: int = 1
    weight: int | None = None


def parse_table(text: str, hints: Hints) -> RawEdges:
    """Return the edges of an edge list or a matrix."""
    for line in text[:2000].splitlines():
        if {"nodes", "sparsity", "p"} <= set(column_name(line).split("_")):
            raise InputError(CATALOGUE)
    comments = "\n".join(re.findall(r"(?m)^[#%] *(.*)", text[:2000].lower()))
    if re.search(r"(?m)^bip\b", comments):
        raise InputError("this network has two kinds of node that share ids; renumber one kind")
    marked = re.findall(r"\n[ \t]*([#%][^\s#%].*)", f"\n{text}")
    text = _without_remarks(text)
    delimiter = _delimiter(text)
    head = _first_rows(text, delimiter)
    titles = _count_titles(head)
    notes = [f"line {row.line} taken as a title" for row in head[:titles]]
    head = head[titles:]

    if hints.layout == "matrix" or (hints.layout == "auto" and not _is_edge_list(head)):
        raw = _parse_matrix(head, hints)
    else:
        raw = _parse_edge_list(text, delimiter, head, hints)
        if re.search(r"(?m)^(asym|directed graph)\b", comments):  # As KONECT and SNAP write.
            raw.directed = True
    raw.notes += notes
    for line in marked[:MAX_NODES]:
        cells = line.split(None if delimiter == " " else delimiter)
        if len(cells) == len(head[-1].cells) and not _named_columns(cells):
            raw.notes.append(f"{line!r} and its like taken as comments")
            break
    return raw


def _without_remarks(text: str) -> str:
    """Blank the comments, and turn networkx's `{'weight': 2}` into a plain weight."""
    if any(mark in text for mark in COMMENT_MARKS):
        text = re.sub(r"(?m)^[ \t]*[#%].*|[ \t][#%][ \t].*", "", text)
    if "{" in text:
        text = re.sub(r"""(?m)"?\{.*'weight': (?:[\w.]+\()?([^,)}]+).*\}"?[ \t]*$""", r"\1", text)
        text = re.sub(r"""(?m)"?\{.*\}"?[ \t]*$""", "1", text)
    return text


def _delimiter(text: str) -> str:
    """Return the first delimiter among those that split the most of the last lines."""
    lines = [line.strip() for line in text.rstrip()[-100_000:].split("\n")]
    lines = [line for line in lines if line.strip("".join(DELIMITERS))]
    body = lines[min(len(lines) // 2, MAX_TITLE_ROWS) :]
    is_spaced_with_decimal_commas = all(
        re.fullmatch(r"[^\s,;]+ +[^\s,;]+( +-?\d+(,\d+)?)+", line) for line in body
    )
    if is_spaced_with_decimal_commas:
        return " "

    def lines_split(delimiter: str) -> int:
        marks = " \t" if delimiter == " " else delimiter
        return sum(any(mark in line for mark in marks) for line in body)

    return max(DELIMITERS, key=lines_split)


def _first_rows(text: str, delimiter: str) -> list[Row]:
    """Return as many rows as the largest matrix has; a longer table must be an edge list."""
    rows = (
        row for row in split_rows(text, delimiter) if not row.cells[0].startswith(COMMENT_MARKS)
    )
    head = []
    for row in islice(rows, MAX_NODES + MAX_TITLE_ROWS + 2):
        if len(row.cells) > MAX_NODES + 1:
            raise InputError(f"line {row.line} has more cells than the {MAX_NODES:,} nodes allowed")
        head.append(row)
    if not head:
        raise InputError("the file lists no edges")
    # R numbers the rows that it writes, and gives that column no cell in the header.
    top, body = head[0].cells, head[1:]
    is_one_short = len(top) > 1 and {len(row.cells) for row in body} == {len(top) + 1}
    if len(body) > 1 and is_one_short and _counts_up(_column(body, 0)):
        top.insert(0, "")
    return head


def _count_titles(rows: list[Row]) -> int:
    """Return how many of the first rows are no part of the table."""
    leading = rows[: min(MAX_TITLE_ROWS + 1, len(rows) - 1)]
    for index, row in enumerate(leading):
        if _named_columns(row.cells, unmistakable=True):
            return index
    width = len(rows[-1].cells)
    for index, row in enumerate(leading):
        # A matrix's column labels may lack the corner cell.
        fits = len(row.cells) == width or (len(row.cells) == width - 1 and width > 3)
        is_words = any(re.search(r"[^\W\d_eE]", cell) for cell in row.cells)
        body_is_numbers = not re.search(r"[^\W\d_eE]", "".join(rows[-1].cells))
        is_title = (is_words and body_is_numbers) or (
            len(row.cells) == 1 and (is_words or width > 1)
        )
        if not is_title or (fits and width > 1) or row.cells[0] == "":
            return index
    return 0


def _is_edge_list(rows: list[Row]) -> bool:
    width = len(rows[-1].cells)
    # A matrix's labels may be node1, node2 and so on, too.
    if _named_columns(rows[0].cells, unmistakable=abs(len(rows) - width) <= 1):
        return True
    if rows[0].cells[0] == "" and width == 4 < len(rows) - 1:
        return True  # An index, two nodes and a weight.
    if width not in (2, 3) or _split_labels(rows)[0]:
        return False
    body = rows if _is_numbers(rows[0].cells) else rows[1:]
    if len(body) != width or not all(_is_numbers(row.cells, width) for row in body):
        return True
    matrix = np.array([[as_number(cell) for cell in row.cells] for row in body])
    if np.array_equal(matrix, matrix.T) and not matrix.diagonal().any():
        return False
    raise InputError(
        f"{width} rows of {width} numbers may be edges or a matrix; say which with {SET_LAYOUT}"
    )


def _parse_edge_list(text: str, delimiter: str, head: list[Row], hints: Hints) -> RawEdges:
    """Find the columns in `head`, the table's first rows, and read the edges from all of `text`."""
    header, body = (head[0].cells, head[1:]) if _has_header(head) else ([], head)
    if not body:
        raise InputError("the file lists no edges")
    trust_order = hints.layout == "edges"
    nodes = {*_column(head[1:], 0), *_column(head[1:], 1)}
    counts = (head[0].cells[0], head[0].cells[-1]) == (str(len(nodes)), str(len(head) - 1))
    if counts and len(head) > 3 and not (header or trust_order):
        raise InputError(
            f"line {head[0].line} may count the nodes and edges, or be an edge; start it with # "
            f"if it counts them, or else {NAME_THE_COLUMNS}"
        )
    names = [cell or str(i + 1) for i, cell in enumerate(header or [""] * len(body[0].cells))]
    if hints.weight:  # Then no other column is the weight.
        with located(SET_WEIGHT):
            chosen = find_column(names, hints.weight)
        titles = ["weight" if name == chosen else name for name in names]
        columns = _choose_columns(titles, body, True)._replace(weight=names.index(chosen))
    else:
        columns = _choose_columns(header, body, trust_order)

    above = head[0] if header else Row(head[0].line - 1, [f"column {name}" for name in names])
    try:
        table = read_body(text, delimiter, above, lambda cells, header: True)
        if not header and (is_short := table.iloc[:, -1] == "").any():
            raise InputError(f"{place_of(table, is_short)} has fewer than {len(names)} cells")
    except InputError as error:
        raise InputError(f"{error}; {IF_ADJLIST}") from None
    if hints.needs_weights:
        _check_no_thousands(set(table.to_numpy().ravel()))
    # Among codes such as EU and SA, NA is one more; elsewhere it is R's missing value.
    has_codes = any(re.fullmatch("(?!NA)[A-Z]{2}", c) for row in body for c in row.cells[:3])
    name_of = partial(node_name, may_be_na=has_codes)
    edges = np.ones((len(table), 3), object)
    edges[:, 0] = convert_cells(table.iloc[:, columns.source], name_of)
    edges[:, 1] = convert_cells(table.iloc[:, columns.target], name_of)
    if columns.weight is not None:
        edges[:, 2] = convert_cells(table.iloc[:, columns.weight], _weight)

    raw = RawEdges.from_names("edge list", edges)
    raw.directed = _declared_direction(header, body)
    if header and not _named_columns(header, unmistakable=True):
        raw.notes.append(f"line {head[0].line} taken as the header")
    if columns.weight is not None:
        raw.weight_name = f"column {names[columns.weight]}"
    if unused := [name for column, name in enumerate(names) if column not in columns]:
        raw.notes.append(f"column {', '.join(unused)} not used")
    return raw


def _named_columns(cells: list[str], *, unmistakable: bool = False) -> Columns | None:
    """Return the columns that a header names, or None if these cells are no such header.

    `node1, node2` could also be an edge, so it is not `unmistakable`.
    """
    source, target = _find(cells, _SOURCE), _find(cells, _TARGET)
    if None in (source, target) and not unmistakable:
        source, target = _find(cells, _FIRST), _find(cells, _SECOND)
    if source is None or target is None or source == target:
        return None
    return Columns(source, target, _find(cells, WEIGHT))


def _find(cells: list[str], pattern: str) -> int | None:
    return next((i for i, c in enumerate(cells) if re.fullmatch(pattern, column_name(c))), None)


def _has_header(rows: list[Row]) -> bool:
    first, later = rows[0].cells, rows[1:]
    if _named_columns(first, unmistakable=True) or first[0] == "":
        return True
    ends = [cell for row in later if row.cells != first for cell in row.cells[:2]]
    if not ends or {*first[:2]} & {*ends}:
        return False
    if all(as_number(cell) is not None for cell in first[:2]):
        # pandas numbers the columns that have no names.
        return _counts_up(first) and all(as_number(cell) is None for cell in ends)
    for column, cell in enumerate(first):
        below = [as_number(value) for value in _column(later, column)]
        if below and as_number(cell) is None and None not in below:
            return True
    if len(first) > 2 and as_number(first[2]) is not None:
        return False
    if _named_columns(first) and not re.match(_NODE, later[0].cells[0].lower()):
        return True
    raise InputError(
        f"line {rows[0].line} ({', '.join(first)}) may be a header, or an edge between two nodes "
        f"that have no other; {NAME_THE_COLUMNS}"
    )


def _choose_columns(header: list[str], body: list[Row], trust_order: bool) -> Columns:
    """Choose the columns by their names if those are known, and otherwise by their order."""
    width = len(header) or len(body[0].cells)
    columns = _named_columns(header)
    if columns is None:
        names = [column_name(cell) for cell in header] if width > 2 else []
        other = [i for i, name in enumerate(names) if re.fullmatch(f"{NO_WEIGHT}|{WEIGHT}", name)]
        ends = [column for column in range(width) if column not in other]
        is_weight_an_end = any(re.fullmatch(WEIGHT, column_name(c)) and c != "w" for c in header)
        if len(ends) < 2 or (width == 2 and is_weight_an_end):
            raise InputError(f"cannot tell which two columns hold the nodes; {NAME_THE_COLUMNS}")
        columns = Columns(ends[0], ends[1], _find(header, WEIGHT) if width > 2 else None)
        if len(ends) > 2 and not trust_order:
            _check_ends_come_first(*(_column(body, column) for column in ends[:3]))
    if columns.weight is not None:
        return columns
    if not header:
        is_weighted = any(as_number(cell) is not None for cell in _column(body, 2))
        return columns._replace(weight=2 if is_weighted else None)
    for column, name in enumerate(header):
        may_be_weight = column not in columns and not re.fullmatch(NO_WEIGHT, column_name(name))
        if may_be_weight and 0 in map(as_number, _column(body, column)):
            raise InputError(
                f"the column {name} has zeros, which mean no edge if it is the weight; "
                "name it weight, or remove it"
            )
    return columns


def _check_ends_come_first(first: list[str], second: list[str], third: list[str]) -> None:
    """Refuse a table whose first two columns may hold an index, a time or a relation."""
    is_third_an_end = len(set(third)) > 1 and set(third) & {*first, *second}
    is_first_an_index = _counts_up(first) and len(set(second)) < len(second)
    if is_third_an_end and (is_first_an_index or set(first).isdisjoint(second)):
        raise InputError(f"the third column may hold nodes, or weights; {NAME_THE_COLUMNS}")


def _declared_direction(header: list[str], body: list[Row]) -> bool | None:
    """Return the direction that a column such as Gephi's `Type` gives all edges."""
    words = {"directed": True, "true": True, "undirected": False, "false": False}
    column = _find(header, "type|directed")
    said = {words.get(cell.lower()) for cell in ([] if column is None else _column(body, column))}
    if said == {True, False}:
        raise InputError("some edges are directed and some are not; list the latter both ways")
    return said.pop() if len(said) == 1 else None


def node_name(cell: str, may_be_na: bool = True) -> str:
    """Return one spelling for each node, so that 7, 07, 7.0 and 7e+00 are the same."""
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


def _weight(cell: str) -> float:
    number = as_number(cell)
    if number is None:
        raise InputError(f"expected a number, not {cell!r}; write 0 for no edge")
    return number


def _check_no_thousands(cells: Iterable[str]) -> None:
    """Refuse a table in which every comma in a number may mark thousands."""
    marked = sorted({cell for cell in cells if "," in cell and re.fullmatch(r"[-+]?\d*,\d+", cell)})
    if marked and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in marked):
        raise InputError(f"{marked[0]} may be thousands or a decimal; write it without a comma")


def _parse_matrix(rows: list[Row], hints: Hints) -> RawEdges:
    """Return the edges of a matrix that is plain, has labels, or is unseparated rows of digits."""
    if hints.needs_weights:
        _check_no_thousands(chain.from_iterable(row.cells for row in rows))
    if all(len(row.cells) == 1 and re.fullmatch("[0-9]+", row.cells[0]) for row in rows):
        check_node_count(max(len(rows[0].cells[0]), 2))
        rows = [Row(row.line, list(row.cells[0])) for row in rows]
    row_labels, column_labels, body = _split_labels(rows)
    check_node_count(max(len(body), 2))
    for row in body:
        if len(row.cells) != len(body):
            raise InputError(
                f"line {row.line} has {len(row.cells)} values, but a matrix of {len(body)} rows "
                f"needs {len(body)} (write 0 for no edge). If this is an edge list, head its "
                f"columns source and target; {IF_ADJLIST}"
            )
    matrix = np.array([_numbers(row) for row in body])
    if not (row_labels or column_labels) and _has_numbered_border(matrix):
        raise InputError(
            "the first row and column may be labels or weights; if they are labels, "
            "leave the corner cell empty"
        )
    if row_labels and column_labels and row_labels != column_labels:
        matrix = matrix[:, _column_order(row_labels, column_labels)]
    labels = row_labels or column_labels
    if labels and re.fullmatch(r"(grand_)?(total|sum|all)s?", column_name(labels[-1])):
        raise InputError(f"the last row, {labels[-1]}, seems to hold totals; remove or rename it")
    if len(set(labels)) < len(labels):
        raise InputError(f"the label {max(labels, key=labels.count)} is used twice")
    return RawEdges.from_matrix("labelled matrix" if labels else "matrix", matrix, labels)


def _split_labels(rows: list[Row]) -> tuple[list[str], list[str], list[Row]]:
    """Return the labels of the rows and of the columns, which may be absent, and the values."""
    top, below, width = rows[0].cells, rows[1:], len(rows[-1].cells)
    side = [row.cells[0] for row in below]
    has_corner = len(top) == len(rows) and (
        top[0] == "" or (_is_words(top[:1]) and len(set(top[1:])) == len(below))
    )
    columns = top[1:] if has_corner else top
    # In a narrow table, only matching labels tell a matrix from an edge list.
    is_labelled = sorted(columns) == sorted(side) if width <= 3 else has_corner or len(top) < width
    if is_labelled and len(columns) == len(below) > 1 and (has_corner or len(top) < width):
        return side, columns, [Row(row.line, row.cells[1:]) for row in below]
    if width > 3 and top[0] == "" and len(top) != len(rows):
        raise InputError(
            f"the matrix has {len(below)} rows but {len(top) - 1} columns; it must be square, "
            "with no totals or notes"
        )
    if len(top) == len(below) and (_is_words(top) or (width > 3 and _counts_up(top))):
        return [], top, below
    side = [top[0], *side]
    if width == len(rows) + 1 > 3 and (_is_words(side) or _counts_up(side)):
        return side, [], [Row(row.line, row.cells[1:]) for row in rows]
    return [], [], rows


def _column_order(row_labels: list[str], column_labels: list[str]) -> list[int]:
    """Return the order that puts each column in the place of the row with its label."""
    for spelling in (partial(unicodedata.normalize, "NFC"), column_name):
        rows, columns = list(map(spelling, row_labels)), list(map(spelling, column_labels))
        if set(rows) == set(columns) and len(set(rows)) == len(rows):
            return [columns.index(label) for label in rows]
    numbered = [re.sub(r"^[VX]", "", label) for label in column_labels]
    if (_counts_up(row_labels) and _is_words(column_labels)) or (
        _counts_up(numbered) and _is_words(row_labels)
    ):
        return list(range(len(row_labels)))  # As pandas and R number an axis without names.
    stray = min(set(row_labels) ^ set(column_labels), default=row_labels[0])
    raise InputError(f"the rows and the columns have different labels, such as {stray}")


def _numbers(row: Row) -> np.ndarray:
    try:
        return np.array(row.cells, dtype=float)
    except ValueError:
        with located(f"line {row.line}"):
            return np.array(list(map(_weight, row.cells)))


def _has_numbered_border(matrix: np.ndarray) -> bool:
    top, side = matrix[0, 1:], matrix[1:, 0]
    are_ids = (np.diff(top) > 0).all() and (top == np.round(top)).all()
    return len(matrix) > 3 and np.array_equal(top, side) and bool(are_ids)


def _is_numbers(cells: list[str], count: int | None = None) -> bool:
    return count in (None, len(cells)) and all(as_number(cell) is not None for cell in cells)


def _is_words(cells: list[str]) -> bool:
    """Return whether most cells are words; one word among numbers is a damaged value."""
    return 2 * sum(as_number(cell) is None for cell in cells) > len(cells)


def _counts_up(cells: list[str]) -> bool:
    """Return whether the cells are 0, 1, 2, ... or 1, 2, 3, ..., as an index is."""
    numbers = [as_number(cell) for cell in cells]
    return any(numbers == list(range(start, start + len(cells))) for start in (0, 1))


def _column(rows: list[Row], column: int) -> list[str]:
    return [row.cells[column] for row in rows if column < len(row.cells)]
