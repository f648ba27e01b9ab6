"""Lets the command line use what a user's own module registers."""

import importlib
import os
import runpy
from functools import cache
from pathlib import Path

from relgraph.common.errors import InputError

VARIABLE = "RELGRAPH_PLUGINS"
IMPORTING: list[str] = []
"""The plugin that is being imported, if one is."""


def import_plugins() -> None:
    """A variable names them, not a config key: opening someone's config must run no code."""
    for name in filter(None, os.environ.get(VARIABLE, "").split(",")):
        IMPORTING.append(name)
        try:
            _import(name.strip())
        finally:
            IMPORTING.pop()


@cache
def _import(name: str) -> None:
    if name.endswith(".py") and Path(name).expanduser().is_file():
        runpy.run_path(str(Path(name).expanduser()))
        return
    if "/" in name or os.sep in name:
        raise InputError(f"{VARIABLE} names {name}, which is no Python file on this machine")
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"{VARIABLE} names {name}, which cannot be imported ({error})") from None
