"""Adds a user's own family, generator or data set, for configs to name."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.plugins import IMPORTING
from relgraph.config.keys import plain_name
from relgraph.datasets.sources import SOURCES, array_source
from relgraph.fitting.registrations import REGISTERED
from relgraph.graphs.graph import GraphLike
from relgraph.graphs.types import ALL_NUMBERS, GRAPH_TYPES, GraphType
from relgraph.models.cost import layers_of
from relgraph.models.families import FAMILIES, Factory, Family, Select
from relgraph.models.nodes import Node
from relgraph.models.spec import ModelSpec

T = TypeVar("T")

_BUILT_IN = {id(table): set(table) for table in (FAMILIES, GRAPH_TYPES, SOURCES)}
# The shipped factories are examples, whose names a user may want.
_BUILT_IN[id(FAMILIES)] -= {name for name, f in FAMILIES.items() if isinstance(f.plan, Factory)}


@public
def register_family(name: str, plan: Callable[[ModelSpec], Node], *, stem: int = 16) -> None:
    """Add a `MODEL.TYPE`. `plan` describes the model with the parts in `relgraph.plan`."""
    _register(
        FAMILIES,
        name,
        plan,
        Family(plan, ("MODEL.LAYERS", "MODEL.DEPTH"), stem, stem, is_users=True),
    )
    layers_of.cache_clear()


@public
def register_model(
    name: str,
    factory: Callable[..., Any],
    *,
    select: Select | None = None,
    keep_ends: bool = True,
    operators: Mapping[str, Any] | None = None,
) -> None:
    """Add a `MODEL.TYPE` whose torch module `factory(widths)` makes. It is wired as by `wire`.

    The factory also gets whichever of `image`, `classes`, `stem`, `layers` and `depth` it names.
    """
    how = Factory(factory, select, keep_ends, operators or {})
    _register(FAMILIES, name, factory, Family(how, ("MODEL.LAYERS", "MODEL.DEPTH"), is_users=True))
    layers_of.cache_clear()


@public
def register_generator(name: str, generate: Callable[[int, float, float, int], GraphLike]) -> None:
    """Add an `RGRAPH.MESSAGE_TYPE`. `generate` is given the nodes, sparsity, p and seed."""
    _register(GRAPH_TYPES, name, generate, GraphType(generate, ALL_NUMBERS))


@public
def register_dataset(name: str, read: Callable[[Path], Mapping[str, ArrayLike]]) -> None:
    """Add a `TRAIN.DATASET`. `read` is given `DATA.ROOT`, and returns what an `.npz` would hold."""
    _register(SOURCES, name, read, array_source(lambda request: read(request.root)))


def _register(table: dict[str, T], name: str, function: object, entry: T) -> None:
    """One's own name may be registered again, as a notebook's cell does when it is rerun."""
    if not callable(function):
        raise InputError(f"{name} needs a function, not a {type(function).__name__}")
    for taken in table:
        if plain_name(taken) == plain_name(name) and (
            taken != name or name in _BUILT_IN[id(table)]
        ):
            raise InputError(f"the name {taken} is taken; register {name} under another")
    table[name] = entry
    if not IMPORTING:  # Every process imports the plugins itself.
        REGISTERED.add((id(table), name))
