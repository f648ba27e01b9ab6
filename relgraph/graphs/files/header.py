"""Finds an edge list's header, and which columns hold the ends and the weight."""

import re
from typing import NamedTuple

from relgraph.common.errors import InputError
from relgraph.common.tables import Row, as_number, column_name, counts_up

NAME_THE_COLUMNS = "head the columns source, target and weight"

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


def find_columns(cells: list[str], *, unmistakable: bool = False) -> Columns | None:
    """The columns that a header names, or None if these cells are no such header.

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


def has_header(rows: list[Row]) -> bool:
    first, later = rows[0].cells, rows[1:]
    if find_columns(first, unmistakable=True) or first[0] == "":
        return True
    ends = [cell for row in later if row.cells != first for cell in row.cells[:2]]
    if not ends or {*first[:2]} & {*ends}:
        return False
    if all(as_number(cell) is not None for cell in first[:2]):
        # pandas numbers the columns that have no names.
        return counts_up(first) and all(as_number(cell) is None for cell in ends)
    for column, cell in enumerate(first):
        below = [as_number(value) for value in _column(later, column)]
        if below and as_number(cell) is None and None not in below:
            return True
    if len(first) > 2 and as_number(first[2]) is not None:
        return False
    if find_columns(first) and not re.match(_NODE, later[0].cells[0].lower()):
        return True
    raise InputError(
        f"line {rows[0].line} ({', '.join(first)}) may be a header, or an edge between two nodes "
        f"that have no other; {NAME_THE_COLUMNS}"
    )


def choose_columns(header: list[str], body: list[Row], *, trust_order: bool) -> Columns:
    """By their names where those are known; otherwise by their order, unless that looks off."""
    width = len(header) or len(body[0].cells)
    columns = find_columns(header)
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
    """An index, a time or a relation in one of the first two columns would pass for nodes."""
    is_third_an_end = len(set(third)) > 1 and set(third) & {*first, *second}
    is_first_an_index = counts_up(first) and len(set(second)) < len(second)
    if is_third_an_end and (is_first_an_index or set(first).isdisjoint(second)):
        raise InputError(f"the third column may hold nodes, or weights; {NAME_THE_COLUMNS}")


def declared_direction(header: list[str], body: list[Row]) -> bool | None:
    """What a column such as Gephi's `Type` says of all edges."""
    words = {"directed": True, "true": True, "undirected": False, "false": False}
    column = _find(header, "type|directed")
    said = {words.get(cell.lower()) for cell in ([] if column is None else _column(body, column))}
    if said == {True, False}:
        raise InputError("some edges are directed and some are not; list the latter both ways")
    return said.pop() if len(said) == 1 else None


def _column(rows: list[Row], column: int) -> list[str]:
    return [row.cells[column] for row in rows if column < len(row.cells)]
