"""Finds the results in the paths that a user gives."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from relgraph.common.errors import InputError
from relgraph.report.sources.final_results import read_arrays, results_file
from relgraph.report.sources.part import Part
from relgraph.report.sources.run_folders import read_folders
from relgraph.report.sources.table import read_frame, read_report, read_table
from relgraph.runs.finding import SWEEPS
from relgraph.runs.folder import MANIFEST, RUN_DEPTH, walk
from relgraph.runs.record import Result

RESULTS_FILE, CURVES_FILE, TRIALS_FILE = "results.csv", "curves.csv.gz", "trials.csv"

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Result | list[Result]


def read_sources(sources: Sequence[Source]) -> list[Part]:
    batches, search = [], _Search()
    for source in (each for s in sources for each in (s if isinstance(s, list | tuple) else [s])):
        if isinstance(source, pd.DataFrame):
            batches.append(read_frame(source))
            continue
        path = Path(source.folder if isinstance(source, Result) else source).expanduser()
        if path.is_dir():
            if not search.finds_any(path):
                batches.append(_read_report_folder(path))
        elif arrays := results_file(path):
            search.arrays[arrays.resolve()] = None
        elif path.name in ("result.json", MANIFEST) and path.exists():
            search.finds_any(path.parent)
        else:
            batches.append(read_table(path))
    if search.arrays:
        batches.append(read_arrays(list(search.arrays)))
    if search.runs or search.out_dirs:
        batches.insert(0, read_folders(search.roots))
    return batches


def _read_report_folder(path: Path) -> Part:
    if not (path / RESULTS_FILE).exists():
        raise InputError(
            f"{path} holds no results; give an OUT_DIR, a table, or graph2nn's final_results"
        )
    return read_report(path / RESULTS_FILE, path / CURVES_FILE, path / TRIALS_FILE)


class _Search:
    """Dicts serve as ordered sets, since paths may overlap."""

    def __init__(self) -> None:
        self.roots: list[Path] = []
        self.runs: dict[Path, None] = {}
        self.out_dirs: dict[Path, None] = {}
        self.arrays: dict[Path, None] = {}

    def finds_any(self, path: Path) -> bool:
        root, found = path.resolve(), False
        self.roots.append(root)
        for above in root.parents[:RUN_DEPTH]:
            if (above / SWEEPS).is_dir():
                self.out_dirs[above] = None
        for folder, files in walk(root, strict=True):
            arrays = [file for name in files if (file := results_file(folder / name))]
            is_run = MANIFEST in files or (
                "result.json" in files and folder.name.startswith("seed")
            )
            has_plans = folder.name == SWEEPS and any(name.startswith("plan-") for name in files)
            self.arrays |= dict.fromkeys(arrays)
            if is_run:
                self.runs[folder] = None
            if has_plans:
                self.out_dirs[folder.parent] = None
            found = found or is_run or has_plans or bool(arrays)
        return found
