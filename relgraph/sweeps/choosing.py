"""Picks a study's best trial, and hands its recipe to the final runs."""

import logging
from collections.abc import Iterator
from typing import Any

from relgraph.common.errors import InputError
from relgraph.common.problems import VAL_LOSS, Scoring
from relgraph.config.length import Length
from relgraph.fitting.fitted import train_flops
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import RunSpec
from relgraph.runs.records import write_record
from relgraph.runs.states import State, state_of
from relgraph.sweeps.plan import Model, Study, TaskPlan, Trial
from relgraph.sweeps.trials import with_values
from relgraph.sweeps.work import last_epoch, mark_failed

log = logging.getLogger(__name__)


def _validation(record: dict[str, Any], scoring: Scoring) -> dict[str, float]:
    names = *(score.on(validation=True) for score in scoring.scores), VAL_LOSS
    return {name: record[name] for name in names}


def final_runs(
    study: Study, active: list[Trial], conflicts: list[str]
) -> Iterator[tuple[TaskPlan, Model, RunSpec]]:
    """None until every trial that halving kept has ended, as a missing one might be the best."""
    kept = {trial.number for trial in active}
    rows = [_row(study, trial, trial.number in kept) for trial in study.trials]
    if any(row["status"] not in ("finished", "diverged", "pruned") for row in rows):
        return
    finished = [row for row in rows if row["status"] == "finished"]
    scoring = study.model.scoring
    best = min(finished, key=lambda row: scoring.standing([row]), default=None)
    warnings = list(_warnings(study, rows, best))
    for warning in warnings:
        log.warning("%s %s: %s", study.task.label, study.model.name, warning)
    for task, model in study.heirs:
        values = (best["values"] if best else {}) | {"TUNED.REPEAT": study.repeat}
        runs = [with_values(model.spec, values, s) for s in task.repeats[study.repeat - 1]]
        try:
            for run in runs:
                model.folder(run.seed).check_belongs_to(run.settings, run.seed)
        except InputError as error:
            conflicts.append(f"the trials now choose otherwise, or a file is damaged: {error}")
            continue
        is_own_graph = model.wiring == study.model.wiring
        record = {
            "space": {name: str(values) for name, values in task.space.items()},
            "tuned_on": "" if model is study.model else f"{study.task.label} {study.model.name}",
            "chosen": best and best["trial"],
            "scores": _validation(best, scoring) if best and is_own_graph else {},
            "warnings": warnings,
            "trials": rows,
        }
        model.path.mkdir(parents=True, exist_ok=True)
        write_record(model.folder(runs[0].seed).tuning(study.repeat), record)
        for run in runs:
            if best:
                yield task, model, run
            else:
                mark_failed(RunFolder(run.path), warnings[0])


def _row(study: Study, trial: Trial, is_kept: bool) -> dict[str, Any]:
    """One that an earlier sweep finished, but this one's halving drops, is no candidate."""
    state, record = state_of(trial.folder)
    status = state.in_report if is_kept else State.PRUNED.in_report
    scores = _validation(record, study.model.scoring) if status == "finished" else {}
    folder = "/".join(trial.folder.path.parts[-3:])
    return {
        "trial": trial.number,
        "values": trial.values,
        "status": status,
        "folder": folder,
        "train_flops": record.get("train_flops") or _spent_on(study, trial),
    } | scores


def _spent_on(study: Study, trial: Trial) -> int:
    """For one that has no result."""
    fit, data = trial.spec.fit, study.task.data
    steps = data.training_images // fit.given.train.batch_size if data else 0
    return train_flops(fit, steps, Length(fit.given.optim, steps).after(last_epoch(trial.folder)))


def _warnings(
    study: Study, rows: list[dict[str, Any]], best: dict[str, Any] | None
) -> Iterator[str]:
    if best is None:
        were_pruned = any(row["status"] == "pruned" for row in rows)
        which = "that halving kept " if were_pruned else ""
        yield f"all trials {which}diverged; move TUNE.SPACE to lower rates"
        return
    for name, values in study.task.space.items():
        chosen = best["values"][name]
        if side := values.edge(chosen, [row["values"][name] for row in rows]):
            yield (
                f"the best {name}, {chosen}, lies at the {side} edge of what was tried; run more "
                f"trials, or widen TUNE.SPACE.{name} from {values}"
            )
