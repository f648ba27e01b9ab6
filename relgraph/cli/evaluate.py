"""Score a saved run on its held-out data."""

import argparse
import json

from relgraph.cli.options import accept_overrides, accept_run, output_path
from relgraph.common.errors import InputError
from relgraph.common.problems import LOSS, Score

DATA_KEYS = ("TEST.WEIGHTS", "TRAIN.DATASET", "TRAIN.IM_SIZE", "TEST.SPLIT")


def define(parser: argparse.ArgumentParser) -> None:
    accept_run(parser)
    accept_overrides(parser)
    parser.epilog = "KEY VALUE pairs choose other data or another size, as in TRAIN.IM_SIZE 288"
    parser.add_argument("--per-class", action="store_true", help="add a table of the classes")
    parser.add_argument("--features", metavar="FILE", help="write features and logits to an .npz")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    out = arguments.features and output_path(arguments.features, (".npz",))

    from relgraph.common.text import aligned
    from relgraph.runs.stored import open_run, overridden

    stored = open_run(arguments.run_dir)
    config = overridden(stored.fit.given, arguments.overrides, DATA_KEYS)
    if any("TEST.SPLIT" in word.upper() for word in arguments.overrides) and config.train.validate:
        raise InputError(
            "this run validated, so it is scored on the test split; to score another, give its "
            "folder or file as DATA.ROOT"
        )

    from relgraph.inference.evaluating import evaluate_run

    evaluation = evaluate_run(
        stored, config, weights=arguments.weights, ema=arguments.ema, features=bool(out)
    )
    if out:
        evaluation.save(out)
    summary = evaluation.summary()
    if arguments.json:
        print(json.dumps(summary))
        return
    scoring, per_class = evaluation.criterion.scoring, summary["per_class"]
    scores = [*(s for s in scoring.scores if s.name != LOSS), Score(LOSS, "loss", form=".4f")]
    shown = [*(per_class.items() if arguments.per_class else ()), ("all", summary)]
    rows = [
        (name, own[scoring.examples], *(score.show(own[score.name]) for score in scores))
        for name, own in shown
        if LOSS in own
    ]
    print(
        aligned(
            [("class" if per_class else "", scoring.examples, *(s.label for s in scores)), *rows]
        )
    )
    if ious := [(name, f"{own['iou']:.2f}%") for name, own in shown if "iou" in own]:
        print("", aligned([("class", "IoU"), *ious]), sep="\n")
