"""A variant: one contender in a comparison, given as a name and what it changes in a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from relgraph.graphs.graph import Graph

BASELINE, GRAPH, STRUCTURE = "baseline", "graph", "structure"
WIRED: dict[str, Any] = {"RGRAPH.ENABLED": True, "MODEL.STRUCTURE": ""}
UNWIRED: dict[str, Any] = {"RGRAPH.ENABLED": False, "MODEL.STRUCTURE": ""}


@dataclass(frozen=True)
class Variant:
    """One of the models that a task compares. The default is the config's own model.

    Attributes:
        name: What reports call it. If it is empty, the fit names it after its graph or structure.
        role: `baseline`, `graph`, `structure` or the kind of a control. If it is empty, the fit
            takes a dense model for the baseline.
        overrides: Checked values that replace the config's, by dotted key.
        graph: A graph that was given as an object rather than by keys.
        control_of: For a control, the name of the variant that it controls.
        origin: Where the user gave it, such as a catalogue's line, for messages.
    """

    name: str = ""
    role: str = ""
    overrides: Mapping[str, Any] = field(default_factory=dict, repr=False)
    graph: Graph | None = field(default=None, repr=False)
    control_of: str = ""
    origin: str = field(default="", repr=False)

    def record(self) -> dict[str, str]:
        """Return what a run stores of its variant. Its settings have the overrides."""
        return {"name": self.name, "role": self.role, "control_of": self.control_of}
