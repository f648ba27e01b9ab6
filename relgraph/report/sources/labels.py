"""A user's own names for tasks, families and graphs."""

import re
from collections.abc import Mapping
from dataclasses import replace

from relgraph.common.errors import InputError
from relgraph.report.sources.part import Part

NAMED = ("task", "family", "graph")


def shortened(name: str) -> str:
    """`base_lr=0.1` for `OPTIM.BASE_LR=0.1`."""
    return re.sub(r"\b[A-Z_]+\.([A-Z\d_]+)=", lambda match: f"{match[1].lower()}=", name)


def labelled(part: Part, labels: Mapping[str, str]) -> Part:
    def new(name: str) -> str:
        return labels.get(name) or labels.get(shortened(name)) or name

    for column in NAMED:
        seen: dict[str, str] = {}
        for name in part.runs[column].unique():
            if seen.setdefault(new(name), name) != name:
                raise InputError(f"{seen[new(name)]} and {name} would both be called {new(name)}")
    runs, curves, trials = (
        table.assign(**{n: table[n].map(new) for n in (*NAMED, "control_of") if n in table})
        for table in (part.runs, part.curves, part.trials)
    )
    graphs = {new(name): each for name, each in part.graphs.items()}
    return replace(part, runs=runs, curves=curves, trials=trials, graphs=graphs)
