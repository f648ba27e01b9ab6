"""Label images with a saved run."""

import argparse
import json
from pathlib import Path

from relgraph.cli.options import accept_run
from relgraph.common.errors import InputError

BATCH_SIZE = 64


def define(parser: argparse.ArgumentParser) -> None:
    accept_run(parser)
    parser.add_argument("images", metavar="IMAGES", nargs="+", help="image files, or folders")
    parser.add_argument("--top", type=int, default=1, help="classes to give for each image (1)")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each image")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relgraph.runs.stored import open_run

    if arguments.top < 1:
        raise InputError(f"--top must be at least 1, not {arguments.top}")
    files = [file for name in arguments.images for file in _files(Path(name).expanduser())]
    stored = open_run(arguments.run_dir)

    import torch

    from relgraph.inference.trained import load_model
    from relgraph.training.runtime import pick_device

    device = pick_device("auto")
    model = load_model(stored, arguments.weights, arguments.ema).to(device)
    for start in range(0, len(files), BATCH_SIZE):
        batch = files[start : start + BATCH_SIZE]
        with torch.no_grad():
            logits = model(torch.stack([model.preprocess(file) for file in batch]).to(device))
        best = logits.softmax(dim=1).topk(min(arguments.top, len(model.classes)))
        for file, chances, labels in zip(batch, *(part.tolist() for part in best), strict=True):
            top = {model.classes[label]: p for label, p in zip(labels, chances, strict=True)}
            if arguments.json:
                print(json.dumps({"file": file, "class": next(iter(top)), "probabilities": top}))
            else:
                print(file, *(f"{name} {p:.1%}" for name, p in top.items()), sep="\t")


def _files(path: Path) -> list[str]:
    from relgraph.datasets.class_folders import image_files

    files = image_files(path).tolist() if path.is_dir() else ([str(path)] if path.exists() else [])
    if not files:
        raise InputError(f"there is no image at {path}")
    return list(files)
