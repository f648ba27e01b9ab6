"""Writes a report's folder."""

import base64
import gzip
import json
import os
import re
from importlib import resources
from pathlib import Path

import jinja2
import pandas as pd

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.common.tables import FORMULA_START
from relgraph.report.answers import comparison_summary
from relgraph.report.caveats import caveats
from relgraph.report.columns import type_of
from relgraph.report.conclusions import verdict
from relgraph.report.gains import scaling_summary, with_curves
from relgraph.report.output.document import Document, compose
from relgraph.report.output.markup import Table, as_latex, as_markdown
from relgraph.report.rankings import task_summary
from relgraph.report.results import Results, comparisons_of, tasks_of
from relgraph.report.sources.finding import CURVES_FILE, RESULTS_FILE, TRIALS_FILE
from relgraph.runs.folder import FORMAT_VERSION, read_json
from relgraph.version import __version__

REPORT_FILE, SUMMARY_FILE = "report.html", "summary.json"
_OWN_FILE = r"(figures/|tables/)?[\w-]+(\.\w+)+"


@public
def write_report(results: Results, out: str | os.PathLike[str]) -> Path:
    """Write `report.html` with its figures, tables and data into a folder, and return its path.

    An earlier report there is replaced. Any other file stays as it is.
    """
    out = Path(out).expanduser()
    earlier = _earlier_files(out)
    _check_replaceable(out, {REPORT_FILE, SUMMARY_FILE, RESULTS_FILE}, earlier, results.sources)
    document = compose(results)
    files = _files(results, document)
    _check_replaceable(out, set(files), earlier, results.sources)

    def write(name: str, content: bytes) -> None:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(out / name) as file:
            file.write(content)

    # The summary claims the files first, so that an interrupted report can be written again.
    summary = _summary(results, document)
    write(SUMMARY_FILE, _json(summary, earlier | set(files)))
    for name, content in files.items():
        write(name, content)
    for name in earlier - set(files):
        (out / name).unlink(missing_ok=True)
    write(SUMMARY_FILE, _json(summary, set(files)))
    return out / REPORT_FILE


def _earlier_files(out: Path) -> set[str]:
    try:
        listed = read_json(out / SUMMARY_FILE, ("files",))["files"]
    except InputError:
        return set()
    return {name for name in map(str, listed) if re.fullmatch(_OWN_FILE, name)} - {SUMMARY_FILE}


def _check_replaceable(
    out: Path, names: set[str], earlier: set[str], read: tuple[Path, ...]
) -> None:
    for folder in (out, *out.parents):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file; the report needs a folder")
    for name in sorted(names):
        is_own = name in earlier or (name == SUMMARY_FILE and earlier)
        if (out / name).resolve() in read:
            raise InputError(f"{out / name} is being analysed; write the report to another folder")
        if (out / name).exists() and not is_own:
            raise InputError(f"{out / name} is not of an earlier report; choose another folder")


def _files(results: Results, document: Document) -> dict[str, bytes]:
    files = {RESULTS_FILE: _csv(results.runs)}
    curves = results.curves.dropna(axis=1, how="all")
    if len(curves) > len(results.runs):
        files[CURVES_FILE] = gzip.compress(_csv(curves), compresslevel=6, mtime=0)
    if len(results.trials):
        files[TRIALS_FILE] = _csv(results.trials)
    for part in document.parts:
        if isinstance(part, Table):
            files[f"tables/{part.name}.md"] = as_markdown(part).encode()
            files[f"tables/{part.name}.tex"] = as_latex(part).encode()
        else:
            files |= {f"figures/{part.name}.png": part.png, f"figures/{part.name}.pdf": part.pdf}
    return files | {REPORT_FILE: _html(document).encode()}


def _csv(table: pd.DataFrame) -> bytes:
    texts = {
        name: table[name].str.replace(f"^(?={FORMULA_START})", "'", regex=True)
        for name in table
        if type_of(name) in (str, object) and not pd.api.types.is_numeric_dtype(table[name])
    }
    text: str = table.assign(**texts).to_csv(index=False, float_format="%.10g", lineterminator="\n")
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the mark.


def _html(document: Document) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.undefined = jinja2.StrictUndefined
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(document=document, version=__version__)


def _summary(results: Results, document: Document) -> dict[str, object]:
    tasks = {
        task.name: task_summary(task)
        | {"score": task.error, "conclusion": verdict(task), "caveats": caveats(task)}
        for task in tasks_of(results)
    }
    return {
        "format_version": FORMAT_VERSION,
        "error": results.error or None,
        "conclusion": document.conclusion[0],
        "notes": document.notes,
        "comparisons": list(map(comparison_summary, comparisons_of(results))),
        "scaling": list(map(scaling_summary, with_curves(results))),
        "tasks": tasks,
    }


def _json(summary: dict[str, object], files: set[str]) -> bytes:
    return (
        json.dumps(summary | {"files": sorted(files)}, indent=2, allow_nan=False) + "\n"
    ).encode()
