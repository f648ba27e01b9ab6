"""A quantity for each example. The model learns it standardised, and scores are in its units."""

import math

import torch.nn.functional as F
from torch import Tensor

from relgraph.common.scores import LOSS
from relgraph.config.schema import TrainConfig
from relgraph.training.problems.problem import Problem, columns


class Regression(Problem):
    def loss(self, outputs: Tensor, targets: Tensor, train: TrainConfig) -> Tensor:
        return F.mse_loss(outputs, targets)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        misses = outputs - targets
        return columns(misses.square().mean(dim=1), misses.abs().mean(dim=1))

    def scores(self, rows: Tensor) -> dict[str, float]:
        (squares, sizes, _), unit = (
            rows.double().mean(dim=0).tolist(),
            self.normalization.target_std,
        )
        scores = {"rmse": unit * math.sqrt(squares), "mae": unit * sizes}
        return {**scores, LOSS: squares, self.scoring.examples: len(rows)}

    def per_example(self, rows: Tensor) -> dict[str, Tensor]:
        """For the RMSE, to first order: enough for an interval."""
        rows = rows.double()
        unit, root = self.normalization.target_std, rows[:, 0].mean().sqrt().clamp(min=1e-30)
        linear = unit * (root + rows[:, 0] / root) / 2
        return {"rmse": linear, "mae": unit * rows[:, 1], LOSS: rows[:, 0]}
