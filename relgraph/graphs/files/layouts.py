"""Delimited text: finds the delimiter, and tells an edge list from a matrix."""

import re
from collections.abc import Iterator
from itertools import islice

from relgraph.common.errors import InputError
from relgraph.common.tables import (
    COMMENT_MARKS,
    DELIMITERS,
    Row,
    column_name,
    counts_up,
    split_rows,
    without_thousands,
)
from relgraph.graphs.files.edge_list import parse_edge_list
from relgraph.graphs.files.header import find_columns
from relgraph.graphs.files.matrix import could_be_edges, parse_matrix
from relgraph.graphs.files.raw_edges import CATALOGUE, Hints, RawEdges
from relgraph.graphs.graph import MAX_NODES

MAX_TITLE_ROWS = 10
_SAMPLE_CHARACTERS = 100_000


def parse_table(text: str, hints: Hints) -> RawEdges:
    if any(map(_is_catalogue_header, text[:2000].splitlines())):
        raise InputError(CATALOGUE)
    comments = "\n".join(re.findall(r"(?m)^[#%] *(.*)", text[:2000].lower()))
    if re.search(r"(?m)^bip\b", comments):
        raise InputError("this network has two kinds of node that share ids; renumber one kind")
    marked, text = re.finditer(r"(?m)^[ \t]*[#%][^\s#%].*", text), _without_remarks(text)
    rows = _rows(text, delimiter := _delimiter(text))
    rows = without_thousands(rows) if hints.needs_weights else rows
    # A table with more rows than a matrix may have is an edge list, and is never held whole.
    head = list(islice(rows, MAX_NODES + MAX_TITLE_ROWS + 2))
    if not head:
        raise InputError("the file lists no edges")
    head[0] = _with_index_column(head)
    titles = _count_titles(head)
    skipped, head = head[:titles], head[titles:]

    if hints.layout == "matrix" or (hints.layout == "auto" and not _is_edge_list(head)):
        raw = parse_matrix(head)
    else:
        raw = parse_edge_list(head, rows, hints)
        if re.search(r"(?m)^(asym|directed graph)\b", comments):  # As KONECT and SNAP write.
            raw.directed = True
    raw.notes += [f"line {row.line} taken as a title" for row in skipped]
    for row in split_rows("\n".join(line[0] for line in islice(marked, MAX_NODES)), delimiter):
        if len(row.cells) == len(head[-1].cells) and not find_columns(row.cells):
            raw.notes.append(f"{delimiter.join(row.cells)!r} and its like taken as comments")
            break
    return raw


def _is_edge_list(rows: list[Row]) -> bool:
    # A matrix's labels may be node1, node2 and so on, too.
    could_be_matrix = abs(len(rows) - len(rows[-1].cells)) <= 1
    return bool(find_columns(rows[0].cells, unmistakable=could_be_matrix)) or could_be_edges(rows)


def _with_index_column(rows: list[Row]) -> Row:
    """R numbers the rows that it writes, and gives that column no cell in the header."""
    header, body = rows[0], rows[1:]
    is_one_short = len(header.cells) > 1 and all(
        len(r.cells) == len(header.cells) + 1 for r in body
    )
    if len(body) > 1 and is_one_short and counts_up([row.cells[0] for row in body]):
        return Row(header.line, ["", *header.cells])
    return header


def _is_catalogue_header(line: str) -> bool:
    return {"nodes", "sparsity", "p"} <= set(column_name(line).split("_"))


def _without_remarks(text: str) -> str:
    """Blank the comments, and turn networkx's `{'weight': 2}` into a plain weight."""
    text = re.sub(r"(?m)^[ \t]*[#%].*|[ \t][#%][ \t].*", "", text)
    if "{" in text:
        text = re.sub(r"""(?m)"?\{.*'weight': (?:[\w.]+\()?([^,)}]+).*\}"?[ \t]*$""", r"\1", text)
        text = re.sub(r"""(?m)"?\{.*\}"?[ \t]*$""", "1", text)
    return text


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    for row in split_rows(text, delimiter):
        if len(row.cells) > MAX_NODES + 1:
            raise InputError(f"line {row.line} has more cells than the {MAX_NODES:,} nodes allowed")
        if not row.cells[0].startswith(COMMENT_MARKS):
            yield row


def _delimiter(text: str) -> str:
    """The first delimiter that splits the last lines; failing that, the one that splits most."""
    lines = [line.strip() for line in text.rstrip()[-_SAMPLE_CHARACTERS:].split("\n")]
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


def _count_titles(rows: list[Row]) -> int:
    """Leading lines that are no part of the table."""
    leading = rows[: min(MAX_TITLE_ROWS + 1, len(rows) - 1)]
    for index, row in enumerate(leading):
        if find_columns(row.cells, unmistakable=True):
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
