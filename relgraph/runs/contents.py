"""What a run is made of beyond its keys and its sampled data: class names, all files, and code.

Version 1 left these out of a run's settings, and so out of its folder's name. Its runs stay where
they are, and count as today's once their contents are known to be the same.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.problems import BUILT_IN
from relgraph.config.schema import OPTIMIZERS
from relgraph.datasets.dataset import Dataset
from relgraph.fitting.fitted import Fit, structure_of
from relgraph.models.families import FAMILIES, plan_of
from relgraph.models.spec import Factory, ModelSpec
from relgraph.models.structures import UsersStructure
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec, digest_of, folder_name, task_name
from relgraph.runs.records import read_record

CONTENT_KEYS = (
    "classes",
    "all_files",
    "model",
    "fitted_model",
    "structure",
    "problem",
    "optimizer",
)
"""`fitted_model` has a run's widths. The dense `model` and the `structure` are alike at all."""
_FIXED_CLASSES = ("digits", "mnist", "fashion_mnist")

Contents = dict[str, str]


def data_contents(name: str, dataset: Dataset) -> Contents:
    all_files = {"all_files": dataset.full_digest} if dataset.full_digest else {}
    return _classes(name, dataset.classes) | all_files


def _classes(dataset: str, names: Sequence[str]) -> Contents:
    return {} if dataset in _FIXED_CLASSES else {"classes": digest_of(names)}


def code_digest(spec: ModelSpec) -> str:
    plan = plan_of(spec)
    if isinstance(plan, Factory):
        from relgraph.runs.fingerprint import fingerprint

        return fingerprint(plan, spec)
    return digest_of(_without_defaults(plan))


def _without_defaults(node: Any) -> Any:
    """So that a later field of a node changes no digest."""
    if dataclasses.is_dataclass(node):
        values = ((field, getattr(node, field.name)) for field in dataclasses.fields(node))
        given = {f.name: _without_defaults(value) for f, value in values if value != f.default}
        return [type(node).__name__, given]
    return list(map(_without_defaults, node)) if isinstance(node, tuple | list) else str(node)


def model_contents(fit: Fit, digest: Callable[[ModelSpec], str] = code_digest) -> Contents:
    found = {}
    if FAMILIES[fit.model.family].is_users:
        found = {
            "model": digest(replace(fit.start, wired=False)),
            "fitted_model": digest(fit.model),
        }
    if isinstance(structure := structure_of(fit), UsersStructure):
        from relgraph.runs.fingerprint import structure_fingerprint

        usual, *layers = structure_fingerprint(structure, fit.model)
        found |= {"fitted_model": digest_of([found, layers]), "structure": usual}
    if fit.data.problem.name not in BUILT_IN:
        from relgraph.training.digests import problem_digest

        found["problem"] = problem_digest(replace(fit.start, wired=False))
    if OPTIMIZERS[optimizer := fit.given.optim.optimizer].make:
        from relgraph.training.digests import optimizer_digest

        found["optimizer"] = optimizer_digest(optimizer)
    return found


def contents_in(settings: Mapping[str, Any]) -> Contents:
    return {name: settings[name] for name in CONTENT_KEYS if name in settings}


def read_adoption(folder: RunFolder) -> dict[str, Any]:
    """The `contents` that a run was found to have, and the digests of those `tried` in vain."""
    if not folder.adoption.exists():
        return {"contents": {}, "tried": []}
    return read_record(folder.adoption, ("contents", "tried"))


def stored_contents(folder: RunFolder, manifest: Mapping[str, Any]) -> Contents:
    """As far as they are known."""
    settings = manifest["settings"]
    known = contents_in(settings) or read_adoption(folder)["contents"]
    return _classes(settings["TRAIN.DATASET"], manifest["data"]["classes"]) | contents_in(known)


def placed(spec: RunSpec, seeds: Sequence[int]) -> list[RunSpec]:
    """A spec for each seed. New seeds join a folder of version 1 if all in it are of their kind."""
    is_alike: dict[str, bool] = {}
    if spec.contents:
        for folder in RunFolder.all_below(replace(spec, is_in_former_folder=True).path.parent, 1):
            is_alike[folder.path.name] = True  # So that a damaged one is reported, not repeated.
            with suppress(InputError):
                stored = stored_contents(folder, folder.read_manifest())
                is_alike[folder.path.name] = stored == spec.contents
    may_join = bool(is_alike) and all(is_alike.values()) and not spec.path.parent.exists()
    return [
        replace(spec, seed=seed, is_in_former_folder=is_alike.get(f"seed{seed}", may_join))
        for seed in seeds
    ]


def unadopted_runs(fit: Fit, data_digest: str) -> Iterator[RunFolder]:
    """Version 1's runs of this family on this data, whose contents are not known yet."""
    for folder in RunFolder.all_below(Path(fit.given.out_dir, folder_name(task_name(fit))), 2):
        with suppress(InputError):
            settings = folder.read_manifest()["settings"]
            is_alike = (settings["MODEL.TYPE"], settings["data"]) == (fit.model.family, data_digest)
            if is_alike and not (contents_in(settings) or read_adoption(folder)["contents"]):
                yield folder
