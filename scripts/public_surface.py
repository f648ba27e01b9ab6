"""Prints all that programs may rely on. A release keeps that in `released_surface.txt`."""

import argparse
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import relgraph
from relgraph import analysis, plan
from relgraph.cli.main import make_parser
from relgraph.config.graph2nn import LEGACY_KEYS
from relgraph.config.loading import shipped_configs
from relgraph.config.schema import KEYS, SWEEP_KEYS
from relgraph.config.variants import shipped_catalogs

# Users get these from functions, and never make them.
RETURNED = (
    "Config",
    "Fit",
    "Match",
    "ModelSpec",
    "Result",
    "Results",
    "RunRecord",
    "Slot",
    "TrainedModel",
)
# The members that the docs show, of classes that also have members for relgraph's own use.
DOCUMENTED = {
    "Fit": "acts config dense_flops dim_first dim_list flops gap graphs method params target",
    "ModelSpec": "classes depth image large layers stage_widths stem wire",
    "RunRecord": "folder result score seed settings state task tuning variant",
    "Results": "comparisons curves error measures notes runs tasks trials",
}


def surface() -> Iterator[str]:
    for module in (relgraph, analysis, plan):
        for name in sorted(module.__all__):
            for line in _described(name, getattr(module, name)):
                yield f"{module.__name__}.{line}"
    yield from _options(make_parser())
    for key in (KEYS | SWEEP_KEYS | LEGACY_KEYS).values():
        yield f"{key.name} = {key.default!r}" + "".join(f" | {c}" for c in key.rules.choices)
    yield from (f"--cfg {name}" for name in shipped_configs())
    yield from (f"--graphs {name}" for name in shipped_catalogs())


def _described(name: str, thing: Any) -> Iterator[str]:
    is_made = callable(thing) and name not in (*RETURNED, "InputError")
    yield name + (_parameters(thing) if is_made else "")
    if inspect.isclass(thing) and name != "Config":
        fields = (
            [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        members = {*vars(thing), *fields} if name in RETURNED else set(vars(thing)) - set(fields)
        if name in DOCUMENTED:
            members &= set(DOCUMENTED[name].split())
        for member in sorted(m for m in members if m[0] != "_"):
            value = getattr(thing, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{member}" + (_parameters(value) if is_method else "")


def _parameters(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _options(parser: argparse.ArgumentParser) -> Iterator[str]:
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _options(command)
        elif action.dest != "help":
            words += action.option_strings or [action.dest.upper()]
    yield " ".join([parser.prog, *words])


if __name__ == "__main__":
    print(*surface(), sep="\n")
