"""Settings as they were typed: from YAML files, mappings and command lines."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from relgraph.common.errors import InputError, located, nearest
from relgraph.common.files import read_text

MAX_MEGABYTES = 1
MAX_NESTING = 3


class Setting(NamedTuple):
    name: str
    value: Any
    place: str = ""
    """Where it was typed, for messages."""


def from_yaml(path: Path) -> list[Setting]:
    """The settings in a file, with every value left as text.

    Each key's declared type decides what its text means. YAML's own guesses would make `1e-4` a
    string, `010` eight and `no` false.
    """
    if path.suffix == ".py":
        raise InputError(f"{path} is Python; a config must be a YAML file")
    text = read_text(path, MAX_MEGABYTES).expandtabs(4)
    try:
        documents = [root for root in yaml.compose_all(text, yaml.BaseLoader) if root.value]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{place}: this is not valid YAML ({error.problem})") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is not valid YAML") from None
    if len(documents) > 1:
        raise InputError(f"{path} holds {len(documents)} YAML documents; keep one in each file")
    if not documents:
        raise InputError(f"{path} is empty; a config needs RGRAPH.DIM_LIST at least")
    if not isinstance(documents[0], yaml.MappingNode):
        raise InputError(f"{path} is not a config: expected lines of the form `KEY: value`")
    return list(_from_node(documents[0], "", path, 0))


def _from_node(mapping: yaml.Node, prefix: str, path: Path, nesting: int) -> Iterator[Setting]:
    own: list[Setting] = []
    merged: list[Setting] = []
    for key, value in mapping.value:
        name, place = f"{prefix}{key.value}", f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or nesting > MAX_NESTING:
            raise InputError(f"{place}: expected `SECTION:` or `KEY: value`")
        if isinstance(value, yaml.MappingNode) and key.value == "<<":
            merged += _from_node(value, prefix, path, nesting + 1)
        elif isinstance(value, yaml.MappingNode):
            own += _from_node(value, f"{name}.", path, nesting + 1)
        elif isinstance(value, yaml.ScalarNode):
            own.append(Setting(name, value.value, place))
        else:
            with located(f"{place}: {name}"):
                own.append(Setting(name, _list(value, levels=2), place))
    names = {setting.name for setting in own}
    yield from (setting for setting in merged if setting.name not in names)
    yield from own


def _list(node: yaml.Node | None, levels: int) -> list[Any]:
    if not (levels and isinstance(node, yaml.SequenceNode)):
        raise InputError("expected a plain list, such as [64, 128]")
    return [n.value if isinstance(n, yaml.ScalarNode) else _list(n, levels - 1) for n in node.value]


def as_list(value: Any) -> list[Any]:
    """A list as it is, or one from text such as `0.1, 0.2` or `[[64], [128]]`."""
    if isinstance(value, list | tuple):
        return list(value)
    text = str(value).strip()
    try:
        return _list(yaml.compose(text if text[:1] == "[" else f"[{text}]", yaml.BaseLoader), 2)
    except yaml.YAMLError:
        raise InputError(f"expected a list, such as [0.1, 0.05], not {text}") from None


def from_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[Setting]:
    """Keys may be dotted, nested as in a yacs `CfgNode`, or both."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from from_mapping(value, f"{prefix}{name}.")
        else:
            yield Setting(f"{prefix}{name}", value)


def from_words(words: Sequence[Any]) -> Iterator[Setting]:
    """`KEY VALUE`, `KEY=VALUE` or a JSON object, also where a shell has split `[64, 128]`."""
    remaining = iter(words)
    for word in remaining:
        if str(word).lstrip().startswith("{"):
            yield from from_mapping(_json_object(word))
            continue
        name, equals, text = str(word).partition("=")
        value = text if equals else next(remaining, None)
        if value is None:
            raise InputError(f"{name} has no value; overrides come in pairs, as KEY VALUE")
        while isinstance(value, str) and _is_open(value):
            rest = next(remaining, None)
            if rest is None:
                raise InputError(f"{name}: the list {value} lacks its closing bracket")
            value = f"{value} {rest}"
        yield Setting(name, value)


def _is_open(text: str) -> bool:
    is_list = text.startswith("[") and text.count("[") > text.count("]")
    return is_list or (text.startswith(("log(", "linear(")) and ")" not in text)


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the overrides {text[:60]} are not valid JSON ({error})") from None


_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = _PACKAGE / "configs"
CONFIG_ROOT = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    """Files by name, such as `digits/mlp`. Those starting with `_` serve only as bases."""
    files = sorted(CONFIG_ROOT.rglob("[!_]*.yaml"), key=lambda file: file.with_suffix(""))
    return {file.relative_to(CONFIG_ROOT).with_suffix("").as_posix(): file for file in files}


def short_name(reference: str) -> str:
    """A shipped config's name, or else the path without detours."""
    path = Path(reference).resolve()
    if path.is_relative_to(CONFIG_ROOT):
        return path.relative_to(CONFIG_ROOT).with_suffix("").as_posix()
    return os.path.normpath(reference)


def shipped_catalogs() -> dict[str, Path]:
    return {file.stem: file for file in sorted(CONFIG_ROOT.glob("catalogs/*.csv"))}


def find_catalog(reference: str | Path) -> Path:
    path, shipped = Path(reference).expanduser(), shipped_catalogs()
    if path.exists():
        return path
    if str(reference) in shipped:
        return shipped[str(reference)]
    raise InputError(
        f"there is no catalogue {reference}; the shipped ones are {', '.join(shipped)}"
    )


def find_config(reference: str | Path, beside: Path = Path()) -> Path:
    """The file at that path, from the folder `beside`; failing that, the shipped config."""
    path = beside / Path(reference).expanduser()
    if path.is_dir() and (path / "config.yaml").is_file():
        return path / "config.yaml"
    if path.exists() and not path.is_dir():
        return path
    name = Path(reference).as_posix().removeprefix("configs/").removesuffix(".yaml")
    shipped = shipped_configs()
    if name in shipped:
        return shipped[name]
    guess = nearest(name, shipped)
    hint = f"did you mean {guess}?" if guess else "`relgraph configs` lists the shipped ones"
    raise InputError(f"there is no config file or shipped config named {reference}; {hint}")
