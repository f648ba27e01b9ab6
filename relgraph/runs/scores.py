"""The scores that each problem's runs record. Reading them needs no torch."""

from typing import NamedTuple

LOSS = "test_loss"
"""Every evaluation has this beside its problem's scores."""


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
