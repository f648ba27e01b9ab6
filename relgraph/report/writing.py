"""Writes a report's folder: the page, its figures and tables, the runs, and `summary.json`."""

import base64
import gzip
import json
import math
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.common.tables import FORMULA_START
from relgraph.report import conclusions
from relgraph.report.columns import as_difference, as_error, cost_columns
from relgraph.report.comparison import Comparison
from relgraph.report.document import notes_on, sections_of
from relgraph.report.page_tables import Table
from relgraph.report.results import Results
from relgraph.report.scaling import Scaling
from relgraph.report.sources.table import CURVES_FILE, RESULTS_FILE, TRIALS_FILE
from relgraph.report.tables import task_summary
from relgraph.runs.folder import FORMAT_VERSION, read_json
from relgraph.version import __version__

REPORT_FILE, SUMMARY_FILE = "report.html", "summary.json"
_OWN_FILE = r"(figures/|tables/)?[\w-]+(\.\w+)+"


@public
def write_report(results: Results, out: str | os.PathLike[str]) -> Path:
    """Write a report into a folder. An earlier report there is replaced, and no other file is.

    Args:
        results: What `read_results` returns.
        out: The folder for `report.html`, `summary.json`, the figures, the tables and the runs.

    Returns:
        The path of `report.html`.

    Example:
        >>> import pandas as pd
        >>> runs = pd.DataFrame({"graph": "ring", "train_seed": [1, 2], "top1_err": [7, 8]})
        >>> relgraph.analysis.write_report(relgraph.analysis.read_results(runs), "report").name
        'report.html'
    """
    out = Path(out).expanduser()
    earlier = _earlier_files(out)
    _check_replaceable(out, {REPORT_FILE, SUMMARY_FILE, RESULTS_FILE}, earlier, results.sources)
    files, summary = _files(results), summary_in(results)
    _check_replaceable(out, set(files), earlier, results.sources)

    def write(name: str, content: bytes) -> None:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(out / name) as file:
            file.write(content)

    def write_summary(names: set[str]) -> None:
        text = json.dumps(summary | {"files": sorted(names)}, indent=2)
        write(SUMMARY_FILE, f"{text}\n".encode())

    # The summary claims the files first, so that an interrupted report can be written again.
    write_summary(earlier | set(files))
    for name, content in files.items():
        write(name, content)
    for name in earlier - set(files):
        (out / name).unlink(missing_ok=True)
    write_summary(set(files))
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


def _files(results: Results) -> dict[str, bytes]:
    """Return the content of every file but the summary, by its path in the folder."""
    files, sections = {RESULTS_FILE: _csv(results.runs)}, sections_of(results)
    curves = results.curves.dropna(axis=1, how="all")
    if len(curves) > len(results.runs):
        files[CURVES_FILE] = gzip.compress(_csv(curves), compresslevel=6, mtime=0)
    if len(results.trials):
        files[TRIALS_FILE] = _csv(results.trials)
    for part in (part for section in sections for part in section.parts):
        if isinstance(part, Table):
            files[f"tables/{part.name}.md"] = part.to_markdown().encode()
            files[f"tables/{part.name}.tex"] = part.to_latex().encode()
        else:
            files |= {f"figures/{part.name}.png": part.png, f"figures/{part.name}.pdf": part.pdf}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.undefined = jinja2.StrictUndefined
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    texts = {"conclusion": conclusions.conclusion(results), "notes": notes_on(results)}
    page = environment.from_string(template).render(texts, sections=sections, version=__version__)
    return files | {REPORT_FILE: page.encode()}


def _csv(table: pd.DataFrame) -> bytes:
    """Return a CSV in which a spreadsheet takes no text for a formula."""
    texts = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**texts.replace(f"^(?={FORMULA_START})", "'", regex=True))
    text: str = table.to_csv(index=False, float_format="%.10g", lineterminator="\n")
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the mark.


def summary_in(results: Results) -> Any:
    """Return the content of `summary.json`, but for the list of files."""
    tasks = {
        task.name: task_summary(results, task)
        | {"score": task.score.name, "conclusion": conclusions.task_verdict(results, task)}
        | {"caveats": list(conclusions.task_caveats(task))}
        for task in results.all_tasks
    }
    summary = {
        "format_version": FORMAT_VERSION,
        "error": results.error or None,
        "conclusion": conclusions.conclusion(results)[0],
        "notes": notes_on(results),
        "comparisons": list(map(_comparison_summary, results.all_comparisons)),
        "scaling": list(map(_scaling_summary, results.with_curves)),
        "tasks": tasks,
    }
    return _plain(summary)


def _plain(value: Any) -> Any:
    """Return the value as JSON can hold it: None for NaN, infinity, or an interval of NaN."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple) and pd.isna(value[0]):
        return None
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if pd.isna(value) or value in (math.inf, -math.inf):
        return None
    return value.item() if isinstance(value, np.generic) else value


def _rows(table: pd.DataFrame, *fields: str) -> Any:
    """Return these fields of each row. An `interval` is made of the columns `low` and `high`."""
    for name in (name for name in fields if name.endswith("interval")):
        ends = table[[name.replace("interval", end) for end in ("low", "high")]].to_numpy(float)
        table = table.assign(**{name: list(map(tuple, np.sort(ends)))})
    return table[list(fields)].to_dict("records")


def _comparison_summary(comparison: Comparison) -> dict[str, Any]:
    score, orders, pairs = comparison.score, comparison.orders, comparison.tested_pairs
    models = comparison.models.reset_index(names="name").rename(columns={"error": "mean"})
    costs = models[cost_columns(models)].astype(float).round().astype("Int64")
    models = models.assign(**costs, **as_error(models[["mean", "low", "high"]], score))
    models["measured_on"] = models["measured_on"].replace("", None)
    pairs = pairs.assign(**as_difference(pairs.filter(regex="difference|low|high"), score))
    of_a_pair = ["a", "b", "difference", "interval", "verdict", "differs", "planned", "samples"]
    return {
        "name": comparison.name,
        "dataset": comparison.dataset,
        "metric": comparison.metric,
        "budget": comparison.budget,
        "score": score.name,
        "models": _rows(models, "name", "mean", "interval", "task", "graph", *costs, "measured_on"),
        "pairs": _rows(pairs, *of_a_pair, "test_interval", "beyond_test_set"),
        "leader_costs_more_than": list(comparison.cheaper_rivals.index),
        "leader_is_slower_than": list(comparison.faster_rivals.index),
        "untuned_order": orders and orders[0],
        "tuning_changed_order": orders and orders[0] != orders[1],
        "conclusion": conclusions.answer(comparison),
        "caveats": list(conclusions.comparison_caveats(comparison)),
    }


def _scaling_summary(scaling: Scaling) -> dict[str, Any]:
    points, curves = scaling.pareto(scaling.cost), scaling.curves.reset_index(names="name")
    curves["costs"] = curves[["cost_low", "cost_high"]].to_numpy().tolist()
    curves["floor"] = as_error(curves["floor"], scaling.score)
    curves["baseline"] = curves["baseline"].replace("", None)
    of_a_curve = ["name", "costs", "floor", "exponent", "exponent_interval", "baseline"]
    return {
        "name": scaling.name,
        "dataset": scaling.dataset,
        "metric": scaling.metric,
        "cost": scaling.column,
        "models": _rows(curves, *of_a_curve, "multiplier", "interval", "note"),
        "crossings": scaling.crossings.to_dict("records"),
        "pareto": _rows(points[points["on_front"]], "model", "task"),
        "conclusion": conclusions.gain(scaling),
    }
