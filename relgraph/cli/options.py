"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError


class _Once(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *given: Any
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"--{self.dest} is given twice; a config can build on another with _BASE_")
        setattr(namespace, self.dest, given[0])


def accept_overrides(parser: argparse.ArgumentParser) -> None:
    """Words that the parser does not know become `overrides`, wherever they stand."""
    parser.set_defaults(overrides=())
    parser.epilog = (
        "KEY VALUE or KEY=VALUE pairs override the config, as in OPTIM.MAX_EPOCH 3; "
        """so does a JSON object, as in '{"OPTIM.MAX_EPOCH": 3}'"""
    )


def accept_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg",
        required=True,
        action=_Once,
        help="a YAML file, or a name that `relgraph configs` lists",
    )
    accept_overrides(parser)


def accept_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's folder, or one above it")
    parser.add_argument("--weights", help="`last` (the default), `best`, or a checkpoint file")
    parser.add_argument("--ema", action="store_true", help="use the averaged weights")


def output_path(name: str, endings: tuple[str, ...] = (), *, overwrite: bool = True) -> Path:
    """A file that a command is to write, checked before the work begins."""
    path = Path(name).expanduser()
    if endings and path.suffix.lower() not in endings:
        raise InputError(f"{path} must end in {' or '.join(endings)}")
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists already; remove it, or choose another name")
    if not path.parent.is_dir():
        raise InputError(f"the folder {path.parent} does not exist; make it, or choose another")
    return path
