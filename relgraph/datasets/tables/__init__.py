"""Tables with a target column, for regression or classification."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from relgraph.common.errors import InputError, located
from relgraph.common.problems import CLASSIFICATION, Problem
from relgraph.datasets.dataset import Dataset, Request, Split, of_splits, split_files

if TYPE_CHECKING:
    import pandas as pd

    from relgraph.datasets.tables.cells import Reading

log = logging.getLogger(__name__)

LOPSIDED = 0.8
ENDINGS = (".csv", ".tsv", ".parquet", ".xlsx", ".csv.gz")


def read_table(request: Request) -> Dataset:
    """Imports pandas only now, as a fit of any other data starts without."""
    from relgraph.datasets.tables.cells import read_cells

    if not request.target:
        raise InputError("a table needs DATA.TARGET, the name of the column to predict")
    files, reading, frames = split_files(request, ENDINGS), reading_of(request), []
    for file in files:
        frames.append(read_cells(file, [request.target], reading))
        reading = reading._replace(usual=frames[0].attrs["decimal"])
    return table_dataset(frames, request, files)


def reading_of(request: Request) -> "Reading":
    from relgraph.datasets.tables.cells import Reading
    from relgraph.datasets.tables.encoding import Encoding

    if request.encoding:
        return Encoding(**request.encoding).reading(request.decimal, with_target=True)
    classes = [request.target] if request.problem == CLASSIFICATION else []
    return Reading(request.decimal, (*request.ignored, *request.categorical, *classes))


def table_dataset(frames: list["pd.DataFrame"], request: Request, origins: list[Path]) -> Dataset:
    """The first is for training, or for a trained model its test set."""
    from relgraph.datasets.tables.encoding import Encoding, with_targets

    for number, origin in enumerate(origins):
        with located(origin):
            frames[number] = with_targets(frames[number], request.target)
    with located(origins[0]):
        if request.encoding:
            encoding = Encoding(**request.encoding)
        else:
            encoding = Encoding.of_the_target(frames[0], request)
            if len(frames) == 1:
                rows = Split(np.arange(len(frames[0]))[:, None], encoding.targets(frames[0]))
                parts = rows.split_off(request, "rows")
                frames, origins = [frames[0].iloc[part.inputs[:, 0]] for part in parts], origins * 2
            encoding = encoding.with_features(frames, request)
    splits = []
    for frame, origin in zip(frames, origins, strict=True):
        with located(origin):
            splits.append(Split(encoding.features(frame), encoding.targets(frame)))
    classes, targets = tuple(encoding.classes or [encoding.target]), splits[0].labels
    problem = Problem(
        encoding.problem, "rows", splits[0].inputs.shape[1:], target_dtype=str(targets.dtype)
    )
    dataset = of_splits(splits, classes, request, origins[0])
    share = np.bincount(dataset.test.strata).max() / len(dataset.test)
    if encoding.classes and share > LOPSIDED:
        log.warning("always answering the commonest class errs on only %.2f%%", 100 - 100 * share)
    return replace(dataset, problem=problem, encoding=encoding._asdict())
