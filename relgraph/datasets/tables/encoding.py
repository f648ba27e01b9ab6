"""Turns a table's columns into features and targets. It is stored with the run."""

import logging
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from relgraph.common.errors import InputError
from relgraph.common.problems import CLASSIFICATION, NEXT_TOKEN, REGRESSION, SEGMENTATION
from relgraph.datasets.dataset import Request
from relgraph.datasets.tables.cells import EMPTY, Reading, column_in

log = logging.getLogger(__name__)

MAX_CATEGORIES, MAX_VALUES = 1000, 1_000_000_000
FEW_VALUES = 100
"""A target of up to so many whole numbers may be classes or a quantity."""
FAR = 10
"""So many times its range beyond a column's training values, a cell gets a note."""
LEAST_SPREAD = 1e-5
"""Over a column's size. Below it, float32 leaves under a hundred different values."""
_DATE = r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*"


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
    ranges: list[list[float]]
    """The least and the largest of each of `numbers`."""
    decimal: str

    @classmethod
    def of_the_target(cls, frame: pd.DataFrame, request: Request) -> "Encoding":
        name = column_in(list(frame), request.target)
        is_listed = name in (column_in(list(frame), each) for each in request.categorical)
        is_asked = is_listed and request.problem == "auto"
        problem = CLASSIFICATION if is_asked else _problem(frame, name, request.problem)
        is_text = not pd.api.types.is_numeric_dtype(frame[name])
        has_classes = problem == CLASSIFICATION or (is_text and problem != REGRESSION)
        classes = sorted(set(_as_text(frame[name])), key=_in_order) if has_classes else []
        if len(alike := pd.Index(classes)[pd.Index(classes).str.lower().duplicated(keep=False)]):
            log.warning("%s differ only in case, and are different classes", ", ".join(alike[:4]))
        if not classes:
            _check_spread(frame, name)
        if frame[name].nunique() < 2 or len(classes) > MAX_CATEGORIES:
            limit = f"from 2 to {MAX_CATEGORIES:,} classes" if classes else "more than one value"
            raise InputError(f"the target {name} must have {limit}, not {frame[name].nunique():,}")
        return cls(name, problem, classes, [], [], {}, [], frame.attrs["decimal"])

    def with_features(self, frames: list[pd.DataFrame], request: Request) -> "Encoding":
        """From the training rows, which are the first frame. Columns go by name, not by place."""
        train, numbers, categories = frames[0], [], {}
        ignored, as_text = (
            {column_in(list(train), name) for name in names}
            for names in (request.ignored, request.categorical)
        )
        for name in sorted(set(train) - {self.target} - ignored):
            if train[name].nunique(dropna=False) < 2:
                log.warning("the column %s is the same in all training rows; it is left out", name)
            elif pd.api.types.is_numeric_dtype(train[name]):
                _check_spread(train, name)
                numbers.append(name)
            else:
                categories[name] = _categories(train, name, is_listed=name in as_text)
        ranges = [[train[name].min().item(), train[name].max().item()] for name in numbers]
        flagged = [name for name in numbers if train[name].isna().any()]
        width = len(numbers) + len(flagged) + sum(map(len, categories.values()))
        if not 0 < width * sum(map(len, frames)) <= MAX_VALUES:
            raise InputError(
                f"it gives {width:,} features; there must be some, and at most {MAX_VALUES:,} "
                "values in all rows"
            )
        return self._replace(numbers=numbers, flagged=flagged, categories=categories, ranges=ranges)

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.categories]

    def reading(self, decimal: str, *, with_target: bool = False) -> Reading:
        target = [self.target] if with_target and not self.classes else []
        return Reading(decimal, numbers=(*self.numbers, *target), usual=self.decimal)

    def features(self, frame: pd.DataFrame) -> NDArray[np.float32]:
        """Not scaled yet, and NaN for an empty cell."""
        numbers = {name: _numbers(frame, name) for name in self.numbers}
        for (name, values), (low, high) in zip(numbers.items(), self.ranges, strict=True):
            if len(far := values[np.maximum(values - high, low - values) > FAR * (high - low)]):
                log.warning(
                    "%d row(s) have a %s such as %g, far from training's %g to %g",
                    *(len(far), name, far[0], low, high),
                )
            if name not in self.flagged and (empty := np.isnan(values).sum()):
                log.warning("%d row(s) have no %s, and get its mean", empty, name)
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
        marks = ", ".join(EMPTY[1:])
        log.warning("%d row(s) whose %s is empty (or %s) are left out", is_empty.sum(), name, marks)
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


def _categories(train: pd.DataFrame, name: str, *, is_listed: bool) -> list[str]:
    if not is_listed:
        _check_not_stray(train, name, "list it in DATA.CATEGORICAL")
    values = sorted(set(_as_text(train[name])))
    are_dates = pd.Series(values).str.fullmatch(_DATE).mean() > 0.5
    are_names = len(values) > max(20, len(train) / 2)
    if len(values) > MAX_CATEGORIES or (not is_listed and (are_dates or are_names)):
        remedy = ", or else in DATA.CATEGORICAL" if len(values) <= MAX_CATEGORIES else ""
        raise InputError(
            f"the column {name} looks like names or dates: it has {len(values):,} texts such as "
            f"{values[-1]!r} in {len(train):,} rows; list it in DATA.IGNORE{remedy}"
        )
    return values


def _check_spread(frame: pd.DataFrame, name: str) -> None:
    values = _numbers(frame, name)
    if 0 < np.nanstd(values) < LEAST_SPREAD * abs(mean := np.nanmean(values)):
        raise InputError(f"{name} varies too little around {mean:g} for float32; subtract that")


def _in_order(text: str) -> tuple[int, str]:
    return len(text) if text.isdigit() else 0, text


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
    """A code is the same whichever program wrote it: 7 or 7.0, TRUE or True."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.map("{:.15g}".format).where(cells.notna(), "").astype(object)
    plain = {
        text: text.lower().removesuffix(".0")
        for text in cells.unique()
        if re.fullmatch(r"(?i)true|false|-?\d+\.0", text)
    }
    return cells.map(lambda text: plain.get(text, text)) if plain else cells
