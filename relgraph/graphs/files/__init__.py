"""Reads a graph from a file. The content decides the format, not the extension."""

import logging
import re
from pathlib import Path

from relgraph.common.errors import InputError, located, not_one_of
from relgraph.common.files import check_file, read_text
from relgraph.graphs.files import formats
from relgraph.graphs.files.layouts import parse_table
from relgraph.graphs.files.raw_edges import RawEdges, to_graph
from relgraph.graphs.graph import Graph

log = logging.getLogger(__name__)

MAX_MEGABYTES = 128
LAYOUTS = ("auto", "edges", "matrix")

_TEXT_FORMATS = (
    (r"\A\s*%%MatrixMarket", formats.parse_matrix_market),
    (r"<graphml[\s>]", formats.parse_graphml),
    (r"^\s*\*vertices\s", formats.parse_pajek),
    (r"(^|\s)graph\s*\[", formats.parse_gml),
    (r"\A\s*[\[{]", formats.parse_run_graph),
)


def read_graph(
    path: str | Path, *, directed: bool | None = None, threshold: float = 0, layout: str = "auto"
) -> Graph:
    """Read an edge list, a matrix, GraphML, GML, Pajek or Matrix Market, and log what was done.

    `directed` overrules the file. An edge needs a weight of more than `threshold` in size.
    `layout` settles whether a small table is `edges` or a `matrix`.
    """
    if layout not in LAYOUTS:
        raise InputError(f"layout: {not_one_of(layout, LAYOUTS)}")
    path = Path(path).expanduser()
    raw = _parse(path, layout)
    with located(path):
        graph, notes = to_graph(raw, raw.name or path.stem, directed, threshold)
    log.warning("%s: %s", path.name, "; ".join(notes))
    return graph


def read_connectome(path: Path, kind: str, threshold: float) -> Graph:
    """One of graph2nn's matrices, whose rows read from their columns."""
    raw = _parse(path, "matrix")
    with located(path):
        reads_from = to_graph(raw, kind, True, threshold)[0].adjacency
    log.warning(
        "%s: %d nodes, read as %s: a row reads from its columns", path.name, raw.nodes, kind
    )
    return Graph(reads_from.T if kind.endswith("raw") else reads_from | reads_from.T, kind)


def _parse(path: Path, layout: str) -> RawEdges:
    check_file(path, MAX_MEGABYTES)
    with path.open("rb") as file:
        start = file.read(8)
    is_binary = start.startswith((b"\x93NUMPY", b"MATLAB", b"PK\x03\x04", b"\x1f\x8b"))
    text = "" if is_binary else read_text(path, MAX_MEGABYTES)
    with located(path):
        if start.startswith(b"\x93NUMPY"):
            return formats.parse_npy(path, layout)
        if start.startswith(b"MATLAB"):
            return formats.parse_mat(path)
        if is_binary:
            raise InputError("this is an archive or a workbook; unpack it, or save it as CSV")
        head = re.sub(r"(?m)^\s*#.*", "", text[:10_000])
        if re.search(r"<gexf|\A\s*(strict )?(di)?graph\b[^\[\n]*\{", head):
            raise InputError("GEXF and DOT are not read; export the graph as GraphML")
        for signature, parse in _TEXT_FORMATS:
            if re.search(signature, head, re.IGNORECASE | re.MULTILINE):
                return parse(text)
        return parse_table(text, layout)
