"""Tables with a target column, as data for regression or classification.

An `Encoding` is learnt from the training rows, turns columns into features and targets, and is
stored with the run so that prediction reads new rows in the same way.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relgraph.common import tables
from relgraph.common.errors import InputError, located
from relgraph.common.files import check_file, file_version
from relgraph.common.problems import CLASSIFICATION, NEXT_TOKEN, REGRESSION, SEGMENTATION, Problem
from relgraph.common.tables import EMPTY, NumberFormat, find_column, infer_types, place_of
from relgraph.datasets.dataset import Dataset, Request, Split, of_splits, split_files

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

ENDINGS = (".csv", ".tsv", ".parquet", ".xlsx", ".csv.gz")
MAX_MEGABYTES, MAX_CATEGORIES, MAX_VALUES = 256, 1000, 1_000_000_000


def read_table_files(request: Request) -> Dataset:
    """Return the data set in one table, or in a folder that has a table for each split."""
    if not request.target:
        raise InputError("a table needs DATA.TARGET, the name of the column to predict")
    files, style, frames = split_files(request, ENDINGS), _number_format(request), []
    for file in files:
        frames.append(_read_file(file, (request.target,), style))
        style = style._replace(usual=frames[0].attrs["decimal"])
    return _dataset(frames, request, files)


def frame_dataset(frame: pd.DataFrame, request: Request, origin: Path) -> Dataset:
    """Return the data set in a DataFrame, which messages call `origin`."""
    return _dataset([infer_types(frame, _number_format(request))], request, [origin])


def _number_format(request: Request) -> NumberFormat:
    if request.encoding:
        return Encoding(**request.encoding).number_format(request.decimal, with_target=True)
    classes = [request.target] if request.problem == CLASSIFICATION else []
    return NumberFormat(request.decimal, (*request.ignored, *request.categorical, *classes))


def _read_file(path: Path, wanted: tuple[str, ...], style: NumberFormat) -> pd.DataFrame:
    check_file(path, MAX_MEGABYTES)
    table = _read_cached(file_version(path), path, wanted, style, MAX_MEGABYTES)
    if unnamed := table.attrs["unnamed"]:
        log.warning("%s: %d column(s) without a name are left out", path, unnamed)
    return table


@lru_cache(maxsize=3)  # Each task of a sweep asks for the shape of its data.
def _read_cached(version: object, *arguments: Any) -> pd.DataFrame:
    return tables.read_table(*arguments)


def _dataset(frames: list[pd.DataFrame], request: Request, origins: list[Path]) -> Dataset:
    """Encode the tables. The first holds the training rows, or a trained model's test rows."""
    for number, (frame, origin) in enumerate(zip(frames, origins, strict=True)):
        with located(origin):
            name = find_column(frame.columns, request.target)
            is_empty = frame[name].isna() | (frame[name] == "")
            if is_empty.all():
                raise InputError(f"no row has a {name}")
        if is_empty.any():
            message = "%d row(s) whose %s is empty (or %s) are left out"
            log.warning(message, is_empty.sum(), name, ", ".join(EMPTY[1:]))
        frames[number] = frame[~is_empty]
    with located(origins[0]):
        if request.encoding:
            encoding = Encoding(**request.encoding)
        else:
            encoding = Encoding.for_target(frames[0], request)
            if len(frames) == 1:
                rows = Split(np.arange(len(frames[0]))[:, None], encoding.targets(frames[0]))
                parts = rows.split_off(request, "rows")
                frames = [frames[0].iloc[part.inputs[:, 0]] for part in parts]
                origins = origins * 2
            encoding = encoding.with_features(frames, request)
    splits = []
    for frame, origin in zip(frames, origins, strict=True):
        with located(origin):
            splits.append(Split(encoding.features(frame), encoding.targets(frame)))
    classes, targets = tuple(encoding.classes or [encoding.target]), splits[0].labels
    shape = splits[0].inputs.shape[1:]
    problem = Problem(encoding.problem, "rows", shape, target_dtype=str(targets.dtype))
    dataset = of_splits(splits, classes, request, origins[0])
    share = np.bincount(dataset.test.strata).max() / len(dataset.test)
    if encoding.classes and share > 0.8:
        log.warning("always answering the commonest class errs on only %.2f%%", 100 - 100 * share)
    return replace(dataset, problem=problem, encoding=encoding._asdict())


class Encoding(NamedTuple):
    """How a table's columns become features and targets."""

    target: str
    problem: str
    classes: list[str]  # None are listed if the target is a quantity.
    numbers: list[str]  # Each of these columns gives one feature.
    flagged: list[str]  # Those of `numbers` with empty training cells also give a 0 or 1.
    categories: dict[str, list[str]]  # The values of each column of text, to encode one-hot.
    ranges: list[list[float]]  # The least and the largest training value of each of `numbers`.
    decimal: str  # The training file's mark: `point`, `comma`, or "" if no cell had one.

    @classmethod
    def for_target(cls, frame: pd.DataFrame, request: Request) -> Encoding:
        """Return an encoding that knows the problem and its classes, but no features yet."""
        name = find_column(frame.columns, request.target)
        is_listed = name in (find_column(frame.columns, each) for each in request.categorical)
        is_asked = is_listed and request.problem == "auto"
        problem = CLASSIFICATION if is_asked else _problem(frame, name, request.problem)
        classes = []
        if problem == CLASSIFICATION or (frame[name].dtype != float and problem != REGRESSION):
            texts = set(_as_text(frame[name]))
            classes = sorted(texts, key=lambda text: (len(text) if text.isdigit() else 0, text))
        else:
            _check_spread(frame, name)
        spellings = Counter(map(str.lower, classes))
        if alike := [each for each in classes if spellings[each.lower()] > 1]:
            log.warning("%s differ only in case, and are different classes", ", ".join(alike[:4]))
        if frame[name].nunique() < 2 or len(classes) > MAX_CATEGORIES:
            limit = f"from 2 to {MAX_CATEGORIES:,} classes" if classes else "more than one value"
            raise InputError(f"the target {name} must have {limit}, not {frame[name].nunique():,}")
        return cls(name, problem, classes, [], [], {}, [], frame.attrs["decimal"])

    def with_features(self, frames: list[pd.DataFrame], request: Request) -> Encoding:
        """Return this encoding with the features of the first frame, sorted by column name."""
        train, numbers, flagged, ranges, categories = frames[0], [], [], [], {}
        ignored = {find_column(train.columns, name) for name in request.ignored}
        listed = {find_column(train.columns, name) for name in request.categorical}
        for name in sorted(set(train) - {self.target} - ignored):
            cells = train[name]
            if cells.nunique(dropna=False) < 2:
                log.warning("the column %s is the same in all training rows; it is left out", name)
            elif cells.dtype == float:
                _check_spread(train, name)
                numbers.append(name)
                ranges.append([cells.min().item(), cells.max().item()])
                if cells.hasnans:
                    flagged.append(name)
            else:
                categories[name] = _categories(train, name, is_listed=name in listed)
        width = len(numbers) + len(flagged) + sum(map(len, categories.values()))
        if not 0 < width * sum(map(len, frames)) <= MAX_VALUES:
            raise InputError(f"it gives {width:,} features; need 1 to {MAX_VALUES:,} values in all")
        return self._replace(numbers=numbers, flagged=flagged, categories=categories, ranges=ranges)

    def number_format(self, decimal: str, *, with_target: bool = False) -> NumberFormat:
        target = [self.target] if with_target and not self.classes else []
        return NumberFormat(decimal, numbers=(*self.numbers, *target), usual=self.decimal)

    def read(self, given: Path | pd.DataFrame, decimal: str = "auto") -> pd.DataFrame:
        """Return new rows, typed as the training rows were. They need no target."""
        if isinstance(given, Path):
            return _read_file(given, (*self.numbers, *self.categories), self.number_format(decimal))
        is_typed = "stray" in given.attrs
        return given if is_typed else infer_types(given, self.number_format(self.decimal))

    def features(self, frame: pd.DataFrame) -> NDArray[np.float32]:
        """Return a row of unscaled features for each row, with NaN for an empty number."""
        numbers = {name: _numbers(frame, name) for name in self.numbers}
        for (name, values), (low, high) in zip(numbers.items(), self.ranges, strict=True):
            if len(far := values[np.maximum(values - high, low - values) > 10 * (high - low)]):
                message = "%d row(s) have a %s such as %g, far from training's %g to %g"
                log.warning(message, len(far), name, far[0], low, high)
            if name not in self.flagged and (empty := np.isnan(values).sum()):
                log.warning("%d row(s) have no %s, and get its mean", empty, name)
        parts: list[Any] = [*numbers.values(), *(np.isnan(numbers[name]) for name in self.flagged)]
        for name, known in self.categories.items():
            codes, unseen = _encode(frame, name, known)
            if len(unseen):
                message = "%d row(s) have a %s that training never saw, such as %r; it is ignored"
                log.warning(message, len(unseen), name, unseen.iloc[0])
            parts.append(codes[:, None] == np.arange(len(known)))
        return np.column_stack([np.asarray(part, np.float32) for part in parts])

    def targets(self, frame: pd.DataFrame) -> NDArray[Any]:
        """Return each row's quantity, or the index of its class."""
        if not self.classes:
            return _numbers(frame, self.target).astype(np.float32)
        codes, unseen = _encode(frame, self.target, self.classes)
        if len(unseen):
            place = place_of(frame, codes < 0)
            raise InputError(f"{place} has the class {unseen.iloc[0]!r}, which training never saw")
        return codes


def _encode(frame: pd.DataFrame, name: str, known: list[str]) -> tuple[NDArray[Any], pd.Series]:
    """Return each cell's index in `known`, or -1, and the cells that are not in it."""
    import pandas as pd

    texts = _as_text(frame[find_column(frame.columns, name)])
    codes = np.asarray(pd.Index(known, dtype=object).get_indexer(texts), np.int64)
    return codes, texts[codes < 0]


def _problem(frame: pd.DataFrame, name: str, asked: str) -> str:
    """Return the problem that was asked for, or for `auto` the one that the target implies."""
    if asked in (NEXT_TOKEN, SEGMENTATION):
        raise InputError(f"a table is for regression or classification, not DATA.PROBLEM {asked}")
    if asked != "auto":
        return asked
    values = frame[name]
    if values.dtype != float:
        _check_not_stray(frame, name, "set DATA.PROBLEM classification")
        return CLASSIFICATION
    if (values % 1).any() or values.nunique() > 100:
        return REGRESSION
    if values.nunique() <= 2:
        return CLASSIFICATION
    raise InputError(
        f"the target {name} has {values.nunique()} whole numbers, which may be classes or a "
        "quantity; set DATA.PROBLEM to classification or regression"
    )


def _categories(train: pd.DataFrame, name: str, *, is_listed: bool) -> list[str]:
    if not is_listed:
        _check_not_stray(train, name, "list it in DATA.CATEGORICAL")
    values = sorted(set(_as_text(train[name])))
    dates = [value for value in values if re.fullmatch(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*", value)]
    are_names = len(values) > max(20, len(train) / 2)
    if len(values) > MAX_CATEGORIES or (
        not is_listed and (2 * len(dates) > len(values) or are_names)
    ):
        remedy = ", or else in DATA.CATEGORICAL" if len(values) <= MAX_CATEGORIES else ""
        raise InputError(
            f"the column {name} looks like names or dates: it has {len(values):,} texts such as "
            f"{values[-1]!r} in {len(train):,} rows; list it in DATA.IGNORE{remedy}"
        )
    return values


def _check_spread(frame: pd.DataFrame, name: str) -> None:
    values = _numbers(frame, name)
    mean = np.nanmean(values)
    if 0 < np.nanstd(values) < 1e-5 * abs(mean):  # That leaves under a hundred distinct values.
        raise InputError(f"{name} varies too little around {mean:g} for float32; subtract that")


def _check_not_stray(frame: pd.DataFrame, name: str, remedy: str) -> None:
    if stray := frame.attrs["stray"].get(name):
        raise InputError(f"{name} holds numbers, but {stray}; mend that, or {remedy}")


def _numbers(frame: pd.DataFrame, name: str) -> NDArray[np.float64]:
    """Return a column's numbers, and refuse text and what is too large for float32."""
    name = find_column(frame.columns, name)
    cells = frame[name]
    if cells.dtype != float:
        stray = frame.attrs["stray"].get(name) or f"it has {cells[cells != ''].iloc[0]!r}"
        raise InputError(f"{name} must hold numbers, but {stray}")
    values = np.asarray(cells, float)
    is_huge = np.abs(values) > np.finfo(np.float32).max
    if is_huge.any():
        raise InputError(f"{name} is {values[is_huge][0]} in {place_of(cells, is_huge)}")
    return values


def _as_text(cells: pd.Series) -> pd.Series:
    """Spell each code alike whichever program wrote it, as 7 or 7.0, TRUE or True."""
    if cells.dtype == float:
        return cells.map("{:.15g}".format).where(cells.notna(), "").astype(object)
    codes = filter(re.compile(r"(?i)true|false|-?\d+\.0").fullmatch, cells.unique())
    plain = {text: text.lower().removesuffix(".0") for text in codes}
    return cells.map(lambda text: plain.get(text, text)) if plain else cells
