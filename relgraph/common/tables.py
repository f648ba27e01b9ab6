"""The one reader of tables: CSV and TSV (gzipped or not), .xlsx, Parquet and DataFrames.

`read_cells` gives every cell as text, for a caller that knows the type of each column and
converts it with `convert_cells`. `read_table` infers which columns hold numbers. Both find the
header below any title, skip blank rows, comments and repeated headers, and index the rows by
their line in the file. pandas is imported inside the functions, as it is slow to import.
"""

from __future__ import annotations

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from relgraph.common.errors import InputError, located, not_one_of
from relgraph.common.files import MEGABYTE, check_file, read_text

if TYPE_CHECKING:
    import pandas as pd

DELIMITERS = ("\t", ";", ",", "|", " ")
"""A space stands for any run of spaces and tabs."""
COMMENT_MARKS = ("#", "%")
EMPTY = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?")
FORMULA_START = r"'*[=+\-@\t\r]"
"""Text that a spreadsheet would run. It is written behind an apostrophe, and read without."""
MAX_TITLE_ROWS, MAX_CELLS, MAX_UNPACKED_MEGABYTES = 40, 100_000_000, 32

IsComment = Callable[[list[str], list[str]], bool]
"""A test of whether a row that starts with # or % is a comment, given it and the header."""


class Row(NamedTuple):
    line: int
    cells: list[str]


@lru_cache(maxsize=2**14)
def column_name(cell: str) -> str:
    """Return a name in snake case, so that `Graph Seed` and `# graph-seed` are one column."""
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def find_column(columns: Collection[str], name: str) -> str:
    """Return the column of this name, ignoring case and punctuation unless it is spelt exactly."""
    if name in columns:
        return name
    for column in columns:
        if column_name(column) == column_name(name) != "":
            return column
    raise InputError(f"the column {not_one_of(name, columns)}")


def with_decimal_point(cell: str) -> str:
    """Respell a spreadsheet's `0,125` or `12,5 %` so that Python can read it."""
    if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?\s*%?", cell):
        cell = cell.replace(",", ".")
    return re.sub(r"^([-+]?[\d.]+)\s*%$", r"\1e-2", cell)


def as_number(cell: str) -> float | None:
    """Return a cell's number or None. A comma marks decimals, 5% is 0.05, and true is 1."""
    try:
        return float(cell)
    except ValueError:
        with suppress(ValueError):
            return float(with_decimal_point(cell.replace("\N{MINUS SIGN}", "-")))
    return {"true": 1.0, "false": 0.0}.get(cell.lower())


def convert_cells(cells: pd.Series, convert: Callable[[str], Any]) -> pd.Series:
    """Convert each distinct cell of a column once, adding its line to any `InputError`."""
    import pandas as pd

    codes, distinct = pd.factorize(cells.to_numpy(object))
    values: list[Any] = []
    try:
        for cell in distinct:
            values.append(convert(cell))
    except InputError as error:
        place = place_of(cells, codes == len(values))
        raise InputError(f"{place}, {cells.name}: {error}") from None
    return pd.Series(values).take(codes).set_axis(cells.index)


def place_of(cells: pd.Series | pd.DataFrame, is_meant: Any) -> str:
    """Return the place, such as `line 7`, of the first cell for which `is_meant` is true."""
    return f"{cells.index.name or 'row'} {cells.index[np.argmax(is_meant)]}"


def _has_no_numbers(cells: list[str], header: list[str]) -> bool:
    return all(as_number(cell) is None for cell in cells[1:])


def read_cells(
    source: Path | pd.DataFrame,
    known: Collection[str],
    aliases: Mapping[str, str],
    max_megabytes: int,
    is_comment: IsComment = _has_no_numbers,
) -> pd.DataFrame:
    """Return a table's cells as stripped text, with "" for an empty one.

    Columns are renamed by `column_name` and then by `aliases`. The header is the early row that
    names the most `known` columns; a file that names none gives no rows. A known column that is
    there twice is refused, and the caller checks for those that are missing. The index is named
    `line`, or `row` for Parquet and DataFrames, whose named index becomes a column. Errors name
    the file.
    """

    def rename(cell: str) -> str:
        return aliases.get(column_name(cell), column_name(cell))

    if isinstance(source, Path) and source.suffix.lower() != ".parquet":
        text = table_text(source, max_megabytes)
        with located(source):
            delimiter, header = _find_header(text, DELIMITERS, known, rename)
            if set(map(rename, header.cells)).isdisjoint(known):
                text = ""
            table = read_body(text, delimiter, header, is_comment)
    else:
        frame = _read_parquet(source, max_megabytes) if isinstance(source, Path) else source
        frame = frame.reset_index(drop=not any(frame.index.names)).rename_axis("row")
        frame.index += int(isinstance(source, Path))
        table = frame.astype(object).where(frame.notna(), "").map(lambda cell: str(cell).strip())
    table.columns = [rename(str(column)) for column in table.columns]
    with located(source if isinstance(source, Path) else "the DataFrame"):
        _check_distinct(table.columns[table.columns.isin(list(known))])
    return table


def _check_distinct(names: pd.Index) -> None:
    if names.has_duplicates:
        raise InputError(f"two columns are named {names[names.duplicated()][0]}; rename one")


def table_text(path: Path, max_megabytes: int) -> str:
    """Return the text of a file, unpacked if need be, or a workbook's sheet with tabs."""
    check_file(path, max_megabytes)
    with path.open("rb") as file:
        is_workbook = file.read(4) == b"PK\x03\x04"
    if not is_workbook:
        return read_text(path, max_megabytes, gzipped_too=True)
    try:
        sheets = _filled_sheets(path)
    except Exception as error:  # A damaged workbook raises all manner of errors.
        raise InputError(f"{path} is no readable .xlsx workbook ({error}); use CSV") from None
    if len(sheets) > 1:
        raise InputError(f"{path} has the sheets {', '.join(sheets)}; keep one in each file")
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(next(iter(sheets.values()), ()))
    return text.getvalue()


def _filled_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Return the cells of each sheet as shown. `pd.read_excel` would turn 12% into 0.12."""
    import openpyxl

    def as_shown(cell: Any) -> str:
        if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
            return f"{100 * cell.value:.12g}%"
        return "" if cell.value is None else " ".join(str(cell.value).split())

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_MEGABYTES * MEGABYTE:
            raise ValueError(f"it unpacks to over {MAX_UNPACKED_MEGABYTES} MB, which is the limit")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        sheets = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs state a wrong size.
            sheets[sheet.title] = [list(map(as_shown, row)) for row in sheet.iter_rows()]
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}


def _read_parquet(path: Path, max_megabytes: int) -> pd.DataFrame:
    import pandas as pd

    check_file(path, max_megabytes)
    try:
        from pyarrow import parquet

        sizes = parquet.read_metadata(path)
        if sizes.num_rows * sizes.num_columns > MAX_CELLS:
            raise ValueError(f"the limit is {MAX_CELLS:,} cells")
        return pd.read_parquet(path)
    except ImportError:
        raise InputError(f"{path}: Parquet needs the parquet extra: pip install pyarrow") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that hold anything, of any length, without the empty cells at their ends."""
    if delimiter == " ":
        text = text.replace("\t", " ")
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    # A quote that is never closed swallows the last line, which is added to reveal that.
    reader = csv.reader(chain(lines, ["\0"]), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == ["\0"]:
                return
            if cells and cells[-1].endswith("\0"):
                raise csv.Error("a quote is never closed")
            cells = list(map(str.strip, cells))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} cannot be split into cells ({error})") from None


def _find_header(
    text: str, delimiters: Iterable[str], known: Iterable[str], rename: Callable[[str], str]
) -> tuple[str, Row]:
    """Return the delimiter and the early row that name the most known columns, or the widest."""
    early, names = text[: text.find("\n", 30_000) + 1 or None], set(known)
    candidates = []
    for delimiter in delimiters:
        with suppress(InputError):  # A wrong delimiter can leave a quote open.
            for row in islice(split_rows(early, delimiter), MAX_TITLE_ROWS):
                candidates.append((delimiter, row))

    def merit(candidate: tuple[str, Row]) -> tuple[int, bool, int]:
        delimiter, (_, cells) = candidate
        return len(names.intersection(map(rename, cells))), delimiter != " ", len(cells)

    return max(candidates, key=merit, default=(",", Row(1, [])))


def read_body(
    text: str, delimiter: str, header: Row, is_comment: IsComment = _has_no_numbers, **options: Any
) -> pd.DataFrame:
    """Return the rows below `header` as text, indexed by line, and refuse a row that is too long.

    `options` go to `pd.read_csv`, and may let it parse some columns as numbers.
    """
    import pandas as pd

    width, names = len(header.cells), list(map(column_name, header.cells))

    def is_data(cells: list[str]) -> bool:
        if cells[0].startswith(COMMENT_MARKS) and is_comment(cells, header.cells):
            return False
        if len(cells) < 3 or as_number(cells[0]) is not None:  # The class Y is not the header y.
            return cells != header.cells
        return list(map(column_name, cells)) != names

    rows = (r for r in split_rows(text, delimiter) if r.line > header.line and is_data(r.cells))
    first = list(islice(rows, 1))
    table = None
    if first:
        body = text.split("\n", first[0].line - 1)[-1]
        with suppress(InputError, pd.errors.ParserError):
            body = _blank_other_lines(body, delimiter, names, is_data)
            table = _parse_lines(body, delimiter, width, first[0].line, options)
    if table is None:  # A row is too long or takes several lines, which pandas cannot place.
        cells = {}
        for row in chain(first, rows):
            if len(row.cells) > width:
                raise InputError(
                    f"line {row.line} has {len(row.cells)} cells under {width} column names; "
                    "if commas part the cells, write decimals with a point"
                )
            cells[row.line] = row.cells + [""] * (width - len(row.cells))
        table = pd.DataFrame(cells.values(), list(cells), range(width), dtype=object)
    return table.set_axis(header.cells, axis=1).rename_axis("line")


def _blank_other_lines(
    body: str, delimiter: str, names: list[str], is_data: Callable[[list[str]], bool]
) -> str:
    """Empty the lines that hold no data. Only those that look like none are split to check."""

    def checked(line: re.Match[str]) -> str:
        has_data = any(is_data(row.cells) for row in split_rows(line[0], delimiter))
        return line[0] if has_data else "\n"

    header_start = r"(?:[^\w\n]|_)+".join(re.findall(r"[^\W_]+", " ".join(names))[:3]) or "$"
    return re.sub(rf"(?im)\n[^\w\n#%]*+(?:[#%]|$|{header_start}).*", checked, body)


def _parse_lines(
    body: str, delimiter: str, width: int, first_line: int, options: dict[str, Any]
) -> pd.DataFrame | None:
    """Parse text that has one row on each filled line, or return None if it has not."""
    import pandas as pd

    # Before version 3.1, pandas rounds the last digit of a float wrongly unless asked.
    is_old = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    exact = {"float_precision": "round_trip"} if is_old else {}
    # A first row of zeros fixes the width, and keeps pandas from making booleans of words.
    data = f"{delimiter.join('0' * width)}\n{body}\n".encode()
    table = pd.read_csv(
        io.BytesIO(data),
        sep=r"\s+" if delimiter == " " else delimiter,
        header=None,
        skipinitialspace=True,
        keep_default_na=False,
        low_memory=False,
        **exact,
        **(options or {"dtype": object}),
    )[1:]
    line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    lines = first_line + np.flatnonzero(np.diff(line_ends) > 1)
    if len(lines) != len(table):
        return None
    if not options:
        table = pd.DataFrame(np.frompyfunc(str.strip, 1, 1)(table.to_numpy()), dtype=object)
    return table.set_axis(lines)


class NumberFormat(NamedTuple):
    """Which columns of a table may hold numbers, and how those are written."""

    decimal: str = "auto"
    """The decimal mark: `point`, `comma`, or `auto` to tell it from the cells."""
    texts: tuple[str, ...] = ()
    """The columns that stay text, as codes such as 1.10 must."""
    numbers: tuple[str, ...] | None = None
    """If given, the only columns that may hold numbers."""
    usual: str = ""
    """The decimal mark to assume where the cells allow both."""

    def are_text(self, columns: Iterable[str]) -> list[bool]:
        listed = set(map(column_name, self.texts if self.numbers is None else self.numbers))
        return [(column_name(name) in listed) == (self.numbers is None) for name in columns]


_MARKS = {"point": (".", ","), "comma": (",", ".")}
"""The characters that mark decimals and thousands."""
_NUMBER = r"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{1}]\d{{3}})+|\d+)(?:[{0}]\d*)?|[{0}]\d+)(?:e[-+]?\d+)?%?"
_NUMBERS = {name: re.compile(r"(?!0\d+$)" + _NUMBER.format(*_MARKS[name])) for name in _MARKS}
_GAP = "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NARROW NO-BREAK SPACE}]"
_SIGNS = re.compile(rf"[$€£¥]|(?<!\d){_GAP}|{_GAP}(?!\d)|{_GAP}(?=\d{{3}}(?!\d))")
_ACCOUNTANTS_MINUS = re.compile(r"^(?:\(([\d.,%]+)\)|([\d.,]+)-)$")


def read_table(
    path: Path, wanted: Sequence[str], style: NumberFormat, max_megabytes: int
) -> pd.DataFrame:
    """Return a file's table as `infer_types` does. Its header must have the `wanted` columns."""
    if path.suffix.lower() == ".parquet":
        frame = _read_parquet(path, max_megabytes).reset_index(drop=True).rename_axis("row")
        frame.index += 1
        with located(path):
            return infer_types(frame, style)
    text = table_text(path, max_megabytes)
    with located(path):
        delimiter, header = _find_header(text, ",;\t|", map(column_name, wanted), column_name)
        if not header.cells:
            raise InputError("it is empty")
        for name in wanted:
            find_column(header.cells, name)
        table, decimal = _read_plain_numbers(text, delimiter, header, style)
        if table is None:
            table = read_body(text, delimiter, header, _is_lone_remark)
        _check_no_totals(table)
        if not decimal:
            has_points = delimiter == "," or path.suffix.lower() == ".xlsx"
            decimal = _decimal_mark(table, style, has_points)
        return infer_types(table, style._replace(decimal=decimal))


def _is_lone_remark(cells: list[str], header: list[str]) -> bool:
    return cells[0].startswith("#") and len(cells) == 1 < len(header)


def _read_plain_numbers(
    text: str, delimiter: str, header: Row, style: NumberFormat
) -> tuple[pd.DataFrame | None, str]:
    """Let pandas parse the columns of plain numbers, which is ten times as fast as reading text.

    Return the table, or None where the spelling of those numbers matters, and the decimal mark
    if it is settled.
    """
    asked = style.decimal if style.decimal in _MARKS else ""
    has_commas = delimiter != "," and re.search(r"\d,\d", text[:30_000])
    mark = asked or ("comma" if has_commas else "point")
    if _has_telling_zeros(text, delimiter):
        return None, asked
    table = read_body(
        text,
        delimiter,
        header,
        _is_lone_remark,
        dtype=dict.fromkeys(np.flatnonzero(style.are_text(header.cells)).tolist(), object) or None,
        na_values=[*EMPTY, *map(str.upper, EMPTY), "NaN"],
        decimal=_MARKS[mark][0],
    )
    floats = table.select_dtypes(float).to_numpy(float)
    if np.isinf(floats).any():
        return None, asked
    if asked or not floats.size:
        return table, asked
    # 1.234 may be thousands, but 0.5 and 1.2345 may not.
    sizes = np.abs(floats[:1000])
    is_decimal = (sizes % 1 > 0) & ((sizes < 1) | (sizes > 1000) | (sizes.round(3) != sizes))
    if is_decimal.any() and all(mark in marks for _, marks in _marked_numbers(table, style)):
        return table, mark
    return None, ""


def _has_telling_zeros(text: str, delimiter: str) -> bool:
    """Return whether a cell may be a code such as 007, or -0, which pandas would read as 0."""
    data = np.frombuffer(f"{text}\n".encode(), np.uint8)
    is_gap = (data <= ord('"')) | (data == ord(delimiter))
    is_padding = is_gap[:-2] & (data[2:] - ord("0") < 10)
    is_signed = (data[:-2] == ord("-")) & is_gap[2:]
    return bool(((data[1:-1] == ord("0")) & (is_padding | is_signed)).any())


def _check_no_totals(table: pd.DataFrame) -> None:
    for _, cells in table.select_dtypes(exclude="number").items():
        for line, cell in cells.tail(20).items():
            is_sum = re.fullmatch(r"(?i)(grand )?totals?:?|sum|summe", str(cell).strip())
            if is_sum and (cells.str.strip() == cell.strip()).sum() == 1:
                raise InputError(
                    f"line {line} holds totals; remove it, and any others below the data"
                )


def _bare(cell: str) -> str:
    """Drop currency signs and gaps. Between digits a gap must mark thousands, unlike in 5'10."""
    cell = _SIGNS.sub("", cell.strip().lower().replace("\N{MINUS SIGN}", "-"))
    return _ACCOUNTANTS_MINUS.sub(r"-\1\2", cell)


def _marked_numbers(table: pd.DataFrame, style: NumberFormat) -> Iterator[tuple[str, list[str]]]:
    """Yield each number with a point or a comma in it, and the decimal marks that it allows."""
    table = table.select_dtypes(exclude="number")
    for (_, cells), is_text in zip(table.items(), style.are_text(table.columns), strict=True):
        for cell in () if is_text else map(str, cells.unique()):
            if "." in cell or "," in cell:
                bare = _bare(cell)
                if marks := [mark for mark in _MARKS if _NUMBERS[mark].fullmatch(bare)]:
                    yield bare, marks


def _decimal_mark(table: pd.DataFrame, style: NumberFormat, has_points: bool) -> str:
    """Return the decimal mark that most cells need, or "" if none has a mark."""
    votes, either = dict.fromkeys(_MARKS, 0), []
    for cell, marks in _marked_numbers(table, style):
        if len(marks) == 1:
            votes[marks[0]] += 1
        else:
            either.append(cell)
    if votes["point"] != votes["comma"]:
        return max(votes, key=votes.__getitem__)
    if either and has_points and "," not in "".join(either):
        return "point"
    if either and not style.usual:
        raise InputError(
            f"{either[0]} may be thousands or a decimal; set DATA.DECIMAL, or predict's "
            "--decimal, to point or comma"
        )
    return style.usual


def infer_types(frame: pd.DataFrame, style: NumberFormat) -> pd.DataFrame:
    """Return a table whose columns hold floats if all their cells are numbers, and else text.

    An empty cell is NaN or "". `attrs` has the `decimal` mark, the count of `unnamed` columns
    that were left out, and for each column that mostly has numbers its first `stray` cell.
    """
    import pandas as pd

    names = pd.Index([_tidy(name) for name in frame.columns], dtype=object)
    is_named = np.array([not re.fullmatch(r"|Unnamed: \d+", name) for name in names], bool)
    frame = frame.set_axis(names, axis=1).loc[:, is_named]
    _check_distinct(frame.columns)
    mark = style.decimal if style.decimal in _MARKS else ""
    columns, stray = {}, {}
    for (name, cells), is_text in zip(frame.items(), style.are_text(frame.columns), strict=True):
        if pd.api.types.is_any_real_numeric_dtype(cells.dtype) and not is_text:
            columns[name] = cells.to_numpy(float, na_value=np.nan)
            continue
        if pd.api.types.infer_dtype(cells) != "string":
            cells = cells.astype(object).map(str, na_action="ignore")
        codes, distinct = pd.factorize(cells)
        texts = [*map(_tidy, distinct.tolist()), ""]  # A missing cell has the code -1.
        texts = ["" if text.lower() in EMPTY else text for text in texts]
        columns[name] = pd.Series(np.array(texts, object)[codes], frame.index, dtype=object)
        if is_text:
            continue
        numbers = [_as_quantity(text, mark or "point") for text in texts]
        values = np.array(numbers, float)[codes]
        is_other = np.array([number is None for number in numbers], bool)[codes]
        if not is_other.any():
            columns[name] = values
        elif (~np.isnan(values)).sum() > is_other.sum():
            stray[name] = f"{place_of(cells, is_other)} has {cells.iloc[is_other.argmax()]!r}"
    table = pd.DataFrame(columns, frame.index, copy=False)
    table.attrs = {"stray": stray, "unnamed": int((~is_named).sum()), "decimal": mark}
    return table


def _tidy(cell: object) -> str:
    return unicodedata.normalize("NFC", str(cell).strip())


def _as_quantity(cell: str, decimal: str) -> float | None:
    """Return a number such as `$1,200.50`, NaN for an empty cell, and None for text or `007`."""
    if cell in ("", "-"):
        return np.nan
    bare = _bare(cell)
    if not _NUMBERS[decimal].fullmatch(bare):
        return None
    point, thousands = _MARKS[decimal]
    number = float(bare.replace(thousands, "").replace(point, ".").rstrip("%"))
    return number / 100 if bare.endswith("%") else number
