"""What the packages that import no torch need of it. `relgraph/__init__.py` hands it down."""

from collections.abc import Callable
from typing import Any

TORCH_HOOKS: dict[str, Callable[..., Any]] = {}
