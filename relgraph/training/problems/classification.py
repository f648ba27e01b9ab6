"""One class for each example."""

import torch.nn.functional as F
from torch import Tensor

from relgraph.common.scores import LOSS
from relgraph.config.schema import TrainConfig
from relgraph.training.problems.problem import Problem, columns


class Classification(Problem):
    def loss(self, outputs: Tensor, targets: Tensor, train: TrainConfig) -> Tensor:
        return F.cross_entropy(outputs, targets, label_smoothing=train.label_smoothing)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Whether top-1 misses, whether top-5 misses, and the loss."""
        misses = outputs.topk(min(5, outputs.shape[1])).indices != targets[:, None]
        loss = F.cross_entropy(outputs, targets, reduction="none")
        return columns(misses[:, 0], misses.all(dim=1), loss)

    def scores(self, rows: Tensor) -> dict[str, float]:
        top1_misses, top5_misses, loss, count = rows.double().sum(dim=0).tolist()
        errors = {"top1_err": 100 * top1_misses / count, "top5_err": 100 * top5_misses / count}
        return {**errors, LOSS: loss / count, self.scoring.examples: round(count)}

    def per_example(self, rows: Tensor) -> dict[str, Tensor]:
        return {"top1_err": 100 * rows[:, 0], "top5_err": 100 * rows[:, 1], LOSS: rows[:, 2]}
