"""The graph formats that say what they are."""

import io
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.common.errors import InputError
from relgraph.graphs.files.edge_list import node_name
from relgraph.graphs.files.header import NO_WEIGHT, WEIGHT
from relgraph.graphs.files.layouts import parse_table
from relgraph.graphs.files.raw_edges import (
    CATALOGUE,
    Hints,
    RawEdges,
    from_matrix,
    from_named_edges,
    weight_among,
)
from relgraph.graphs.graph import MAX_NODES, Graph, check_node_count

_PAJEK_OBJECT = r"\s*\*(network|partition|vector|permutation|cluster|hierarchy)\b"


@contextmanager
def _parsing(kind: str) -> Iterator[None]:
    """Parsers raise all manner of errors on a damaged file."""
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


def parse_npy(path: Path, layout: str) -> RawEdges:
    with _parsing("NumPy data"):
        array = np.load(path, allow_pickle=False, mmap_mode="r")
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise InputError(f"expected a matrix of numbers, not {array.dtype} of shape {array.shape}")
    if layout == "auto" and _is_catalogue(array):
        raise InputError(CATALOGUE)
    is_edges = layout == "edges" or (layout == "auto" and array.shape[1] <= 3 < len(array))
    if is_edges:
        return parse_table(
            "\n".join(" ".join(map(str, row)) for row in array.tolist()), Hints("edges")
        )
    _check_square(*array.shape)
    return from_matrix("NumPy matrix", np.array(array))


def _is_catalogue(array: np.ndarray) -> bool:
    if not 4 <= array.shape[1] <= 6:
        return False
    nodes, sparsity, p = array[:, :3].T
    return bool(((nodes >= 2) & (sparsity > 0) & (sparsity <= 1) & (p <= 1)).all())


def parse_mat(path: Path) -> RawEdges:
    from scipy import io as scipy_io

    with _parsing("MATLAB data up to version 7 (save it with -v7)"):
        shapes = {name: shape for name, shape, _ in scipy_io.whosmat(path, appendmat=False)}
        square = [name for name, shape in shapes.items() if shape == (max(2, shape[0]),) * 2]
        if len(square) != 1:
            found = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "nothing"
            raise InputError(f"expected one square matrix, but found {found}; save it on its own")
        check_node_count(shapes[square[0]][0])
        matrix = scipy_io.loadmat(path, appendmat=False, variable_names=square)[square[0]]
    dense = matrix.toarray() if hasattr(matrix, "toarray") else matrix
    return from_matrix(f"MATLAB matrix {square[0]}", dense)


def parse_matrix_market(text: str, _: Hints) -> RawEdges:
    from scipy import io as scipy_io

    text = re.sub(r"(?i)\A\s*%+\s*MatrixMarket", "%%MatrixMarket", text.strip()) + "\n"
    with _parsing("Matrix Market"):
        rows, columns, entries = scipy_io.mminfo(io.StringIO(text))[:3]
        _check_square(rows, columns)
        if entries > len(text):
            raise ValueError(f"it is too short for its {entries:,} entries")
        matrix = scipy_io.mmread(io.StringIO(text))
    return from_matrix("Matrix Market", matrix.toarray() if hasattr(matrix, "toarray") else matrix)


def parse_graphml(text: str, hints: Hints) -> RawEdges:
    import networkx as nx

    with _parsing("GraphML"):
        graph = nx.parse_graphml(_one_xml_graph(text), force_multigraph=True)
        return _from_networkx("GraphML", graph, _labels(graph, "name"), hints)


def parse_gexf(text: str, hints: Hints) -> RawEdges:
    import networkx as nx

    # Gephi writes version 1.3, which is alike in all that matters here.
    text = re.sub(r'xmlns="[^"]*gexf\.net/1\.3"', 'xmlns="http://www.gexf.net/1.2draft"', text)
    with _parsing("GEXF"):
        graph = nx.read_gexf(io.BytesIO(_one_xml_graph(text).encode()))
        return _from_networkx("GEXF", graph, _labels(graph, "name", "label"), hints)


def _one_xml_graph(text: str) -> str:
    """Without the declaration, as the text is decoded already."""
    _check_declared_nodes(text, r"<node[\s>]")
    if len(re.findall(r"<graph[\s>]", text)) > 1:
        raise InputError("it holds several graphs, or nested ones; keep one in each file")
    return re.sub(r"\A\s*<\?xml.*?\?>", "", text)


def parse_adjacency_list(text: str) -> RawEdges:
    """A node and its neighbours on each line."""
    import networkx as nx

    if "{" in text:
        raise InputError("this adjacency list has edge data; save it as an edge list or GraphML")
    lines = re.findall(r"(?m)^[ \t]*([^\s#].*)", re.sub(r"[,;]|:(?=\s)", " ", text))
    check_node_count(max(2, len(lines)))
    with _parsing("as an adjacency list"):
        graph = nx.parse_adjlist(lines, create_using=nx.DiGraph)
    edges = ((node_name(u), node_name(v), 1.0) for u, v in graph.edges)
    return from_named_edges("adjacency list", edges, dict.fromkeys(map(node_name, graph)))


def parse_gml(text: str, hints: Hints) -> RawEdges:
    import networkx as nx

    _check_declared_nodes(text, r"\bnode\s*\[")
    if not re.search(r"\bmultigraph\s", text):  # Otherwise networkx refuses a repeated edge.
        text = re.sub(r"(?m)^([^#\n]*?\bgraph\s*\[)", r"\1 multigraph 1 ", text, count=1)
    with _parsing("GML"):
        graph = nx.parse_gml(text, label=None)
        return _from_networkx("GML", graph, _labels(graph, "name", "label"), hints)


def _labels(graph: Any, *attributes: str) -> dict[Any, str]:
    """Each node's first attribute among these, or its id."""
    nodes = graph.nodes(data=True)
    return {id_: str(next((data[a] for a in attributes if a in data), id_)) for id_, data in nodes}


def _check_declared_nodes(text: str, pattern: str) -> None:
    if (count := len(re.findall(pattern, text))) > MAX_NODES:
        check_node_count(count)


def _unique(labels: dict[Any, str]) -> dict[Any, str]:
    """Labels name the nodes, unless two share one; then the ids do."""
    return labels if len(set(labels.values())) == len(labels) else {id_: str(id_) for id_ in labels}


def _from_networkx(kind: str, graph: Any, labels: dict[Any, str], hints: Hints) -> RawEdges:
    names, defaults = _unique(labels), graph.graph.get("edge_default", {})
    edges = [(names[u], names[v], defaults | data) for u, v, data in graph.edges(data=True)]
    key = _weight_key({key: v for *_, data in edges for key, v in data.items()}, hints)
    weighted = ((u, v, float(data.get(key, 1))) for u, v, data in edges)
    raw = from_named_edges(kind, weighted, names.values())
    raw.directed, raw.weight_name = graph.is_directed(), key
    return raw


def _weight_key(attributes: dict[str, Any], hints: Hints) -> str:
    if hints.weight:
        return weight_among(list(attributes), hints.weight)
    known = [key for word in ("weight", WEIGHT) for key in attributes if _is_named(key, word)]
    numbers = [k for k, v in attributes.items() if isinstance(v, int | float)]
    numbers = [key for key in numbers if not _is_named(key, NO_WEIGHT)]
    return next(iter(known), numbers[0] if hints.needs_weights and len(numbers) == 1 else "")


def _is_named(key: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, key.lower()))


def parse_pajek(text: str, _: Hints) -> RawEdges:
    """networkx's parser takes an *Edges section that follows *Arcs for more arcs."""
    labels: dict[int, str] = {}
    edges: list[tuple[int, int, float, bool]] = []
    section, matrix_row, is_aside = "", 0, False
    for number, line in enumerate(text.splitlines(), start=1):
        with _parsing(f"Pajek in line {number}"):
            if not line.strip() or line.lstrip().startswith(("%", "#")):
                continue
            if heading := re.match(_PAJEK_OBJECT, line.lower()):
                is_aside = heading[1] != "network"
            if is_aside:
                continue
            words = shlex.split(line.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}"))
            if words[0].startswith("*"):
                section, matrix_row = words[0][1:].lower(), 0
                if section == "vertices":
                    check_node_count(int(words[1]))
                    if len(words) > 2:
                        raise ValueError("two-mode networks are not supported")
                    if labels:
                        raise ValueError("a second network begins; keep one in each file")
                    labels = {node: str(node) for node in range(1, int(words[1]) + 1)}
                continue
            matrix_row += 1
            if section == "vertices":
                found = [(int(words[0]), int(words[0]), 0.0)]
            else:
                found = _pajek_edges(section, words, matrix_row)
            if not all(u in labels and v in labels for u, v, _ in found):
                raise ValueError(f"the vertices are 1 to {len(labels)}")
            if section == "vertices":
                labels[int(words[0])] = words[min(1, len(words) - 1)]
            else:
                edges += [(*edge, not section.startswith("edges")) for edge in found]

    directed, names = any(is_arc for *_, is_arc in edges), _unique(labels)
    edges += [(v, u, weight, True) for u, v, weight, is_arc in edges if directed and not is_arc]
    named_edges = ((names[u], names[v], weight) for u, v, weight, _ in edges)
    raw = from_named_edges("Pajek", named_edges, names.values())
    raw.directed = directed
    return raw


def _pajek_edges(section: str, words: list[str], row: int) -> list[tuple[int, int, float]]:
    if section in ("edges", "arcs"):
        has_weight = len(words) > 2 and not words[2].isalpha()
        return [(int(words[0]), int(words[1]), float(words[2]) if has_weight else 1.0)]
    if section in ("edgeslist", "arcslist"):
        return [(int(words[0]), int(word), 1.0) for word in words[1:]]
    if section == "matrix":
        return [(row, column, float(w)) for column, w in enumerate(words, start=1) if float(w)]
    raise ValueError(f"the section *{section} is not supported")


def parse_run_graph(text: str, _: Hints) -> RawEdges:
    """The `graph.json` of a run."""
    with _parsing("as a run's graph.json, the only JSON that is read"):
        stored = json.loads(text)["graphs"]
        if len(stored) != 1:
            raise InputError(f"this run has {len(stored)} graphs, not one")
        graph = Graph.from_edges(**stored[0])
    raw = from_matrix("a run's graph", graph.adjacency)
    raw.name, raw.directed = graph.name, graph.directed
    return raw
