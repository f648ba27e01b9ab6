"""Finds runs on disk: the folder of a run that is wanted, and the records below a path."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.config.variants import Variant
from relgraph.runs import migrate
from relgraph.runs.folder import MANIFEST, RUN_DEPTH, RunFolder, read_json, walk
from relgraph.runs.identity import (
    DIGEST_LENGTH,
    START_KEYS,
    RunSpec,
    Settings,
    Tuning,
    differences,
    digest_of,
    folder_name,
    model_digest,
    task_digest,
)
from relgraph.runs.record import RunRecord, read_settings, state_of

log = logging.getLogger(__name__)

SWEEPS = "sweeps"
"""The folder of an `OUT_DIR` that holds the sweeps' plans."""


class ModelFolder(NamedTuple):
    """Where the seeds of one model lie: in `path`, unless they were trained `elsewhere`."""

    path: Path
    elsewhere: Mapping[int, Path]

    def run(self, seed: int) -> RunFolder:
        return RunFolder(self.elsewhere.get(seed, self.path) / f"seed{seed}")


class TaskFolder:
    """The folder of one task, which holds `<variant>-<digest>/seed<n>` for each run.

    The digest alone finds a model, so a graph may be renamed. A run whose settings do not give
    its folder's digest, as after a migration, is found by its record instead.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._tried: set[RunFolder] = set()
        self.scan()

    @classmethod
    def path_of(cls, run: RunSpec) -> Path:
        return Path(run.fit.given.out_dir, folder_name(run.task))

    def scan(self) -> None:
        """Look at what the folder holds now."""
        self._incomplete: dict[RunFolder, tuple[Settings, set[str]]] = {}
        self._by_name: dict[str, Path] = {}
        self._by_record: dict[str, dict[int, Path]] = defaultdict(dict)
        for model in sorted(self.path.glob("*-" + "?" * DIGEST_LENGTH)):
            self._add(model)

    def _add(self, model: Path) -> None:
        named, runs = model.name[-DIGEST_LENGTH:], []
        for folder in RunFolder.all_below(model, 1):
            try:
                settings, seed, unrecorded = read_settings(folder)
                is_current = migrate.is_current(read_json(folder.manifest, ()))
            except InputError:  # It is reported when it is wanted.
                continue
            runs.append((model_digest(settings), seed))
            if unrecorded and folder not in self._tried:
                self._incomplete[folder] = settings, unrecorded
            if is_current and runs == [(named, seed)]:  # Reading every seed would be slow.
                break
        if all(digest == named for digest, _ in runs):
            self._by_name[named] = model
            return
        # Its name is taken by other runs, so new ones of that digest need another folder.
        self._by_name.setdefault(
            named, model.with_name(model.name.replace(named, digest_of(named)))
        )
        for digest, seed in runs:
            self._by_record[digest][seed] = model

    def model(self, run: RunSpec) -> ModelFolder:
        """Return the folder of a model's seeds, which need not exist yet."""
        trial = f"-trial{run.tuning.trial}" if run.tuning.trial else ""
        usual = self.path / f"{folder_name(run.fit.variant.name)}{trial}-{run.digest}"
        return ModelFolder(
            self._by_name.get(run.digest, usual), self._by_record.get(run.digest, {})
        )

    def incomplete_runs(self, run: RunSpec) -> list[RunFolder]:
        """Return the runs of this family and data that did not record all that `run` does."""
        return [
            folder
            for folder, (settings, unrecorded) in self._incomplete.items()
            if unrecorded & run.settings.keys()
            and all(settings[name] == run.settings[name] for name in ("MODEL.TYPE", "data"))
        ]

    def take_incomplete(self, run: RunSpec) -> list[RunFolder]:
        """Return those runs, and leave them out from now on."""
        folders = self.incomplete_runs(run)
        self._tried.update(folders)
        return folders


def check_belongs_to(folder: RunFolder, run: RunSpec) -> None:
    """Refuse a folder that holds another run than this one."""
    if not folder.manifest.exists():
        if folder.result.exists() or folder.checkpoints.exists():
            raise InputError(f"{folder.manifest} is missing; restore it, or move the folder away")
        return
    settings, seed, _ = read_settings(folder)
    different = differences(settings | {"the seed": seed}, run.settings | {"the seed": run.seed})
    if different:
        raise InputError(
            f"{folder.path} holds another run ({different}); it is left as it is; set another "
            "TASK or OUT_DIR"
        )


def note_on_similar_run(folder: RunFolder, run: RunSpec) -> str | None:
    """Say how a new run differs from the latest one of the same variant and seed, if any."""
    name = folder.path.parent.name[:-DIGEST_LENGTH]
    others = [
        RunFolder(model / folder.path.name)
        for model in folder.path.parents[1].iterdir()
        if model.name[:-DIGEST_LENGTH] == name and model != folder.path.parent
    ]
    try:
        started = (other for other in others if other.manifest.exists())
        latest = max(started, key=lambda other: other.manifest.stat().st_mtime)
        different = differences(read_settings(latest)[0], run.settings)
    except ValueError:  # There is none, or it is damaged.
        return None
    return (
        f"this is a new run; {latest.path} stays as it is ({different}). "
        "TRAIN.WEIGHTS can start a run from another's weights"
    )


@dataclass
class FoundRecords:
    """The records below some paths, with what sweeps skipped and what could not be read."""

    records: list[RunRecord] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    errors: dict[Path, str] = field(default_factory=dict)


@public
def read_records(*paths: str | os.PathLike[str]) -> list[RunRecord]:
    """Read the record of every run in or below some folders, also of those still to be trained.

    Args:
        paths: Run folders, `OUT_DIR`s, or any folders in or above those.

    Returns:
        A record for each run. A run that serves several tasks of a sweep has one for each.

    Example:
        >>> config = relgraph.load_config("digits/mlp", "OPTIM.MAX_EPOCH 1 LOG_DEST file")
        >>> results = relgraph.train(config)
        >>> [(record.variant.role, record.seed) for record in relgraph.read_records("runs")]
        [('graph', 1)]
    """
    roots = [Path(path).expanduser() for path in paths]
    if missing := [root for root in roots if not root.is_dir()]:
        raise InputError(f"there is no folder {missing[0]}")
    found = find_records(roots)
    for error in found.errors.values():
        log.warning("%s", error)
    return found.records


def find_records(paths: Sequence[Path], depth: float = math.inf) -> FoundRecords:
    """Read the runs below the paths, and those that sweeps have planned to put there."""
    roots = [path.resolve() for path in paths]
    out_dirs = [above for root in roots for above in root.parents[:RUN_DEPTH]]
    started = []
    for root in roots:
        for folder, files in walk(root, depth, strict=depth == math.inf):
            if MANIFEST in files or ("result.json" in files and folder.name.startswith("seed")):
                started.append(folder)
            elif folder.name == SWEEPS:
                out_dirs.append(folder.parent)
    found = FoundRecords()
    for out_dir in dict.fromkeys(out_dirs):
        try:
            plans = _read_plans(out_dir)
        except InputError as error:
            found.errors[out_dir] = f"runs that have not started are unknown: {error}"
            continue
        tasks = [task for plan in plans for task in plan["tasks"]]
        found.records += planned_records(out_dir, tasks, roots)
        if any(out_dir.is_relative_to(root) for root in roots):
            found.skipped += _still_skipped(plans)
    planned = {record.folder.path for record in found.records}
    for path in dict.fromkeys(started):
        if path not in planned:
            try:
                found.records.append(RunRecord.read(RunFolder(path)))
            except InputError as error:
                found.errors[path] = f"a run cannot be read, and is not counted: {error}"
    return found


def _read_plans(out_dir: Path) -> list[dict[str, Any]]:
    files = sorted((out_dir / SWEEPS).glob("plan-*.json"), key=os.path.getmtime)
    return migrate.plans([read_json(file, ("tasks",)) for file in files], out_dir)


def _still_skipped(plans: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return why sweeps left models out. The latest sweep of a task has the last word on it."""
    reasons: list[str] = []
    for plan in plans:
        labels = [task["label"] for task in plan["tasks"]]
        labels += [reason.partition(": ")[0] for reason in plan["skipped"]]
        reasons = [reason for reason in reasons if reason.partition(": ")[0] not in labels]
        reasons += plan["skipped"]
    return reasons


def planned_records(
    out_dir: Path, tasks: Iterable[Mapping[str, Any]], within: Sequence[Path] = ()
) -> list[RunRecord]:
    """Return a record for each run of the plans' tasks. Of overlapping plans, the last counts."""
    if any(out_dir.is_relative_to(root) for root in within):
        within = ()
    records = {}
    for task in tasks:
        own = list(_task_records(out_dir, task, within))
        # The runs that have started know best what the task is made of.
        finals = [record for record in own if record.settings and not record.tuning.trial]
        start = {name: value for name, value in task["settings"].items() if name in START_KEYS}
        for record in own:
            shared = record.task_settings
            if finals and (record.tuning.trial or not record.settings):
                shared = finals[0].task_settings
            elif record.tuning.trial:
                shared = task["settings"]
            shared = {n: v for n, v in shared.items() if n not in START_KEYS} | start
            key = record.folder, task_digest(shared)
            records[key] = replace(record, task_settings=shared, label=task["label"])
    return list(records.values())


def _task_records(
    out_dir: Path, task: Mapping[str, Any], within: Sequence[Path]
) -> Iterator[RunRecord]:
    for model in task["models"]:
        variant = Variant(**model["variant"])
        for seed in model["seeds"]:
            folder = RunFolder(out_dir / model["folder"] / f"seed{seed}")
            if within and not any(folder.path.is_relative_to(root) for root in within):
                continue
            error = None
            if folder.manifest.exists() or folder.result.exists():
                try:
                    yield replace(RunRecord.read(folder), variant=variant)
                    continue
                except InputError as caught:
                    error = caught
            state, tuning = state_of(folder), Tuning(model["trial"])
            record = RunRecord(
                folder, task["name"], variant, seed, *state, task["settings"], tuning
            )
            yield record.failed(error) if error else record
