"""Keeps data in memory from one run to the next."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from relgraph.config.tree import data_settings
from relgraph.fitting.fitted import Fit

T = TypeVar("T")


class DataCache:
    """Keeps the latest, so that a worker which trains many models loads it once."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[object, Any]] = {}

    def get(self, kind: str, fit: Fit, load: Callable[[], T]) -> T:
        key = fit.data, data_settings(fit.given)
        if kind not in self._latest or self._latest[kind][0] != key:
            self._latest.pop(kind, None)  # Free it before the next is loaded.
            self._latest[kind] = key, load()
        return cast(T, self._latest[kind][1])
