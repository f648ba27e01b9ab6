"""What a model is asked to do: the form of one example, and the scores that judge the answers.

Nothing here needs torch or a user's code, so a report can read any run's scores. Each problem's
loss is in `training.criteria`.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

CLASSIFICATION, REGRESSION = "classification", "regression"
NEXT_TOKEN, SEGMENTATION = "next_token", "segmentation"
BUILT_IN = (CLASSIFICATION, REGRESSION, NEXT_TOKEN, SEGMENTATION)
UNLABELLED = 255
"""In a mask."""


class Problem(NamedTuple):
    """A kind of prediction, such as regression, with the shapes and types of one example."""

    name: str
    examples: str
    """What the examples are called: `images`, `rows`, `tokens` or plain `examples`."""
    shape: tuple[int, ...] = ()
    """The shape of one input. It is empty for images that the config may resize."""
    dtype: str = "float32"
    vocabulary: int = 0
    """For inputs that are whole numbers, one more than the largest of them."""
    target_shape: tuple[int, ...] = ()
    target_dtype: str = "int64"

    @property
    def scoring(self) -> "Scoring":
        return SCORINGS[self.name]._replace(examples=self.examples)

    @property
    def tokens(self) -> int:
        """The tokens in one example. A language model's costs are given for one token."""
        return self.shape[0] if self.examples == "tokens" else 1

    @property
    def batch_noun(self) -> str:
        """What a batch is made of, for messages."""
        return self.examples.replace("tokens", "windows")

    @property
    def has_masks(self) -> bool:
        return self.name == SEGMENTATION or bool(self.examples == "images" and self.target_shape)

    @property
    def has_labelled_images(self) -> bool:
        """Whether each example is an image with one class, which a loader may resize and crop."""
        return self.examples == "images" and not self.has_masks

    def output_shape(self, classes: int) -> tuple[int, ...] | None:
        """Return the shape of a model's output, or None if a user's loss may take any."""
        return {
            CLASSIFICATION: (classes,),
            REGRESSION: (classes,),
            NEXT_TOKEN: (*self.target_shape, classes),
            SEGMENTATION: (classes, *self.target_shape),
        }.get(self.name)


IMAGE_CLASSIFICATION = Problem(CLASSIFICATION, "images")


LOSS, VAL_LOSS = "test_loss", "val_loss"
"""An evaluation has these beside its problem's scores, for the splits that its run has."""
TIE_DECIMALS = 9


class Score(NamedTuple):
    name: str
    label: str
    unit: str = ""
    lower_is_better: bool = True
    form: str = ".2f"

    def show(self, value: float, width: int = 0) -> str:
        return f"{value:{width or ''}{self.form}}{self.unit}"

    def rank(self, value: float) -> float:
        """Sorts the best first."""
        return value if self.lower_is_better else -value

    def on(self, *, validation: bool) -> str:
        """Its name in a record."""
        return f"val_{self.name.removeprefix('test_')}" if validation else self.name

    def in_words(self, record: Mapping[str, Any], width: int = 0) -> str:
        """A trial has its validation score only."""
        if self.name in record:
            return f"{self.label} {self.show(record[self.name], width)}"
        return f"validation {self.label} {self.show(record[self.on(validation=True)], width)}"


class Scoring(NamedTuple):
    scores: tuple[Score, ...]
    examples: str = "images"
    """What they are called."""
    functions: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    """A user's, for each score and for the loss."""

    @property
    def lead(self) -> Score:
        """Chooses checkpoints, and ranks models."""
        return self.scores[0]

    @property
    def decisive(self) -> list[str]:
        """The validation scores that choices go by, in this order."""
        return list(dict.fromkeys([self.lead.on(validation=True), VAL_LOSS]))

    def standing(self, records: Sequence[Mapping[str, Any]]) -> tuple[float, float]:
        """Sorts models by their runs' records, the best first. Every choice goes by it.

        Validation decides where there is any, and its loss settles the ties of a small split.
        """
        lead, validates = self.lead, all(VAL_LOSS in record for record in records)
        score = statistics.fmean(lead.rank(r[lead.on(validation=validates)]) for r in records)
        loss = statistics.fmean(record[VAL_LOSS] for record in records) if validates else 0
        return round(score, TIE_DECIMALS), loss


ANY_SIZE = ",.6g"
SCORINGS = {
    CLASSIFICATION: Scoring(
        (Score("top1_err", "top-1 error", "%"), Score("top5_err", "top-5 error", "%"))
    ),
    REGRESSION: Scoring((Score("rmse", "RMSE", form=ANY_SIZE), Score("mae", "MAE", form=ANY_SIZE))),
    NEXT_TOKEN: Scoring((Score(LOSS, "loss", form=".4f"),)),
    SEGMENTATION: Scoring(
        (Score("miou", "mIoU", "%", False), Score("pixel_acc", "pixel accuracy", "%", False))
    ),
}


def scoring_record(problem: Problem) -> dict[str, Any]:
    """Return the fields by which a result describes its own scores."""
    scores = [score._asdict() for score in problem.scoring.scores]
    return {"problem": problem.name, "examples": problem.examples, "scores": scores}


def scoring_in(record: Mapping[str, Any]) -> Scoring:
    """Return the scores that `scoring_record` wrote down."""
    return Scoring(tuple(Score(**score) for score in record["scores"]), record["examples"])
