"""Scores a saved run."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.config.schema import Config
from relgraph.fitting.data_specs import DataSpec
from relgraph.inference.held_out import find_test_set
from relgraph.inference.trained import TrainedModel, load_model
from relgraph.loaders.batches import Batch
from relgraph.loaders.loader import Loader
from relgraph.runs.stored import StoredRun
from relgraph.training.problems import problem_of
from relgraph.training.problems.classification import Classification
from relgraph.training.problems.problem import Problem
from relgraph.training.runtime import pick_device, training_setup


@dataclass(frozen=True)
class Evaluation:
    classes: tuple[str, ...]
    problem: Problem
    rows: Tensor
    """The problem's tallies."""
    arrays: dict[str, Any]
    """Labels; with features, also the outputs, and what the last layer was given."""

    def summary(self) -> dict[str, Any]:
        """The scores over all examples, and for each class that has any."""
        per_class = self.problem.per_class(self.rows, self.classes)
        if isinstance(self.problem, Classification):
            labels = self.arrays["labels"]
            for label in labels.unique().tolist():
                per_class[self.classes[label]] = self.problem.scores(self.rows[labels == label])
        return {**self.problem.scores(self.rows), "per_class": per_class}

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            np.savez(file, **{name: values for name, values in self.arrays.items() if len(values)})


def evaluate_run(
    run: StoredRun, config: Config, *, weights: str | None, ema: bool, features: bool
) -> Evaluation:
    """`config` is the run's, with overrides."""
    device, model = pick_device(config.device), load_model(run, weights or config.test.weights, ema)
    spec = _data_spec(run, config, model)
    model.to(device)
    test = find_test_set(run, config, spec)
    batches = Loader(config, spec, device).held_out(test, run.normalization)
    problem = problem_of(spec.form, run.normalization)
    with training_setup(device, config):
        arrays = _outputs(model, batches, problem, features)
    named = {"classes": run.classes, "files": test.images.tolist() if test.on_disk else []}
    return Evaluation(run.classes, problem, arrays.pop("rows"), arrays | named)


@torch.no_grad()
def _data_spec(run: StoredRun, config: Config, model: nn.Module) -> DataSpec:
    image, size = run.fit.data.image, config.train.im_size
    if size:
        if run.fit.data.form and run.fit.data.form.examples != "images":
            raise InputError("this run takes no images; drop TRAIN.IM_SIZE")
        image = image._replace(height=size, width=size)
    try:
        if image != run.fit.data.image:
            model(torch.zeros(1, *image))
    except RuntimeError:
        raise InputError(
            f"this {config.model.type} cannot take images of {size} pixels; drop TRAIN.IM_SIZE"
        ) from None
    return replace(run.fit.data, name=config.train.dataset, image=image)


@torch.no_grad()
def _outputs(
    model: TrainedModel, batches: Iterable[Batch], problem: Problem, features: bool
) -> dict[str, Tensor]:
    """All outputs are kept only on request: a language model's would fill any memory."""
    kept: dict[str, list[Tensor]] = defaultdict(list)
    last: dict[str, Any] = {}
    for layer in model.modules() if features else ():
        if list(layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(lambda _, inputs: last.update(given=inputs))
    for inputs, targets in batches:
        outputs = model.network(inputs)
        kept["rows"].append(problem.tally(outputs, targets).cpu())
        if features or isinstance(problem, Classification):
            kept["labels"].append(problem.normalization.in_units(targets).cpu())
        if features:
            kept["features"].append(last["given"][0].cpu())
            kept["logits"].append(problem.normalization.in_units(outputs).cpu())
    return {name: torch.cat(parts) for name, parts in kept.items()}
