"""The loop's parts, each against a hand calculation."""

import math

import pytest
import torch
from torch import nn

from relgraph.config.schema import OptimConfig, TrainConfig
from relgraph.loaders.batches import Batch
from relgraph.training.criteria import evaluate, update_norm_statistics
from relgraph.training.learner import Learner
from relgraph.training.loop import learning_rate


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"lr_policy": "cos"}, [2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
        ({"lr_policy": "steps", "steps": (0, 1, 3), "lr_mult": 0.5}, [2, 1, 1, 0.5]),
        ({"lr_policy": "steps", "steps": (1, 3), "lr_mult": 0.5}, [2, 1, 1, 0.5]),
        ({"lr_policy": "exp", "gamma": 0.5}, [2, 1, 0.5, 0.25]),
        ({"lr_policy": "exp", "gamma": 0.5, "warmup_epochs": 2}, [0.2, 0.55, 0.5, 0.25]),
    ],
)
def test_learning_rates(settings, rates):
    optim = OptimConfig(base_lr=2, max_epoch=4, **settings)
    assert [learning_rate(optim, epoch) for epoch in range(4)] == pytest.approx(rates)


def test_a_step_is_nesterov_sgd_with_decay_on_every_parameter():
    model = nn.Linear(1, 2)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    learner = Learner(model, OptimConfig(momentum=0.9, weight_decay=0.1), TrainConfig())
    loss = learner.step(Batch(torch.ones(1, 1), torch.tensor([0])), lr=0.5, seed=0)
    assert loss == pytest.approx(math.log(2))
    expected = [1 - 0.5 * (1 + 0.9) * (gradient + 0.1) for gradient in (-0.5, 0.5)]
    assert model.bias.tolist() == pytest.approx(expected)
    assert model.weight.flatten().tolist() == pytest.approx(expected)


def test_errors_count_every_image_once_whatever_the_batches():
    logits = torch.arange(7.0, 0, -1).expand(5, 7)  # Class c has rank c.
    labels = torch.tensor([0, 0, 1, 4, 5])
    batches = map(Batch, logits.split(3), labels.split(3))
    loss = nn.functional.cross_entropy(logits, labels).item()
    expected = {"top1_err": 60, "top5_err": 20, "test_loss": loss, "images": 5}
    assert evaluate(nn.Identity(), batches) == pytest.approx(expected)


def test_top5_has_no_errors_with_fewer_than_five_classes():
    scores = evaluate(nn.Identity(), [Batch(torch.eye(3), torch.tensor([0, 0, 0]))])
    assert (scores["top1_err"], scores["top5_err"]) == pytest.approx((200 / 3, 0))


@pytest.mark.parametrize(("kind", "sides"), [(nn.BatchNorm1d, ()), (nn.BatchNorm2d, (3, 2))])
def test_precise_statistics_are_those_of_all_batches_together(kind, sides):
    torch.manual_seed(0)
    norm = kind(4)
    buffer = norm.running_mean
    batches = [torch.randn(8, 4, *sides) + 1000 + shift for shift in range(3)]
    update_norm_statistics(nn.Sequential(nn.Dropout(), norm), (Batch(b, None) for b in batches))
    channels = torch.cat(batches).transpose(0, 1).flatten(1).double()
    torch.testing.assert_close(norm.running_mean, channels.mean(1).float())
    torch.testing.assert_close(norm.running_var, channels.var(1).float(), rtol=1e-3, atol=0)
    assert norm.running_mean is buffer
    assert (norm.momentum, norm.track_running_stats, norm.num_batches_tracked) == (0.1, True, 0)


def test_precise_statistics_of_a_later_norm_see_normalised_inputs():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    update_norm_statistics(model, [Batch(torch.randn(64, 2) + 50, None)])
    assert model[1].running_mean.abs().max() < 1e-3
