"""Digests of the data, weights and code that a config only names.

They stand for these things in a run's identity, because a path or a name can stay the same while
what lies behind it changes.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from relgraph.common.errors import InputError, located
from relgraph.common.problems import LOSS, VAL_LOSS
from relgraph.datasets.dataset import Dataset
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.fitted import Fit, structure_of
from relgraph.fitting.registrations import holding_code
from relgraph.models.families import FAMILIES, is_zoo, plan_of
from relgraph.models.plans import Factory, ModelSpec
from relgraph.models.structures import UsersStructure
from relgraph.runs.folder import RunFolder, read_json
from relgraph.runs.identity import WITHOUT_BATCH_NORM, RunSpec, Settings, Tuning, digest_of

_FIXED_CLASSES = ("digits", "mnist", "fashion_mnist")
Fingerprint = Callable[[ModelSpec], str]


def data_contents(name: str, dataset: Dataset) -> Settings:
    """Return the digests of a data set's values, shapes, types and names."""
    found = {
        "data": dataset.digest,
        "validation": dataset.validation_digest,
        "classes": classes_digest(name, dataset.classes),
        "all_files": dataset.full_digest,
    }
    if has_own_layout(name):
        found["data_layout"] = layout_digest(dataset.layout, dataset.encoding)
    return {name: digest for name, digest in found.items() if digest}


def classes_digest(dataset: str, classes: Sequence[str]) -> str:
    return "" if dataset in _FIXED_CLASSES else digest_of(classes)


def has_own_layout(dataset: str) -> bool:
    """Whether the user decides the examples' shape. Image files state theirs in their bytes."""
    source = SOURCES.get(dataset)
    if source is None:  # A plugin registered it, and is not loaded.
        return True
    return bool(source.inspect) and not source.is_built_in and dataset not in ("folder", "imagenet")


def layout_digest(layout: Mapping[str, Any], encoding: Mapping[str, Any] | None) -> str:
    """Digest the shapes and types of an example, and a table's columns and categories."""
    names = {key: v for key, v in (encoding or {}).items() if key not in ("decimal", "ranges")}
    return digest_of([sorted(layout.items()), sorted(names.items())])


def model_fingerprint(spec: ModelSpec) -> str:
    """Digest what a user's model computes, which also covers the libraries that it calls."""
    plan = plan_of(spec)
    if isinstance(plan, Factory):
        from relgraph.runs.fingerprint import fingerprint

        if not is_zoo(spec.family):
            fingerprint(plan, spec)  # The first pass may fill a cache, which later ones only read.
        return fingerprint(plan, spec)
    return digest_of(_without_defaults(plan))


def _without_defaults(node: Any) -> Any:
    """Describe a plan without the fields at their defaults, so a new field changes no digest."""
    if dataclasses.is_dataclass(node):
        values = ((field, getattr(node, field.name)) for field in dataclasses.fields(node))
        given = {f.name: _without_defaults(value) for f, value in values if value != f.default}
        return [type(node).__name__, given]
    return list(map(_without_defaults, node)) if isinstance(node, tuple | list) else str(node)


def model_contents(fit: Fit, fingerprint: Fingerprint = model_fingerprint) -> Settings:
    """Return digests of what a user's model and structure compute.

    `fitted_model` depends on the fitted widths. The dense `model` and the `structure` do not.
    """
    found = {}
    if FAMILIES[fit.model.family].is_users:
        found["model"] = fingerprint(replace(fit.start, wired=False))
        found["fitted_model"] = fingerprint(fit.model)
    if isinstance(structure := structure_of(fit), UsersStructure):
        from relgraph.runs.fingerprint import structure_fingerprint

        usual, *layers = structure_fingerprint(structure, fit.model)
        found |= {"fitted_model": digest_of([found, layers]), "structure": usual}
    return found


def _teacher_digest(reference: str) -> str:
    """Digest a finished run, wherever it lies. Its loss tells two trainings of one run apart."""
    with located("DISTILL.TEACHER"):
        if not Path(reference).exists():
            raise InputError(f"there is no {reference}; train the teacher first")
        folder = RunFolder.find(reference)
        if not folder.result.exists():
            raise InputError(f"{folder.path} is unfinished; finish training it first")
        manifest = read_json(folder.manifest, ("settings", "train_seed"))
        result = read_json(folder.result, ("status",))
        if result["status"] != "finished":
            raise InputError(f"{folder.path} diverged, and has nothing to teach")
    loss = result.get(LOSS, result.get(VAL_LOSS))
    return digest_of([manifest["settings"], manifest["train_seed"], loss])


def specify_run(
    fit: Fit,
    data: Settings,
    ranks: int,
    tuning: Tuning,
    fingerprint: Fingerprint = model_fingerprint,
) -> RunSpec:
    """Return the run of a config's first seed. `data` is what `data_contents` gave."""
    config, source = fit.given, ""
    with holding_code(config) as code:
        contents = data | model_contents(fit, fingerprint)
    # A cost's value is among the settings, so its code need not be.
    contents |= {f"{kind}_code": digest for kind, digest in code.items() if kind != "cost"}
    if ranks > 1 and fit.model.family not in WITHOUT_BATCH_NORM:
        contents["ranks"] = ranks
    if config.distill.teacher:
        contents["DISTILL.TEACHER"] = _teacher_digest(config.distill.teacher)
    if config.train.weights:
        from relgraph.runs.weights import initial_weights

        weights = initial_weights(fit)
        contents["TRAIN.WEIGHTS"], source = weights.digest, weights.source_digest
    return RunSpec(fit, config.rgraph.seed_train_start, contents, source, tuning)
