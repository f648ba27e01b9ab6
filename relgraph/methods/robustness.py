"""Errors on corrupted images."""

import copy
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from relgraph.common.errors import InputError, located, not_one_of
from relgraph.common.problems import IMAGE_CLASSIFICATION, LOSS
from relgraph.config.schema import Config, OptimConfig, RobustnessConfig, TrainConfig
from relgraph.fitting.specs import disk_cache
from relgraph.inference.evaluating import own_data
from relgraph.inference.trained import load_model
from relgraph.loaders.batches import Augmentation, Batch, EvalBatches, Normalize, TrainBatches
from relgraph.loaders.loader import DataCache, Loader
from relgraph.loaders.reading import read_dataset
from relgraph.methods.corruptions import (
    STRENGTHS,
    Corrupted,
    find_corruptions,
    fingerprint,
    read_corrupted,
)
from relgraph.runs.folder import RunFolder
from relgraph.runs.record import Robustness
from relgraph.runs.stored import StoredRun, open_run, overridden
from relgraph.training.criteria import Forward, evaluate, update_norm_statistics
from relgraph.training.learner import Learner
from relgraph.training.loop import Diverged, unsaved_loop
from relgraph.training.runtime import pick_device, training_setup

_NORMS = (_BatchNorm, nn.LayerNorm, nn.GroupNorm)


def can_adapt(model: nn.Module, method: str) -> bool:
    if method == "bn":
        return any(isinstance(m, _BatchNorm) and m.track_running_stats for m in model.modules())
    return method == "none" or any(
        isinstance(m, _NORMS) and m.weight is not None for m in model.modules()
    )


def adapted(
    model: nn.Module, method: str, images: TrainBatches, config: RobustnessConfig
) -> nn.Module:
    """A copy, unless the method is `none`.

    `bn` estimates the norms' statistics afresh. `entropy` first trains their scales and shifts to
    make the predictions confident, as Tent does offline (Wang et al., 2021).
    """
    if method == "none":
        return model
    model = copy.deepcopy(model)
    if method == "entropy":
        optim = OptimConfig("adamw", config.epochs, config.lr, "exp", gamma=1, weight_decay=0)
        learner = Learner(_NormsOnly(model), optim, TrainConfig(), objective=entropy)
        unsaved_loop(learner, images, config.seed).run()
    update_norm_statistics(model, images.epoch(config.seed, epoch=0))
    return model


def entropy(forward: Forward, batch: Batch) -> Tensor:
    """Of the predictions. It needs no labels."""
    logs = F.log_softmax(forward(batch.inputs).float(), dim=1)
    return -(logs.exp() * logs).sum(dim=1).mean()


class _NormsOnly(nn.Module):
    """In training, only the norms learn and use batch statistics. Dropout stays off."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        self.norms = [m.requires_grad_() for m in model.modules() if isinstance(m, _NORMS)]

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        for norm in self.norms:
            norm.train(mode)
        return self

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images)
        return logits


log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def score_robustness(
    finished: Sequence[RunFolder], overrides: Sequence[str]
) -> Iterator[tuple[Path, list[Robustness]]]:
    """Scores that a run has already are kept."""
    cache = DataCache()
    for folder in finished:
        run = open_run(folder.path)
        with located(folder.path), folder.locked():
            studies = _Scorer(run, overridden(run.fit.given, overrides), cache).studies()
        yield folder.path, studies


class _Scorer:
    def __init__(self, run: StoredRun, config: Config, cache: DataCache) -> None:
        self.run, self.config, self.cache, self.own = run, config, cache, config.robustness
        if run.fit.data.problem != IMAGE_CLASSIFICATION:
            raise InputError("robustness is scored for image classification only")
        self.device = pick_device(config.device)
        self.files = find_corruptions(Path(self.own.root)) if self.own.root else {}
        if self.files and not run.trained_on_bytes:
            raise InputError("it was not trained on pictures; unset ROBUSTNESS.ROOT")
        is_picture = min(run.fit.data.image[1:]) > 1
        known = list(self.files or (STRENGTHS if is_picture else ["noise"]))
        for name in (name for name in self.own.corruptions if name not in known):
            raise InputError(f"ROBUSTNESS.CORRUPTIONS: {not_one_of(name, known)}")
        self.corruptions = sorted(set(self.own.corruptions or known))
        self.severities = sorted(set(self.own.severities))
        run.check_code(must_be_same=True)
        self.source = self.own.root and cache.get(
            f"fingerprint of {self.own.root} {self.corruptions}",
            run.fit,
            lambda: fingerprint([self.files[c] for c in self.corruptions], disk_cache(config)),
        )

    def studies(self) -> list[Robustness]:
        model = load_model(self.run, "last", ema=False).to(self.device)
        studies = {}
        for method in self.own.adapt or ["none"]:
            if can_adapt(model, method):
                studies[method] = Robustness.open(
                    self.run.folder, self.own.name, self._protocol(method)
                )
            else:
                log.warning("a %s has no norms that %s adapts", self.config.model.type, method)
        with training_setup(self.device, self.config):
            for cell in itertools.product(self.corruptions, self.severities):
                due = {method: study for method, study in studies.items() if not study.has(*cell)}
                if due:
                    batches = self._batches(*cell)
                    for method, study in due.items():
                        study.add(*cell, self._error(model, method, batches))
        return list(studies.values())

    def _protocol(self, method: str) -> dict[str, Any]:
        own = self.own
        protocol = {
            "ROBUSTNESS.ROOT": self.source,
            "ROBUSTNESS.CORRUPTIONS": self.corruptions,
            "ROBUSTNESS.SEVERITIES": self.severities,
            "ROBUSTNESS.ADAPT": method,
            "ROBUSTNESS.SEED": own.seed,
        }
        if method != "none":
            protocol["ROBUSTNESS.BATCH_SIZE"] = own.batch_size
        if method == "entropy":
            protocol |= {"ROBUSTNESS.LR": own.lr, "ROBUSTNESS.EPOCHS": own.epochs}
        return protocol

    def _batches(self, corruption: str, severity: int) -> EvalBatches:
        run, spec = self.run, self.run.fit.data
        if self.files:
            split = read_corrupted(self.files[corruption], severity, run.classes)
            # ImageNet-C's files are central crops already.
            spec = replace(spec, augment="none") if split.on_disk else spec
            return Loader(self.config, spec, self.device).held_out(split, run.normalization)
        key = replace(run.fit, given=self.config)
        dataset = self.cache.get("dataset", key, lambda: own_data(run, self.config, spec))
        if not (dataset and run.trained_on(dataset)):  # The cached one may be another run's.
            origin = read_dataset(self.config, spec, for_training=False).origin
            raise InputError(f"the images in {origin} are not those that the run had")
        loader = Loader(self.config, spec, CPU)
        clean = self.cache.get(
            "clean", key, lambda: loader.held_out(dataset.test, run.normalization)
        )
        pixels = Corrupted(
            clean.source, corruption, severity, run.normalization.std, self.own.seed, self.device
        )
        normalize = Normalize(run.normalization).to(self.device)
        return replace(clean, source=pixels, normalize=normalize, device=self.device)

    def _error(self, model: nn.Module, method: str, batches: EvalBatches) -> float | None:
        no_labels = np.zeros_like(batches.labels)
        size = min(self.own.batch_size, len(no_labels))
        images = TrainBatches(
            batches.source, no_labels, size, Augmentation(), batches.normalize, self.device
        )
        try:
            scores = evaluate(adapted(model, method, images, self.own), batches)
        except Diverged:
            return None
        return scores[IMAGE_CLASSIFICATION.scoring.lead.name] if np.isfinite(scores[LOSS]) else None
