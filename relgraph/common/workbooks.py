"""A table's text, from a text file or from the one sheet of an `.xlsx` workbook."""

import csv
import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.files import MEGABYTE, check_file, read_text

MAX_UNPACKED_MEGABYTES = 32


def table_text(path: Path, max_megabytes: int, *, gzipped_too: bool = False) -> str:
    check_file(path, max_megabytes)
    with path.open("rb") as file:
        is_workbook = file.read(4) == b"PK\x03\x04"
    if not is_workbook:
        return read_text(path, max_megabytes, gzipped_too=gzipped_too)
    try:
        sheets = _filled_sheets(path)
    except Exception as error:  # A damaged one raises all manner of errors.
        raise InputError(f"{path} is no readable .xlsx workbook ({error}); use CSV") from None
    if len(sheets) > 1:
        raise InputError(f"{path} has the sheets {', '.join(sheets)}; keep one in each file")
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(next(iter(sheets.values()), ()))
    return text.getvalue()


def _filled_sheets(path: Path) -> dict[str, list[list[str]]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_MEGABYTES * MEGABYTE:
            raise ValueError(f"it unpacks to over {MAX_UNPACKED_MEGABYTES} MB, which is the limit")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        sheets = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs state a wrong size.
            sheets[sheet.title] = [list(map(_as_shown, row)) for row in sheet.iter_rows()]
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}


def _as_shown(cell: Any) -> str:
    if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * cell.value:.12g}%"
    return "" if cell.value is None else " ".join(str(cell.value).split())
