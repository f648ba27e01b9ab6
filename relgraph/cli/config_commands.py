"""The commands that start from a config: they train, fit, sweep or time it, or show its graph."""

import argparse
import json
import re
import shlex
import sys
from itertools import takewhile
from typing import TYPE_CHECKING

import relgraph
from relgraph.cli.options import (
    Command,
    accept_config,
    accept_overrides,
    command,
    flag,
    option,
    output_path,
    subcommands,
)
from relgraph.common.errors import InputError
from relgraph.common.files import MEGABYTE, write_text
from relgraph.common.text import aligned

if TYPE_CHECKING:
    from relgraph.fitting.fitter import Fitter

CONTROLS = "mask", "shuffle", "unfitted"
"""The values of SWEEP.CONTROLS, repeated here because importing the schema slows `--help`."""
LISTS = {"nargs": "+", "action": "append"}


@command(accept_config)
def train(arguments: argparse.Namespace) -> int:
    """Fit a model to its budget, then train and evaluate it."""
    from relgraph.config.checks import check_batch_splits
    from relgraph.datasets.examples import scanning_once
    from relgraph.runs.folder import check_writable

    config = relgraph.load_config(arguments.cfg, arguments.overrides)
    check_batch_splits(config, max(1, config.num_gpus))
    check_writable(config.out_dir)
    with scanning_once():
        fitted = relgraph.fit(config)  # It may refuse, before `relgraph.train` imports torch.
        results = relgraph.train(fitted)
    return int(any(result.status == "diverged" for result in results))


@command(
    accept_config,
    option("--graphs", "fit each graph of a catalogue: a file or a name", metavar="CATALOG"),
    flag("--json", "print a JSON line for each graph"),
    flag("--layers", "add a table of the layers"),
)
def fit(arguments: argparse.Namespace) -> None:
    """Show the widths at which a model meets its budget, without training it."""
    from relgraph.config.variants import Variant
    from relgraph.fits import make_fitter
    from relgraph.fitting.fitted import describe_fit, describe_layers, fit_record

    if arguments.layers and (arguments.graphs or arguments.json):
        raise InputError("--layers is a table for one graph; leave out --graphs and --json")
    fitter = make_fitter(relgraph.load_config(arguments.cfg, arguments.overrides))
    if arguments.graphs:
        _fit_catalog(fitter, arguments)
        return
    fitted = _audited(fitter.fit(Variant()))
    print(json.dumps(fit_record(fitted)) if arguments.json else describe_fit(fitted))
    if arguments.layers:
        print(f"\n{describe_layers(fitted)}")


def _audited(fitted: "relgraph.Fit") -> "relgraph.Fit":
    if fitted.given.online_flops:
        from relgraph.fitting.build import audit

        print(audit(fitted), file=sys.stderr)
    return fitted


def _fit_catalog(fitter: "Fitter", arguments: argparse.Namespace) -> None:
    """Print a line for each graph. One that cannot be fitted keeps its line, and stops no other."""
    from relgraph.config.variants import read_catalog
    from relgraph.fitting.fitted import fit_record, gaps_in_words, in_words

    generator = fitter.config.rgraph.message_type
    variants = read_catalog(arguments.graphs, generator, arguments.overrides)
    rows: list[tuple[object, ...]] = [("graph", "widths", "gap", "FLOPs", "params", "masked")]
    failures = []
    for variant in variants:
        try:
            fitted = _audited(fitter.fit(variant))
        except InputError as error:
            failures.append(f"{variant.origin}: {error}")
            record: dict[str, object] = {"error": failures[-1]}
            rows.append((variant.origin, "cannot be fitted", "", "", "", ""))
        else:
            record = fit_record(fitted)
            costs = fitted.flops, fitted.params, fitted.dense_flops
            rows.append((fitted.variant.name, list(fitted.dim_list), gaps_in_words(fitted), *costs))
        if arguments.json:
            print(json.dumps(record))
    if not arguments.json:
        print(f"budget: {in_words(fitter.budget.amounts)} ({fitter.budget.origin})")
        print(aligned(rows, left=2))
    if failures:
        count = f"{len(failures)} of {len(variants)} graphs cannot be fitted"
        raise InputError(f"{count}; the first is {failures[0]}")


@command(
    accept_overrides,
    option("--cfg", "a config or a sweep file; may be repeated", action="append", required=True),
    option("--graphs", "a catalogue: a file or a name", metavar="CATALOG"),
    option("--structures", "such as low_rank:0.25 monarch:4 rigl:0.2", **LISTS),
    option("--budgets", "such as 1M 4M, in MATCH.METRIC", **LISTS),
    option("--seeds", "training seeds, such as 1 2 3", **LISTS),
    option("--tune", "give every model so many trials, and train the best", metavar="TRIALS"),
    option(
        "--controls", f"add some of {', '.join(CONTROLS)}, or all three", nargs="*", action="append"
    ),
    option("--halving", "prune the worse graphs or trials after these", metavar="EPOCH", **LISTS),
    option("--executor", "`local` (the default) or `slurm`"),
    flag("--dry-run", "print the plan, and train nothing"),
    flag("--retry", "try diverged runs again too, as failed ones always are"),
    flag("--detach", "submit to Slurm, and do not wait"),
)
def sweep(arguments: argparse.Namespace) -> int:
    """Train graphs, structures, families, budgets and seeds; run it again to do what is missing."""
    from relgraph.sweeps.running import run_sweep

    _, went_well = run_sweep(
        arguments.cfg,
        _sweep_overrides(arguments),
        dry_run=arguments.dry_run,
        retry=arguments.retry,
        detach=arguments.detach,
    )
    return int(not went_well)


def _sweep_overrides(arguments: argparse.Namespace) -> list[str]:
    """Return the overrides, followed by the KEY VALUE pairs that the options stand for."""
    lists = {
        "SWEEP.STRUCTURES": arguments.structures,
        "SWEEP.BUDGETS": arguments.budgets,
        "SWEEP.SEEDS": arguments.seeds,
        "SWEEP.CONTROLS": arguments.controls,
        "SWEEP.HALVING_EPOCHS": arguments.halving,
    }
    words = list(arguments.overrides)
    for name, uses in lists.items():
        values: list[str] = []
        for given in uses or ():
            # argparse hands a list option the KEY VALUE pairs that follow it, too.
            own = list(takewhile(lambda word: not _starts_override(word), given))
            if not own and name != "SWEEP.CONTROLS":
                raise InputError(f"the option for {name} has no values")
            values += own or CONTROLS
            words += given[len(own) :]
        if values:
            words += [name, ",".join(values)]
    for name, value in (
        ("SWEEP.GRAPHS", arguments.graphs),
        ("TUNE.TRIALS", arguments.tune),
        ("LAUNCH.EXECUTOR", arguments.executor),
    ):
        if value is not None:
            words += [name, value]
    return words


def _starts_override(word: str) -> bool:
    """Tell a key, which is in capitals or has a section, from a number or a plain word."""
    from relgraph.config.schema import KEYS

    return bool(re.match(r"\s*\{|[A-Za-z_]+[.=]|[A-Z_]+$", word)) or word.upper() in KEYS


@command(accept_config, option("--out", "a new .csv, for the edges", required=True, metavar="FILE"))
def search(arguments: argparse.Namespace) -> None:
    """Learn a graph from the training images, and write it to a file."""
    from relgraph.fits import make_fitter
    from relgraph.runs.folder import check_writable

    out = output_path(arguments.out, (".csv",), overwrite=False)
    config = relgraph.load_config(arguments.cfg, arguments.overrides)
    check_writable(str(out.parent))
    make_fitter(config)  # It refuses an impossible model or budget before torch is imported.
    graph = relgraph.search(config)
    write_text(out, "source,target\n" + "".join(f"{a},{b}\n" for a, b in graph.edges))
    print(f"wrote {graph.nodes} nodes and {len(graph.edges)} edges to {out}; train it afresh with")
    words = "--cfg", arguments.cfg, *arguments.overrides, "RGRAPH.FILE", str(out)
    print("relgraph train", shlex.join(words))


@command(
    accept_config,
    option("--trace", "write a torch.profiler trace (.json)", metavar="FILE"),
    flag("--json", "print one JSON object"),
)
def time(arguments: argparse.Namespace) -> None:
    """Time a model's passes, and its loader, beside its dense twin's."""
    config = relgraph.load_config(arguments.cfg, arguments.overrides)
    fitted = relgraph.fit(config)
    trace = output_path(arguments.trace, (".json",)) if arguments.trace else None

    from relgraph.inference.measuring import conditions_of, time_fit
    from relgraph.training.runtime import hardware

    device, times = time_fit(fitted, trace)
    conditions = conditions_of(config)
    machine = hardware(device) | {"threads": conditions.threads}
    batch = conditions.batch_size
    if arguments.json:
        print(json.dumps({"unit": "ms", "batch_size": batch, **times, "hardware": machine}))
        return
    rows = [("phase", "model", "dense twin", "ratio")]
    for phase, ours in times["model"].items():
        if ours and (theirs := times["dense_twin"][phase]):
            rows.append((phase, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"))
    where = "{device} ({device_name}), {threads} threads".format(**machine)
    print(f"ms for a batch of {batch} on {where}")
    print(aligned(rows))


@command()
def configs(arguments: argparse.Namespace) -> None:
    """List the shipped configs and catalogues, whose names --cfg and --graphs accept."""
    from relgraph.config.loading import shipped_configs
    from relgraph.config.variants import shipped_catalogs

    rows = []
    for name, path in (shipped_configs() | shipped_catalogs()).items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        rows.append((name, first_line.removeprefix("# ")))
    print(aligned(rows, left=2))


@command(flag("--clear", "remove its entries, and nothing else"), accept_overrides)
def cache(arguments: argparse.Namespace) -> None:
    """Show the size of the disk cache of decoded images, or clear it."""
    from relgraph.fitting.specs import disk_cache

    images = disk_cache(relgraph.load_config({}, arguments.overrides))
    if arguments.clear:
        images.shrink_to(0)
    used = sum(images.sizes().values())
    print(f"{images.folder}: {used / MEGABYTE:,.1f} of {images.max_bytes // MEGABYTE:,} MB")


@command(
    option("--nodes", "nodes of each graph (64)", type=int, default=64),
    option("--size", "how many graphs (one for each grid cell)", type=int),
    option("--seed", "seed of the search (0)", type=int, default=0),
    option("--min-sparsity", "the lowest density (0.125)", type=float),
    option("--candidates", "how many graphs to try", type=int),
    option("--out", "a new CSV file (standard output)", metavar="FILE"),
)
def _sample(arguments: argparse.Namespace) -> None:
    """Make a catalogue of WS-flex graphs, spread evenly over clustering and path length."""
    from tqdm import tqdm

    from relgraph.graphs.generators import Sample, sample_graphs

    out = arguments.out and output_path(arguments.out, overwrite=False)
    with tqdm(unit="graph", disable=None, leave=False) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        samples = sample_graphs(
            arguments.nodes,
            arguments.size,
            seed=arguments.seed,
            min_sparsity=arguments.min_sparsity,
            candidates=arguments.candidates,
            on_progress=show,
        )
    rows = [Sample._fields, *([round(value, 6) for value in row] for row in samples)]
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    if out:
        write_text(out, text)
        print(f"wrote {len(samples):,} graphs to {out}")
    else:
        sys.stdout.write(text)


def _accept_graph(parser: argparse.ArgumentParser) -> None:
    accept_overrides(parser)
    parser.usage = "%(prog)s [FILE | --cfg CFG] [options] [KEY VALUE ...]"
    parser.epilog = "Without a file, RGRAPH keys give the graph, as in: RGRAPH.MESSAGE_TYPE ba"
    parser.add_argument("--cfg", help="take the graph from a config")
    direction = parser.add_mutually_exclusive_group()
    direction.add_argument(
        "--directed", action="store_true", default=None, help="keep the direction of edges"
    )
    direction.add_argument(
        "--undirected", action="store_false", dest="directed", help="let all edges go both ways"
    )
    parser.add_argument("--threshold", help="drop edges whose weight is at most this in size")
    parser.add_argument("--layout", help="read a table as `edges`, a `matrix` or an `adjlist`")
    parser.add_argument("--weight", help="the column or attribute that holds the weights")


def _given_graph(arguments: argparse.Namespace) -> "relgraph.Graph":
    from relgraph.config.schema import KEYS

    words = list(arguments.overrides)
    if not (words or arguments.cfg):
        raise InputError("name a graph file, or give --cfg or RGRAPH keys")
    if words and not re.match(r"(?i)RGRAPH\.|\s*\{", words[0]) and words[0] not in KEYS:
        words.insert(0, "RGRAPH.FILE")
    options = {
        "RGRAPH.ENABLED": True,
        "RGRAPH.DIRECTED": arguments.directed,
        "RGRAPH.THRESHOLD": arguments.threshold,
        "RGRAPH.FILE_LAYOUT": arguments.layout,
        "RGRAPH.WEIGHT": arguments.weight,
    }
    words += [f"{name}={value}" for name, value in options.items() if value is not None]
    return relgraph.make_graph(relgraph.load_config(arguments.cfg or {}, words))


@command(
    _accept_graph,
    flag("--json", "print one JSON object"),
    flag("--curvature", "add Ollivier-Ricci curvature"),
)
def _measure(arguments: argparse.Namespace) -> None:
    """Print a graph's measures."""
    measures = relgraph.measure_graph(_given_graph(arguments), curvature=arguments.curvature)
    if arguments.json:
        print(json.dumps(measures))
        return
    words = {"None": "undefined", "True": "yes", "False": "no"}
    print(aligned([(name, words.get(str(v)) or f"{v:.6g}") for name, v in measures.items()]))


@command(
    _accept_graph,
    option("--width", "width of the layer whose mask is drawn", type=int),
    option("--out", "a PNG, PDF or SVG file (graph.png)", default="graph.png"),
)
def _draw(arguments: argparse.Namespace) -> None:
    """Picture a graph beside its weight mask."""
    out = output_path(arguments.out, (".png", ".pdf", ".svg", ".jpg"))
    relgraph.draw_graph(_given_graph(arguments), arguments.width).savefig(out)
    print(f"wrote {out}")


graphs = Command(
    "Sample a catalogue of graphs, or measure or draw one graph.",
    [subcommands({"sample": _sample, "measure": _measure, "draw": _draw})],
)
