"""Carries what a notebook has registered to the processes that train it."""

import pickle
from functools import cache
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.problems import SCORINGS
from relgraph.config.schema import OPTIMIZERS, Config
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.specs import layers_of
from relgraph.graphs.generators import GRAPH_TYPES
from relgraph.models.cost import MEASURES
from relgraph.models.families import FAMILIES
from relgraph.models.structures import STRUCTURES

TABLES: tuple[dict[str, Any], ...] = (
    FAMILIES,
    SOURCES,
    GRAPH_TYPES,
    STRUCTURES,
    MEASURES,
    SCORINGS,
    OPTIMIZERS,
)
REGISTERED: set[tuple[int, str]] = set()
"""By the `id` of a table, the names that were entered in it, other than by a plugin."""


class Registrations:
    """Unpickling it registers them."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.pickled,)


def registrations(config: Config) -> Registrations | None:
    """Those that a config uses. Functions and classes that no module holds go by value."""
    names = [config.model.type, config.train.dataset, config.rgraph.message_type]
    names += [config.model.structure.partition(":")[0], config.match.metric]
    own_problem = config.data.problem == "auto" and SOURCES[config.train.dataset].problem
    names += [own_problem or config.data.problem, config.optim.optimizer]
    entries = [
        table[name] if (id(table), name) in REGISTERED else None
        for table, name in zip(TABLES, names, strict=True)
    ]
    if not any(entries):
        return None
    import cloudpickle

    try:
        return Registrations(cloudpickle.dumps((names, entries)))
    except (pickle.PicklingError, TypeError) as error:
        own = " or ".join(name for name, entry in zip(names, entries, strict=True) if entry)
        raise InputError(
            f"what is registered as {own} cannot be sent to a worker ({error}); "
            "register it in a module that RELGRAPH_PLUGINS names"
        ) from None


@cache
def _registered(pickled: bytes) -> Registrations:
    for table, name, entry in zip(TABLES, *pickle.loads(pickled), strict=True):
        table.update({name: entry} if entry else {})
    layers_of.cache_clear()
    return Registrations(pickled)
