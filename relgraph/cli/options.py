"""Options that several commands share."""

import argparse


def accept_overrides(parser: argparse.ArgumentParser) -> None:
    """Words that the parser does not know become `overrides`, wherever they stand."""
    parser.set_defaults(overrides=())
    parser.epilog = "KEY VALUE or KEY=VALUE pairs override the config, as in: OPTIM.MAX_EPOCH 3"


def accept_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg", required=True, help="a YAML file, or a name that `relgraph configs` lists"
    )
    accept_overrides(parser)
