"""Stand-ins for a model's data, by which it is counted, traced and timed."""

import torch
from torch import Tensor

from relgraph.common.forms import REGRESSION
from relgraph.models.spec import ModelSpec


def blank_inputs(spec: ModelSpec, batch: int = 1) -> Tensor:
    if spec.form is None:
        return torch.zeros(batch, *spec.image)
    return torch.zeros(batch, *spec.form.shape, dtype=getattr(torch, spec.form.dtype))


def random_inputs(spec: ModelSpec, batch: int) -> Tensor:
    if spec.form is None:
        return torch.randn(batch, *spec.image)
    blank = blank_inputs(spec, batch)
    return (
        blank.normal_() if blank.is_floating_point() else blank.random_(spec.form.vocabulary or 2)
    )


def random_targets(spec: ModelSpec, batch: int) -> Tensor:
    """Zeros and ones suit most losses of a quantity."""
    form = spec.form
    if form and form.problem == REGRESSION:
        return torch.randn(batch, spec.classes)
    if form and form.target_dtype == "float32":
        return torch.randint(2, (batch, *form.target_shape)).float()
    return torch.randint(spec.classes, (batch, *(form.target_shape if form else ())))
