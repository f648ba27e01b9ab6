"""A table's columns as numbers or as text, however a spreadsheet saved it."""

import io
import logging
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from relgraph.common.errors import InputError, located, not_one_of
from relgraph.common.files import check_file, file_version
from relgraph.common.tables import MAX_TITLE_ROWS, Row, column_name, split_rows, table_text

log = logging.getLogger(__name__)

MAX_MEGABYTES, MAX_CELLS = 256, 100_000_000
EMPTY = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?")
_GAP = "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NARROW NO-BREAK SPACE}]"
_SIGNS = rf"[$€£¥]|(?<!\d){_GAP}|{_GAP}(?!\d)|{_GAP}(?=\d{{3}}(?!\d))"
"""Between digits, a gap must mark thousands: 5'10 is no number."""
_ACCOUNTANTS_MINUS = r"^(?:\(([\d.,%]+)\)|([\d.,]+)-)$"
_SUM = r"(?i)(grand )?totals?:?|sum|summe"
_NUMBER = r"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{1}]\d{{3}})+|\d+)(?:[{0}]\d*)?|[{0}]\d+)(?:e[-+]?\d+)?%?"
_MARKS = {"point": (".", ","), "comma": (",", ".")}
"""For decimals, and for thousands."""


class Reading(NamedTuple):
    """How cells become numbers. Codes such as 007 or 1.10 must stay as they are spelt."""

    decimal: str = "auto"
    texts: tuple[str, ...] = ()
    numbers: tuple[str, ...] | None = None
    """A trained model's. Then all other columns are text."""
    usual: str = ""
    """The mark of the training rows, for cells that may be either."""

    def is_text(self, name: str) -> bool:
        if self.numbers is None:
            return column_name(name) in map(column_name, self.texts)
        return column_name(name) not in map(column_name, self.numbers)


def read_cells(path: Path, wanted: Sequence[str], reading: Reading) -> pd.DataFrame:
    """Indexed by line. `wanted` are columns by which the header is known."""
    check_file(path, MAX_MEGABYTES)
    table = _read(path, file_version(path), tuple(wanted), reading)
    if unnamed := table.attrs["unnamed"]:
        log.warning("%s: %d column(s) without a name are left out", path, unnamed)
    return table


@lru_cache(maxsize=3)
def _read(path: Path, version: object, wanted: tuple[str, ...], reading: Reading) -> pd.DataFrame:
    """Cached, as each task of a sweep asks for its shape."""
    if path.suffix.lower() == ".parquet":
        with located(path):
            return as_cells(_parquet(path), reading)
    text = table_text(path, MAX_MEGABYTES, gzipped_too=True)
    with located(path):
        delimiter, header = _header(text, wanted)
        texts = _texts(text, delimiter, header)
        if reading.decimal == "auto":
            has_points = delimiter == "," or path.suffix.lower() == ".xlsx"
            reading = reading._replace(decimal=_decimal_mark(texts, reading, has_points))
        return as_cells(texts, reading)


def _parquet(path: Path) -> pd.DataFrame:
    try:
        from pyarrow import parquet
    except ImportError:
        raise InputError("Parquet needs the parquet extra: pip install pyarrow") from None
    try:
        sizes = parquet.read_metadata(path)
        if sizes.num_rows * sizes.num_columns > MAX_CELLS:
            raise ValueError(f"the limit is {MAX_CELLS:,} cells")
        frame = pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise InputError(f"it cannot be read as Parquet: {error}") from None
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def _header(text: str, wanted: Sequence[str]) -> tuple[str, Row]:
    """The early row that names the most wanted columns; failing that, the widest."""
    early, names = (
        "\n".join(text.split("\n", 2 * MAX_TITLE_ROWS)[:-1] or [text]),
        set(map(column_name, wanted)),
    )
    rows = [(mark, row) for mark in ",;\t|" for row in split_rows(early, mark) if row.cells[1:]]
    rows = rows or [(",", row) for row in split_rows(early, ",")]
    if not rows:
        raise InputError("it is empty")
    found = max(
        rows, key=lambda x: (len(names & set(map(column_name, x[1].cells))), len(x[1].cells))
    )
    for name in wanted:
        column_in(found[1].cells, name)
    return found


def column_in(columns: Sequence[str], name: str) -> str:
    """Case and punctuation matter only where they tell two columns apart."""
    alike = [own for own in columns if own == name] or [
        own for own in columns if column_name(own) == column_name(name) != ""
    ]
    if not alike:
        raise InputError(f"the column {not_one_of(name, columns)}")
    return alike[0]


def _texts(text: str, delimiter: str, header: Row) -> pd.DataFrame:
    body, width = text.split("\n", header.line - 1)[-1], len(header.cells)
    body = re.sub(rf"(?m)[ {re.escape(delimiter)}]+$", "", body)
    options = {"keep_default_na": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        table = pd.read_csv(
            io.StringIO("\n" * (header.line - 1) + body),
            sep=delimiter,
            names=range(width),
            dtype=str,
            **options,
        )
    except pd.errors.ParserError as error:
        reason = str(error).rpartition("error: ")[2].strip()
        raise InputError(
            f"{reason}; if commas part the cells, write decimals with a point"
        ) from None
    table = table.fillna("").apply(lambda column: column.str.strip())
    table.index = pd.RangeIndex(1, len(table) + 1, name="line")
    rows = table[header.line :]
    filled = (rows != "").sum(axis=1)
    is_note = (filled == 1) & rows[0].str.startswith("#") & (width > 1)
    rows = rows[(filled > 0) & ~is_note & (rows != table.loc[header.line]).any(axis=1)]
    for line, cells in rows.tail(MAX_TITLE_ROWS).iterrows():
        is_rare = [(rows[n] == cells[n]).sum() == 1 for n in cells.index[cells.str.fullmatch(_SUM)]]
        if any(is_rare):
            raise InputError(f"line {line} holds totals; remove it, and any others below the data")
    return rows.set_axis(header.cells, axis=1)


def _bare(cells: pd.Series) -> pd.Series:
    cells = cells.str.lower().str.replace("\N{MINUS SIGN}", "-")
    cells = cells.str.replace(_SIGNS, "", regex=True)
    return cells.str.replace(_ACCOUNTANTS_MINUS, r"-\1\2", regex=True)


def _is_number(bare: pd.Series, decimal: str) -> pd.Series:
    """Leading zeros mark a code."""
    return bare.str.fullmatch(_NUMBER.format(*_MARKS[decimal])) & ~bare.str.fullmatch(r"0\d+")


def _decimal_mark(texts: pd.DataFrame, reading: Reading, has_points: bool) -> str:
    """`1.234` may be either, so the cells that can be only one decide. Empty if none has a mark."""
    own = [cells.drop_duplicates() for name, cells in texts.items() if not reading.is_text(name)]
    cells = _bare(pd.concat(own or [pd.Series(dtype=str)], ignore_index=True))
    marked = cells[cells.str.contains("[.,]")]
    point, comma = (_is_number(marked, decimal) for decimal in _MARKS)
    if (points := (point & ~comma).sum()) != (commas := (comma & ~point).sum()):
        return "point" if points > commas else "comma"
    either = marked[point & comma]
    if has_points and len(either) and not either.str.contains(",").any():
        return "point"
    if len(either) and not reading.usual:
        raise InputError(
            f"{either.iloc[0]} may be thousands or a decimal; set DATA.DECIMAL, or predict's "
            "--decimal, to point or comma"
        )
    return reading.usual


def as_cells(frame: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """A column holds floats if all its cells are numbers, and otherwise text.

    `attrs["stray"]` names a cell that is no number, in each column that mostly has numbers.
    """
    names = pd.Index(map(str, frame.columns)).str.strip().str.normalize("NFC")
    is_index = names.str.fullmatch(r"|Unnamed: \d+")
    frame = frame.set_axis(names, axis=1).loc[:, ~is_index]
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise InputError(f"two columns are named {twice[0]}; rename one")
    mark = reading.decimal if reading.decimal in _MARKS else ""
    columns, stray = {}, {}
    for name, cells in frame.items():
        is_text = reading.is_text(name)
        if pd.api.types.is_any_real_numeric_dtype(cells) and not is_text:
            columns[name] = cells.to_numpy(float, na_value=np.nan)
            continue
        codes, distinct = pd.factorize(cells.astype(object).where(cells.notna(), "").astype(str))
        texts = pd.Series(distinct, dtype=str).str.strip().str.normalize("NFC")
        texts = texts.mask(texts.str.lower().isin(EMPTY), "")
        is_number = _is_number(bare := _bare(texts.replace("-", "")), mark or "point")
        is_other = ~is_number & ~texts.isin(["", "-"])
        if not (is_text or is_other.any()):
            columns[name] = _numbers(bare, mark or "point")[codes]
            continue
        columns[name] = texts.to_numpy(object)[codes]
        others = is_other.to_numpy()[codes]
        if not is_text and is_number.to_numpy()[codes].sum() > others.sum():
            first = others.argmax()
            stray[name] = (
                f"{frame.index.name or 'row'} {frame.index[first]} has {cells.iloc[first]!r}"
            )
    table = pd.DataFrame(columns, frame.index)
    table.attrs = {"stray": stray, "unnamed": int(is_index.sum()), "decimal": mark}
    return table


def _numbers(bare: pd.Series, decimal: str) -> np.ndarray:
    point, thousands = _MARKS[decimal]
    plain = bare.str.replace(thousands, "").str.replace(point, ".").str.rstrip("%")
    numbers = plain.replace("", "nan").to_numpy(object).astype(float)
    return np.asarray(np.where(bare.str.endswith("%"), numbers / 100, numbers))
