"""Adjacency matrices in text: plain, with labels, or as unseparated rows of digits."""

import re

import numpy as np

from relgraph.common.errors import InputError
from relgraph.common.tables import Row, as_number, column_name, counts_up
from relgraph.graphs.files.raw_edges import RawEdges, from_matrix
from relgraph.graphs.graph import check_node_count

SET_LAYOUT = "RGRAPH.FILE_LAYOUT (--layout)"
IF_ADJLIST = f"if a line is a node and its neighbours, set {SET_LAYOUT} adjlist"


def could_be_edges(rows: list[Row]) -> bool:
    """Whether a table without an edge list's header is one. Tiny square ones may be either."""
    width = len(rows[-1].cells)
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


def parse_matrix(rows: list[Row]) -> RawEdges:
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
    return from_matrix("labelled matrix" if labels else "matrix", matrix, labels)


def _split_labels(rows: list[Row]) -> tuple[list[str], list[str], list[Row]]:
    """The labels of the rows and of the columns, either of which may be absent, and the values."""
    top, below, width = rows[0].cells, rows[1:], len(rows[-1].cells)
    side = [row.cells[0] for row in below]
    has_corner = len(top) == len(rows) and (
        top[0] == "" or (_is_words(top[:1]) and _are_labels(top[1:]))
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
    if len(top) == len(below) and (_is_words(top) or (width > 3 and counts_up(top))):
        return [], top, below
    side = [top[0], *side]
    if width == len(rows) + 1 > 3 and (_is_words(side) or counts_up(side)):
        return side, [], [Row(row.line, row.cells[1:]) for row in rows]
    return [], [], rows


def _column_order(row_labels: list[str], column_labels: list[str]) -> list[int]:
    for spelling in (str, column_name):
        rows, columns = list(map(spelling, row_labels)), list(map(spelling, column_labels))
        if set(rows) == set(columns) and len(set(rows)) == len(rows):
            return [columns.index(label) for label in rows]
    numbered = [re.sub(r"^[VX]", "", label) for label in column_labels]
    if (counts_up(row_labels) and _is_words(column_labels)) or (
        counts_up(numbered) and _is_words(row_labels)
    ):
        return list(range(len(row_labels)))  # As pandas and R number an axis without names.
    stray = min(set(row_labels) ^ set(column_labels), default=row_labels[0])
    raise InputError(f"the rows and the columns have different labels, such as {stray}")


def _numbers(row: Row) -> np.ndarray:
    try:
        return np.array(row.cells, dtype=float)
    except ValueError:
        numbers = [as_number(cell) for cell in row.cells]
    if None in numbers:
        cell = row.cells[numbers.index(None)]
        raise InputError(f"line {row.line}: expected a number, not {cell!r}; write 0 for no edge")
    return np.array(numbers)


def _is_numbers(cells: list[str], count: int | None = None) -> bool:
    return count in (None, len(cells)) and all(as_number(cell) is not None for cell in cells)


def _is_words(cells: list[str]) -> bool:
    """Mostly so: one word among numbers is a damaged value, not a label."""
    return 2 * sum(as_number(cell) is None for cell in cells) > len(cells)


def _are_labels(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells)


def _has_numbered_border(matrix: np.ndarray) -> bool:
    top, side = matrix[0, 1:], matrix[1:, 0]
    are_ids = (np.diff(top) > 0).all() and (top == np.round(top)).all()
    return len(matrix) > 3 and np.array_equal(top, side) and bool(are_ids)
