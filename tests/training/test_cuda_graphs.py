"""Replayed steps against ordinary ones: on CUDA, and on a CPU with a stand-in for its graphs."""

import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from relgraph import InputError, load_config, train
from relgraph.config.schema import OptimConfig, TrainConfig
from relgraph.loaders.batches import Batch
from relgraph.training import cuda_graphs, learner
from tests.helpers import last_checkpoint, untimed

aten = torch.ops.aten
SHORT = "OPTIM.MAX_EPOCH 3 TRAIN.BATCH_SIZE 256 TENSORBOARD false TRAIN.DETERMINISTIC true"
EVERYTHING = (
    "OPTIM.LR_PER_STEP true OPTIM.EMA_DECAY 0.9 OPTIM.CLIP_GRAD_NORM 1 TRAIN.ACCUMULATE 2 "
    "TRAIN.MIXUP_ALPHA 1 TRAIN.CUTMIX_ALPHA 1 DATA.AUGMENT flip_crop"
)
DROPOUT = "EFFICIENT_NET.DROPOUT_RATIO 0.3 EFFICIENT_NET.DC_RATIO 0.2"
FEW_IMAGES = "TRAIN.PORTION 0.12 TRAIN.BATCH_SIZE 32 BN.NUM_SAMPLES_PRECISE 32"


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats operators with the addresses and numbers that they had."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (aten._local_scalar_dense.default, aten.nonzero.default), "a host sync"
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and tensor.data_ptr() not in self.before:
                self.before[tensor.data_ptr()] = tensor.untyped_storage(), tensor.clone(), tensor
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.namespace == "aten":
            self.calls.append(
                tree_map_only(torch.Tensor, torch.detach, (func, args, kwargs, result))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            again = func(*args, **(kwargs or {}))
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and new is not None:
                    old.copy_(new)


def record_on_tape(function, tensors):
    """A capture computes nothing, so what this computed is undone."""
    inputs = {name: tensor.clone() for name, tensor in tensors.items()}
    with torch.random.fork_rng([]), Tape() as tape:
        output = function(**inputs)
    for _, values, tensor in reversed(tape.before.values()):
        if 0 not in tensor.stride():
            tensor.data.copy_(values)
    return tape, list(inputs.values()), output


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return request.getfixturevalue("cuda").type
    monkeypatch.setattr(cuda_graphs, "_record", record_on_tape)
    monkeypatch.setattr(learner, "_obstacle_to_graphs", lambda *_: None)
    for name in ("is_current_stream_capturing", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: False)
    return "cpu"


def assert_replays_exactly(name, options, monkeypatch):
    """Also across a pause, after which the first steps are ordinary ones again."""
    (plain,) = train(load_config(name, f"{SHORT} {options} OUT_DIR plain"))
    recorded, record = [], cuda_graphs._record
    monkeypatch.setattr(cuda_graphs, "_record", lambda *given: recorded.append(1) or record(*given))
    graphs = f"{SHORT} {options} TRAIN.CUDA_GRAPHS true"
    train(load_config(name, f"{graphs} TRAIN.STOP_AFTER_EPOCHS 1"))
    (replayed,) = train(load_config(name, graphs))
    assert len(recorded) >= 2
    assert [run.record["hardware"]["cuda_graphs"] for run in (plain, replayed)] == [False, True]
    assert untimed(replayed.folder) == untimed(plain.folder)
    for part in ("model", "optimizer", "ema")[: 3 if "EMA" in options else 2]:
        ours, theirs = (last_checkpoint(run.folder)[part] for run in (replayed, plain))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("digits/mlp", f"{EVERYTHING} TEST.BATCH_SIZE 50"),
        ("digits/efficientnet", f"{DROPOUT} {FEW_IMAGES} OPTIM.OPTIMIZER adamw OPTIM.BASE_LR 0.01"),
        ("digits/mlp", "MODEL.PARAMETERIZATION mup"),
    ],
    ids=["everything", "dropout", "mup"],
)
def test_a_replayed_run_has_the_same_bits(device, name, options, monkeypatch):
    if device == "cpu":  # Whose generator is the device's here.
        monkeypatch.setattr(cuda_graphs, "_host_generators", bytes)
    assert_replays_exactly(name, f"{options} DEVICE {device} RGRAPH.BACKEND masked", monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("digits/mlp", "RGRAPH.BACKEND triton TRAIN.MIXED_PRECISION bf16"),
        ("digits/mlp", f"RGRAPH.BACKEND gather TRAIN.MIXED_PRECISION fp16 {EVERYTHING}"),
        ("digits/mlp", "RGRAPH.BACKEND triton TRAIN.COMPILE true"),
        ("digits/cnn", "RGRAPH.BACKEND triton TRAIN.CHANNELS_LAST true"),
        ("digits/cnn", "RGRAPH.CONTROL mask DATA.AUGMENT imagenet DATA.CHANNELS 3"),
        ("digits/transformer", "TRAIN.MIXED_PRECISION bf16"),
    ],
)
def test_graphs_combine_with_every_option(cuda, name, options, monkeypatch):
    assert_replays_exactly(name, options, monkeypatch)


class Hooked(nn.Linear):
    def __init__(self, factor):
        super().__init__(3, 3)
        self.factor = factor

    def forward(self, features):
        return super().forward(features) * self.factor(features)


def steps_with(factor, device):
    one = learner.Learner(Hooked(factor).to(device), OptimConfig(), TrainConfig(cuda_graphs=True))
    batch = Batch(torch.eye(3, device=device), torch.arange(3, device=device))
    return [one.step(batch, 0.1, 0).item() for _ in range(6)]


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(())], ids=["python", "torch"])
def test_a_draw_on_the_host_is_refused_rather_than_frozen(device, draw):
    with pytest.raises(InputError, match=r"random.*TRAIN\.CUDA_GRAPHS"):
        steps_with(lambda _: draw(), device)


@pytest.mark.gpu
def test_a_model_that_waits_is_refused_and_cuda_still_works(cuda):
    with pytest.raises(InputError, match=r"waits.*TRAIN\.CUDA_GRAPHS"):
        steps_with(lambda features: features.sum().item(), cuda)
    losses = steps_with(lambda _: 1, cuda)
    assert losses == sorted(set(losses), reverse=True)


def test_the_record_tells_where_graphs_are_ignored(caplog):
    (result,) = train(load_config("digits/mlp", f"{SHORT} DEVICE cpu TRAIN.CUDA_GRAPHS true"))
    assert result.record["hardware"]["cuda_graphs"] is False
    assert "TRAIN.CUDA_GRAPHS" in caplog.text


@pytest.mark.gpu
def test_a_student_learns_under_graphs(cuda):
    (teacher,) = train(load_config("digits/teacher", "OPTIM.MAX_EPOCH 5"))
    settings = {"DISTILL.TEACHER": teacher.folder, "TRAIN.CUDA_GRAPHS": True}
    assert train(load_config("digits/mlp", settings))[0].top1_err < 5
