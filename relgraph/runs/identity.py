"""What makes two runs the same run: their scientific settings and their graphs."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from relgraph.common.problems import IMAGE_CLASSIFICATION
from relgraph.config.tree import KEYS, flatten
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.fitted import Fit, control_of, graph_name, mask_seed
from relgraph.models.families import FAMILIES

DIGEST_LENGTH = 12
_ENDING = r"\.(npz|npy|bin|txt|csv|csv\.gz|tsv|xlsx|parquet)$"


def settings_of(fit: Fit) -> dict[str, Any]:
    """The settings that decide a run's result, apart from its seed.

    Keys at their defaults are left out, so that a new key leaves every stored run's identity as
    it is. So are paths, workers, logging and the device.
    """
    values = flatten(fit.config)
    model_keys = FAMILIES[fit.model.family].keys
    settings = {
        name: value
        for name, value in values.items()
        if KEYS[name].rules.scientific
        and (name.startswith(model_keys) or not KEYS[name].rules.settled)
        and value != KEYS[name].default
    }
    settings |= {
        "TRAIN.DATASET": fit.data.name,
        "TRAIN.IM_SIZE": [fit.data.image.height, fit.data.image.width],
        "DATA.CHANNELS": fit.data.image.channels,
        "DATA.AUGMENT": fit.data.augment,
        "MODEL.TYPE": fit.model.family,
        "MODEL.FORM": "large" if fit.model.large else "small",
        "MODEL.BLOCK": fit.model.block if "MODEL.BLOCK" in model_keys else None,
        "MODEL.NUM_CLASSES": fit.model.classes,
        "RGRAPH.DIM_LIST": fit.dim_list,
        "RGRAPH.DIM_FIRST": fit.dim_first,
        "flops": fit.flops,
        "params": fit.params,
        "budget": dict(fit.budget.amounts),
        "graphs": [graph.digest for graph in fit.graphs],
    }
    if fit.data.problem != IMAGE_CLASSIFICATION:
        settings["DATA.PROBLEM"] = fit.data.problem.name
    if (metric := next(iter(fit.budget.amounts))) not in ("flops", "params"):
        settings["cost"] = fit.cost[metric]
    if fit.measurement:
        settings["measured_on"] = str(fit.measurement.conditions)
    if control := control_of(fit):
        settings["RGRAPH.CONTROL"] = [control, mask_seed(fit)]
    as_stored: dict[str, Any] = json.loads(json.dumps(settings, sort_keys=True))
    return as_stored


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Names the keys on which two runs' settings differ, with both values."""

    def value(settings: dict[str, Any], name: str) -> Any:
        return settings.get(name, KEYS[name].default if name in KEYS else None)

    return "; ".join(
        f"{name} is {value(stored, name)} there and {value(wanted, name)} here"
        for name in sorted(stored | wanted)
        if stored.get(name) != wanted.get(name)
    )


def task_name(fit: Fit) -> str:
    return fit.given.task or unnamed_task(fit.data.name, fit.given.data.root, fit.model.family)


def unnamed_task(dataset: str, root: str, family: str) -> str:
    source = SOURCES.get(dataset)
    is_own_data = source and source.inspect and root and not source.is_built_in
    data = re.sub(_ENDING, "", Path(root).resolve().name) if is_own_data else dataset
    return f"{data}-{family}"


@dataclass(frozen=True)
class RunSpec:
    """One fitted model with one training seed.

    The digests stand for data, initial weights and teacher: a path says nothing of what it holds.
    """

    fit: Fit
    seed: int
    data_digest: str
    weights_digest: str = ""
    teacher_digest: str = ""
    contents: Mapping[str, str] = field(default_factory=dict)
    """More digests, as `runs.contents` gives them."""
    is_in_former_folder: bool = False
    """Whether it lies where version 1 put it, whose settings lack the `contents`."""
    validation_digest: str = ""

    @cached_property
    def settings(self) -> dict[str, Any]:
        digests = {
            "TRAIN.WEIGHTS": self.weights_digest,
            "DISTILL.TEACHER": self.teacher_digest,
            "validation": self.validation_digest,
        }
        inputs = {name: digest for name, digest in digests.items() if digest}
        contents = {} if self.is_in_former_folder else dict(self.contents)
        return settings_of(self.fit) | {"data": self.data_digest} | inputs | contents

    @property
    def identity(self) -> dict[str, Any]:
        return {"settings": self.settings, "train_seed": self.seed}

    @property
    def digest(self) -> str:
        return model_digest(self.settings)

    @property
    def seal(self) -> str:
        return digest_of(self.settings)

    @cached_property
    def path(self) -> Path:
        """`OUT_DIR/task/graph-digest/seed1`. The digest alone finds a graph that was renamed."""
        task = Path(self.fit.given.out_dir, folder_name(task_name(self.fit)))
        trial = f"-trial{number}" if (number := self.fit.given.tuned.trial) else ""
        model = task / f"{folder_name(graph_name(self.fit))}{trial}-{self.digest}"
        if task.is_dir() and not model.exists():
            names = _names_by_digest(task.absolute(), task.stat().st_mtime_ns)
            model = task / names.get(self.digest, model.name)
        return model / f"seed{self.seed}"


def procedure_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """How a final run was tuned. Its `own` is the untuned recipe. Empty for any other run."""
    return dict(json.loads(settings.get("TUNED.PROCEDURE", "{}")))


def tuned_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    own = procedure_of(settings).get("own", ())
    return {name: settings.get(name, KEYS[name].default) for name in own}


def before_tuning(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The procedure stands for what it chose, in any repeat."""
    chosen = {*tuned_values(settings), "TUNED.REPEAT"}
    return {name: value for name, value in settings.items() if name not in chosen}


def model_digest(settings: Mapping[str, Any]) -> str:
    """All seeds share it. A tuned model's is known before its trials have run."""
    return digest_of(before_tuning(settings))


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:DIGEST_LENGTH]


@lru_cache(maxsize=16)
def _names_by_digest(task: Path, changed: int) -> dict[str, str]:
    """Cached until the folder changes, or planning a large sweep would list it for every model."""
    return {folder.name.rpartition("-")[2]: folder.name for folder in task.iterdir()}


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", name)[:60].strip("._") or "_"
