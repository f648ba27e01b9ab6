"""List the shipped configs, whose names --cfg accepts."""

import argparse


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.config.shipped import shipped_configs

    configs = shipped_configs()
    width = max(map(len, configs))
    for name, path in configs.items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{width}}  {summary}")
