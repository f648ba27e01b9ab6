"""Learning from a saved run."""

import logging
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.common.errors import InputError, located
from relgraph.common.problems import IMAGE_CLASSIFICATION, LOSS, VAL_LOSS
from relgraph.config.schema import Config
from relgraph.datasets.dataset import Dataset, Normalization
from relgraph.fitting.fitted import Fit
from relgraph.inference.trained import load_model
from relgraph.loaders.augment import Normalize
from relgraph.loaders.batches import Batch
from relgraph.loaders.loader import Data
from relgraph.runs.folder import RunFolder
from relgraph.runs.identity import digest_of
from relgraph.runs.stored import StoredRun, open_run
from relgraph.training.criteria import Forward, Objective
from relgraph.training.job import OwnLoss


def teacher_digest(config: Config) -> str:
    """Stands for the teacher in a run's identity, wherever its folder lies. Empty without one."""
    if not config.distill.teacher:
        return ""
    with located("DISTILL.TEACHER"):
        if not Path(config.distill.teacher).exists():
            raise InputError(f"there is no {config.distill.teacher}; train the teacher first")
        folder = RunFolder.find(config.distill.teacher)
        if not folder.result.exists():
            raise InputError(f"{folder.path} is unfinished; finish training it first")
        return _digest(RunFolder(folder.path.resolve()), folder.result.stat().st_mtime_ns)


@lru_cache(maxsize=8)
def _digest(folder: RunFolder, changed: int) -> str:
    """The final loss tells apart two trainings with the same settings."""
    result, manifest = folder.finished(), folder.read_manifest()
    if result is None or result.status != "finished":
        raise InputError(f"{folder.path} diverged, and has nothing to teach")
    loss = result.record.get(LOSS, result.record.get(VAL_LOSS))
    return digest_of([manifest["settings"], manifest["train_seed"], loss])


log = logging.getLogger(__name__)

_LUMA = (0.299, 0.587, 0.114)


def distillation(fit: Fit, dataset: Dataset) -> OwnLoss | None:
    if not fit.given.distill.teacher:
        return None
    digest, run = teacher_digest(fit.given), _open_teacher(fit, dataset)

    def objective(data: Data) -> Objective:
        teacher = Teacher(run, data.normalization).to(data.train.device)
        own, smoothing = fit.given.distill, fit.given.train.label_smoothing
        return Distillation(teacher, own.temperature, own.weight, smoothing)

    return OwnLoss(digest, objective)


@dataclass(frozen=True)
class Distillation:
    """Hinton, Vinyals and Dean (2015). The squared temperature keeps the gradients' size."""

    teacher: Forward
    temperature: float
    weight: float
    label_smoothing: float = 0.0

    def __call__(self, forward: Forward, batch: Batch) -> Tensor:
        logits, taught = forward(batch.inputs).float(), self.teacher(batch.inputs).float()
        ours, theirs = (F.log_softmax(each / self.temperature, dim=1) for each in (logits, taught))
        soft = F.kl_div(ours, theirs, reduction="batchmean", log_target=True) * self.temperature**2
        hard = F.cross_entropy(logits, batch.targets, label_smoothing=self.label_smoothing)
        return torch.lerp(hard, soft, self.weight)


def _open_teacher(fit: Fit, dataset: Dataset) -> StoredRun:
    """Held against the student's data."""
    with located("DISTILL.TEACHER"):
        run = open_run(fit.given.distill.teacher)
        run.check_code(must_be_same=True)
        if run.fit.data.problem != IMAGE_CLASSIFICATION:
            raise InputError(f"{run.folder.path} is no classifier of images")
        if run.classes != dataset.classes:
            raise InputError(f"{run.folder.path} has other classes than {dataset.origin}")
        theirs, ours = run.fit.data.image, fit.data.image
        are_pictures = run.trained_on_bytes and {theirs.channels, ours.channels} <= {1, 3}
        if theirs != ours and not are_pictures:
            raise InputError(f"it takes arrays of {tuple(theirs)}, and this run has {tuple(ours)}")
    if not run.had_images(dataset):
        log.warning("the teacher had other images; make sure that none is held out here")
    return run


class Teacher(nn.Module):
    """Takes the student's images, and sees them in its own size, colours and normalisation."""

    def __init__(self, run: StoredRun, student: Normalization) -> None:
        super().__init__()
        self.model = load_model(run, "last", ema=False).requires_grad_(False)
        self.students, self.own = Normalize(student), Normalize(run.normalization)
        self.luma = nn.Buffer(torch.tensor(_LUMA).view(3, 1, 1))

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        channels, *size = self.model.image_shape
        pixels = images * self.students.std + self.students.mean
        if channels < pixels.shape[1]:
            pixels = (pixels * self.luma).sum(dim=1, keepdim=True)
        if size != list(pixels.shape[2:]):
            pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        logits: Tensor = self.model(self.own(pixels.expand(-1, channels, -1, -1).contiguous()))
        return logits
