"""Turns what earlier releases stored into today's form as it is read. It rewrites none of it.

No other module knows these formats. Version 2 did not record users' code, the shapes of their
data or the number of ranks. Version 1 also lacked the names of classes, all but a sample of a
large image folder, and what a user's model computes. What cannot be recovered is listed as
`unrecorded`, and `trainer.adopt` may later find it out by repeating a part of the run.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from relgraph.common.errors import InputError
from relgraph.common.files import read_text
from relgraph.common.problems import IMAGE_CLASSIFICATION, Problem, Score, scoring_record
from relgraph.config.schema import CONTROLS
from relgraph.fitting.fitted import graph_facts
from relgraph.graphs.graph import Graph
from relgraph.models.families import FAMILIES, is_zoo
from relgraph.models.plans import ModelSpec
from relgraph.runs.folder import FORMAT_VERSION, Damaged, RunFolder, read_json, write_json
from relgraph.runs.identity import (
    WITHOUT_BATCH_NORM,
    Settings,
    classes_digest,
    default_task,
    digest_of,
    has_own_layout,
    layout_digest,
    start_settings,
)

log = logging.getLogger(__name__)

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ADOPTION = "adoption.json"
_CODE_OF = {
    "model": "model_code",
    "structure": "structure_code",
    "problem": "problem_code",
    "optimizer": "optimizer_code",
}
"""Version 2 knew a user's code only by its output on fixed inputs, under the names on the left."""
_RETIRED = {"problem", "optimizer"}


def is_current(content: Mapping[str, Any]) -> bool:
    return bool(content["format_version"] == FORMAT_VERSION)


def identity(folder: RunFolder, stored: Mapping[str, Any]) -> tuple[Settings, set[str]]:
    """Return the settings in a run's manifest, and the names of those that it did not record."""
    settings, data = dict(stored["settings"]), stored["data"]
    if is_current(stored):
        return settings, set()
    adoption = _read_adoption(folder)
    if adoption.get("settings"):
        return adoption["settings"], set()
    settings |= adoption.get("contents", {})
    dataset, family = settings["TRAIN.DATASET"], settings["MODEL.TYPE"]
    unrecorded = {code for name, code in _CODE_OF.items() if name in settings}
    unrecorded |= _RETIRED & settings.keys()
    if is_zoo(family):
        unrecorded.discard("model_code")
    elif "model" not in settings and (family not in FAMILIES or FAMILIES[family].is_users):
        unrecorded |= {"model", "fitted_model", "model_code"}
    if stored["format_version"] == 1 and "all_files" not in settings:
        unrecorded.add("all_files")
    if classes := classes_digest(dataset, data["classes"]):
        settings["classes"] = classes
    if has_own_layout(dataset):
        if layout := _layout(folder, settings, data):
            settings["data_layout"] = layout_digest(layout, data.get("encoding"))
        else:
            unrecorded.add("data_layout")
    if (ranks := _ranks(folder)) > 1 and family not in WITHOUT_BATCH_NORM:
        settings["ranks"] = ranks
    return settings, unrecorded


def manifest(folder: RunFolder, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's manifest with today's fields, and the names of its `unrecorded` settings."""
    settings, unrecorded = identity(folder, stored)
    current = {**stored, "settings": settings, "unrecorded": unrecorded}
    if is_current(stored):
        return current
    ended, config = _result_or_nothing(folder), _config(folder)
    graphs = [Graph.from_edges(**each) for each in read_json(folder.graphs, ("graphs",))["graphs"]]
    structure = settings.get("MODEL.STRUCTURE", "")
    if graphs:
        name, role = graphs[0].name, settings.get("RGRAPH.CONTROL", ["graph"])[0]
    elif structure:
        name, role = structure, "structure"
    else:
        name, role = "dense", "baseline"
    try:
        dataset, family = settings["TRAIN.DATASET"], settings["MODEL.TYPE"]
        task = ended.get("task") or config["TASK"]
        task = task or default_task(dataset, config["DATA.ROOT"], family)
        weights = stored.get("initial_weights")
        if weights is None:
            weights = _weights_source(settings, config, ended)
        start, graph = start_settings(config, task, weights), graph_facts(graphs, config)
    except (KeyError, TypeError) as error:
        raise Damaged(f"{folder.config} is damaged ({type(error).__name__})") from None
    data = scoring_record(IMAGE_CLASSIFICATION) | {"notes": []} | stored["data"]
    return current | {
        "task": task,
        "start": start,
        "variant": _variant(name, role),
        "graph": graph,
        "data": data | {"form": _problem(data)._asdict()},
    }


def result(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `result.json`, in which image classification did not describe its scores."""
    if "scores" in stored:
        return stored
    return stored | scoring_record(IMAGE_CLASSIFICATION)


def _variant(name: str, role: str) -> dict[str, str]:
    control_of = name.removesuffix(f"-{role}") if role in CONTROLS else ""
    return {"name": name, "role": role, "control_of": control_of}


def _problem(data: Mapping[str, Any]) -> Problem:
    if "form" not in data:
        return IMAGE_CLASSIFICATION
    return Problem(*data["form"].values())


def _layout(folder: RunFolder, settings: Settings, data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data's `layout`, or nothing for arrays that the config resized."""
    problem = _problem(data)
    shape, dtype = problem.shape, problem.dtype
    if problem.examples == "images":
        dtype = data["dtype"]
    if problem.has_labelled_images:
        config = _config(folder)
        if config.get("TRAIN.IM_SIZE") or config.get("DATA.CHANNELS"):
            return {}
        shape = (settings["DATA.CHANNELS"], *settings["TRAIN.IM_SIZE"])
    return {
        "shape": list(shape),
        "dtype": dtype,
        "target_shape": list(problem.target_shape),
        "target_dtype": problem.target_dtype,
    }


def _ranks(folder: RunFolder) -> int:
    """Return the ranks that a run trained on. Before its end, only its log told them."""
    if hardware := _result_or_nothing(folder).get("hardware"):
        return int(hardware["ranks"])
    text = folder.log.read_text(errors="replace") if folder.log.exists() else ""
    starts = re.findall(r"(?m)^seed \d+ on .*?(?:, (\d+) ranks.*)?$", text)
    return int(starts[-1] or 1) if starts else 1


def _result_or_nothing(folder: RunFolder) -> dict[str, Any]:
    try:
        return read_json(folder.result, ())
    except InputError:
        return {}


def _config(folder: RunFolder) -> dict[str, Any]:
    """Read `config.yaml` by dotted key. Loading it as a config would need the user's plugins."""
    try:
        tree = yaml.load(read_text(folder.config, 1), _YAML_LOADER)
        flat = {name: value for name, value in tree.items() if not isinstance(value, dict)}
        for section in tree.keys() - flat.keys():
            flat |= {f"{section}.{name}": value for name, value in tree[section].items()}
    except (yaml.YAMLError, AttributeError) as error:
        raise Damaged(f"{folder.config} is damaged ({type(error).__name__})") from None
    return flat


def _weights_source(settings: Settings, config: Settings, ended: Mapping[str, Any]) -> str:
    """Digest the file of initial weights. Version 1 digested only the part that a model took."""
    path, taken = config["TRAIN.WEIGHTS"], ended.get("initial_weights")
    if not (path and config["TRAIN.PARTIAL_WEIGHTS"]):
        return str(settings.get("TRAIN.WEIGHTS", ""))
    from relgraph.runs.weights import read_state, state_digest

    try:
        _, source = read_state(Path(path))
    except InputError:
        source = {}
    if source and taken:
        skipped = {words.partition(" (")[0] for words in taken["skipped"]}
        part = {key: v for key, v in source.items() if key.rpartition(".")[0] not in skipped}
        if state_digest(part) == taken["digest"]:
            return state_digest(source)
    log.warning("%s is gone or has changed, so runs that began from parts of it may differ", path)
    return f"{path} (unverified)"


def _read_adoption(folder: RunFolder) -> dict[str, Any]:
    path = folder.path / _ADOPTION
    return read_json(path, ("tried",)) if path.exists() else {"tried": []}


def adopt(folder: RunFolder, settings: Settings) -> None:
    """Note beside a run's manifest that it was found to have these settings."""
    write_json(folder.path / _ADOPTION, {"settings": settings, "tried": []})


def reject(folder: RunFolder, settings: Settings) -> None:
    """Note that a run was found not to have these settings, so that they are tried only once."""
    adoption = _read_adoption(folder)
    adoption["tried"].append(digest_of(settings))
    write_json(folder.path / _ADOPTION, adoption | {"format_version": FORMAT_VERSION})


def was_rejected(folder: RunFolder, settings: Settings) -> bool:
    return digest_of(settings) in _read_adoption(folder)["tried"]


def is_checkpoint_of(checkpoint: Mapping[str, Any], settings: Settings, seed: int) -> bool:
    """Whether a checkpoint belongs to this run. An earlier one knows only some of the settings."""
    owner = checkpoint.get("run", {})
    known = owner.get("settings", {})
    if not is_current(checkpoint):
        known = {name: value for name, value in known.items() if name not in _RETIRED}
        settings = {name: value for name, value in settings.items() if name in known or "." in name}
    return bool(known == settings and owner.get("train_seed") == seed)


def plans(stored: Sequence[dict[str, Any]], out_dir: Path) -> list[dict[str, Any]]:
    """Return the plans of the sweeps in a folder, oldest first, in today's form.

    An earlier release named some folders otherwise. Its runs that never started are dropped once
    a later plan lists them again, or they would count as pending for ever.
    """
    listed: dict[tuple[Any, ...], int] = {}  # The newest format in which each run is planned.
    for plan in reversed(stored):
        version = plan["format_version"]
        if not is_current(plan):
            plan["tasks"] = list(map(_planned_task, plan["tasks"]))
        for task in plan["tasks"]:
            for model in task["models"]:
                key = task["label"], model["variant"]["name"], model["trial"]
                model["seeds"] = [
                    seed
                    for seed in model["seeds"]
                    if listed.setdefault((*key, seed), version) <= version
                    or (out_dir / model["folder"] / f"seed{seed}").exists()
                ]
    return [{"skipped": []} | plan for plan in stored]


def _planned_task(task: Mapping[str, Any]) -> dict[str, Any]:
    elsewhere = task.get("elsewhere", {})
    runs = [
        (elsewhere.get(path, path), name, role)
        for folder, name, role in task["models"]
        for path in (f"{folder}/seed{seed}" for seed in task["seeds"])
    ]
    roles = {name: role for _, name, role in runs}
    runs += [(path, name, roles.get(name, "graph")) for path, name in task.get("trials", ())]
    models: dict[str, dict[str, Any]] = {}
    for path, name, role in runs:
        folder, _, seed = path.rpartition("/seed")
        trial = re.search(r"-trial(\d+)-\w+$", folder)
        model = {
            "folder": folder,
            "variant": _variant(name, role),
            "trial": int(trial[1]) if trial else 0,
            "seeds": [],
        }
        models.setdefault(folder, model)["seeds"].append(int(seed))
    name = task["settings"].get("TASK", "")
    return {**task, "name": name, "models": list(models.values())}


def model_description(spec: ModelSpec) -> str:
    """Return a model as version 2 spelt it. Measured fits are still filed under that text."""
    problem = repr(spec.problem).replace("Problem(name=", "Form(problem=")
    if spec.problem == IMAGE_CLASSIFICATION:
        problem = "None"
    without_problem = repr(replace(spec, problem=IMAGE_CLASSIFICATION)).rpartition(", problem=")[0]
    return f"{without_problem}, form={problem})"


def is_of_sampled_images(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Whether a robustness study is the wanted one, but for version 1's digest of a sample."""
    root = "ROBUSTNESS.ROOT"
    return (
        len(stored[root]) == 12 and bool(wanted[root]) and {**stored, root: wanted[root]} == wanted
    )


def table_scores(columns: Collection[str]) -> list[Score]:
    """Return the registered scores of a version 2 results.csv, whose endings gave directions."""
    if "own_scores" in columns or not {"task_key", "budget_on"} <= set(columns):
        return []
    pattern = r"(?!ema_|val_|trial_|test_loss$|train_loss$)(\w+)_(loss|score)"
    matches = filter(None, (re.fullmatch(pattern, column) for column in columns))
    return [Score(match[0], match[1], lower_is_better=match[2] == "loss") for match in matches]
