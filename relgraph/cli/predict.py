"""Apply a saved run to images, tables or texts."""

import argparse
import json
from pathlib import Path
from typing import Any

from relgraph.cli.options import accept_run, output_path
from relgraph.common.errors import InputError
from relgraph.common.problems import NEXT_TOKEN, SEGMENTATION


def define(parser: argparse.ArgumentParser) -> None:
    accept_run(parser)
    parser.add_argument(
        "images", metavar="FILES", nargs="+", help="images or their folders, tables, or texts"
    )
    parser.add_argument("--top", type=int, default=1, help="classes to give for each (1)")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each")
    parser.add_argument("--out", help="a new .csv file to write; for masks, their folder")
    parser.add_argument(
        "--decimal", choices=("auto", "point", "comma"), default="auto", help="a table's mark"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.runs.stored import open_run

    if arguments.top < 1:
        raise InputError(f"--top must be at least 1, not {arguments.top}")
    paths, out = [Path(name).expanduser() for name in arguments.images], arguments.out
    stored = open_run(arguments.run_dir)

    from relgraph.inference.predicting import Predictor, write_csv
    from relgraph.inference.trained import load_model
    from relgraph.training.runtime import pick_device

    model = load_model(stored, arguments.weights, arguments.ema).to(pick_device("auto"))
    predictor = Predictor(stored, model, arguments.top)
    if predictor.problem == SEGMENTATION:
        if not out:
            raise InputError("give the masks a folder, with --out")
        predictions = predictor.masks(paths, Path(out).expanduser())
    else:
        predictions = predictor.of(paths, arguments.decimal)
        if out:
            out = output_path(out, (".csv",), overwrite=False)
            write_csv(predictions, out)
            print(f"wrote {out}")
            return
    for each in predictions:
        print(json.dumps(each) if arguments.json else _line(each, predictor.problem == NEXT_TOKEN))


def _line(prediction: dict[str, Any], is_quoted: bool) -> str:
    chances = prediction.pop("probabilities", {}).items()
    cells = [
        f"{v:.7g}" if type(v) is float else str(v) for n, v in prediction.items() if n != "class"
    ]
    return "\t".join(
        cells + [f"{repr(name) if is_quoted else name} {p:.1%}" for name, p in chances]
    )
