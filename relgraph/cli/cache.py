"""Show the size of the disk cache of decoded images, or clear it."""

import argparse

from relgraph.cli.options import accept_overrides


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove its entries, and nothing else")
    accept_overrides(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.common.files import MEGABYTE
    from relgraph.config.loading import load_config
    from relgraph.fitting.specs import disk_cache

    cache = disk_cache(load_config({}, arguments.overrides))
    if arguments.clear:
        cache.shrink_to(0)
    used = sum(cache.sizes().values())
    print(f"{cache.folder}: {used / MEGABYTE:,.1f} of {cache.max_bytes // MEGABYTE:,} MB")
