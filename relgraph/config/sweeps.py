"""Expands sweep files, configs and overrides into one config for each task."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from relgraph.config.layers import GRAPH_KEYS, Layer
from relgraph.config.loading import GRID, config_of, file_layers, override_layer
from relgraph.config.schema import Config
from relgraph.config.shipped import find_config, short_name
from relgraph.config.sweep_schema import SweepConfig
from relgraph.config.tree import SWEEP_KEYS, updated
from relgraph.errors import InputError, located

MAX_TASKS = 10_000


class Task(NamedTuple):
    """One data set, model, recipe and budget."""

    label: str
    config: Config


def load_sweep(sources: Sequence[str], overrides: Sequence[Any]) -> tuple[SweepConfig, list[Task]]:
    files = {source: list(file_layers(find_config(source))) for source in sources}
    last = override_layer(overrides)
    own: Layer = {}
    for layer in (*(layer for layers in files.values() for layer in layers), last):
        own |= {name: value for name, value in layer.items() if _is_sweep_key(name)}
    sweep = updated(SweepConfig(), {name: v for name, v in own.items() if name in SWEEP_KEYS})

    if sweep.sweep.configs:
        if len(files) > 1:
            raise InputError("SWEEP.CONFIGS lists the configs already; give --cfg only once")
        (above,) = files.values()
        files = {name: [*file_layers(find_config(name)), *above] for name in sweep.sweep.configs}
    grid = {name.removeprefix(GRID): v for name, v in own.items() if name.startswith(GRID)}
    if sweep.sweep.budgets:
        grid = {"MATCH.TARGET": sweep.sweep.budgets, **grid}
    if (count := len(files) * math.prod(map(len, grid.values()))) > MAX_TASKS:
        raise InputError(
            f"configs, budgets and grid make {count:,} tasks; the limit is {MAX_TASKS:,}"
        )
    _check_no_clash(grid, last)

    tasks = []
    for (name, layers), values in product(files.items(), product(*grid.values())):
        point = dict(zip(grid, values, strict=True))
        varied = (f"{key}={_shown(v)}" for key, v in point.items() if key not in GRAPH_KEYS)
        label = " ".join([short_name(name), *varied])
        *earlier, typed = (
            {k: v for k, v in x.items() if not _is_sweep_key(k)} for x in (*layers, last)
        )
        with located(label):
            tasks.append(Task(label, config_of(earlier, typed | override_layer(point))))
    return sweep, tasks


def _is_sweep_key(name: str) -> bool:
    return name in SWEEP_KEYS or name.startswith(GRID)


def _check_no_clash(grid: Layer, overrides: Layer) -> None:
    if "OUT_DIR" in grid:
        raise InputError("a sweep has one OUT_DIR; take it out of SWEEP.GRID")
    if clashes := sorted(grid.keys() & overrides.keys()):
        raise InputError(f"{clashes[0]} is both overridden and swept; keep one of the two")


def _shown(value: Any) -> str:
    return str(list(value)).replace(" ", "") if isinstance(value, tuple) else str(value)
