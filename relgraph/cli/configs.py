"""List the shipped configs and catalogues, whose names --cfg and --graphs accept."""

import argparse


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.config.files import shipped_catalogs, shipped_configs

    shipped = shipped_configs() | shipped_catalogs()
    width = max(map(len, shipped))
    for name, path in shipped.items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{width}}  {summary}")
