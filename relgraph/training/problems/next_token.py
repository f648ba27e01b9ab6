"""Each position of a window predicts the token after it."""

import torch.nn.functional as F
from torch import Tensor

from relgraph.common.scores import LOSS
from relgraph.config.schema import TrainConfig
from relgraph.training.problems.problem import Problem, columns


class NextToken(Problem):
    def loss(self, outputs: Tensor, targets: Tensor, train: TrainConfig) -> Tensor:
        smoothing = train.label_smoothing
        return F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), label_smoothing=smoothing)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A window's mean loss, and its tokens."""
        losses = F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
        means = losses.view(targets.shape).mean(dim=1)
        return columns(means, means.new_full(means.shape, targets.shape[1]))

    def scores(self, rows: Tensor) -> dict[str, float]:
        loss, tokens, windows = rows.double().sum(dim=0).tolist()
        return {LOSS: loss / windows, self.scoring.examples: round(tokens)}

    def per_example(self, rows: Tensor) -> dict[str, Tensor]:
        return {LOSS: rows[:, 0]}
