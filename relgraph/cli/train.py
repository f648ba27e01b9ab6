"""Fit a model to its budget, then train and evaluate it."""

import argparse

from relgraph.cli.options import accept_config


def define(parser: argparse.ArgumentParser) -> None:
    accept_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from relgraph.config.loading import load_config
    from relgraph.runs.fitter import fit
    from relgraph.runs.folder import check_writable

    # All that can be refused without torch is, since importing it takes seconds.
    config = load_config(arguments.cfg, arguments.overrides)
    check_writable(config.out_dir)
    fitted = fit(config)

    from relgraph.workflows.train import train

    return int(any(result.status == "diverged" for result in train(fitted)))
