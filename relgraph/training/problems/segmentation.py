"""One class for each pixel. Unlabelled pixels count nowhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.common.forms import UNLABELLED
from relgraph.common.scores import LOSS
from relgraph.config.schema import TrainConfig
from relgraph.training.problems.problem import Problem, columns


class Segmentation(Problem):
    def loss(self, outputs: Tensor, targets: Tensor, train: TrainConfig) -> Tensor:
        """Over all pixels, so that ranks and pieces of a batch add up, and none divides by 0."""
        return _losses(outputs, targets, train.label_smoothing).mean()

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each class, the pixels that are right, that are of it, and that are taken for it."""
        classes, predicted = outputs.shape[1], outputs.argmax(dim=1).flatten(1)
        truth = targets.flatten(1)
        is_labelled = truth != UNLABELLED

        def counts(values: Tensor, counted: Tensor) -> Tensor:
            totals = torch.zeros(len(values), classes, dtype=torch.long, device=values.device)
            return totals.scatter_add_(1, values * counted, counted.long())

        right = counts(truth, is_labelled & (truth == predicted))
        each = right, counts(truth, is_labelled), counts(predicted, is_labelled)
        return columns(*each, _losses(outputs, targets, 0).flatten(1).sum(dim=1))

    def scores(self, rows: Tensor) -> dict[str, float]:
        """The mean is over the classes that occur or are predicted."""
        totals = rows.double().sum(dim=0)
        right, pixels, _ = totals[:-2].view(3, -1).sum(dim=1)
        return {
            "miou": _ious(rows).nanmean().item(),
            "pixel_acc": (100 * right / pixels).item(),
            LOSS: (totals[-2] / pixels).item(),
            self.scoring.examples: len(rows),
        }

    def per_class(self, rows: Tensor, classes: tuple[str, ...]) -> dict[str, dict[str, float]]:
        ious = zip(classes, _ious(rows), strict=True)
        return {name: {"iou": iou.item()} for name, iou in ious if not iou.isnan()}


def _losses(outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return F.cross_entropy(
        outputs, targets, ignore_index=UNLABELLED, reduction="none", label_smoothing=smoothing
    )


def _ious(rows: Tensor) -> Tensor:
    right, true, predicted = rows.double().sum(dim=0)[:-2].view(3, -1)
    return torch.div(100 * right, true + predicted - right)
