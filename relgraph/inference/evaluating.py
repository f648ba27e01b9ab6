"""Scores a saved run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.config.schema import Config
from relgraph.fitting.specs import DataSpec
from relgraph.inference.held_out import find_test_set
from relgraph.inference.trained import load_model
from relgraph.loaders.batches import EvalBatches
from relgraph.loaders.loader import Loader
from relgraph.runs.stored import StoredRun
from relgraph.training.problems import PROBLEM
from relgraph.training.runtime import pick_device, training_setup


@dataclass(frozen=True)
class Evaluation:
    classes: tuple[str, ...]
    labels: Tensor
    logits: Tensor
    features: Tensor | None
    """What the classifier was given."""
    files: list[str]

    def summary(self) -> dict[str, Any]:
        """The scores over all images, and for each class that has any."""
        rows = PROBLEM.tally(self.logits, self.labels).double()
        by_class = rows.new_zeros(len(self.classes), rows.shape[1]).index_add_(0, self.labels, rows)
        per_class = {
            name: PROBLEM.scores(totals)
            for name, totals in zip(self.classes, by_class, strict=True)
            if totals[-1]
        }
        return {**PROBLEM.scores(rows.sum(dim=0)), "per_class": per_class}

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {
            name: v for name, v in vars(self).items() if v is not None and len(v)
        }
        with replacing(path) as file:
            np.savez(file, **arrays)


def evaluate_run(
    run: StoredRun, config: Config, *, weights: str | None, ema: bool, features: bool
) -> Evaluation:
    """`config` is the run's, with overrides."""
    device, model = pick_device(config.device), load_model(run, weights or config.test.weights, ema)
    spec = _data_spec(run, config, model)
    model.to(device)
    test = find_test_set(run, config, spec)
    batches = Loader(config, spec, device).eval_batches(test, run.normalization)
    with training_setup(device, config):
        logits, seen = _outputs(model, batches, features)
    files = test.images.tolist() if test.on_disk else []
    return Evaluation(run.classes, torch.from_numpy(test.labels), logits, seen, files)


@torch.no_grad()
def _data_spec(run: StoredRun, config: Config, model: nn.Module) -> DataSpec:
    image, size = run.fit.data.image, config.train.im_size
    if size:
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
    model: nn.Module, batches: EvalBatches, features: bool
) -> tuple[Tensor, Tensor | None]:
    seen: list[Tensor] = []
    if features:
        *_, classifier = (m for m in model.modules() if list(m.parameters(recurse=False)))
        classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu()))
    logits = torch.cat([model(batch.inputs).cpu() for batch in batches])
    return logits, torch.cat(seen) if seen else None
