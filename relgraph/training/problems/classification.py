"""One class for each image."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.config.schema import TrainConfig
from relgraph.datasets.dataset import Dataset
from relgraph.loaders.batches import Batch
from relgraph.loaders.loader import Data, Loader
from relgraph.runs.scores import LOSS
from relgraph.training.problems.problem import Forward, Objective


class Classification:
    tallies = 4

    def batches(self, loader: Loader, dataset: Dataset) -> Data:
        return loader.data(dataset)

    def objective(self, train: TrainConfig) -> Objective:
        return partial(_cross_entropy, train.label_smoothing)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Whether top-1 misses, whether top-5 misses, the loss, and a 1."""
        misses = outputs.topk(min(5, outputs.shape[1])).indices != targets[:, None]
        loss = F.cross_entropy(outputs, targets, reduction="none")
        columns = [misses[:, 0], misses.all(dim=1), loss, torch.ones_like(loss)]
        return torch.stack([column.float() for column in columns], dim=1)

    def scores(self, totals: Tensor) -> dict[str, float]:
        top1_misses, top5_misses, loss, count = totals.tolist()
        errors = {"top1_err": 100 * top1_misses / count, "top5_err": 100 * top5_misses / count}
        return {**errors, LOSS: loss / count, "images": round(count)}

    def per_example(self, rows: Tensor) -> dict[str, Tensor]:
        return {"top1_err": 100 * rows[:, 0], "top5_err": 100 * rows[:, 1], LOSS: rows[:, 2]}


def _cross_entropy(smoothing: float, forward: Forward, batch: Batch) -> Tensor:
    return F.cross_entropy(forward(batch.inputs).float(), batch.targets, label_smoothing=smoothing)
