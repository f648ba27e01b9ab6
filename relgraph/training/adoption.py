"""Finds out whether a run that recorded no digest of its code had today's."""

import logging
import math
from functools import cache

from relgraph.common.errors import InputError
from relgraph.common.problems import LOSS
from relgraph.datasets.dataset import Dataset
from relgraph.fitting.build import build_model
from relgraph.fitting.fitted import Fit
from relgraph.loaders.loader import Loader
from relgraph.models.families import FAMILIES
from relgraph.runs.contents import (
    code_digest,
    data_contents,
    model_contents,
    read_adoption,
    unadopted_runs,
)
from relgraph.runs.identity import digest_of
from relgraph.runs.records import write_record
from relgraph.runs.stored import StoredRun, open_run
from relgraph.training.checkpoints import Checkpoints
from relgraph.training.criteria import evaluate
from relgraph.training.runtime import pick_device

log = logging.getLogger(__name__)

CPU_TOLERANCE, GPU_TOLERANCE = 1e-4, 2e-3


def adopt_runs(fit: Fit, dataset: Dataset) -> None:
    """All of its task, so that new runs are pooled with them. Each is tried once for one code."""
    is_users, code = FAMILIES[fit.model.family].is_users, cache(code_digest)
    for folder in unadopted_runs(fit, dataset.digest) if is_users or dataset.full_digest else ():
        try:
            run = open_run(folder.path)
            contents = data_contents(fit.data.name, dataset) | model_contents(run.fit, code)
        except InputError as error:
            log.warning("%s is not pooled with new runs: %s", folder.path, error)
            continue
        tried = read_adoption(folder)["tried"]
        if run.classes != dataset.classes or digest_of(contents) in tried:
            continue
        if is_users and not _gives_its_loss(run, fit, dataset):
            log.warning("%s had other code, and is not pooled with new runs", folder.path)
            contents, tried = {}, [*tried, digest_of(contents)]
        write_record(folder.adoption, {"contents": contents, "tried": tried})


def _gives_its_loss(run: StoredRun, fit: Fit, dataset: Dataset) -> bool:
    """Only the best checkpoint of an unfinished run is sure to have been evaluated."""
    folder, model, device = run.folder, build_model(run.fit), pick_device(fit.given.device)
    try:
        result = folder.finished()
        record = result.record if result and result.status == "finished" else None
        path = folder.step_checkpoints()[-1] if record else folder.best_checkpoint
        state = Checkpoints(folder, run.identity).read(path)
        model.load_state_dict(state["model"])
    except (InputError, IndexError, RuntimeError):
        return False
    batches = Loader(fit.given, run.fit.data, device).held_out(dataset.test, run.normalization)
    devices = {device.type, result.record["hardware"]["device"] if result else device.type}
    return math.isclose(
        evaluate(model.to(device), batches)[LOSS],
        (record or state["record"])[LOSS],
        rel_tol=CPU_TOLERANCE if devices == {"cpu"} else GPU_TOLERANCE,
    )
