"""What a reader gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from relgraph.graphs.graph import Graph


@dataclass
class Part:
    runs: pd.DataFrame
    """A row for each run, with its `place` for messages. Columns may be missing."""
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each evaluation. Its `run` is a label in the index of `runs`."""
    graphs: Mapping[str, tuple[Graph, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    trials: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each trial. Its `run` is one of the final runs that it was for."""


def generated_name(generator: str, *numbers: float) -> str:
    """The name that relgraph gives its own run of such a graph."""
    return "-".join([generator, *(f"{number:.10g}" for number in numbers)])
