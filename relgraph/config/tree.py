"""A config in its three shapes: frozen sections, dotted keys, and a yacs tree."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import yaml
from yacs.config import CfgNode

from relgraph.config.keys import Key, key
from relgraph.config.schema import CONTROLS, MAX_BUDGET, MAX_SEED, Config


@dataclass(frozen=True)
class SweepAxes:
    configs: tuple[str, ...] = key(
        (),
        "The configs to sweep, each under this file's other keys. Empty: this file.",
        path="file",
    )
    graphs: str = key("", "A catalogue. Empty: each config's own graph.", path="file")
    structures: tuple[str, ...] = key((), "Structures to add. Empty: each config's own, if any.")
    budgets: tuple[int, ...] = key(
        (),
        "Budgets in MATCH.METRIC. Empty: each config's own.",
        low=1,
        high=MAX_BUDGET,
        magnitudes=True,
    )
    seeds: tuple[int, ...] = key((), "Training seeds. Empty: each config's range.", high=MAX_SEED)
    controls: tuple[str, ...] = key((), "Controls to add for each graph.", choices=CONTROLS)
    halving_epochs: tuple[int, ...] = key(
        (), "Epochs after which to prune graphs or trials.", low=1
    )
    halving_keep: float = key(0.5, "The share that goes on each time.", low=1e-6, high=1)
    measure: bool = key(True, "End a local sweep by [measuring](costs.md) latency and memory.")


@dataclass(frozen=True)
class TuneConfig:
    trials: int = key(0, "Recipes to try for each model; see [Tuning](tuning.md).", high=4096)
    holdout: float = key(
        0.1, "The share of the training data to validate on, if it has none.", low=1e-6, high=0.9
    )
    repeats: int = key(1, "Repeats of the whole procedure.", low=1, high=100)
    scope: str = key(
        "model",
        "Tune each model, only each task's baseline, or each model at its smallest budget.",
        choices=("model", "baseline", "smallest"),
    )


@dataclass(frozen=True)
class LaunchConfig:
    executor: str = key("local", "Where runs train.", choices=("local", "slurm"))
    workers: int = key(
        0, "The most workers, or Slurm tasks, at once. 0: all cores or GPUs; 256 tasks."
    )
    threads: int = key(0, "Cores for each rank. 0: one, or with a GPU up to 8.", high=4096)
    runs_per_gpu: int = key(1, "Local: workers that share a GPU.", low=1, high=256)
    streams: int = key(1, "Local: runs that a worker trains at once.", low=1, high=16)
    partition: str = key("", "Slurm: the partition.")
    time_limit: int = key(240, "Slurm: minutes after which a task is requeued.", low=3)
    mem_per_gpu: int = key(0, "Slurm: gigabytes for each rank. 0 is the cluster's default.")
    gpus_per_node: int = key(8, "Slurm: ranks on a node; a larger NUM_GPUS spans nodes.", low=1)
    runs_per_task: int = key(0, "Slurm: runs packed into a task. 0 aims at 15 minutes.")
    max_retry: int = key(100, "Slurm: the most time-outs after which a task is requeued.")
    sbatch: tuple[str, ...] = key((), "Slurm: further options, as in `[account=lab, qos=low]`.")


@dataclass(frozen=True)
class SweepConfig:
    sweep: SweepAxes = SweepAxes()
    tune: TuneConfig = TuneConfig()
    launch: LaunchConfig = LaunchConfig()


C = TypeVar("C", Config, SweepConfig)


def _declared_keys(section: Any, prefix: str = "") -> Iterator[Key]:
    for field in dataclasses.fields(section):
        name = prefix + field.name.upper()
        if dataclasses.is_dataclass(field.default):
            yield from _declared_keys(field.default, f"{name}.")
        else:
            yield Key(name, field.type, field.default, field.metadata["rules"])


KEYS = {key.name: key for key in _declared_keys(Config)}
SWEEP_KEYS = {key.name: key for key in _declared_keys(SweepConfig)}
_all_values = attrgetter(*map(str.lower, KEYS))


def flatten(config: Config) -> dict[str, Any]:
    """Every value, by its dotted key."""
    return dict(zip(KEYS, _all_values(config), strict=True))


def data_settings(config: Config) -> tuple[Any, ...]:
    """Equal for two configs that have the same batches."""
    return tuple(value for name, value in flatten(config).items() if KEYS[name].rules.data)


def updated(config: C, values: Mapping[str, Any]) -> C:
    """A copy with some values, which must be valid already, replaced."""
    sections: dict[str, dict[str, Any]] = {"": {}}
    for name, value in values.items():
        section, _, field = name.lower().rpartition(".")
        sections.setdefault(section, {})[field] = value
    own = sections.pop("")
    changed = {
        name: dataclasses.replace(getattr(config, name), **v) for name, v in sections.items()
    }
    return dataclasses.replace(config, **own, **changed)


def dump(config: Config) -> str:
    """YAML that loads to an equal config."""
    return yaml.dump(_as_tree(flatten(config)), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """An anchor would tie two keys together for whoever edits the file."""
        return True

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, tuple):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        return super().represent_data(dict(data) if isinstance(data, CfgNode) else data)


def _as_tree(values: Mapping[str, Any]) -> CfgNode:
    # Values are assigned, not merged: yacs's merge would evaluate text such as "2024" as Python.
    tree = CfgNode()
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        setattr(tree.setdefault(section, CfgNode()) if section else tree, field, value)
    return tree
