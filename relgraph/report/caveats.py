"""All that is missing from a task, or weakens what it shows."""

from collections.abc import Iterable, Iterator

import pandas as pd

from relgraph.common.text import counted
from relgraph.config.schema import CONTROLS
from relgraph.fitting.fitted import MAX_GAP
from relgraph.report.columns import FINISHED, GRAPH, STATUSES, label
from relgraph.report.scores import TOP1, as_error, is_percent
from relgraph.report.task import Task, once_a_task

MAX_EXAMPLES, MAX_NOTES = 3, 6
FEW_IMAGES = 200

_STATES = {
    "diverged": "diverged",
    "pruned": "stopped by successive halving",
    "failed": "failed",
    "unfinished": "unfinished",
    "no result": "listed without an error",
    "not started": "planned but not started",
}


@once_a_task
def caveats(task: Task) -> list[str]:
    return [*_uncounted_runs(task), *_of_the_seeds(task), *_of_the_models(task), *_of_tuning(task)]


def examples(names: Iterable[str], most: int = MAX_EXAMPLES) -> str:
    names = list(names)
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def _runs(runs: pd.DataFrame) -> str:
    return examples(runs["graph"] + " seed " + runs["train_seed"].astype(str))


def _uncounted_runs(task: Task) -> Iterator[str]:
    status = task.runs["status"]
    for name in (name for name in STATUSES[1:] if (status == name).any()):
        runs = task.runs[status == name]
        yield f"Not counted: {counted(len(runs), 'run')} {_STATES[name]} ({_runs(runs)})."
    if len(runs := task.runs[(status == FINISHED) & task.runs[task.error].isna()]):
        yield f"Not counted: {counted(len(runs), 'run')} without {task.error} ({_runs(runs)})."
    if task.diverged & set(task.models.index):
        yield "A model that diverged on some seeds is scored on the others, which flatters it."
    if (status == "pruned").any():
        yield (
            "Halving chose the remaining graphs on the same seeds that score them. The verdict "
            "allows for that; the held-out error, the sweet spot and the controls do not."
        )


def _of_the_seeds(task: Task) -> Iterator[str]:
    errors = task.errors[~task.models["role"].isin(CONTROLS)].dropna(axis=1, how="all")
    if errors.empty:
        return
    seeds, everyone = errors.count(axis=1), errors.shape[1]
    if seeds.max() == 1:
        yield "Each model has one seed, so there is no deviation, interval or verdict."
    elif len(short := seeds[seeds < everyone]):
        yield (
            f"Fewer than the {everyone} seeds that occur: {counted(len(short), 'model')} "
            f"({examples(f'{name} has {count}' for name, count in short.items())})."
        )
    if task.held_out and task.held_out.graphs < len(task.graphs):
        yield (
            f"The held-out error chooses among the graphs that have every seed: "
            f"{task.held_out.graphs:,} of {len(task.graphs):,}."
        )
    elif not task.held_out and len(task.graphs) and seeds.max() > 1:
        yield "There is no held-out error: it needs two seeds, and a graph that has every seed."
    if len(machines := sorted(set(task.finished["machine"]) - {""})) > 1:
        yield f"The runs trained on different hardware, which adds noise: {'; '.join(machines)}."


def _of_the_models(task: Task) -> Iterator[str]:
    models = task.models
    if models.empty:
        return
    if task.baseline is None:
        yield (
            "No run of a baseline counts. `relgraph sweep` trains one, and so does "
            "`RGRAPH.ENABLED false`."
        )
    images = task.finished["test_images"].fillna(0).max()
    if task.lead == TOP1 and 0 < images < FEW_IMAGES:
        yield f"There are only {images} test examples, so one of them is {100 / images:.1f} points."
    if len(unplaced := task.graphs.index.difference(task.placed.index)):
        yield f"Clustering or path length is unknown for {examples(unplaced)}."
    matched = models[models["role"] != "unfitted"]
    if len(off := matched[matched["gap"].abs() > MAX_GAP]):
        gaps = examples(f"{name} {gap:+.0%}" for name, gap in off["gap"].items())
        yield f"These are not at equal cost, being over {MAX_GAP:.0%} off the budget: {gaps}."
    graphs = models.index[models["role"] == GRAPH]
    alone = models[models["role"].isin(CONTROLS) & ~models["control_of"].isin(graphs)]
    if len(alone):
        yield f"No finished graph goes with the control {examples(alone.index)}."
    if is_percent(task.error) and 0 < as_error(models["error"], task.error).max() <= 1:
        yield f"Every {label(task.error)} is at most 1. They are read as percent, not as fractions."


def _of_tuning(task: Task) -> Iterator[str]:
    notes = task.runs[task.runs["tune_notes"] != ""].groupby("tune_notes")["graph"].unique()
    for note, graphs in notes[:MAX_NOTES].items():
        yield f"In tuning {examples(graphs)}: {note}."
    if len(notes) > MAX_NOTES:
        yield f"results.csv has {len(notes) - MAX_NOTES:,} more such notes."
    if task.unit == "tune_repeat":
        yield "Where this task's tables say seeds, they count repeats of the tuning."
