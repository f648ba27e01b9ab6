"""Turns a table's columns into features and targets. It is stored with the run."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.forms import CLASSIFICATION, NEXT_TOKEN, REGRESSION, SEGMENTATION
from relgraph.datasets.dataset import Request
from relgraph.datasets.tables.cells import column_in

log = logging.getLogger(__name__)

MAX_CATEGORIES, MAX_VALUES = 1000, 1_000_000_000
FEW_VALUES = 100
"""A target of up to so many whole numbers may be classes or a quantity."""


class Encoding(NamedTuple):
    target: str
    problem: str
    classes: list[str]
    """Empty for a quantity."""
    numbers: list[str]
    """Each gives one feature."""
    flagged: list[str]
    """Those with empty cells in training. Each gives one more, which is 1 for such a cell."""
    categories: dict[str, list[str]]
    """Each value gives a feature, and one that is not among them leaves all at 0."""

    @classmethod
    def of_the_target(cls, frame: pd.DataFrame, request: Request) -> "Encoding":
        name = column_in(list(frame), request.target)
        is_listed = name in (column_in(list(frame), each) for each in request.categorical)
        is_asked = is_listed and request.problem == "auto"
        problem = CLASSIFICATION if is_asked else _problem(frame, name, request.problem)
        is_text = is_listed or not pd.api.types.is_numeric_dtype(frame[name])
        has_classes = problem == CLASSIFICATION or (is_text and problem != REGRESSION)
        classes = list(_as_text(frame[name].drop_duplicates().sort_values())) if has_classes else []
        if frame[name].nunique() < 2 or len(classes) > MAX_CATEGORIES:
            limit = f"from 2 to {MAX_CATEGORIES:,} classes" if classes else "more than one value"
            raise InputError(f"the target {name} must have {limit}, not {frame[name].nunique():,}")
        return cls(name, problem, classes, [], [], {})

    def with_features(self, frames: list[pd.DataFrame], request: Request) -> "Encoding":
        """From the training rows, which are the first frame. Columns go by name, not by place."""
        train, numbers, categories = frames[0], [], {}
        ignored, as_text = (
            {column_in(list(train), name) for name in names}
            for names in (request.ignored, request.categorical)
        )
        for name in sorted(set(train) - {self.target} - ignored):
            if name not in as_text and pd.api.types.is_numeric_dtype(train[name]):
                numbers += [name] if train[name].notna().any() else []
                continue
            if name not in as_text:
                _check_not_stray(train, name, "list it in DATA.CATEGORICAL")
            categories[name] = sorted(set(_as_text(train[name])))
            count = len(categories[name])
            if count > MAX_CATEGORIES or (name not in as_text and count > max(20, len(train) / 2)):
                raise InputError(
                    f"the column {name} has {count:,} different texts in {len(train):,} rows, as "
                    f"names or dates do, such as {categories[name][-1]!r} (the limit is "
                    f"{MAX_CATEGORIES:,}); list it in DATA.IGNORE"
                )
        flagged = [name for name in numbers if train[name].isna().any()]
        width = len(numbers) + len(flagged) + sum(map(len, categories.values()))
        if not 0 < width * sum(map(len, frames)) <= MAX_VALUES:
            raise InputError(
                f"it gives {width:,} features; there must be some, and at most {MAX_VALUES:,} "
                "values in all rows"
            )
        return self._replace(numbers=numbers, flagged=flagged, categories=categories)

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.categories]

    def features(self, frame: pd.DataFrame) -> NDArray[np.float32]:
        """Not scaled yet, and NaN for an empty cell."""
        numbers = {name: _numbers(frame, name) for name in self.numbers}
        parts: list[Any] = [*numbers.values(), *(np.isnan(numbers[name]) for name in self.flagged)]
        for name, known in self.categories.items():
            texts = _as_text(frame[column_in(list(frame), name)])
            if len(unseen := texts[(codes := pd.Index(known).get_indexer(texts)) < 0]):
                log.warning(
                    "%d row(s) have a %s that training never saw, such as %r; it counts as none of "
                    "the known ones",
                    *(len(unseen), name, unseen.iloc[0]),
                )
            parts.append(codes[:, None] == np.arange(len(known)))
        return np.column_stack([np.asarray(part, np.float32) for part in parts])

    def targets(self, frame: pd.DataFrame) -> NDArray[Any]:
        if not self.classes:
            return _numbers(frame, self.target).astype(np.float32)
        texts = _as_text(frame[column_in(list(frame), self.target)])
        if len(unknown := texts[(codes := pd.Index(self.classes).get_indexer(texts)) < 0]):
            place = f"{frame.index.name or 'row'} {unknown.index[0]}"
            raise InputError(f"{place} has the class {unknown.iloc[0]!r}, which training never saw")
        return np.asarray(codes, np.int64)


def with_targets(frame: pd.DataFrame, target: str) -> pd.DataFrame:
    name = column_in(list(frame), target)
    is_empty = frame[name].isna() | (frame[name] == "")
    if is_empty.all():
        raise InputError(f"no row has a {name}")
    if is_empty.any():
        log.warning("%d row(s) without a %s are left out", is_empty.sum(), name)
    return frame[~is_empty]


def _problem(frame: pd.DataFrame, name: str, asked: str) -> str:
    if asked in (NEXT_TOKEN, SEGMENTATION):
        raise InputError(f"a table is for regression or classification, not DATA.PROBLEM {asked}")
    if asked != "auto":
        return asked
    if not pd.api.types.is_numeric_dtype(values := frame[name]):
        _check_not_stray(frame, name, "set DATA.PROBLEM classification")
        return CLASSIFICATION
    if (values % 1).any() or values.nunique() > FEW_VALUES:
        return REGRESSION
    if values.nunique() <= 2:
        return CLASSIFICATION
    raise InputError(
        f"the target {name} has {values.nunique()} whole numbers, from {values.min():g} to "
        f"{values.max():g}, which may be classes or a quantity; set DATA.PROBLEM to classification "
        "or regression"
    )


def _check_not_stray(frame: pd.DataFrame, name: str, remedy: str) -> None:
    if stray := frame.attrs["stray"].get(name):
        raise InputError(f"{name} holds numbers, but {stray}; mend that, or {remedy}")


def _numbers(frame: pd.DataFrame, name: str) -> NDArray[np.float64]:
    cells = frame[name := column_in(list(frame), name)]
    if not pd.api.types.is_numeric_dtype(cells):
        stray = frame.attrs["stray"].get(name) or f"it has {cells[cells != ''].iloc[0]!r}"
        raise InputError(f"{name} must hold numbers, but {stray}")
    if len(huge := cells[cells.abs() > np.finfo(np.float32).max]):
        raise InputError(f"{name} is {huge.iloc[0]} in {frame.index.name or 'row'} {huge.index[0]}")
    return np.asarray(cells, float)


def _as_text(cells: pd.Series) -> pd.Series:
    """A code is the same whether or not its file's column was all numbers."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.map("{:.15g}".format).where(cells.notna(), "").astype(object)
    plain = {text: text.lower() for text in cells.unique() if text.lower() in ("true", "false")}
    return cells.replace(plain) if plain else cells
