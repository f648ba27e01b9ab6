"""`count` against hand calculations, fvcore and torchvision's published figures."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import relgraph
from relgraph import InputError, count
from relgraph.graphs.graph import Wiring
from tests.helpers import fit

GRAPH = relgraph.ws_flex(8, 0.3, 0.5)
ones = torch.ones


class Call(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.own = function, nn.ModuleList(modules)

    def forward(self, *given):
        return self.function(*given, *self.own)


def mlp(width=20, linear=nn.Linear):
    return nn.Sequential(linear(10, width), nn.ReLU(), linear(width, width), linear(width, 3))


def self_attention(x, layer):
    return layer(x, x, x)


@pytest.mark.parametrize(
    ("model", "example", "flops"),
    [
        (nn.LSTM(10, 20), (5, 10), 5 * 4 * 20 * 30),
        (nn.LSTM(10, 20), ones(5, 1, 10), 12_000),
        (nn.LSTM(10, 20, proj_size=7, batch_first=True), (5, 10), 5 * (80 * 17 + 140)),
        (nn.GRU(10, 20, 2, bidirectional=True), (5, 10), 5 * 2 * 60 * (30 + 60)),
        (nn.RNN(10, 20), (5, 10), 3000),
        (nn.LSTMCell(10, 20), 10, 2400),
        (nn.GRUCell(10, 20), 10, 1800),
        (nn.Bilinear(3, 4, 5), (ones(1, 3), ones(1, 4)), 60),
        (nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (4, 5, 5), 100 * 3 * 9),
        (nn.Conv1d(4, 6, 4, padding="same"), (4, 9), 54 * 16),
        (nn.Conv3d(4, 6, 2, groups=2), (4, 3, 3, 3), 48 * 16),
        (
            Call(F.scaled_dot_product_attention),
            (ones(1, 1, 10, 16), ones(1, 8, 10, 16), ones(1, 8, 10, 16)),
            25_600,
        ),
        (Call(self_attention, nn.MultiheadAttention(16, 4, batch_first=True)), (7, 16), 8736),
        (nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), (7, 16), 8736 + 7 * 1024),
        (Call(lambda x: torch.einsum("bhid,bhjd->bhij", x, x)), (4, 49, 32), 307_328),
        (Call(lambda x: x[0] @ ones(4) @ ones(3)), (3, 4), 15),
        (Call(lambda x: torch.tensordot(x, ones(3, 4, 5))), (3, 4), 60),
        (Call(lambda x: torch.addbmm(ones(()), x, ones(1, 4, 5))), (3, 4), 60),
        (Call(lambda x: F.fold(F.unfold(x, 2), 4, 2).logsumexp(1)), (3, 4, 4), 0),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_products_cost_what_a_hand_counts(model, example, flops):
    assert count(model, example).flops == flops


def test_torchs_other_layers_are_free():
    plain = [getattr(nn, name) for name in nn.modules.activation.__all__]
    layers = [kind() for kind in plain if kind not in (nn.MultiheadAttention, nn.Threshold)]
    layers += [nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(4), nn.RMSNorm(4)]
    layers += [nn.BatchNorm2d(4), nn.LocalResponseNorm(2), nn.LPPool2d(2, 2), nn.MaxPool2d(2)]
    layers += [nn.Upsample(scale_factor=2, mode="bicubic"), nn.PixelShuffle(2), nn.Dropout2d()]
    layers += [nn.ReflectionPad2d(1), nn.CircularPad2d(1), nn.ChannelShuffle(2), nn.Threshold(0, 1)]
    assert {count(layer, (4, 4, 4)).flops for layer in layers} == {0}


def test_pruned_weights_are_dead_wherever_they_are_read():
    model = mlp()
    prune.l1_unstructured(model[2], "weight", 300)
    prune.l1_unstructured(model[2], "bias", 5)
    assert count(model) == relgraph.Count(flops=360, params=360 + 38, acts=43, dense_flops=660)
    with torch.autocast("cpu", torch.bfloat16):
        assert count(model).flops == 360

    lstm = nn.LSTM(10, 20)
    prune.random_unstructured(lstm, "weight_hh_l0", 1000)
    assert count(lstm, (5, 10)).flops == 12_000 - 5 * 1000

    attention = nn.MultiheadAttention(16, 4, batch_first=True)
    across = Call(lambda x, layer: layer(x[:, :2], x, x), attention)
    dense = count(across, (7, 16)).flops
    prune.custom_from_mask(attention, "in_proj_weight", (torch.arange(48) >= 4)[:, None] * ones(16))
    prune.random_unstructured(attention.out_proj, "weight", 10)
    assert count(across, (7, 16)).flops == dense - 2 * (4 * 16 + 10)  # Only two queries see them.


@pytest.mark.parametrize("backend", ["masked", "kernel", "gather"])
def test_a_wired_layer_costs_its_live_weights_even_if_they_are_zero(backend):
    model = relgraph.wire(mlp(), GRAPH, backend=backend)
    nn.init.zeros_(model[2].live)
    assert count(model).flops == 260 + Wiring(GRAPH).mask(20, 20).sum()
    assert (model[2].backend, model.training) == (backend, True)


WRAPPED = {
    "compiled": torch.compile,
    "scripted": torch.jit.script,
    "exported": lambda model: torch.export.export(model, (ones(1, 10),)).module(),
    "parallel": nn.DataParallel,
    "checkpointed": lambda model: Call(lambda x, m: checkpoint(m, x, use_reentrant=False), model),
    "reentrant": lambda model: Call(lambda x, m: checkpoint(m, x, use_reentrant=True), model),
    "bf16": lambda model: model.bfloat16(),
    "double": lambda model: model.double(),
    "meta": lambda model: model.to("meta"),
    "lazy": lambda _: mlp(linear=lambda _, outputs: nn.LazyLinear(outputs)),
}


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_a_wrapper_changes_no_cost(wrap):
    assert count(wrap(mlp()), 10) == relgraph.Count(660, 703, 43, 660)


def test_a_model_under_ddp_is_counted(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(mlp())
        assert count(model, 10).flops == count(nn.Sequential(model), 10).flops == 660
    finally:
        torch.distributed.destroy_process_group()


def test_counting_leaves_a_model_able_to_train():
    model = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Dropout().eval())
    count(model, 3)
    assert [module.training for module in model] == [True, True, False]
    assert model[1].num_batches_tracked == 0
    model(torch.randn(5, 3)).square().sum().backward()
    assert model[0].weight.grad.shape == (4, 3)


def test_a_product_that_torch_cannot_see_is_refused_until_it_is_given():
    class Hidden(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.numpy() @ np.ones((4, 4), np.float32))

    class Plain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x @ ones(4, 2)

    model = Call(lambda x: Plain.apply(Hidden.apply(x)))
    with pytest.raises(InputError, match="Hidden"):
        count(model, 4)
    given = {"prim::PythonOp.Hidden": lambda inputs, outputs: inputs[0][1] * outputs[0][1]}
    assert count(model, 4, operators=given).flops == 16 + 8
    assert count(model, 4, operators=given | {"prim::PythonOp.Plain": 1}).flops == 16 + 1


@pytest.mark.parametrize(
    "function", [torch.linalg.inv, lambda x: torch.cdist(x, x), torch.matrix_exp]
)
def test_an_unknown_product_is_never_free(function):
    with pytest.raises(InputError, match="aten::"):
        count(Call(lambda x: function(x + torch.eye(3))), (3, 3))


def test_activations_are_fvcores():
    from fvcore.nn import ActivationCountAnalysis

    model = torchvision.models.resnet18().eval()
    assert (
        count(model, (3, 64, 64)).acts == ActivationCountAnalysis(model, ones(1, 3, 64, 64)).total()
    )


SOME = ("swin_t", "vit_b_32", "mobilenet_v3_small", "shufflenet_v2_x0_5", "convnext_tiny")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in SOME else pytest.mark.slow)
        for name in torchvision.models.list_models(torchvision.models)
    ],
)
def test_torchvisions_classifiers_have_their_published_cost(name):
    weights = next(iter(torchvision.models.get_model_weights(name)))
    side = weights.transforms().crop_size[0]
    options = {"image_size": side} if name.startswith("vit") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": name == "inception_v3", "init_weights": False}
    with torch.device("cpu" if name.startswith("regnet") else "meta"):
        model = torchvision.models.get_model(name, **options).to("meta")
    counted = count(model, (3, side, side))
    assert counted.params == weights.meta["num_params"]
    assert round(counted.flops / 1e9, 3) == weights.meta["_ops"]


def test_a_baseline_may_have_attention():
    fitted = fit("imagenet/resnet34_best", "MATCH.BASELINE torchvision:swin_t")
    assert round(fitted.target / 1e9, 3) == 4.491


class Conv1D(nn.Module):
    """Laid out as GPT-2's."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.nf = outputs
        self.weight = nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


def test_gpt2s_layers_are_wired_as_linear_ones():
    dense = nn.Sequential(Conv1D(10, 12), Conv1D(12, 20), Conv1D(20, 3))
    model = relgraph.wire(copy.deepcopy(dense), GRAPH)
    dense[1].weight.data *= torch.from_numpy(Wiring(GRAPH).mask(12, 20)).T
    inputs = torch.randn(4, 10)
    torch.testing.assert_close(model(inputs), dense(inputs))
    found = [
        relgraph.match(lambda w, k=kind: mlp(*w, k), GRAPH, [64], example=10, tolerance=0.1)
        for kind in (Conv1D, nn.Linear, lambda _, outputs: nn.LazyLinear(outputs))
    ]
    assert len({(each.widths, each.flops, count(each.model, 10).flops) for each in found}) == 1


def test_wire_lists_every_matrix_that_it_leaves():
    experts = nn.Module()
    experts.up = nn.Parameter(ones(4, 8, 8))
    parts = OrderedDict(words=nn.Embedding(9, 8), experts=experts, a=nn.Linear(8, 8))
    model = nn.Sequential(parts).append(nn.LayerNorm(8))
    model.places = nn.Parameter(ones(3, 8))
    assert set(relgraph.wire(model, GRAPH, keep_ends=False).left_dense) == {
        "words",
        "experts",
        "places",
    }


def test_a_dense_model_needs_nothing_to_wire(registry):
    def shallow(widths):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, *widths), nn.Linear(*widths, 10))

    relgraph.register_model("shallow", shallow)
    words = "MODEL.TYPE shallow RGRAPH.DIM_LIST 8"
    assert fit("digits/mlp", f"{words} RGRAPH.ENABLED false").flops == 8 * 74
    with pytest.raises(InputError):
        fit("digits/mlp", words)


def test_views_in_place_and_new_constants_are_free():
    class Reshaping(nn.Linear):
        def forward(self, values):
            return super().forward(values).t_().unsqueeze_(0) * torch.tensor(2.0)

    assert count(Reshaping(3, 4), (3,)).flops == 12


def test_a_product_spelt_pointwise_costs_what_its_matmul_does():
    layer = nn.Linear(6, 5, bias=False)
    by_hand = Call(lambda x, _: (x[:, None] * layer.weight.tanh()).sum(-1), layer)
    assert count(by_hand, (6,)).flops == count(layer, (6,)).flops == 30
    gated = Call(lambda x, _: x * layer.weight[0] * x.sigmoid(), layer)
    assert count(gated, (6,)).flops == 0
    pairs = Call(lambda x: (x[:, :, None] * x[:, None]).sum(-1))
    assert count(pairs, (7, 3)).flops == count(Call(lambda x: x @ x.mT), (7, 3)).flops == 147
