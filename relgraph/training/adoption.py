"""Finds out whether a stored run whose record is incomplete had today's code and data.

The run is repeated in part. If that gives the figures which it recorded, it is adopted: from then
on it counts as a run of today's settings. Otherwise it stays as it is, and a new run trains.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.text import muted
from relgraph.config.schema import Config, flatten, updated
from relgraph.loaders.loader import DataCache
from relgraph.runs import migrate
from relgraph.runs.finding import TaskFolder
from relgraph.runs.identity import RunSpec
from relgraph.runs.stored import StoredRun, open_run
from relgraph.training.job import Job, Method
from relgraph.training.loop import Diverged, Loop
from relgraph.training.ranks import ALONE
from relgraph.training.run import Run
from relgraph.training.runtime import pick_device, training_setup

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
"""Machines round differently. A larger difference means other code, or at least a doubt."""
_OF_THIS_MACHINE = ("DATA.ROOT", "DEVICE", "OUT_DIR")


def adopt_runs(task: TaskFolder, wanted: RunSpec, method: Method) -> None:
    """Try all incomplete runs of the wanted run's task, so that new runs are pooled with them."""
    cache = DataCache()
    for folder in task.take_incomplete(wanted):
        try:
            _try(open_run(folder.path), wanted.fit.given, cache, method)
        except InputError as error:
            log.warning("%s is not pooled with new runs: %s", folder.path, error)
    task.scan()


def _try(stored: StoredRun, today: Config, cache: DataCache, method: Method) -> None:
    record, folder = stored.record, stored.folder
    config = updated(stored.fit.given, {name: flatten(today)[name] for name in _OF_THIS_MACHINE})
    device = pick_device(config.device)
    with muted():
        job = Job(replace(stored.fit, given=config), ALONE, device, cache, method, record.tuning)
    settings = job.spec.settings
    changed = {n for n in settings | record.settings if settings.get(n) != record.settings.get(n)}
    if not changed <= record.unrecorded or migrate.was_rejected(folder, settings):
        return
    # Only training shows an optimiser, or a layer that acts at random.
    epochs = int(any(name.endswith("_code") for name in changed))
    with training_setup(device, config):
        is_same = _gives_its_figures(job.make_run(job.spec, folder), epochs)
    if is_same:
        migrate.adopt(folder, settings)
    else:
        log.warning("%s gives other figures today, and is not pooled with new runs", folder.path)
        migrate.reject(folder, settings)


def _gives_its_figures(run: Run, epochs: int) -> bool:
    """Compare the run's first epochs, its optimiser's options and its last evaluation."""
    saved = run.folder.step_checkpoints()
    if not saved:
        return False
    state = run.checkpoints.read(saved[-1])
    history, groups = state["progress"]["history"], run.learner.state_dict().get("groups", [])
    loop = Loop(run.learner, run.data.train, run.spec.seed, run.evaluate)
    loop.wants_pause = lambda progress: progress.epochs_done >= epochs
    try:
        loop.run()
        run.learner.load_state_dict(state)
    except (Diverged, RuntimeError, ValueError):
        return False
    pairs = list(zip(loop.progress.history, history, strict=False))
    if not state["progress"]["losses"]:  # It was saved at the end of an epoch.
        pairs.append((run.evaluate(history[-1]["epoch"]), history[-1]))
    options = zip(map(_options, groups), map(_options, state.get("groups", [])), strict=False)
    is_long_enough = len(history) > epochs
    return is_long_enough and all(a == b for a, b in options) and all(_agree(*p) for p in pairs)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "lr"}


def _agree(found: Mapping[str, Any], recorded: Mapping[str, Any]) -> bool:
    names = (found.keys() & recorded.keys()) - {"time", "train_seconds"}
    return all(math.isclose(found[n] or 0, recorded[n] or 0, rel_tol=TOLERANCE) for n in names)
