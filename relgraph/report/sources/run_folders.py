"""Reads run folders, and the plans that say which runs a sweep still lacks."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from relgraph.common.errors import InputError
from relgraph.config.schema import CONTROLS
from relgraph.config.tree import KEYS
from relgraph.report.columns import BASELINE
from relgraph.report.scores import score_names, scores_in
from relgraph.report.sources.naming import graph_names, task_columns, varied_keys
from relgraph.report.sources.part import Part
from relgraph.report.sources.stored_model import UNVERIFIED, StoredModel
from relgraph.report.sources.tuned_runs import tuning_columns
from relgraph.runs.contents import CONTENT_KEYS, stored_contents
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import digest_of, model_digest
from relgraph.runs.plans import planned_runs, planned_tasks, skipped_in
from relgraph.runs.robustness_errors import Robustness
from relgraph.runs.states import State, evaluations_in, state_of
from relgraph.runs.tasks import SEARCH_KEYS, Settings

MAX_SKIPPED = 50
_INPUTS = (*CONTENT_KEYS, "TRAIN.WEIGHTS")
_FITTING_KEYS = (*SEARCH_KEYS, "TRAIN.AUTO_MATCH", "RGRAPH.DIM_LIST", "RGRAPH.DIM_FIRST")


def read_folders(folders: list[Path], out_dirs: list[Path], within: list[Path]) -> Part:
    """Of what was planned in the `out_dirs`, only the runs `within` the given paths count."""
    reader = _Reader()
    for out_dir in out_dirs:
        reader.add_plans(out_dir, within)
    for folder in folders:
        reader.add_unplanned(folder)
    return reader.batch()


def read_listing(out_dir: Path, tasks: list[dict[str, Any]], skipped: list[str]) -> Part:
    """The runs of one sweep, whatever else its folder holds."""
    reader = _Reader()
    reader.add_listing(out_dir, tasks, skipped, [out_dir])
    return reader.batch()


class _Reader:
    def __init__(self) -> None:
        self.tasks: dict[str, Settings] = {}
        self.members: dict[str, dict[Path, None]] = defaultdict(dict)
        """A baseline's folder can serve several tasks."""
        self.runs: dict[Path, dict[str, Any]] = {}
        self.curves: dict[Path, list[dict[str, float]]] = {}
        self.models: dict[object, StoredModel] = {}
        self.trial_folders: set[Path] = set()
        self.notes: list[str] = []
        self.data_notes: dict[str, None] = {}

    def add_plans(self, out_dir: Path, within: list[Path]) -> None:
        try:
            tasks, skipped = planned_tasks(out_dir), skipped_in(out_dir)
        except InputError as error:
            self.notes.append(
                f"Runs that have not started are unknown, as a plan is lost: {error}."
            )
        else:
            is_whole = any(out_dir.is_relative_to(root) for root in within)
            self.add_listing(out_dir, tasks, skipped if is_whole else [], within)

    def add_listing(
        self, out_dir: Path, tasks: list[dict[str, Any]], skipped: list[str], within: list[Path]
    ) -> None:
        self.notes += [f"Skipped {reason}." for reason in skipped[:MAX_SKIPPED]]
        if len(skipped) > MAX_SKIPPED:
            self.notes.append(f"{len(skipped) - MAX_SKIPPED:,} more were skipped; see the plans.")
        trials = {out_dir / path for task in tasks for path, _ in task.get("trials", ())}
        self.trial_folders |= trials
        folders = map(RunFolder, trials)
        if due := sum(not (folder.result.exists() or folder.pruned.exists()) for folder in folders):
            self.notes.append(f"{due:,} of {len(trials):,} trials have not ended.")
        for task in tasks:
            paths = []
            for name, graph, role, seed in planned_runs(task):
                path = out_dir / name
                if any(path.is_relative_to(root) for root in within):
                    planned = {"graph": graph, "role": role, "train_seed": seed}
                    planned["digest"] = path.parent.name.rpartition("-")[2]
                    self.runs[path] = planned | (self.runs.get(path) or self._read(path))
                    paths.append(path)
            self._join_planned(task["settings"], paths)

    def _join_planned(self, settings: Settings, paths: list[Path]) -> None:
        """What a run was made of counts, whatever the plan says. The unstarted follow the first."""
        models = {path: self.runs[path]["model"] for path in paths if "model" in self.runs[path]}
        for path in paths:
            model = models.get(path) or next(iter(models.values()), None)
            made_of = model.task_settings if model else settings
            self._join(settings | {n: made_of[n] for n in _INPUTS if n in made_of}, path)

    def add_unplanned(self, path: Path) -> None:
        if path in self.runs or path in self.trial_folders:
            return
        if RunFolder(path).is_trial:
            self.notes.append("Trials have no test scores, and count only through final runs.")
        elif "model" in (run := self._read(path)):
            self.runs[path] = run
            self._join(run["model"].task_settings, path)

    def _join(self, settings: Settings, path: Path) -> None:
        key = digest_of(sorted(settings.items()))
        self.tasks[key] = settings
        self.members[key][path] = None

    def _read(self, path: Path) -> dict[str, Any]:
        folder = RunFolder(path)
        state, record = state_of(folder)
        place = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        run = {"status": state.in_report, "folder": place, "place": place}
        if not (folder.manifest.exists() or folder.result.exists()):
            return run | ({"folder": ""} if state is State.NOT_STARTED else {})
        if state is State.FAILED and folder.result.exists():
            self.notes.append(f"A run cannot be read, and is not counted: {record['error']}.")
        try:
            return run | self._recorded(folder, record)
        except InputError as error:
            self.notes.append(f"A run cannot be read, and is not counted: {error}.")
            return run | {"status": "failed"}

    def _recorded(self, folder: RunFolder, result: dict[str, Any]) -> dict[str, Any]:
        manifest = folder.read_manifest()
        settings = {n: v for n, v in manifest["settings"].items() if n not in CONTENT_KEYS}
        settings |= stored_contents(folder, manifest)
        digest, weights = model_digest(settings), manifest.get("initial_weights")
        if (key := (folder.path.parent, digest, weights, "task" in result)) not in self.models:
            self.models[key] = StoredModel.read(folder, settings, weights, result)
        self.data_notes.update(dict.fromkeys(manifest["data"].get("notes", ())))
        model = self.models[key]
        try:
            evaluations = evaluations_in(folder)
        except InputError as error:
            evaluations = []
            self.notes.append(f"A learning curve is left out: {error}.")
        names, examples = score_names(data := manifest["data"]), data.get("examples", "images")
        lead = {"ranked_by": next(iter(names.values()))} if "scores" in data else {}
        names |= {"epoch": "epoch", "step": "step"}
        self.curves[folder.path] = [scores_in(evaluation, names) for evaluation in evaluations]
        machine = "{device_name}, {precision}, {ranks} rank(s)"
        return {
            "model": model,
            "digest": digest,
            "graph": model.name,
            "role": model.role,
            "train_seed": manifest["train_seed"],
            **model.columns,
            **scores_in(result if "epoch" in result else (evaluations or [{}])[-1], names),
            **lead,
            **tuning_columns(folder, settings, names),
            **{name: result[name] for name in ("acts", "train_flops") if name in result},
            "robustness": self._robustness(folder),
            "test_images": result.get(f"test_{examples}"),
            "train_seconds": result.get("total_train_seconds"),
            "machine": machine.format(**result["hardware"]) if "hardware" in result else "",
        }

    def _robustness(self, folder: RunFolder) -> list[Robustness]:
        try:
            return Robustness.all_in(folder)
        except InputError as error:
            self.notes.append(f"A run's errors on corrupted images are left out: {error}.")
            return []

    def _add_robustness(self, rows: list[dict[str, Any]]) -> None:
        """A column means one thing: studies of one name count only with its commonest settings."""
        by_column = defaultdict(list)
        for row in rows:
            for study in row.pop("robustness", ()):
                by_column[row["dataset"], study.mean_column].append((row, study))
        for (_, column), studies in by_column.items():
            ((usual, count),) = Counter(digest_of(s.protocol) for _, s in studies).most_common(1)
            for row, study in studies:
                row |= study.columns() if digest_of(study.protocol) == usual else {}
            if others := len(studies) - count:
                self.notes.append(f"{column} is left out for {others} run(s) with other settings.")

    def _adopt_baselines(self) -> None:
        """How widths are searched for does not bear on a dense model that is at the budget."""
        alike = defaultdict(list)
        for key, settings in self.tasks.items():
            core = sorted(item for item in settings.items() if item[0] not in _FITTING_KEYS)
            alike[digest_of(core)].append(key)
        for keys in alike.values():
            dense = {
                key: {p: None for p in self.members[key] if self.runs[p]["role"] == BASELINE}
                for key in keys
            }
            donors, lacking = [k for k in keys if dense[k]], [k for k in keys if not dense[k]]
            if len(donors) == 1 and lacking:
                for key in lacking:
                    self.members[key] |= dense[donors[0]]
                if self.members[donors[0]] == dense[donors[0]]:
                    del self.members[donors[0]], self.tasks[donors[0]]

    def _note_inputs(self) -> None:
        self.notes += [f"Of the data: {note}." for note in self.data_notes]
        known = {task["MODEL.TYPE"] for task in self.tasks.values() if "model" in task}
        for task in self.tasks.values():
            if task["MODEL.TYPE"] in known and "model" not in task:
                self.notes.append(
                    f"Some runs of {task['MODEL.TYPE']} do not say which code they had, and were "
                    "not found to have that of later runs; they are a task of their own."
                )
            if task["TRAIN.WEIGHTS"].endswith(UNVERIFIED):
                self.notes.append(
                    f"Some runs started from parts of {task['TRAIN.WEIGHTS']}, which is gone or "
                    "has changed; it is not known that all had the same weights."
                )

    def batch(self) -> Part:
        self._note_inputs()
        self._adopt_baselines()
        given_names = {m.task_settings["TASK"]: m.task_name for m in self.models.values()}
        tasks = task_columns(self.tasks, given_names)
        varied = varied_keys(self.tasks.values())
        values = {
            key: {name: task.get(name, KEYS[name].default) for name in varied}
            for key, task in self.tasks.items()
        }
        rows: list[tuple[Path, dict[str, Any]]] = [
            (path, values[key] | self.runs[path] | tasks[key] | {"task_key": key})
            for key, paths in self.members.items()
            for path in paths
        ]
        self._add_robustness([row for _, row in rows])
        graphs = {}
        for (_, row), name in zip(rows, graph_names([row for _, row in rows]), strict=True):
            row["graph"] = name
            if row["role"] in CONTROLS:
                row["control_of"] = "".join(name.rsplit(f"-{row['role']}", 1))
            if model := row.pop("model", None):
                graphs[name] = model.graphs
        curves = pd.DataFrame(
            {"run": number} | evaluation
            for number, (path, _) in enumerate(rows)
            for evaluation in self.curves.get(path, ())
        )
        studies = {
            (row["task"], row["graph"], row["tune_repeat"]): (number, row.pop("trials"))
            for number, (_, row) in enumerate(rows)
            if "trials" in row
        }
        trials = pd.DataFrame({"run": run} | t for run, each in studies.values() for t in each)
        runs = pd.DataFrame(row for _, row in rows)
        return Part(runs, curves, graphs, list(dict.fromkeys(self.notes)), trials=trials)
