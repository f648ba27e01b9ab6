"""The edges that a file lists, and the rules by which every format's edges become a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.graphs.graph import Graph, check_node_count, natural_order

MAX_NAMED = 16
SET_DIRECTION = "RGRAPH.DIRECTED (--directed, --undirected)"
SET_WEIGHT = "RGRAPH.WEIGHT (--weight)"


class Hints(NamedTuple):
    """What the user has said about a file."""

    layout: str = "auto"
    weight: str = ""
    needs_weights: bool = False


@dataclass
class RawEdges:
    """Edges as a file has them, with their loops, repeats and zero weights."""

    kind: str
    nodes: int
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float64]
    notes: list[str] = field(default_factory=list)
    directed: bool | None = None
    """The direction that the file declares, if it does."""
    is_matrix: bool = False
    name: str = ""
    weight_name: str = ""

    @classmethod
    def from_matrix(cls, kind: str, matrix: Any, labels: Sequence[str] = ()) -> Self:
        """Take a dense or sparse matrix whose rows are sources, and sort it by any labels."""
        matrix = matrix.toarray() if hasattr(matrix, "toarray") else matrix
        if matrix.dtype.kind not in "biuf":
            raise InputError(f"the matrix holds {matrix.dtype}, not real numbers")
        order = sorted(range(len(labels)), key=lambda index: natural_order(labels[index]))
        if labels:
            matrix = matrix[np.ix_(order, order)]
        sources, targets = np.nonzero(matrix)
        weights = matrix[sources, targets].astype(float)
        notes = _numbering([labels[index] for index in order])
        return cls(kind, len(matrix), sources, targets, weights, notes, is_matrix=True)

    @classmethod
    def from_names(cls, kind: str, edges: Any, nodes: Iterable[str] = ()) -> Self:
        """Take rows of source, target and weight, and number the nodes in the order of names."""
        edges = np.asarray(edges, object).reshape(-1, 3)
        ends = edges[:, :2].ravel().tolist()
        distinct = {*nodes, *ends}
        check_node_count(len(distinct))
        names = sorted(distinct, key=natural_order)
        number_of = {name: number for number, name in enumerate(names)}
        numbers = np.fromiter(map(number_of.get, ends), np.int64)
        notes = _numbering(names)
        are_ids = all(name.isascii() and name.isdigit() and len(name) < 19 for name in names)
        if are_ids and int(names[-1]) - int(names[0]) >= len(names):
            notes.append("ids that never occur are no nodes")
        spellings: dict[str, str] = {}
        for name in names:
            if (twin := spellings.setdefault(name.casefold().strip(" .,;"), name)) != name:
                notes.append(f"{twin!r} and {name!r} are taken as different nodes")
                break
        return cls(kind, len(names), numbers[::2], numbers[1::2], edges[:, 2].astype(float), notes)

    def to_graph(
        self, name: str, directed: bool | None, threshold: float
    ) -> tuple[Graph, list[str]]:
        """Return the graph, and notes that say what was done to get it."""
        sources, targets, weights = self.sources, self.targets, self.weights
        is_loop = sources == targets
        if not np.isfinite(weights[~is_loop]).all():
            raise InputError("some weights are not finite numbers; write 0 for no edge")
        if threshold and (weights == 1).all():
            raise InputError(f"it has no weights for a threshold; name them with {SET_WEIGHT}")
        kept = ~is_loop & (np.abs(weights) > threshold)
        listed = np.zeros((self.nodes, self.nodes), dtype=bool)
        listed[sources[kept], targets[kept]] = True
        if not listed.any():
            raise InputError(
                "no edge joins two nodes" + (f" above {threshold:g}" if threshold else "")
            )
        if self.directed is False:
            listed |= listed.T

        is_directed, direction = self._direction(listed, directed)
        graph = Graph(listed if is_directed else listed | listed.T, name)
        edges = int(graph.adjacency.sum()) // (1 if graph.directed else 2)
        distinct = int(graph.adjacency.sum()) // (1 if is_directed else 2)
        counts = {
            "self-loops dropped (each node reads itself anyway)": is_loop.sum(),
            "repeated edges merged": 0 if self.is_matrix else kept.sum() - distinct,
            f"edges dropped, with a weight of at most {threshold:g}": (~is_loop & ~kept).sum(),
            "negative weights counted by their size": (weights[kept] < 0).sum(),
            "nodes have no edge": (~(listed.any(axis=0) | listed.any(axis=1))).sum(),
        }
        return graph, [
            f"{self.kind} of {graph.nodes:,} nodes and {edges:,} edges",
            direction,
            *([f"weights from {self.weight_name}"] if self.weight_name else []),
            *self.notes,
            *(f"{count:,} {what}" for what, count in counts.items() if count > 0),
            *(
                ["weights only decide whether there is an edge"]
                if (weights[kept] != 1).any()
                else []
            ),
        ]

    def _direction(self, listed: NDArray[np.bool_], asked: bool | None) -> tuple[bool, str]:
        """Return whether the graph is directed, and a note that says why."""
        flow = "directed, from row to column" if self.is_matrix else "directed, source to target"
        if np.array_equal(listed, listed.T):
            return False, "undirected"
        if asked is not None:
            return asked, flow if asked else "made undirected, as asked"
        is_half = not (np.triu(listed).any() and np.tril(listed).any())
        if self.is_matrix and is_half and not self.directed:
            raise InputError(
                "only one triangle of the matrix is filled, so it may be half of an undirected "
                f"graph or a directed one; say which with {SET_DIRECTION}"
            )
        if self.is_matrix or self.directed:
            return True, flow
        return False, f"taken as undirected; {SET_DIRECTION} changes that"


def _numbering(names: list[str]) -> list[str]:
    """Return a note on which node each name became, unless the names are numbers."""
    if all(name.isdigit() for name in names):
        return []
    shown = list(map(repr, names))
    if len(shown) > MAX_NAMED:
        shown[MAX_NAMED - 2 : -1] = ["..."]
    return [f"nodes 0 to {len(names) - 1} are {', '.join(shown)}"]
