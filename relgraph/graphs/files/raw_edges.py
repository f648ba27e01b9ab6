"""What a file lists, and how that becomes a graph. All formats share these rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.tables import column_name
from relgraph.graphs.graph import MAX_NODES, Graph, check_node_count, natural_order

MAX_NAMED = 16
SET_DIRECTION = "RGRAPH.DIRECTED (--directed, --undirected)"
SET_WEIGHT = "RGRAPH.WEIGHT (--weight)"
CATALOGUE = "this is a catalogue of graphs, not a graph; give it to --graphs"


class Hints(NamedTuple):
    """What the user says of a file."""

    layout: str = "auto"
    weight: str = ""
    needs_weights: bool = False


def weight_among(names: Sequence[str], asked: str) -> str:
    """The file's spelling of the weight that the user names."""
    for name in names:
        if column_name(name) == column_name(asked):
            return name
    raise InputError(f"{SET_WEIGHT} is {asked}, but the file has {', '.join(names) or 'no names'}")


@dataclass
class RawEdges:
    """Edges as a file has them, loops, repeats and zeros included."""

    kind: str
    nodes: int
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float64]
    directed: bool | None = None
    """What the file declares. A matrix shows it by its symmetry, and an edge list not at all."""
    is_matrix: bool = False
    name: str = ""
    weight_name: str = ""
    notes: list[str] = field(default_factory=list)


def from_matrix(kind: str, matrix: NDArray[Any], labels: Sequence[str] = ()) -> RawEdges:
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"the matrix holds {matrix.dtype}, not real numbers")
    order = sorted(range(len(labels)), key=lambda index: natural_order(labels[index]))
    if labels:
        matrix = matrix[np.ix_(order, order)]
    sources, targets = np.nonzero(matrix)
    weights = matrix[sources, targets].astype(float)
    notes = _numbering([labels[index] for index in order])
    return RawEdges(kind, len(matrix), sources, targets, weights, is_matrix=True, notes=notes)


def _numbering(names: list[str]) -> list[str]:
    """Says which node each name became, unless the names are numbers themselves."""
    if all(name.isdigit() for name in names):
        return []
    shown = list(map(repr, names))
    if len(shown) > MAX_NAMED:
        shown[MAX_NAMED - 2 : -1] = ["..."]
    return [f"nodes 0 to {len(names) - 1} are {', '.join(shown)}"]


def from_named_edges(
    kind: str, edges: Iterable[tuple[str, str, float]], nodes: Iterable[str] = ()
) -> RawEdges:
    """Nodes are sorted by name, so that neither the order of lines nor the format matters."""
    seen = {name: number for number, name in enumerate(nodes)}
    ends: list[int] = []
    weights: list[float] = []
    for source, target, weight in edges:
        ends += seen.setdefault(source, len(seen)), seen.setdefault(target, len(seen))
        weights.append(weight)
        if len(seen) > MAX_NODES:
            raise InputError(f"it has more than {MAX_NODES:,} nodes, which is the limit")
    check_node_count(len(seen))
    names = sorted(seen, key=natural_order)
    numbers = np.argsort([seen[name] for name in names])[np.array(ends, dtype=np.int64)]
    raw = RawEdges(kind, len(names), numbers[::2], numbers[1::2], np.array(weights, dtype=float))
    raw.notes += _numbering(names)
    are_ids = all(name.isascii() and name.isdigit() and len(name) < 19 for name in names)
    if are_ids and int(names[-1]) - int(names[0]) >= len(names):
        raw.notes.append("ids that never occur are no nodes")
    spellings: dict[str, str] = {}
    for name in names:
        if (twin := spellings.setdefault(name.casefold().strip(" .,;"), name)) != name:
            raw.notes.append(f"{twin!r} and {name!r} are taken as different nodes")
            break
    return raw


def to_graph(
    raw: RawEdges, name: str, directed: bool | None, threshold: float
) -> tuple[Graph, list[str]]:
    """The graph, and in words what was done to get it."""
    sources, targets, weights = raw.sources, raw.targets, raw.weights
    is_loop = sources == targets
    if not np.isfinite(weights[~is_loop]).all():
        raise InputError("some weights are not finite numbers; write 0 for no edge")
    if threshold and (weights == 1).all():
        raise InputError(f"it has no weights for a threshold; name them with {SET_WEIGHT}")
    kept = ~is_loop & (np.abs(weights) > threshold)
    listed = np.zeros((raw.nodes, raw.nodes), dtype=bool)
    listed[sources[kept], targets[kept]] = True
    if not listed.any():
        raise InputError("no edge joins two nodes" + (f" above {threshold:g}" if threshold else ""))
    if raw.directed is False:
        listed |= listed.T

    is_directed, direction = _direction(raw, listed, directed)
    graph = Graph(listed if is_directed else listed | listed.T, name)
    edges = int(graph.adjacency.sum()) // (1 if graph.directed else 2)
    distinct = int(graph.adjacency.sum()) // (1 if is_directed else 2)
    counts = {
        "self-loops dropped (each node reads itself anyway)": is_loop.sum(),
        "repeated edges merged": 0 if raw.is_matrix else kept.sum() - distinct,
        f"edges dropped, with a weight of at most {threshold:g}": (~is_loop & ~kept).sum(),
        "negative weights counted by their size": (weights[kept] < 0).sum(),
        "nodes have no edge": (~(listed.any(axis=0) | listed.any(axis=1))).sum(),
    }
    return graph, [
        f"{raw.kind} of {graph.nodes:,} nodes and {edges:,} edges",
        direction,
        *([f"weights from {raw.weight_name}"] if raw.weight_name else []),
        *raw.notes,
        *(f"{count:,} {what}" for what, count in counts.items() if count > 0),
        *(["weights only decide whether there is an edge"] if (weights[kept] != 1).any() else []),
    ]


def _direction(raw: RawEdges, listed: NDArray[np.bool_], asked: bool | None) -> tuple[bool, str]:
    flow = "directed, from row to column" if raw.is_matrix else "directed, source to target"
    if np.array_equal(listed, listed.T):
        return False, "undirected"
    if asked is not None:
        return asked, flow if asked else "made undirected, as asked"
    is_half = not (np.triu(listed).any() and np.tril(listed).any())
    if raw.is_matrix and is_half and not raw.directed:
        raise InputError(
            "only one triangle of the matrix is filled, so it may be half of an undirected graph "
            f"or a directed one; say which with {SET_DIRECTION}"
        )
    if raw.is_matrix or raw.directed:
        return True, flow
    return False, f"taken as undirected; {SET_DIRECTION} changes that"
