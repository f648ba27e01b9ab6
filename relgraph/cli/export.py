"""Write a run's model for use without relgraph."""

import argparse

from relgraph.cli.options import accept_run, output_path


def define(parser: argparse.ArgumentParser) -> None:
    accept_run(parser)
    parser.add_argument("--out", required=True, help="a .pt2 (torch.export) or .onnx file")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.runs.stored import open_run

    out = output_path(arguments.out, (".pt2", ".onnx"))
    stored = open_run(arguments.run_dir)

    from relgraph.inference.exporting import export_model
    from relgraph.inference.trained import load_model

    model = load_model(stored, arguments.weights, arguments.ema)
    description = export_model(model.network, stored, out)
    print(f"wrote {out}, and its classes and preprocessing to {description}")
