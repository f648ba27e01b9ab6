"""Stand for a user's problem and optimiser in a run's identity, by what they make of fixed numbers.

The figures are rounded, as machines round differently.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from relgraph.common.errors import InputError
from relgraph.config.schema import OptimConfig, TrainConfig
from relgraph.models.families import plan_of
from relgraph.models.spec import Factory, ModelSpec
from relgraph.nn.calls import blank_inputs, random_targets
from relgraph.nn.factories import dense_model
from relgraph.runs.identity import digest_of
from relgraph.training.criteria import criterion_of
from relgraph.training.optimizers import make_optimizer

EXAMPLES, STEPS = 64, 12


def _rounded(value: Any) -> str:
    return f"{torch.as_tensor(value).double().mean():.4g}"


@torch.no_grad()
def problem_digest(spec: ModelSpec) -> str:
    shape, scoring, figures = [spec.classes], spec.problem.scoring, []
    if isinstance(plan := plan_of(spec), Factory):
        shape = dense_model(plan, spec).eval()(blank_inputs(spec)).shape[1:]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        outputs, targets = 3 * torch.randn(EXAMPLES, *shape), random_targets(spec, EXAMPLES)
        figures.append(_rounded(criterion_of(spec.problem).loss(outputs, targets, TrainConfig())))
        for name, function in scoring.functions.items():
            with suppress(Exception):  # A score may refuse targets that its data never has.
                figures.append(f"{name} {_rounded(function(outputs, targets))}")
    return digest_of([figures, [(score.name, score.lower_is_better) for score in scoring.scores]])


def optimizer_digest(name: str) -> str:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, inputs = nn.Linear(8, 8).double(), torch.randn(STEPS, 4, 8).double()
        start = model.weight.detach().clone()
        optimizer = make_optimizer(
            model, OptimConfig(optimizer=name, base_lr=0.01, weight_decay=0.1)
        )
        try:
            for batch in inputs:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the optimiser {name} cannot take a step: {error}") from error
    moves = model.weight.detach() - start
    return digest_of(
        [_rounded(moves.abs()), _rounded(moves * start), _rounded(model.bias.detach())]
    )
