"""A config in its three shapes: frozen sections, dotted keys, and a yacs tree."""

import dataclasses
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import yaml
from yacs.config import CfgNode

from relgraph.config.keys import Key
from relgraph.config.schema import Config
from relgraph.config.sweep_schema import SweepConfig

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
