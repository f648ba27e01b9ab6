"""Time a model's passes, and its loader, beside its dense twin's."""

import argparse
import json

from relgraph.cli.options import accept_config, output_path


def define(parser: argparse.ArgumentParser) -> None:
    accept_config(parser)
    parser.add_argument("--trace", metavar="FILE", help="write a torch.profiler trace (.json)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.config.loading import load_config
    from relgraph.fits import fit

    config = load_config(arguments.cfg, arguments.overrides)
    fitted = fit(config)
    trace = output_path(arguments.trace, (".json",)) if arguments.trace else None

    from relgraph.common.text import aligned
    from relgraph.inference.measuring import conditions_of
    from relgraph.inference.timing import time_fit
    from relgraph.training.runtime import hardware

    device, times = time_fit(fitted, trace)
    conditions = conditions_of(config)
    machine, batch = hardware(device) | {"threads": conditions.threads}, conditions.batch_size
    if arguments.json:
        print(json.dumps({"unit": "ms", "batch_size": batch, **times, "hardware": machine}))
        return
    rows = [("phase", "model", "dense twin", "ratio")]
    for phase, ours in times["model"].items():
        if ours and (theirs := times["dense_twin"][phase]):
            rows.append((phase, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"))
    print(
        "ms for a batch of {} on {device} ({device_name}), {threads} threads".format(
            batch, **machine
        )
    )
    print(aligned(rows))
