"""The runs of one task, and what they show."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, TypeVar

import pandas as pd

from relgraph.report.columns import BASELINE, FINISHED, GRAPH, PLANE, STRUCTURE
from relgraph.report.graph_measures import KnownGraphs
from relgraph.report.scores import TOP1, is_error, of_the_best_trial, on_validation, score_columns
from relgraph.report.stats.bootstrap import Intervals, bootstrap
from relgraph.report.stats.noise import Noise, Spread, seed_noise, spread_between
from relgraph.report.stats.selection import (
    HeldOut,
    against_baseline,
    by_validation,
    held_out,
    ranked,
)
from relgraph.report.stats.sweet_spot import Box, as_good_as_best

T = TypeVar("T")

SWEET_SPOT_LEVEL = 0.01
"""Graphs must differ at this level, as a report shows many tasks and a box persuades."""

_OF_A_RUN = ["task", "train_seed", "status", "epoch", "train_seconds", "machine", "folder"]


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    error: str
    runs: pd.DataFrame
    curves: pd.DataFrame
    known_graphs: KnownGraphs
    lead: str = TOP1
    """The score that its problem ranks by. Here, every score is an error."""
    known: dict[object, Any] = field(default_factory=dict)
    """What `once_a_task` keeps."""

    @cached_property
    def finished(self) -> pd.DataFrame:
        """The runs that count."""
        return self.runs[(self.runs["status"] == FINISHED) & self.runs[self.error].notna()]

    @cached_property
    def unit(self) -> str:
        """What varies at random: the seed, or the repeat of a whole tuning with its seeds."""
        return "tune_repeat" if self.finished["tune_repeat"].nunique() > 1 else "train_seed"

    def _by_unit(self, column: str) -> pd.DataFrame:
        return self.finished.groupby(["graph", self.unit])[column].mean().unstack()

    @cached_property
    def chosen_by(self) -> list[str]:
        """The validation scores that rank the models, if all have them."""
        for names in (of_the_best_trial(self.lead), on_validation(self.lead)):
            if names[0] in self.finished and self.finished[names[0]].notna().all():
                return names if len(self.finished) else []
        return []

    @cached_property
    def errors(self) -> pd.DataFrame:
        """Models × seeds, the best model first."""
        errors = self._by_unit(self.error)
        if not self.chosen_by:
            return errors.iloc[ranked(errors.to_numpy(float))]
        scores = (
            self.finished.reindex(columns=self.chosen_by).groupby(self.finished["graph"]).mean()
        )
        return errors.loc[by_validation(scores, scores.index.isin(self.diverged))]

    @cached_property
    def models(self) -> pd.DataFrame:
        """A row for each model with a finished run, in the order of `errors`."""
        runs = self.finished.groupby("graph")
        described = runs.first().drop(columns=[*_OF_A_RUN, *score_columns(self.runs)])
        return described.reindex(self.errors.index).assign(
            error=self.errors.mean(axis=1),
            deviation=self.errors.std(axis=1),
            seeds=self.errors.count(axis=1),
            **runs[["train_seconds", "train_flops", "tune_flops"]].mean(),
        )

    @cached_property
    def graphs(self) -> pd.DataFrame:
        return self.models[self.models["role"] == GRAPH]

    @property
    def is_about_graphs(self) -> bool:
        """One with structures alone has no verdict on graphs to miss."""
        roles = set(self.runs["role"])
        return GRAPH in roles or STRUCTURE not in roles

    @cached_property
    def graph_errors(self) -> pd.DataFrame:
        return self.errors.loc[self.graphs.index].dropna(axis=1, how="all")

    @cached_property
    def baseline(self) -> pd.Series | None:
        return _first(self.models[self.models["role"] == BASELINE])

    @cached_property
    def best(self) -> pd.Series | None:
        return _first(self.graphs)

    @cached_property
    def compared_errors(self) -> pd.DataFrame:
        """Without the controls, whose noise may be another."""
        return self.errors[self.models["role"].isin((BASELINE, GRAPH))].dropna(axis=1, how="all")

    @cached_property
    def noise(self) -> Noise | None:
        return seed_noise(self.compared_errors, floor=self.least_std)

    @cached_property
    def least_std(self) -> float:
        """An error moves in whole images, so seeds often tie. One in three is taken to differ."""
        images = self.finished["test_images"].fillna(0).max() if len(self.finished) else 0
        if not (images and is_error(self.error)) or "val_" in self.error:
            return 0
        runs_a_unit = len(self.finished) / self.errors.count().sum()
        return float(100 / images / (3 * runs_a_unit) ** 0.5)

    @cached_property
    def spread(self) -> Spread | None:
        return spread_between(self.graph_errors)

    @cached_property
    def held_out(self) -> HeldOut | None:
        if not self.chosen_by:
            return held_out(self.graph_errors)
        scores = self._by_unit(self.chosen_by[0])
        # Ties go to the model that is ranked first.
        rank = pd.Series(range(len(self.errors)), self.errors.index)
        return held_out(self.graph_errors, scores.round(7).add(1e-8 * rank, axis=0))

    @cached_property
    def intervals(self) -> Intervals | None:
        noise = seed_noise(self.compared_errors, paired=False)
        seeds = 0 if self.baseline is None else self.baseline["seeds"]
        return noise and bootstrap(self.graph_errors, seeds, noise)

    @cached_property
    def candidates(self) -> int:
        """How many graphs the best was chosen from: those that halving dropped count too."""
        graphs = self.runs[self.runs["role"] == GRAPH]
        return len(set(self.graphs.index) | set(graphs["graph"][graphs["status"] == "pruned"]))

    @cached_property
    def differences(self) -> pd.DataFrame:
        """Each graph's error minus the baseline's, with intervals that hold for all at once."""
        if self.baseline is None or self.best is None:
            return pd.DataFrame(None, self.graphs.index, ["difference", "low", "high"], float)
        return against_baseline(self.graphs, self.baseline, self.noise, self.candidates)

    @cached_property
    def diverged(self) -> set[str]:
        """The models that did so on any seed."""
        return set(self.runs["graph"][self.runs["status"] == "diverged"])

    @cached_property
    def winners(self) -> list[str]:
        """The graphs that beat the baseline. A noisy best graph need not be among them."""
        names = self.differences.index[self.differences["high"] < 0]
        return [name for name in names if name not in self.diverged]

    @cached_property
    def obstacle(self) -> str | None:
        """Why there can be no verdict, if there can be none."""
        if self.best is None:
            return "no graph has a finished run"
        if self.baseline is None:
            if (self.runs["baseline"] & (self.runs["status"] == FINISHED)).any():
                return f"the baseline's runs have no {self.error}"
            return "there is no finished run of the dense baseline"
        if self.noise is None:
            if self.compared_errors.count(axis=1).max() == 1:
                return "one seed cannot tell a gain from noise"
            return "the seeds change no difference between models, so noise cannot be measured"
        if self.best.name in self.diverged:
            return "the best graph diverged on some seeds, and its mean is of the others only"
        return None

    @property
    def best_beats_baseline(self) -> bool | None:
        return None if self.obstacle else self.graphs.index[0] in self.winners

    @cached_property
    def placed(self) -> pd.DataFrame:
        """The graphs whose clustering and path length are known."""
        return self.graphs.dropna(subset=PLANE)

    @cached_property
    def near_best(self) -> pd.Series:
        errors = self.graph_errors.to_numpy(float)
        return pd.Series(as_good_as_best(errors) if len(errors) else [], self.graphs.index, bool)

    @cached_property
    def sweet_spot(self) -> Box | None:
        if self.spread is None or self.spread.p_value >= SWEET_SPOT_LEVEL:
            return None
        points = self.graphs[self.near_best][PLANE]
        return None if points.isna().any(axis=None) else Box.around(points.to_numpy())

    @cached_property
    def clock(self) -> str:
        """What its curves count."""
        has_steps = "step" in self.curves and len(self.curves) and self.curves["step"].notna().all()
        return "step" if has_steps else "epoch"

    @cached_property
    def _evaluations(self) -> Any:
        """Grouped by epoch and model. Epoch 0 is before training."""
        curves = self.curves.assign(epoch=self.curves[self.clock])
        curves = curves.reindex(columns=["graph", "train_seed", "epoch", self.error]).dropna()
        curves = curves[curves["epoch"] > 0].merge(self.finished[["graph", "train_seed"]])
        return curves.groupby(["epoch", "graph"])[self.error]

    @cached_property
    def mean_curves(self) -> pd.DataFrame:
        """Epochs × models, where all finished seeds have that epoch."""
        means, seeds = self._evaluations.mean().unstack(), self._evaluations.count().unstack()
        everyone = self.finished["graph"].value_counts().reindex(seeds.columns)
        return means.where(seeds == everyone).dropna(how="all")

    @cached_property
    def curve_stds(self) -> pd.DataFrame:
        return self._evaluations.std().unstack()


def once_a_task(function: Callable[..., T]) -> Callable[..., T]:
    """A report asks for the same thing in several places. Each gets a copy."""

    @wraps(function)
    def remembered(task: Task, *others: object) -> T:
        if (key := (function, *others)) not in task.known:
            task.known[key] = function(task, *others)
        result: T = copy(task.known[key])
        return result

    return remembered


def _first(models: pd.DataFrame) -> pd.Series | None:
    return models.iloc[0] if len(models) else None
