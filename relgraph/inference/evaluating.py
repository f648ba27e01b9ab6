"""Scores a saved run."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.common.files import replacing
from relgraph.common.text import muted
from relgraph.config.schema import Config, updated
from relgraph.datasets.dataset import (
    MAX_COMPARED,
    SAMPLED_IMAGES,
    Dataset,
    Split,
    image_hashes,
    note_overlap,
)
from relgraph.fitting.specs import DataSpec
from relgraph.inference.trained import TrainedModel, load_model
from relgraph.loaders.batches import Batch
from relgraph.loaders.loader import Loader
from relgraph.loaders.reading import read_dataset
from relgraph.runs.stored import StoredRun
from relgraph.training.criteria import Classification, Criterion, criterion_of
from relgraph.training.runtime import pick_device, training_setup

log = logging.getLogger(__name__)


def find_test_set(run: StoredRun, config: Config, spec: DataSpec) -> Split:
    """The run's own held-out split, wherever it lies; or all of another test set."""
    own = own_data(run, config, spec)
    known: dict[str, Any] = {"classes": run.classes, "encoding": run.encoding}
    dataset = own or read_dataset(config, spec, for_training=False, **known)
    if dataset.classes != run.classes:
        raise InputError(f"{dataset.origin} has other classes than the run")
    test = dataset.test
    if run.record.tuning.trial:
        log.warning("this is a trial; choose nothing by its test score")
    if not run.trained_on(dataset):
        noun = spec.problem.batch_noun
        log.warning("scoring %d %s in %s, not the run's own", len(test), noun, dataset.origin)
        if run.trained_on_bytes and test.inputs.dtype.kind == "f":
            log.warning("they are floats, and are taken in the run's units, 0 to 255")
    _name_overlap(run, test, own or own_data(run, run.fit.given, run.fit.data))
    return test


def own_data(run: StoredRun, config: Config, spec: DataSpec) -> Dataset | None:
    """Return the data that the config names, split as for the run, if it is the run's own."""
    had_validation_split = "validation" in run.record.settings
    values = {"DATA.DOWNLOAD": False, "TRAIN.VALIDATE": had_validation_split}
    with suppress(InputError), muted():
        dataset = read_dataset(updated(config, values), spec, for_training=False)
        if run.trained_on(dataset) and dataset.classes == run.classes:
            return dataset
    return None


def _name_overlap(run: StoredRun, test: Split, own: Dataset | None) -> None:
    if own:
        known = image_hashes(own.train.sample(MAX_COMPARED))
        is_whole = len(known) == len(own.train)
    else:
        try:
            known = np.load(run.folder.training_sample)
        except (OSError, ValueError, EOFError):
            log.warning("the run's training images are not at hand, so overlap is not checked")
            return
        is_whole = 2 * len(known) <= SAMPLED_IMAGES  # A sample has over half as many.
    note_overlap(known, test, run.fit.data.problem, is_whole=is_whole)


@dataclass(frozen=True)
class Evaluation:
    classes: tuple[str, ...]
    criterion: Criterion
    rows: Tensor
    """The problem's tallies."""
    arrays: dict[str, Any]
    """Labels; with features, also the outputs, and what the last layer was given."""

    def summary(self) -> dict[str, Any]:
        """The scores over all examples, and for each class that has any."""
        per_class = self.criterion.per_class(self.rows, self.classes)
        if isinstance(self.criterion, Classification):
            labels = self.arrays["labels"]
            for label in labels.unique().tolist():
                per_class[self.classes[label]] = self.criterion.scores(self.rows[labels == label])
        return {**self.criterion.scores(self.rows), "per_class": per_class}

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
    criterion = criterion_of(spec.problem, run.normalization)
    with training_setup(device, config):
        arrays = _outputs(model, batches, criterion, features)
    named = {"classes": run.classes, "files": test.inputs.tolist() if test.on_disk else []}
    return Evaluation(run.classes, criterion, arrays.pop("rows"), arrays | named)


@torch.no_grad()
def _data_spec(run: StoredRun, config: Config, model: nn.Module) -> DataSpec:
    image, size = run.fit.data.image, config.train.im_size
    if size:
        if run.fit.data.problem.examples != "images":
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
    model: TrainedModel, batches: Iterable[Batch], criterion: Criterion, features: bool
) -> dict[str, Tensor]:
    """All outputs are kept only on request: a language model's would fill any memory."""
    kept: dict[str, list[Tensor]] = defaultdict(list)
    last: dict[str, Any] = {}
    for layer in model.modules() if features else ():
        if list(layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(lambda _, inputs: last.update(given=inputs))
    for inputs, targets in batches:
        outputs = model.network(inputs)
        kept["rows"].append(criterion.tally(outputs, targets).cpu())
        if features or isinstance(criterion, Classification):
            kept["labels"].append(criterion.normalization.in_units(targets).cpu())
        if features:
            kept["features"].append(last["given"][0].cpu())
            kept["logits"].append(criterion.normalization.in_units(outputs).cpu())
    return {name: torch.cat(parts) for name, parts in kept.items()}
