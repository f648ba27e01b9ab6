"""Lays a config's bases, its file and the overrides over the defaults."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from relgraph.common.arguments import public
from relgraph.common.errors import InputError, located, nearest
from relgraph.config import graph2nn
from relgraph.config.checks import check_config, check_unit, warn_of_idle_graph_keys
from relgraph.config.files import Setting, as_list, find_config, from_mapping, from_words, from_yaml
from relgraph.config.keys import whole_numbers
from relgraph.config.precedence import GRAPH_KEYS, Values, laid_over
from relgraph.config.schema import Config
from relgraph.config.space import read_range
from relgraph.config.tree import KEYS, SWEEP_KEYS, flatten, updated

GRID, SPACE = "SWEEP.GRID.", "TUNE.SPACE."
ConfigSource = str | Path | Mapping[str, Any] | Config

_KNOWN_KEYS = graph2nn.LEGACY_KEYS | KEYS | SWEEP_KEYS
_SECTIONS = {name.rpartition(".")[0] for name in _KNOWN_KEYS} - {""}
_OF_THE_MODEL = ("MODEL.TYPE", "MODEL.STRUCTURE")
"""Refused only when a config is made of them, so that a sweep can go on with its others."""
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
