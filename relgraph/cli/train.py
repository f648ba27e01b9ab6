"""Fit a model to its budget, then train and evaluate it."""

import argparse

from relgraph.cli.options import accept_config


def define(parser: argparse.ArgumentParser) -> None:
    accept_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from relgraph.config.checks import check_batch_splits
    from relgraph.config.loading import load_config
    from relgraph.fits import fit
    from relgraph.runs.folder import check_writable

    config = load_config(arguments.cfg, arguments.overrides)
    check_batch_splits(config, max(1, config.num_gpus))
    check_writable(config.out_dir)
    fitted = fit(config)

    from relgraph.trainer import train

    return int(any(result.status == "diverged" for result in train(fitted)))
