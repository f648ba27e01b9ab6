"""The typed columns of a results table, however a person or a spreadsheet saved it."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pandas as pd

from relgraph.common.errors import InputError, located
from relgraph.common.tables import (
    COMMENT_MARKS,
    FORMULA_START,
    as_number,
    column_name,
    column_names,
    find_header,
    split_rows,
    table_text,
    with_decimal_point,
)
from relgraph.config.schema import KEYS
from relgraph.report.columns import COLUMNS, PREFIXES, key_columns, type_of
from relgraph.report.scores import USERS_LOSS, USERS_SCORE, is_percent, is_score

Types = Mapping[str, type]

MAX_MEGABYTES = 128
ALIASES = {"seed": "train_seed", "name": "graph", "top_1_err": "top1_err", "top_5_err": "top5_err"}
ALIASES |= {column_name(name): name for name in key_columns(KEYS)}

_EMPTY = ("", "na", "n/a", "#n/a", "<na>", "none", "null", "-", "nan")
_TRUE = ("true", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar")
_FALSE = ("false", "no", "n", "falsch", "faux", "falso", "onwaar", "")


def read_cells(path: Path, more: Types = MappingProxyType({})) -> tuple[pd.DataFrame, list[str]]:
    """The known columns and some `more`, indexed by line, and the names of the others."""
    text = table_text(path, MAX_MEGABYTES, gzipped_too=True)
    with located(path):
        delimiter, header = find_header(text, COLUMNS, ALIASES)
        width, lines, rows = len(header.cells), [], []
        for row in split_rows(text, delimiter):
            is_comment = row.cells[0].startswith(COMMENT_MARKS) and all(
                as_number(cell) is None for cell in row.cells[1:]
            )
            is_header = column_name(row.cells[-1]) == header.cells[-1] and (
                column_names(row, ALIASES) == header.cells
            )
            if row.line <= header.line or is_comment or is_header:
                continue
            if len(row.cells) > width:
                raise InputError(
                    f"line {row.line} has {len(row.cells)} cells under {width} column names; "
                    "if commas part the cells, write decimals with a point"
                )
            lines.append(row.line)
            rows.append(row.cells + [""] * (width - len(row.cells)))
        return _typed(pd.DataFrame(rows, lines, header.cells, dtype=object), "line", more)


def frame_cells(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """A DataFrame gets the checks of a file."""
    frame = frame.reset_index(drop=not any(frame.index.names))
    texts = frame.astype(object).where(frame.notna(), "").map(lambda cell: str(cell).strip())
    texts.columns = [ALIASES.get(name, name) for name in map(column_name, map(str, frame))]
    return _typed(texts, "row", {})


def _typed(texts: pd.DataFrame, unit: str, more: Types) -> tuple[pd.DataFrame, list[str]]:
    names = list(texts.columns)
    known = [name for name in names if type_of(name) or name in more]
    if repeated := [name for name in known if names.count(name) > 1]:
        raise InputError(f"two columns are named {repeated[0]}; keep one")
    table = pd.DataFrame(index=texts.index)
    for name in known:
        read, values = _reader(name, more.get(name) or type_of(name)), {}
        for line, cell in texts[name].drop_duplicates().items():
            try:
                values[cell] = read(cell)
            except InputError as error:
                raise InputError(f"{unit} {line}, {name}: {error}") from None
        table[name] = texts[name].map(values)
    return table, [name for name in names if name and name not in known]


def _reader(column: str, kind: type | None) -> Callable[[str], Any]:
    if column.endswith((USERS_LOSS, USERS_SCORE)):
        return partial(_score, _loss)
    if key_columns([column]) and KEYS[column].type is float:
        return with_decimal_point
    readers: dict[Any, Callable[[str], Any]] = {bool: _truth, int: _whole_number, float: _number}
    if is_score(column):
        return partial(_score, _percentage if is_percent(column) else _number)
    return readers.get(kind, _text)


def _score(read: Callable[[str], float], cell: str) -> float:
    """Infinite for what a run that diverged leaves."""
    return math.inf if cell.lower() in ("nan", "inf", "infinity") else read(cell)


def _loss(cell: str) -> float:
    """A table may hold anything beside its errors, and still be read for those."""
    number = as_number(cell)
    return number if number is not None and math.isfinite(number) else math.nan


def _text(cell: str) -> str:
    text = cell[1:] if re.match("'" + FORMULA_START, cell) else cell
    return unicodedata.normalize("NFC", text)


def _truth(cell: str) -> bool:
    if cell.lower() in _TRUE + _FALSE:
        return cell.lower() in _TRUE
    if as_number(cell) not in (0, 1):
        raise InputError(f"{cell!r} is neither true nor false")
    return bool(as_number(cell))


def _number(cell: str) -> float:
    if cell.lower() in _EMPTY:
        return math.nan
    number = None if cell.lower() in _TRUE + _FALSE else as_number(cell)
    if number is None:
        raise InputError(f"{cell!r} is not a number")
    return number if math.isfinite(number) else math.nan


def _percentage(cell: str) -> float:
    number = _number(cell.removesuffix("%").strip())
    if number < 0 or number > 100:
        raise InputError(f"{cell} is not a percentage from 0 to 100")
    return number


def _whole_number(cell: str) -> float:
    """As a float, which can be missing."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise InputError(f"{cell} may be thousands or a decimal; write it in digits only")
    if re.fullmatch(r"[1-9]\d{0,2}([., '\N{NARROW NO-BREAK SPACE}])\d{3}(\1\d{3})*", cell):
        cell = re.sub(r"\D", "", cell)
    unit = PREFIXES.get(cell[-1:])
    number = round(_number(cell[:-1]) * unit, 3) if unit and cell[0].isdigit() else _number(cell)
    if not (math.isnan(number) or (number.is_integer() and 0 <= number < 2**53)):
        raise InputError(f"{cell} is not a whole number from 0 to 2^53")
    return number
