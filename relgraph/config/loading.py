"""Lays a config's bases, its file and the overrides over the defaults."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located, nearest
from relgraph.common.files import read_text
from relgraph.config import graph2nn
from relgraph.config.checks import (
    GRAPH_KEYS,
    Values,
    check_config,
    check_unit,
    laid_over,
    warn_of_idle_graph_keys,
)
from relgraph.config.keys import Key, whole_numbers
from relgraph.config.schema import KEYS, SWEEP_KEYS, Config, flatten, updated
from relgraph.config.space import Range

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


GRID, SPACE = "SWEEP.GRID.", "TUNE.SPACE."
ConfigSource = str | Path | Mapping[str, Any] | Config

_KNOWN_KEYS = graph2nn.LEGACY_KEYS | KEYS | SWEEP_KEYS
_SECTIONS = {name.rpartition(".")[0] for name in _KNOWN_KEYS} - {""}
_OF_THE_MODEL = ("MODEL.TYPE", "MODEL.STRUCTURE")
"""Refused only when a config is made of them, so that a sweep can go on with its others."""
_RECIPE = ("OPTIM.", "TRAIN.", "BN.", "DISTILL.", "DATA.AUGMENT")
_OF_THE_DATA = ("TRAIN.DATASET", "TRAIN.IM_SIZE", "TRAIN.PORTION", "TRAIN.VALIDATE")
_USUAL_NAMES = {
    **dict.fromkeys(["LR", "LEARNING_RATE"], "OPTIM.BASE_LR"),
    **dict.fromkeys(["EPOCH", "EPOCHS", "NUM_EPOCHS"], "OPTIM.MAX_EPOCH"),
    **dict.fromkeys(["SEED", "RANDOM_SEED"], "RGRAPH.SEED_TRAIN_START"),
    **dict.fromkeys(["MAX_ITERS", "NUM_STEPS"], "OPTIM.MAX_STEPS"),
    "WD": "OPTIM.WEIGHT_DECAY",
}


class UnknownModel(InputError):
    pass


@public
def load_config(
    source: ConfigSource,
    overrides: Mapping[str, Any] | Sequence[Any] = (),
) -> Config:
    """Read and check a config.

    `source` is a YAML file, a run folder, the name of a shipped config (`digits/mlp`), a mapping
    such as a yacs `CfgNode`, or another `Config`. `overrides` is a mapping, as in
    `{"OPTIM.MAX_EPOCH": 3}`, or the words of a command line.
    """
    return config_of(source_layers(source), override_layer(overrides))


def source_layers(source: ConfigSource) -> list[Values]:
    if isinstance(source, Config):
        return [{name: v for name, v in flatten(source).items() if v != KEYS[name].default}]
    if isinstance(source, Mapping):
        return list(_layers(list(from_mapping(source)), Path(), ()))
    return list(file_layers(find_config(source)))


def config_of(layers: Iterable[Values], last: Values) -> Config:
    values: Values = {}
    since_enabled: set[str] = set()
    for layer in (*layers, last):
        values = laid_over(values, layer)
        since_enabled = set() if "RGRAPH.ENABLED" in layer else since_enabled | layer.keys()
    if swept := [name for name in values if name.startswith(("SWEEP.", "TUNE."))]:
        raise InputError(f"{swept[0]} makes this a sweep; give it to `relgraph sweep`")
    _check_model(values)
    for name in values.keys() & {"MATCH.TARGET", "MATCH.TARGET_PARAMS"}:
        check_unit(values[name], values.get("MATCH.METRIC", "flops"))
        values[name] = int(values[name])
    values["RGRAPH.DIM_FIRST"] = graph2nn.stem_width(values)
    if values.get("RGRAPH.ENABLED") is None and values.keys() & GRAPH_KEYS:
        values["RGRAPH.ENABLED"] = True

    config = updated(Config(), {name: value for name, value in values.items() if name in KEYS})
    graph2nn.check_consistent(config, values)
    check_config(config)
    warn_of_idle_graph_keys(config, since_enabled, last)
    return config


def _check_model(values: Values) -> None:
    for name in (name for name in _OF_THE_MODEL if name in values):
        try:
            KEYS[name].convert(values[name])
        except InputError as error:
            raise UnknownModel(f"{name}: {error}") from None


def override_words(overrides: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
    if isinstance(overrides, Mapping):
        pairs = ((s.name, "" if s.value is None else s.value) for s in from_mapping(overrides))
        return [word for pair in pairs for word in pair]
    return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)


def override_layer(overrides: Mapping[str, Any] | Sequence[Any]) -> Values:
    settings = (
        from_mapping(overrides)
        if isinstance(overrides, Mapping)
        else from_words(override_words(overrides))
    )
    # As with any command, an override given twice takes its last value.
    return _layer({setting.name.upper(): setting for setting in settings}.values(), Path())


def file_layers(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Values]:
    if path.resolve() in including:
        raise InputError(f"{path} is its own _BASE_; break the circle")
    return _layers(from_yaml(path), path.parent, (*including, path.resolve()))


def _layers(settings: list[Setting], folder: Path, including: tuple[Path, ...]) -> Iterator[Values]:
    bases = [setting for setting in settings if setting.name.upper() == "_BASE_"]
    for base in bases:
        for reference in base.value if isinstance(base.value, list) else [base.value]:
            with located(base.place or "_BASE_"):
                path = find_config(reference, folder)
            yield from file_layers(path, including)
    yield _layer((setting for setting in settings if setting not in bases), folder)


def _layer(settings: Iterable[Setting], folder: Path) -> Values:
    """The checked values of one file or command line, whose paths start at `folder`."""
    layer: Values = {}
    for typed_name, typed_value, place in settings:
        name = typed_name.strip().upper()
        is_note = place and name.startswith("TUNED.")  # In a saved config; run.json has it too.
        if is_note or (name in _SECTIONS and typed_value in ("", None)):
            continue
        with located(f"{place}: {typed_name}" if place else typed_name):
            value = _convert(name, typed_value, folder)
            if layer.setdefault(name, value) != value:
                raise InputError(f"is set twice, to {layer[name]} and to {value}; keep one")
    return graph2nn.translated(layer)


def _convert(name: str, typed_value: Any, folder: Path) -> Any:
    if name.startswith(GRID):
        swept, items = name.removeprefix(GRID), whole_numbers(as_list(typed_value))
        if not items or swept in SWEEP_KEYS:
            raise InputError("expected a list of values for a key of a run")
        return tuple(dict.fromkeys(_convert(swept, item, folder) for item in items))
    if name.startswith(SPACE):
        if (tuned := name.removeprefix(SPACE)) not in _KNOWN_KEYS:
            raise InputError(_unknown_key(tuned))
        return read_range(_KNOWN_KEYS[tuned], typed_value)
    if name not in _KNOWN_KEYS:
        raise InputError(_unknown_key(name))
    key = _KNOWN_KEYS[name]
    try:
        value = key.convert(typed_value)
    except InputError:
        if not (name in _OF_THE_MODEL and isinstance(typed_value, str)):
            raise
        return typed_value
    graph2nn.check_supported(name, value)
    if key.rules.path != "file":
        return value

    def beside(path: str) -> str:
        return str(folder / path) if path and (folder / path).exists() else path

    return tuple(map(beside, value)) if isinstance(value, tuple) else beside(value)


def _unknown_key(name: str) -> str:
    if name in _SECTIONS:
        example = next(known for known in _KNOWN_KEYS if known.startswith(f"{name}."))
        return f"this is a section; set one of its keys, such as {example}"
    if name.rpartition(".")[0] in _KNOWN_KEYS:
        return f"{name.rpartition('.')[0]} takes a value, not keys of its own"
    section, _, leaf = name.rpartition(".")
    misplaced = [known for known in KEYS if known.rpartition(".")[2] == leaf]
    siblings = [known for known in _KNOWN_KEYS if known.rpartition(".")[0] == section]
    exact = _USUAL_NAMES.get(leaf) or " or ".join(misplaced)
    guess = exact or nearest(name, siblings) or nearest(name, _KNOWN_KEYS)
    return f"unknown key; did you mean {guess}?" if guess else "unknown key; see docs/config.md"


def read_range(key: Key, typed: Any) -> Range:
    is_recipe = key.name in KEYS and key.name.startswith(_RECIPE) and key.name not in _OF_THE_DATA
    if not is_recipe or key.rules.settled or not key.rules.scientific:
        raise InputError(
            "only keys of the recipe can be tuned. For one of the model, use SWEEP.GRID with "
            "TRAIN.VALIDATE, and `analyze --tune`"
        )
    match = re.fullmatch(r"\s*(log|linear)\s*\((.*)\)\s*", str(typed), re.IGNORECASE)
    items = whole_numbers(re.findall(r"[^,\s]+", match[2]) if match else as_list(typed))
    if not items or (not match and "(" in str(items[0])):
        raise InputError("expected log(low, high), linear(low, high) or a list")
    values = tuple(dict.fromkeys(map(key.convert, items)))
    if not match:
        return Range("list", values)
    if key.type not in (int, float) or len(values) != 2 or values[0] > values[1]:
        raise InputError(f"{match[1]}(low, high) takes two rising numbers")
    if match[1].lower() == "log" and values[0] <= 0:
        raise InputError("log(low, high) cannot begin at 0; use linear, or a list")
    return Range(match[1].lower(), values)
