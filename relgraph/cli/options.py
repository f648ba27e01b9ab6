"""How a command declares its options, and the options that several commands share."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.common.errors import InputError

Option = Callable[[argparse.ArgumentParser], object]
"""A function that adds something to a command's parser."""


class Command(NamedTuple):
    """A command's line of help, and the options that make up its parser."""

    summary: str | None
    options: Sequence[Option]

    def define(self, parser: argparse.ArgumentParser) -> None:
        parser.description = self.summary
        for add_option in self.options:
            add_option(parser)


def command(*options: Option) -> Callable[[Callable[[argparse.Namespace], int | None]], Command]:
    """Make a command of a function. Its docstring is the help, and its result the exit status."""

    def decorate(run: Callable[[argparse.Namespace], int | None]) -> Command:
        return Command(run.__doc__, [*options, lambda parser: parser.set_defaults(run=run)])

    return decorate


def subcommands(commands: Mapping[str, Command]) -> Option:
    def add(parser: argparse.ArgumentParser) -> None:
        parsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for name, each in commands.items():
            each.define(parsers.add_parser(name, help=each.summary))

    return add


def option(name: str, help: str, **settings: Any) -> Option:
    return lambda parser: parser.add_argument(name, help=help, **settings)


def flag(name: str, help: str) -> Option:
    return option(name, help, action="store_true")


def epilog(text: str) -> Option:
    return lambda parser: setattr(parser, "epilog", text)


def accept_overrides(parser: argparse.ArgumentParser) -> None:
    """Collect the words that the parser does not know as `overrides`, wherever they stand."""
    parser.set_defaults(overrides=())
    parser.epilog = (
        "KEY VALUE or KEY=VALUE pairs override the config, as in OPTIM.MAX_EPOCH 3; "
        """so does a JSON object, as in '{"OPTIM.MAX_EPOCH": 3}'"""
    )


class _StoreOnce(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *given: Any
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"--{self.dest} is given twice; a config can build on another with _BASE_")
        setattr(namespace, self.dest, given[0])


def accept_config(parser: argparse.ArgumentParser) -> None:
    explanation = "a YAML file, or a name that `relgraph configs` lists"
    parser.add_argument("--cfg", required=True, action=_StoreOnce, help=explanation)
    accept_overrides(parser)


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
