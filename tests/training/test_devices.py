"""One code path serves every device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from relgraph import build_model, load_config, train
from relgraph import trainer as train_workflow
from relgraph.training import runtime
from relgraph.training.runtime import pick_device
from tests.helpers import fit

aten = torch.ops.aten
NAMES = ["digits/mlp", "digits/cnn", "digits/resnet"]


class StrictMeta(TorchDispatchMode):
    """Makes `meta` as strict as a GPU, and answers copies to the host with ones."""

    def __init__(self):
        super().__init__()
        self.on_device, self.on_host = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.dim() or tensor.is_meta}
        if func is aten.copy_.default:  # The one operator that may cross.
            return func(*args, **kwargs)
        assert len(devices) < 2, f"{func} mixes {devices}"
        (self.on_device if "meta" in devices else self.on_host).add(func.overloadpacket)
        to_host = func is aten._to_copy.default and str(kwargs.get("device")) == "cpu"
        if to_host and args[0].is_meta:
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    ("name", "augment"), list(zip(NAMES, ["none", "flip_crop", "imagenet"], strict=True))
)
def test_a_whole_run_leaves_no_tensor_behind_on_the_cpu(monkeypatch, name, augment):
    monkeypatch.setattr(train_workflow, "pick_device", lambda name: torch.device("meta"))
    settings = {"OPTIM.MAX_EPOCH": 1, "TRAIN.BATCH_SIZE": 700, "DATA.CHANNELS": 3}
    settings |= {"OPTIM.EMA_DECAY": 0.9, "OPTIM.CLIP_GRAD_NORM": 1, "TRAIN.ACCUMULATE": 2}
    settings |= {"TRAIN.MIXUP_ALPHA": 1, "TRAIN.CUTMIX_ALPHA": 1, "TRAIN.CHANNELS_LAST": True}
    with StrictMeta() as mode:
        (result,) = train(load_config(name, settings | {"DATA.AUGMENT": augment}))
    assert (result.status, result.record["hardware"]["device"]) == ("finished", "meta")
    work = {aten.addmm, aten.index_copy_, aten.var_mean, aten.topk, aten._log_softmax_backward_data}
    assert work <= mode.on_device - mode.on_host


def test_the_strict_device_notices_a_stray_tensor():
    with StrictMeta(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device="meta")[torch.tensor([0])]


@pytest.mark.parametrize(
    ("cuda", "mps", "picked"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_takes_cuda_then_mps_then_the_cpu(monkeypatch, cuda, mps, picked):
    monkeypatch.setattr(runtime.torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(runtime.torch.cuda, "device_count", lambda: int(cuda))
    monkeypatch.setattr(runtime.torch.backends.mps, "is_available", lambda: mps)
    assert pick_device("auto").type == picked


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_learns_digits(gpu, name):
    (result,) = train(load_config(name))
    assert result.record["hardware"]["device"] == gpu.type
    assert result.top1_err < 5


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_gives_the_cpus_logits(gpu, name):
    model, images = build_model(fit(name)), torch.randn(16, 1, 8, 8)
    expected = model(images)
    torch.testing.assert_close(model.to(gpu)(images.to(gpu)).cpu(), expected, rtol=1e-2, atol=1e-3)
