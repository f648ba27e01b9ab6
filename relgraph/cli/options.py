"""Commands declare their options, and check their output files, with these functions."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError

Option = Callable[[argparse.ArgumentParser], object]
"""An option adds something to a command's parser."""
Action = Callable[[argparse.Namespace], int | None]
Command = tuple[Action, Sequence[Option]]
_OVERRIDES = (
    "KEY VALUE or KEY=VALUE pairs override the config, as in OPTIM.MAX_EPOCH 3; "
    """so does a JSON object, as in '{"OPTIM.MAX_EPOCH": 3}'"""
)


def command(*options: Option) -> Callable[[Action], Command]:
    """Make a command of a function, which gives it its name, its help and its exit status."""
    return lambda run: (run, options)


def subcommands(*commands: Command) -> Option:
    def add(parser: argparse.ArgumentParser) -> None:
        parsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for run, options in commands:
            name = run.__name__.removesuffix("_")
            own = parsers.add_parser(name, help=run.__doc__, description=run.__doc__)
            own.set_defaults(run=run, parser=own)
            for add_option in options:
                add_option(own)

    return add


def option(name: str, help: str, **settings: Any) -> Option:
    return lambda parser: parser.add_argument(name, help=help, **settings)


def flag(name: str, help: str) -> Option:
    return option(name, help, action="store_true")


def overrides(usage: str = _OVERRIDES) -> Option:
    """Collect the words that the parser does not know as `overrides`, wherever they stand."""

    def add(parser: argparse.ArgumentParser) -> None:
        parser.set_defaults(overrides=())
        parser.epilog = usage

    return add


def output_path(name: str, endings: tuple[str, ...] = (), *, overwrite: bool = True) -> Path:
    """Return the path of a file that a command is to write, checked before the work begins."""
    path = Path(name).expanduser()
    if endings and path.suffix.lower() not in endings:
        raise InputError(f"{path} must end in {' or '.join(endings)}")
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists already; remove it, or choose another name")
    if not path.parent.is_dir():
        raise InputError(f"the folder {path.parent} does not exist; make it, or choose another")
    return path
