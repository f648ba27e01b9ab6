"""Reads graph2nn's `final_results/<task>[_seed<k>]/`: a `names_*.npy` beside a `results_*.npy`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from relgraph.common.errors import InputError, located, not_one_of
from relgraph.common.files import check_file
from relgraph.config.graph2nn import TRANSFORMS
from relgraph.report.columns import BASELINE, GENERATOR_NUMBERS, GRAPH
from relgraph.report.sources.part import Part, generated_name
from relgraph.report.sources.table import read_frame

MAX_MEGABYTES = 128
_RENAMED_TASKS = {"resnet34_sep_imagenet": "resnet34sep_imagenet"}
_IS_WIRED = {name.removesuffix("_transform"): wired for name, (*_, wired) in TRANSFORMS.items()}


def results_file(path: Path) -> Path | None:
    """The `results_*.npy` of the pair that this file is one of."""
    match = re.fullmatch(r"(?:names|results)_(.+\.npy)", path.name)
    return path.with_name(f"results_{match[1]}") if match else None


def read_arrays(files: list[Path]) -> Part:
    """All files are read together, since those of one task may be for several epochs."""
    batch = read_frame(pd.DataFrame([row for file in files for row in _rows(file)]))
    batch.runs["place"] = "graph2nn's arrays"
    return batch


def _rows(file: Path) -> Iterator[dict[str, Any]]:
    names, results = _load(file.with_name(f"names{file.name.removeprefix('results')}")), _load(file)
    fits = names.ndim == 2 and names.shape[1] >= 8 and results.ndim == 3 and results.shape[2] == 8
    if not fits or len(names) != len(results) or results.dtype.kind != "f":
        raise InputError(
            f"{file} has shape {results.shape} and its names {names.shape}; graph2nn writes "
            "graphs x seeds x 8 numbers, and a row of 8 or more names for each graph"
        )
    match = re.fullmatch(r"results_(.+?)(?:_seed\d+)?(?:_epoch(\d+))?", file.stem)
    assert match
    task = {"task": _RENAMED_TASKS.get(match[1], match[1]), "epoch": int(match[2] or 0)}
    for number, (words, seeds) in enumerate(zip(names.tolist(), results, strict=True), start=1):
        with located(f"{file}, row {number}"):
            graph = _graph(words)
        # Its costs are those of the dense layers, or rounded, so they are not taken over.
        for *_, top1, top5, _, width, seed in seeds.tolist():
            run = {"train_seed": seed, "top1_err": top1, "top5_err": top5, "first_width": width}
            yield task | graph | run


def _load(path: Path) -> np.ndarray:
    check_file(path, MAX_MEGABYTES)
    try:
        return np.array(np.load(path, allow_pickle=False, mmap_mode="r"))
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is not a plain NumPy array; pickles are never opened") from None


def _graph(words: list[Any]) -> dict[str, Any]:
    transform, _, nodes, generator, sparsity, p, _, seed = words[:8]
    if transform not in _IS_WIRED:
        raise InputError(f"the transform {not_one_of(str(transform), _IS_WIRED)}")
    if not _IS_WIRED[transform]:
        return {"graph": "dense", "role": BASELINE, "clustering": 1.0, "path_length": 1.0}
    try:
        numbers = [round(float(word), 6) for word in (nodes, sparsity, p, seed)]
    except ValueError:
        raise InputError(f"{nodes}, {sparsity}, {p} and {seed} are not all numbers") from None
    named = {"graph": generated_name(generator, *numbers), "role": GRAPH, "generator": generator}
    return named | dict(zip(GENERATOR_NUMBERS, numbers, strict=True))
