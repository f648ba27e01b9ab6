"""Reads the runs of a grid as tuning: each model keeps its best point, by validation."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from relgraph.common.errors import InputError, not_one_of
from relgraph.common.problems import Score
from relgraph.config.space import Range
from relgraph.report.columns import (
    FINISHED,
    RUN,
    key_columns,
    leads_of,
    of_the_best_trial,
    on_validation,
    scores_of,
)
from relgraph.report.sources.merge import Part
from relgraph.report.task import by_validation
from relgraph.runs.identity import digest_of

_MODEL = ["merged", "graph"]


def tuned_by_grid(part: Part, keys: Sequence[str]) -> Part:
    """Make one task of those that differ only in these keys, whose points become its trials."""
    runs, keys = part.runs, [key.upper() for key in keys]
    if unknown := [key for key in keys if key not in key_columns(runs)]:
        varied = key_columns(runs) or ["those that a SWEEP.GRID varies"]
        raise InputError(f"the key to tune, {not_one_of(unknown[0], varied)}")
    if runs["tune_trials"].notna().any():
        raise InputError("some of these runs are tuned already; give only those of the grid")
    lead, *others = leads_of(runs).unique()
    if others:
        raise InputError(f"these runs are ranked by {lead} and {others[0]}; give one problem's")
    finished = runs[runs["status"] == FINISHED].reindex(columns=on_validation(lead)[:1])
    if finished.isna().any(axis=None) or finished.empty:
        raise InputError(
            "tuning chooses by validation, which some of these runs lack; train the grid with "
            "TRAIN.VALIDATE true, or compare its points as they are, without --tune"
        )
    # A name says all that tells its task from the others.
    spelt = rf"(^|;? )({'|'.join(map(re.escape, keys))})=(\[.*?\]|[^ ;]*)"
    plain = {n: runs[n].str.replace(spelt, "", regex=True) for n in ("task", "family", "recipe")}
    runs = runs.assign(merged=plain["task"], family=plain["family"], recipe=plain["recipe"])
    if runs["merged"].nunique() == runs["task"].nunique():
        raise InputError(
            f"no two tasks differ only in {', '.join(keys)}; where that changes the cost, sweep "
            "with --budgets"
        )

    points = _points(runs, keys, scores_of(runs)[lead])
    best = pd.DataFrame(_choice(own, keys, lead) for _, own in points.groupby(_MODEL))
    kept = runs.drop(columns=best.columns[2:], errors="ignore").merge(best, on=["task", "graph"])
    curves = part.curves.merge(kept[[*RUN, "merged"]], on=RUN)
    kept = kept.assign(tune_scope="grid", tune_repeat=1, task_key=kept["merged"].map(digest_of))
    kept = kept.astype({"tune_trials": "Int64", "tune_repeat": "Int64"})
    kept, curves, trials = (
        table.assign(task=table["merged"]).drop(columns="merged")
        for table in (kept, curves, points.assign(tune_repeat=1))
    )
    return replace(part, runs=kept, curves=curves, trials=trials)


def _points(runs: pd.DataFrame, keys: list[str], lead: Score) -> pd.DataFrame:
    """Return a row for each model at each point of the grid, like that of a trial."""
    decisive = on_validation(lead.name)
    scores = runs.reindex(columns=list(dict.fromkeys(decisive))).where(runs["status"] == FINISHED)
    by_point = runs.assign(**scores).groupby([*_MODEL, "task"], sort=False)
    points = by_point[keys].first().join(by_point[list(scores)].mean())
    # A point has the worst state of its seeds, as one that diverges on any is no recipe.
    points["status"] = by_point["status"].agg(lambda s: min(set(s) - {FINISHED}, default=FINISHED))
    points = points.reset_index().sort_values([*_MODEL, *keys], ignore_index=True)
    ranked = by_validation(points[decisive], lead, points["status"] == "diverged")
    chosen = points.loc[ranked].drop_duplicates(_MODEL).index
    return points.assign(
        trial=points.groupby(_MODEL).cumcount() + 1, chosen=points.index.isin(chosen)
    )


def _choice(points: pd.DataFrame, keys: list[str], lead: str) -> dict[str, object]:
    """Return the task and graph of one model's best point, and the columns of its tuning."""
    best, notes = points[points["chosen"]].iloc[0], []
    ended = points["status"].isin((FINISHED, "diverged")).sum()
    if lacking := len(points) - ended:
        notes.append(f"{lacking} of its {len(points)} points lack runs, so the choice may change")
    for key in keys:
        tried = points[key].tolist()
        if side := Range("list", tuple(set(tried))).edge(best[key], tried):
            notes.append(f"the best {key}, {best[key]:g}, lies at the {side} edge of the grid")
    scores = dict(zip(of_the_best_trial(lead), best[on_validation(lead)], strict=True))
    return {
        **best[["task", "graph"]],
        "tune_notes": "; ".join(notes),
        "tune_trials": ended,
    } | scores
