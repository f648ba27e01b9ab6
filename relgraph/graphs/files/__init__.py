"""Reads a graph from a file. Its banner decides the format, or else its content."""

import logging
import re
from pathlib import Path

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located, not_one_of
from relgraph.common.files import check_file
from relgraph.common.tables import table_text
from relgraph.graphs.files import formats
from relgraph.graphs.files.layouts import parse_table
from relgraph.graphs.files.raw_edges import SET_WEIGHT, Hints, RawEdges, to_graph
from relgraph.graphs.graph import Graph

log = logging.getLogger(__name__)

MAX_MEGABYTES = 128
LAYOUTS = ("auto", "edges", "matrix", "adjlist")

_TEXT_FORMATS = (
    (r"\A\s*%%?\s*MatrixMarket", formats.parse_matrix_market),
    (r"<graphml[\s>]", formats.parse_graphml),
    (r"<gexf[\s>]", formats.parse_gexf),
    (r"^\s*\*vertices\s", formats.parse_pajek),
    (r"(^|\s)graph\s*\[", formats.parse_gml),
    (r"\A\s*[\[{]", formats.parse_run_graph),
)


@public
def read_graph(
    path: str | Path,
    *,
    directed: bool | None = None,
    threshold: float = 0,
    layout: str = "auto",
    weight: str = "",
) -> Graph:
    """Read a table, GraphML, GEXF, GML, Pajek or Matrix Market, and log what was done.

    `directed` overrules the file. An edge needs a weight of more than `threshold` in size, and
    `weight` names its column or attribute. `layout` settles whether a table holds `edges`, a
    `matrix` or an `adjlist`.
    """
    if layout not in LAYOUTS:
        raise InputError(f"layout: {not_one_of(layout, LAYOUTS)}")
    path = Path(path).expanduser()
    raw = _parse(path, Hints(layout, weight, needs_weights=bool(threshold)))
    if weight and not raw.weight_name:
        raise InputError(f"{path}: this {raw.kind} has no named weights; drop {SET_WEIGHT}")
    with located(path):
        graph, notes = to_graph(raw, raw.name or path.stem, directed, threshold)
    log.warning("%s: %s", path.name, "; ".join(notes))
    return graph


def read_connectome(path: Path, kind: str, threshold: float) -> Graph:
    """One of graph2nn's matrices, whose rows read from their columns."""
    raw = _parse(path, Hints("matrix"))
    with located(path):
        reads_from = to_graph(raw, kind, True, threshold)[0].adjacency
    log.warning(
        "%s: %d nodes, read as %s: a row reads from its columns", path.name, raw.nodes, kind
    )
    return Graph(reads_from.T if kind.endswith("raw") else reads_from | reads_from.T, kind)


def _parse(path: Path, hints: Hints) -> RawEdges:
    check_file(path, MAX_MEGABYTES)
    with path.open("rb") as file:
        start = file.read(8)
    is_binary = start.startswith((b"\x93NUMPY", b"MATLAB", b"\x1f\x8b"))
    text = "" if is_binary else table_text(path, MAX_MEGABYTES)
    with located(path):
        if start.startswith(b"\x93NUMPY"):
            return formats.parse_npy(path, hints.layout)
        if start.startswith(b"MATLAB"):
            return formats.parse_mat(path)
        if is_binary:
            raise InputError("this is an archive; unpack it")
        head = re.sub(r"(?m)^\s*#.*", "", text[:10_000])
        if re.search(r"\A\s*(strict )?(di)?graph\b[^\[\n]*\{", head):
            raise InputError("DOT is not read; export the graph as GraphML")
        for signature, parse in _TEXT_FORMATS:
            if re.search(signature, head, re.IGNORECASE | re.MULTILINE):
                return parse(text, hints)
        is_adjlist = path.suffix.lower() == ".adjlist" or re.match(r"#.*\n# GMT ", text)
        if hints.layout == "adjlist" or (hints.layout == "auto" and is_adjlist):
            return formats.parse_adjacency_list(text)
        return parse_table(text, hints)
