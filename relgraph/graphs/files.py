"""Reads a graph from a file, whose banner or else content decides the format.

networkx and SciPy parse the formats that declare themselves; `delimited.py` reads the rest.
"""

import io
import json
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located, not_one_of
from relgraph.common.files import check_file
from relgraph.common.tables import find_column, table_text
from relgraph.graphs.delimited import CATALOGUE, NO_WEIGHT, WEIGHT, node_name, parse_table
from relgraph.graphs.graph import Graph, check_node_count
from relgraph.graphs.raw_edges import SET_WEIGHT, Hints, RawEdges

log = logging.getLogger(__name__)

MAX_MEGABYTES = 128
LAYOUTS = ("auto", "edges", "matrix", "adjlist")


@public
def read_graph(
    path: str | Path,
    *,
    directed: bool | None = None,
    threshold: float = 0,
    layout: str = "auto",
    weight: str = "",
) -> Graph:
    """Read a graph from a file, and log what was done with it.

    Args:
        path: An edge list, a matrix, an adjacency list, GraphML, GEXF, GML, Pajek, Matrix Market
            or a run's `graph.json`.
        directed: Whether the edges have a direction. By default the file decides.
        threshold: The size that a weight must exceed to make an edge.
        layout: Whether a table holds `edges`, a `matrix` or an `adjlist`; `auto` tells by itself.
        weight: The column or attribute that holds the weights.

    Returns:
        The graph, with its nodes sorted by name.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("edges.csv").write_text("source,target\\na,b\\nb,c\\n")
        >>> relgraph.read_graph("edges.csv").edges
        [(0, 1), (1, 2)]
    """
    if layout not in LAYOUTS:
        raise InputError(f"layout: {not_one_of(layout, LAYOUTS)}")
    path = Path(path).expanduser()
    raw = _parse(path, Hints(layout, weight, needs_weights=bool(threshold)))
    with located(path):
        if weight and not raw.weight_name:
            raise InputError(f"this {raw.kind} has no named weights; drop {SET_WEIGHT}")
        graph, notes = raw.to_graph(raw.name or path.stem, directed, threshold)
    log.warning("%s: %s", path.name, "; ".join(notes))
    return graph


def read_connectome(path: Path, kind: str, threshold: float) -> Graph:
    """Read one of graph2nn's matrices, in which a row reads from its columns."""
    raw = _parse(path, Hints("matrix"))
    with located(path):
        reads_from = raw.to_graph(kind, True, threshold)[0].adjacency
    log.warning(
        "%s: %d nodes, read as %s: a row reads from its columns", path.name, raw.nodes, kind
    )
    return Graph(reads_from.T if kind.endswith("raw") else reads_from | reads_from.T, kind)


def _parse(path: Path, hints: Hints) -> RawEdges:
    check_file(path, MAX_MEGABYTES)
    with path.open("rb") as file:
        parse_binary = {b"\x93NUMPY": _parse_npy, b"MATLAB": _parse_mat}.get(file.read(6))
    text = "" if parse_binary else table_text(path, MAX_MEGABYTES)
    with located(path):
        if parse_binary:
            return parse_binary(path, hints)
        head = re.sub(r"(?m)^\s*#.*", "", text[:10_000])
        if re.search(r"\A\s*(strict )?(di)?graph\b[^\[\n]*\{", head):
            raise InputError("DOT is not read; export the graph as GraphML")
        for kind, (signature, parse) in _TEXT_FORMATS.items():
            if re.search(signature, head, re.IGNORECASE | re.MULTILINE):
                with _parsing(kind):
                    return parse(text, hints)
        is_adjlist = ".adjlist" in map(str.lower, path.suffixes) or re.match(r"#.*\n# GMT ", text)
        if hints.layout == "adjlist" or (hints.layout == "auto" and is_adjlist):
            return _parse_adjacency_list(text)
        return parse_table(text, hints)


@contextmanager
def _parsing(kind: str) -> Iterator[None]:
    """Turn whatever a library's parser raises on a damaged file into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"this is not valid {kind} ({' '.join(str(error).split())})") from None


def _check_square(rows: int, columns: int) -> None:
    if rows != columns:
        raise InputError(f"an adjacency matrix must be square, not {rows:,} by {columns:,}")
    check_node_count(rows)


def _parse_npy(path: Path, hints: Hints) -> RawEdges:
    with _parsing("NumPy data"):
        array = np.load(path, allow_pickle=False, mmap_mode="r")
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise InputError(f"expected a matrix of numbers, not {array.dtype} of shape {array.shape}")
    if hints.layout == "auto" and 4 <= array.shape[1] <= 6:
        nodes, sparsity, p = array[:, :3].T
        if ((nodes >= 2) & (sparsity > 0) & (sparsity <= 1) & (p <= 1)).all():
            raise InputError(CATALOGUE)
    if hints.layout == "edges" or (hints.layout == "auto" and array.shape[1] <= 3 < len(array)):
        lines = (" ".join(map(str, row)) for row in array.tolist())
        return parse_table("\n".join(lines), Hints("edges"))
    _check_square(*array.shape)
    return RawEdges.from_matrix("NumPy matrix", np.array(array))


def _parse_mat(path: Path, _: Hints) -> RawEdges:
    from scipy.io import loadmat, whosmat

    with _parsing("MATLAB data up to version 7 (save it with -v7)"):
        shapes = {name: shape for name, shape, _ in whosmat(path, appendmat=False)}
        square = [name for name, shape in shapes.items() if shape == (max(2, shape[0]),) * 2]
        if len(square) != 1:
            found = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "nothing"
            raise InputError(f"expected one square matrix, but found {found}; save it on its own")
        check_node_count(shapes[square[0]][0])
        matrix = loadmat(path, appendmat=False, variable_names=square)[square[0]]
    return RawEdges.from_matrix(f"MATLAB matrix {square[0]}", matrix)


def _parse_matrix_market(text: str, _: Hints) -> RawEdges:
    from scipy.io import mminfo, mmread

    text = re.sub(r"(?i)\A\s*%+\s*MatrixMarket", "%%MatrixMarket", text.strip()) + "\n"
    rows, columns, entries = mminfo(io.StringIO(text))[:3]
    _check_square(rows, columns)
    if entries > len(text):
        raise ValueError(f"it is too short for its {entries:,} entries")
    return RawEdges.from_matrix("Matrix Market", mmread(io.StringIO(text)))


def _parse_graphml(text: str, hints: Hints) -> RawEdges:
    import networkx as nx

    graph = nx.parse_graphml(_one_xml_graph(text), force_multigraph=True)
    return _from_networkx("GraphML", graph, hints, ["name"])


def _parse_gexf(text: str, hints: Hints) -> RawEdges:
    import networkx as nx

    # Gephi writes version 1.3, which is alike in all that matters here.
    text = re.sub(r'xmlns="[^"]*gexf\.net/1\.3"', 'xmlns="http://www.gexf.net/1.2draft"', text)
    graph = nx.read_gexf(io.BytesIO(_one_xml_graph(text).encode()))
    return _from_networkx("GEXF", graph, hints, ["name", "label"])


def _one_xml_graph(text: str) -> str:
    """Check that XML holds one graph, and drop its declaration, as the text is decoded already."""
    check_node_count(max(2, len(re.findall(r"<node[\s>]", text))))
    if len(re.findall(r"<graph[\s>]", text)) > 1:
        raise InputError("it holds several graphs, or nested ones; keep one in each file")
    return re.sub(r"\A\s*<\?xml.*?\?>", "", text)


def _parse_gml(text: str, hints: Hints) -> RawEdges:
    import networkx as nx

    check_node_count(max(2, len(re.findall(r"\bnode\s*\[", text))))
    if not re.search(r"\bmultigraph\s", text):  # Otherwise networkx refuses a repeated edge.
        text = re.sub(r"(?m)^([^#\n]*?\bgraph\s*\[)", r"\1 multigraph 1 ", text, count=1)
    return _from_networkx("GML", nx.parse_gml(text, label=None), hints, ["name", "label"])


def _parse_pajek(text: str, hints: Hints) -> RawEdges:
    """Parse each section on its own, as networkx takes all below *Arcs for more arcs."""
    import networkx as nx

    aside = r"^\s*\*(partition|vector|permutation|cluster|hierarchy)\b(?s:.*?)(?=^\s*\*network|\Z)"
    text = re.sub(rf"(?im)^\s*[%#].*|{aside}", "", text)
    text = text.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")  # shlex takes it for a quote.
    vertices, arcs, edges = 0, nx.MultiDiGraph(), nx.MultiGraph()
    for section in re.split(r"(?m)^\s*\*", text)[1:]:
        heading, *lines = filter(str.strip, section.split("\n"))
        kind, *sizes = heading.lower().split()
        if kind == "vertices":
            if vertices or len(sizes) != 1:
                raise ValueError("two-mode networks, or several in a file, are not supported")
            vertices = int(sizes[0])
            check_node_count(vertices)
            arcs.add_nodes_from(range(1, vertices + 1))
            for words in map(shlex.split, lines):
                arcs.add_node(int(words[0]), label=words[:2][-1])
        elif kind != "network" or lines:
            part = _pajek_section(kind, lines).edges(data=True)
            (edges if kind.startswith("edges") else arcs).add_edges_from(
                (int(u), int(v), data) for u, v, data in part
            )
    if strays := sorted({*arcs, *edges}.difference(range(1, vertices + 1))):
        raise ValueError(f"it has the vertex {strays[0]}, but its vertices are 1 to {vertices}")
    graph = arcs if arcs.number_of_edges() else arcs.to_undirected()
    graph.add_edges_from((edges.to_directed() if graph.is_directed() else edges).edges(data=True))
    return _from_networkx("Pajek", graph, hints, ["label"])


def _pajek_section(kind: str, lines: list[str]) -> Any:
    import networkx as nx

    if kind in ("edgeslist", "arcslist"):
        return nx.parse_adjlist(lines, create_using=nx.MultiDiGraph)
    if kind == "matrix":
        graph = nx.from_numpy_array(np.loadtxt(lines), create_using=nx.DiGraph)
        return nx.convert_node_labels_to_integers(graph, first_label=1)
    if kind not in ("edges", "arcs"):
        raise ValueError(f"the section *{kind} is not supported")
    rows = [line.split()[:3] for line in lines]
    for words in rows:  # networkx would skip a lone vertex, and take a bad weight for 1.
        if len(words) < 2 or not (words[-1].isalpha() or np.isfinite(float(words[-1]))):
            raise ValueError(f"{' '.join(words)!r} is not two vertices and a weight")
    return nx.parse_pajek(["*vertices 0", "*arcs", *map(" ".join, rows)])


def _from_networkx(kind: str, graph: Any, hints: Hints, label_keys: list[str]) -> RawEdges:
    """Name each node by the first of `label_keys` that it has, or by its id if labels repeat."""
    names = {
        node: str(next((data[key] for key in label_keys if key in data), node))
        for node, data in graph.nodes(data=True)
    }
    if len(set(names.values())) < len(names):
        names = {node: str(node) for node in names}
    defaults = graph.graph.get("edge_default", {})
    edges = [(names[u], names[v], defaults | data) for u, v, data in graph.edges(data=True)]
    key = _weight_key({key: value for *_, data in edges for key, value in data.items()}, hints)
    weighted = [(u, v, float(data.get(key, 1))) for u, v, data in edges]
    raw = RawEdges.from_names(kind, weighted, names.values())
    raw.directed, raw.weight_name = graph.is_directed(), key
    return raw


def _weight_key(attributes: dict[str, Any], hints: Hints) -> str:
    """Return the edge attribute that holds the weights, or "" if none does."""
    if hints.weight:
        with located(SET_WEIGHT):
            return find_column(attributes, hints.weight)
    for pattern in ("weight", WEIGHT):
        for key in attributes:
            if re.fullmatch(pattern, key.lower()):
                return key
    numbers = [key for key, value in attributes.items() if isinstance(value, int | float)]
    numbers = [key for key in numbers if not re.fullmatch(NO_WEIGHT, key.lower())]
    return numbers[0] if hints.needs_weights and len(numbers) == 1 else ""


def _parse_adjacency_list(text: str) -> RawEdges:
    import networkx as nx

    if "{" in text:
        raise InputError("this adjacency list has edge data; save it as an edge list or GraphML")
    lines = re.findall(r"(?m)^[ \t]*([^\s#].*)", re.sub(r"[,;]|:(?=\s)", " ", text))
    check_node_count(max(2, len(lines)))
    with _parsing("as an adjacency list"):
        graph = nx.parse_adjlist(lines, create_using=nx.DiGraph)
    edges = [(node_name(u), node_name(v), 1.0) for u, v in graph.edges]
    return RawEdges.from_names("adjacency list", edges, map(node_name, graph))


def _parse_run_graph(text: str, _: Hints) -> RawEdges:
    stored = json.loads(text)["graphs"]
    if len(stored) != 1:
        raise InputError(f"this run has {len(stored)} graphs, not one")
    graph = Graph.from_edges(**stored[0])
    raw = RawEdges.from_matrix("a run's graph", graph.adjacency)
    raw.name, raw.directed = graph.name, graph.directed
    return raw


_TEXT_FORMATS = {
    "Matrix Market": (r"\A\s*%%?\s*MatrixMarket", _parse_matrix_market),
    "GraphML": (r"<graphml[\s>]", _parse_graphml),
    "GEXF": (r"<gexf[\s>]", _parse_gexf),
    "Pajek": (r"^\s*\*vertices\s", _parse_pajek),
    "GML": (r"(^|\s)graph\s*\[", _parse_gml),
    "as a run's graph.json, the only JSON that is read": (r"\A\s*[\[{]", _parse_run_graph),
}
