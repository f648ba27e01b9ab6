"""Show the widths at which a model meets its budget, without training it."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from relgraph.cli.options import accept_config
from relgraph.common.errors import InputError

if TYPE_CHECKING:
    from relgraph.fitting.fitted import Fit
    from relgraph.fitting.fitter import Fitter


def define(parser: argparse.ArgumentParser) -> None:
    accept_config(parser)
    parser.add_argument(
        "--graphs", metavar="CATALOG", help="fit each graph of a catalogue: a file or a name"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON line for each graph")
    parser.add_argument("--layers", action="store_true", help="add a table of the layers")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.config.loading import load_config
    from relgraph.fits import make_fitter
    from relgraph.fitting.describe import describe_fit, describe_layers
    from relgraph.fitting.fitted import fit_record

    if arguments.layers and (arguments.graphs or arguments.json):
        raise InputError("--layers is a table for one graph; leave out --graphs and --json")
    fitter = make_fitter(load_config(arguments.cfg, arguments.overrides))
    if arguments.graphs:
        _fit_catalog(fitter, arguments.graphs, arguments.overrides, as_json=arguments.json)
        return
    fit = _audited(fitter.fit())
    print(json.dumps(fit_record(fit)) if arguments.json else describe_fit(fit))
    if arguments.layers:
        print(f"\n{describe_layers(fit)}")


def _audited(fit: "Fit") -> "Fit":
    if fit.given.online_flops:
        from relgraph.fitting.build import audit

        print(audit(fit), file=sys.stderr)
    return fit


def _fit_catalog(fitter: "Fitter", catalog: str, overrides: list[str], *, as_json: bool) -> None:
    """A graph that cannot be fitted keeps its line, and stops no other."""
    from relgraph.common.text import aligned
    from relgraph.config.catalog import read_catalog, warn_of_lost_overrides
    from relgraph.config.files import find_catalog
    from relgraph.fitting.describe import gaps_in_words
    from relgraph.fitting.fitted import fit_record, graph_name, in_words

    entries = read_catalog(find_catalog(catalog), fitter.config.rgraph.message_type)
    warn_of_lost_overrides(entries, overrides)
    rows: list[tuple[object, ...]] = [("graph", "widths", "gap", "FLOPs", "params", "masked")]
    failures = []
    for place, values, _ in entries:
        try:
            fit = _audited(fitter.fit(values))
        except InputError as error:
            failures.append(f"{place}: {error}")
            record: dict[str, object] = {"error": failures[-1]}
            rows.append((place, "cannot be fitted", "", "", "", ""))
        else:
            record = fit_record(fit)
            costs = fit.flops, fit.params, fit.dense_flops
            rows.append((graph_name(fit), list(fit.dim_list), gaps_in_words(fit), *costs))
        if as_json:
            print(json.dumps(record))
    if not as_json:
        print(f"budget: {in_words(fitter.budget.amounts)} ({fitter.budget.origin})")
        print(aligned(rows, left=2))
    if failures:
        count = f"{len(failures)} of {len(entries)} graphs cannot be fitted"
        raise InputError(f"{count}; the first is {failures[0]}")
