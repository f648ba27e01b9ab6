"""The scores that each problem's runs record. Reading them needs no torch."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

LOSS, VAL_LOSS = "test_loss", "val_loss"
"""An evaluation has these beside its problem's scores, for the splits that its run has."""
TIE_DECIMALS = 9


class Score(NamedTuple):
    name: str
    label: str
    unit: str = ""
    lower_is_better: bool = True

    def show(self, value: float, width: int = 0) -> str:
        return f"{value:{width}.2f}{self.unit}"

    def rank(self, value: float) -> float:
        """Sorts the best first."""
        return value if self.lower_is_better else -value

    def on(self, *, validation: bool) -> str:
        """Its name in a record."""
        return f"val_{self.name}" if validation else self.name

    def in_words(self, record: Mapping[str, Any], width: int = 0) -> str:
        """A trial has its validation score only."""
        if self.name in record:
            return f"{self.label} {self.show(record[self.name], width)}"
        return f"validation {self.label} {self.show(record[self.on(validation=True)], width)}"


class Scoring(NamedTuple):
    scores: tuple[Score, ...]
    examples: str
    """What they are called."""

    @property
    def lead(self) -> Score:
        """Chooses checkpoints, and ranks models."""
        return self.scores[0]


SCORINGS = {
    "classification": Scoring(
        (Score("top1_err", "top-1 error", "%"), Score("top5_err", "top-5 error", "%")), "images"
    ),
}
DEFAULT_PROBLEM = "classification"
"""That of every run, while no key names another."""
SCORING = SCORINGS[DEFAULT_PROBLEM]


def standing(records: Sequence[Mapping[str, Any]]) -> tuple[float, float]:
    """Sorts models by their runs' records, the best first. Every choice goes by it.

    Validation decides where there is any, and its loss settles the ties of a small split.
    """
    lead, validates = SCORING.lead, all(VAL_LOSS in record for record in records)
    score = statistics.fmean(lead.rank(r[lead.on(validation=validates)]) for r in records)
    loss = statistics.fmean(record[VAL_LOSS] for record in records) if validates else 0
    return round(score, TIE_DECIMALS), loss
