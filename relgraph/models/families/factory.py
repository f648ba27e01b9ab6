"""A family whose model is any torch module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Select = Callable[[str, Any], bool]
"""Given a layer's name and module, says whether to wire it."""


@dataclass(frozen=True)
class Factory:
    """A function from widths to a torch module, and how that is wired and counted."""

    make: Callable[..., Any] | str
    """`module.name` stands for one in `relgraph.nn`, which needs torch."""
    select: Select | None = None
    keep_ends: bool = True
    operators: Mapping[str, Any] = field(default_factory=dict)
    multiples: tuple[int, ...] = ()
    """Of which each width must be."""
    stem_multiple: int = 1
    hint: str = ""
    """What may help if the model does not take the input."""
