"""What one example looks like, in data that is not plain image classification."""

from collections.abc import Mapping
from typing import Any, NamedTuple

CLASSIFICATION, REGRESSION = "classification", "regression"
NEXT_TOKEN, SEGMENTATION = "next_token", "segmentation"
BUILT_IN = (CLASSIFICATION, REGRESSION, NEXT_TOKEN, SEGMENTATION)
UNLABELLED = 255
"""In a mask."""


class Form(NamedTuple):
    problem: str
    examples: str
    """What they are called."""
    shape: tuple[int, ...]
    dtype: str = "float32"
    vocabulary: int = 0
    """Of inputs that are whole numbers: one more than the largest."""
    target_shape: tuple[int, ...] = ()
    target_dtype: str = "int64"

    @property
    def tokens(self) -> int:
        """Costs are for one token, and so are an example's divided by this."""
        return self.shape[0] if self.examples == "tokens" else 1

    @property
    def has_masks(self) -> bool:
        return self.problem == SEGMENTATION or bool(self.examples == "images" and self.target_shape)

    def output_shape(self, classes: int) -> tuple[int, ...] | None:
        """None for a user's problem, whose loss may take any."""
        return {
            CLASSIFICATION: (classes,),
            REGRESSION: (classes,),
            NEXT_TOKEN: (*self.target_shape, classes),
            SEGMENTATION: (classes, *self.target_shape),
        }.get(self.problem)


def examples_of(form: Form | None) -> str:
    """What a batch is made of."""
    return "images" if form is None else form.examples.replace("tokens", "windows")


def form_in(record: Mapping[str, Any]) -> Form | None:
    """From JSON, which has lists for tuples."""
    fields = record.get("form", {}).items()
    form: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in fields}
    return Form(**form) if form else None
