"""A problem that a user has registered. Its scores see a whole split at once."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from relgraph.common.errors import InputError
from relgraph.common.scores import LOSS
from relgraph.config.schema import TrainConfig
from relgraph.training.problems.problem import Problem


@dataclass(frozen=True)
class UsersProblem(Problem):
    can_replay = False
    _like: list[Tensor] = field(default_factory=list)
    """No outputs and no targets, but their shapes and types."""
    _tried: set[str] = field(default_factory=set)

    def loss(self, outputs: Tensor, targets: Tensor, train: TrainConfig | None = None) -> Tensor:
        loss: Tensor = self._call(LOSS, outputs, targets)
        if not isinstance(loss, Tensor):
            raise InputError(f"the problem's loss must be a tensor, not a {type(loss).__name__}")
        return loss.mean()

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        self._like[:] = (each[:0].cpu() for each in (outputs, targets))
        flat = (each.reshape(len(each), -1).cpu().double() for each in (outputs, targets))
        return torch.column_stack(list(flat))

    def scores(self, rows: Tensor) -> dict[str, float]:
        parts = rows.split([math.prod(like.shape[1:]) for like in self._like], dim=1)
        outputs, targets = (
            part.reshape(-1, *like.shape[1:]).to(like.dtype)
            for part, like in zip(parts, self._like, strict=True)
        )
        if not outputs.isfinite().all():  # The run has diverged.
            return {**{s.name: math.nan for s in self.scoring.scores}, self.scoring.examples: 0}
        scores = {
            score.name: torch.as_tensor(self._call(score.name, outputs, targets))
            .double()
            .mean()
            .item()
            for score in self.scoring.scores
        }
        for name in (name for name, value in scores.items() if not math.isfinite(value)):
            raise InputError(f"the problem's {name} is {scores[name]} for finite outputs")
        return {
            **scores,
            LOSS: self.loss(outputs, targets).item(),
            self.scoring.examples: len(rows),
        }

    def _call(self, name: str, outputs: Tensor, targets: Tensor) -> Any:
        function = self.scoring.functions[name]
        if name not in self._tried and outputs.shape[1:] == (1,) and targets.dim() == 1:
            self._tried.add(name)
            if _broadcasts(function, targets):
                raise InputError(
                    f"the problem's {name.removeprefix('test_')} holds every output against every "
                    "target, as outputs (N, 1) and targets (N,) broadcast; use outputs[:, 0]"
                )
        try:
            return function(outputs, targets)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            given = f"{tuple(outputs.shape)} and {targets.dtype} targets {tuple(targets.shape)}"
            raise InputError(
                f"the problem's {name.removeprefix('test_')} fails on outputs {given}: {error}"
            ) from error


def _broadcasts(function: Callable[[Tensor, Tensor], Any], like: Tensor) -> bool:
    """If so, the targets' order changes nothing, but their shape does."""
    outputs = torch.tensor([[-2], [-0.5], [0.75], [3]], device=like.device)
    targets = like.new_tensor([0, 0, 1, 1])
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        given, turned, aligned = (
            torch.as_tensor(function(outputs, each)).double().mean().item()
            for each in (targets, targets.flip(0), targets[:, None])
        )
        return math.isclose(given, turned, rel_tol=1e-5) and abs(given - aligned) > 1e-3 * abs(
            given
        )
    return False
