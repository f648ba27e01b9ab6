"""Measures the latency and memory of many models in one pass, and stores them with the runs."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from relgraph.common.errors import InputError, is_out_of_memory
from relgraph.common.text import counted
from relgraph.config.schema import Config, MeasureConfig
from relgraph.fitting.fitted import Fit
from relgraph.inference.measuring import (
    Subject,
    conditions_of,
    in_turns,
    measuring,
)
from relgraph.models.cost import MEASURES
from relgraph.runs.folder import RunFolder, write_json
from relgraph.runs.stored import finished_runs, open_run, overridden

log = logging.getLogger(__name__)

GROUP = 8
SECONDS_A_MODEL, BUILDS = 0.15, 4


def measure_runs(path: Path, overrides: Sequence[str]) -> list[RunFolder]:
    """Measure the models of the finished runs below a path, and return one run of each."""
    if busy := next((f for f in RunFolder.all_below(path) if f.is_locked()), None):
        raise InputError(f"{busy.path} is training, which would disturb the times; wait for it")
    models = {}
    for folder in {f.path.parent: f for f in finished_runs(path)}.values():
        try:
            (run := open_run(folder.path)).check_code(must_be_same=True)
        except InputError as error:
            log.warning("%s is not measured: %s", folder.path.parent, error)
            continue
        models[folder] = replace(run.fit, given=overridden(run.fit.given, overrides))
    if not models:
        raise InputError("none of these runs can be opened")
    measure_models(models, next(iter(models.values())).given)
    return list(models)


def measure_models(models: Mapping[RunFolder, Fit], config: Config) -> None:
    """On the device, and with the batch and threads, of `config`.

    They take turns in groups. One model is in every group, and carries the scale between them.
    """
    asked, name = conditions_of(config), uuid.uuid4().hex[:12]
    print(f"measuring {counted(len(models), 'model')} for {asked}", flush=True)
    shared = {"device": config.device, "measure": MeasureConfig(asked.batch_size, asked.threads)}
    paths = sorted(models, key=lambda path: models[path].dense_flops)
    fits = [replace(models[p], given=replace(models[p].given, **shared)) for p in paths]  # type: ignore[arg-type]
    scales: dict[str, float] = {}
    with measuring(config) as device:
        for first in range(0, len(paths), GROUP):
            places = [0, *range(max(1, first), min(first + GROUP, len(paths)))]
            try:
                records = _measured([fits[place] for place in places], device, scales)
            except (InputError, MemoryError, RuntimeError) as error:
                if not (isinstance(error, InputError) or is_out_of_memory(error)):
                    raise
                log.warning("%s and others are not measured: %s", paths[first].path.parent, error)
                continue
            for place, record in zip(places, records, strict=True):
                write_json(paths[place].costs, {"pass": name, **record})


def _measured(
    fits: list[Fit], device: torch.device, scales: dict[str, float]
) -> list[dict[str, object]]:
    """`scales` keeps each cost of the first model, as the first group measured it."""
    conditions = [conditions_of(fit.given) for fit in fits]
    costs = [{"acts": fit.acts} for fit in fits]
    noise: list[dict[str, float]] = [{} for _ in fits]

    def build(is_measured: bool) -> list[Subject]:
        place = (device, conditions[0].batch_size) if is_measured else (torch.device("cpu"), 1)
        return [Subject(fit, *place) for fit in fits]

    for name, measure in MEASURES.items():
        subjects = partial(build, measure.is_measured)
        first, ratios, margins = in_turns(subjects, name, SECONDS_A_MODEL * len(fits), BUILDS)
        for number, ratio in enumerate(ratios):
            costs[number][name] = round(ratio * scales.setdefault(name, first))
            noise[number] |= {name: margins[number]} if measure.is_noisy else {}
    return [
        {"conditions": each._asdict(), "costs": costs[number], "noise": noise[number]}
        for number, each in enumerate(conditions)
    ]
