"""The optimisers that `OPTIM.OPTIMIZER` names."""

from collections.abc import Callable
from typing import Any, NamedTuple


class OptimizerKind(NamedTuple):
    like: str
    """`sgd` or `adamw`: whose rule `mup` follows."""
    make: Callable[..., Any] | None = None
    """A user's, from parameter groups and the `OPTIM` keys."""


OPTIMIZERS = {"sgd": OptimizerKind("sgd"), "adamw": OptimizerKind("adamw")}
