"""What makes two runs the same run: their scientific settings and their graphs."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from relgraph.arch.families import FAMILIES
from relgraph.config.tree import KEYS, flatten
from relgraph.datasets.sources import SOURCES
from relgraph.runs.fit import Fit, control_of, graph_name, mask_seed

# These matter only through the model, graphs, budget and weights that come out of them.
_SETTLED = (
    "MODEL.",
    "RGRAPH.",
    "MATCH.",
    "FITTED.",
    "EFFICIENT_NET.",
    "TRAIN.AUTO_MATCH",
    "TRAIN.WEIGHTS",
)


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
        and (name.startswith(model_keys) or not name.startswith(_SETTLED))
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
        "flops": fit.flops,  # These two tell versions of a user's own family apart.
        "params": fit.params,
        "budget": dict(fit.budget.amounts),
        "graphs": [graph.digest for graph in fit.graphs],
    }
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
    config = fit.given
    is_own_data = SOURCES[fit.data.name].inspect is not None and config.data.root
    data = (
        Path(config.data.root).resolve().name.removesuffix(".npz") if is_own_data else fit.data.name
    )
    return config.task or f"{data}-{fit.model.family}"


@dataclass(frozen=True)
class RunSpec:
    """One fitted model with one training seed."""

    fit: Fit
    seed: int
    weights_digest: str = ""
    """Stands for `TRAIN.WEIGHTS`, whose path says nothing of what it holds."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        weights = {"TRAIN.WEIGHTS": self.weights_digest} if self.weights_digest else {}
        return settings_of(self.fit) | weights

    @property
    def identity(self) -> dict[str, Any]:
        return {"settings": self.settings, "train_seed": self.seed}

    @property
    def digest(self) -> str:
        """Of the settings, so all seeds share it."""
        return hashlib.sha256(json.dumps(self.settings).encode()).hexdigest()[:8]

    @property
    def path(self) -> Path:
        """`OUT_DIR/task/graph-digest/seed1`. The names are for people; the digest parts runs."""
        task, graph = (_folder_name(name) for name in (task_name(self.fit), graph_name(self.fit)))
        return Path(self.fit.given.out_dir, task, f"{graph}-{self.digest}", f"seed{self.seed}")


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", name)[:60].strip("._") or "_"
