"""`wire`, `match` and registered factories, on models that know nothing of relgraph."""

import copy
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import relgraph
from relgraph import InputError, analysis
from relgraph.fitting.specs import layers_of
from relgraph.graphs.graph import Wiring
from relgraph.models.structures import DENSE
from relgraph.nn.architectures import Transformer
from relgraph.nn.build import build
from relgraph.nn.wired import WiredLayer
from tests.helpers import fit, tiny_config

GRAPH = relgraph.ws_flex(8, 0.3, 0.5)


def mlp(widths):
    (width,) = widths
    return nn.Sequential(
        nn.Linear(10, width), nn.ReLU(), nn.Linear(width, width), nn.Linear(width, 3)
    )


def masked_by_hand(model, names, graph=GRAPH):
    model = copy.deepcopy(model)
    for name in names:
        weight = model.get_submodule(name).weight
        weight.data[~torch.from_numpy(Wiring(graph).mask(weight.shape[1], weight.shape[0]))] = 0
    return model


def wired_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, WiredLayer)]


def test_torchvisions_resnet_is_wired_but_for_its_ends(caplog):
    dense = torchvision.models.resnet18().eval()
    model = relgraph.wire(copy.deepcopy(dense), nx.cycle_graph(8))
    assert len(wired_names(model)) == 19
    assert model.left_dense == {"conv1": "the first layer", "fc": "the last layer"}
    assert "conv1" in caplog.text
    expected = masked_by_hand(
        dense, wired_names(model), relgraph.Graph(nx.to_numpy_array(nx.cycle_graph(8)))
    )
    images = torch.randn(8, 3, 64, 64)
    torch.testing.assert_close(model(images), expected(images), rtol=1e-4, atol=1e-5)
    with pytest.raises(InputError, match="already"):
        relgraph.wire(model, GRAPH)


@pytest.mark.parametrize("training", [True, False])
def test_a_transformer_is_wired_in_its_feed_forward_layers(training):
    dense = Transformer([40], (1, 8, 8), 10, stem=16, layers=2).train(training)
    model = relgraph.wire(copy.deepcopy(dense), GRAPH, backend="kernel")
    assert wired_names(model) == [f"blocks.{b}.linear{n}" for b in (0, 1) for n in (1, 2)]
    assert model.left_dense["blocks.0.self_attn"] == "a MultiheadAttention"
    images = torch.randn(3, 1, 8, 8)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(model(images), masked_by_hand(dense, wired_names(model))(images))


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (nn.Conv1d(9, 11, 3, stride=2), (7,)),
        (nn.Conv2d(9, 11, (2, 3), padding=(0, 2), dilation=2), (5, 6)),
        (nn.Conv2d(9, 11, 3, padding="same", padding_mode="reflect"), (5, 6)),
        (nn.Conv3d(9, 11, 2, bias=False), (3, 3, 3)),
    ],
    ids=str,
)
def test_every_convolution_keeps_its_settings(layer, size):
    dense = nn.Sequential(layer).double().requires_grad_(False)
    model = relgraph.wire(copy.deepcopy(dense), GRAPH, keep_ends=False, backend="kernel")
    maps = torch.randn(2, 9, *size, dtype=torch.float64)
    torch.testing.assert_close(model(maps), masked_by_hand(dense, ["0"])(maps))
    torch.testing.assert_close(model[0].to_dense()(maps), model(maps))
    assert not model[0].live.requires_grad


def test_what_is_left_dense_has_its_reason():
    shared, tied = nn.Linear(8, 8), nn.Linear(8, 8)
    layers = {"twice": shared, "again": shared, "tied": tied, "twin": nn.Linear(8, 8)}
    layers |= {"narrow": nn.Linear(8, 4), "grouped": nn.Conv2d(8, 8, 1, groups=2)}
    layers |= {"up": nn.ConvTranspose2d(8, 8, 1), "unwanted": nn.Linear(8, 8)}
    layers["twin"].weight = tied.weight
    model = relgraph.wire(
        nn.ModuleDict(layers), GRAPH, keep_ends=False, select=lambda n, _: n != "unwanted"
    )
    assert model["twice"] is model["again"]
    assert isinstance(model["twice"], WiredLayer)
    assert model.left_dense == {
        "tied": "tied weights, or hooks",
        "twin": "tied weights, or hooks",
        "narrow": "fewer channels than the 8 nodes",
        "grouped": "grouped",
        "up": "a ConvTranspose2d",
        "unwanted": "not selected",
    }
    with pytest.raises(InputError, match=r"0 .*first.* 1 .*last"):
        relgraph.wire(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), GRAPH)


def test_a_match_by_hand():
    # On a ring, 3 of 8 weights live: 13 w + 3 w² / 8 against 13 * 32 + 32².
    found = relgraph.match(mlp, nx.cycle_graph(8), [32], multiple=8, tolerance=0.1)
    assert (found.widths, found.target) == ((48,), 1440)
    assert (found.flops, found.dense_flops) == (13 * 48 + 3 * 48**2 // 8, 13 * 48 + 48**2)
    assert found.params == sum(p.numel() for p in found.model.parameters()) == found.flops + 99
    for baseline in (mlp([32]), 1440, "1.44k"):
        again = relgraph.match(
            mlp, nx.cycle_graph(8), baseline, start=[32], multiple=8, tolerance=0.1
        )
        assert again.widths == found.widths


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet", "vgg", "mobilenet", "efficientnet"])
def test_match_gives_the_fit_of_a_built_in_family(name):
    planned = fit(f"digits/{name}")
    wired = {layer.name for layer in layers_of(planned.model) if layer.block is not None}
    found = relgraph.match(
        lambda widths: build(
            replace(planned.start, widths=tuple(widths), wired=False), DENSE, planned.given.bn, 1
        ),
        planned.graphs[0],
        planned.start.widths,
        example=planned.data.image,
        method=planned.given.match.method,
        select=lambda name, _: name in wired,
    )
    assert (found.widths, found.target) == (planned.dim_list, planned.target)
    assert {name: getattr(found, name) for name in planned.cost} == planned.cost


def test_attention_is_counted():
    tokens, model, hidden = 16, 32, 64
    block = tokens * (4 * model**2 + 2 * tokens * model + 2 * model * hidden)
    assert fit("digits/transformer").target == tokens * 4 * model + 2 * block + model * 10


def test_a_weight_that_its_parent_reads_is_counted_or_refused():
    class Parent(nn.Sequential):
        product = staticmethod(F.linear)

        def forward(self, x):
            return self[3](self.product(self[0](x), self[2].weight))

    def factory(widths):
        return Parent(*mlp(widths))

    options = {"tolerance": 0.1}
    assert (
        relgraph.match(factory, GRAPH, [32], **options).flops
        == relgraph.match(mlp, GRAPH, [32], **options).flops
    )
    Parent.product = staticmethod(torch.matmul)
    with pytest.raises(InputError, match=r"\b2\b.*matmul"):
        relgraph.match(factory, GRAPH, [32])


def test_broadcast_products_side_branches_and_other_arguments_are_counted():
    class Odd(nn.Module):
        def __init__(self, widths):
            super().__init__()
            self.body, self.side, self.mix = mlp(widths), nn.Linear(10, 7), torch.ones(5, 3)

        def forward(self, x, repeats=1):
            self.kept = self.side(x)
            outputs = torch.stack([self.body(x) for _ in range(repeats)])
            return {"y": self.mix @ torch.einsum("rbc->rcb", outputs) @ torch.ones(1)}

    for example in ((torch.zeros(1, 10), 4), {"x": torch.zeros(1, 10), "repeats": 4}):
        assert relgraph.match(Odd, None, [32], example=example).flops == 70 + 4 * (1440 + 15 + 5)


def test_a_factory_must_give_logits_for_the_classes(registry):
    relgraph.register_model(
        "wide", lambda widths: nn.Sequential(nn.Flatten(), nn.Linear(64, 10), *mlp(widths))
    )
    with pytest.raises(InputError, match=r"\(1, 3\).*\(1, 10\)"):
        fit("digits/mlp", "MODEL.TYPE wide RGRAPH.GROUP_NUM 8")


def test_an_operator_that_cannot_be_counted_is_named():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x).abs()

    def factory(widths):
        return mlp(widths).append(Spectrum())

    with pytest.raises(InputError, match="aten::fft_rfft"):
        relgraph.match(factory, None, [32])
    counts = {"fft_rfft": lambda inputs, outputs: 100 * inputs[0][-1]}
    assert relgraph.match(factory, None, [32], operators=counts).flops == 1440 + 300


@pytest.mark.parametrize(
    ("baseline", "options", "complaint"),
    [
        (1000, {}, "`start`"),
        ([32], {"metric": "speed"}, "metric: "),
        ([32], {"example": (11,)}, r"\(1, 11\)"),
        ([32], {"example": torch.zeros(2, 10)}, "example"),
        ([3], {}, "8 nodes"),
        ([32], {"tolerance": 0, "multiple": 32}, "`tolerance`"),
        ([32, 32], {}, r"\[32, 32\]"),
    ],
)
def test_a_bad_match_names_its_cause(baseline, options, complaint):
    with pytest.raises(InputError, match=complaint):
        relgraph.match(mlp, GRAPH, baseline, **options)


def test_a_registered_factory_is_a_family_like_any(registry, cli):
    def factory(widths, image, classes):
        hidden = [nn.Linear(widths[0], widths[0]), nn.ReLU()]
        inputs = nn.Linear(image.height * image.width, widths[0])
        return nn.Sequential(
            nn.Flatten(), inputs, nn.ReLU(), *hidden, nn.Linear(widths[0], classes)
        )

    relgraph.register_model("mine", factory)
    config = tiny_config({"MODEL.TYPE": "mine", "TENSORBOARD": False, "MATCH.TOLERANCE": 0.05})
    first, again, other = (
        relgraph.build_model(relgraph.fit(config), seed)[3].live for seed in (1, 1, 2)
    )
    assert first.equal(again)
    assert not first.equal(other)
    for change in ({}, {"RGRAPH.ENABLED": False}, {"RGRAPH.CONTROL": "mask"}):
        (result,) = relgraph.train(relgraph.load_config(config, change))
        assert cli("eval", result.folder, "--json").json_lines()[0]["top1_err"] == result.top1_err
    runs = analysis.read_results("runs").runs
    assert (runs["task"].nunique(), set(runs["role"])) == (1, {"baseline", "graph", "mask"})
    assert runs["gap"].abs().max() < 0.05


@pytest.mark.parametrize(
    "name", ["transformer", pytest.param("torchvision_resnet", marks=pytest.mark.slow)]
)
def test_the_shipped_factories_learn_digits(name):
    (result,) = relgraph.train(relgraph.load_config(f"digits/{name}", "OPTIM.MAX_EPOCH 4"))
    assert result.top1_err < 50


class HeadFirst(nn.Module):
    def __init__(self, widths, splits=False):
        super().__init__()
        self.splits, self.head = splits, nn.Linear(widths[0], 10)
        self.stem, self.fused = nn.Linear(64, 16), nn.Linear(16, widths[0])

    def forward(self, images):
        x = self.stem(images.flatten(1))
        if self.splits:
            return self.head(torch.cat([F.linear(x, w) for w in self.fused.weight.chunk(2)], 1))
        return self.head(self.fused(x))


def test_a_weight_that_the_model_splits_is_not_priced_as_dense():
    with pytest.raises(InputError, match="chunk"):
        relgraph.match(
            lambda widths: HeadFirst(widths, splits=True),
            GRAPH,
            [32],
            example=(64,),
            keep_ends=False,
        )


@pytest.mark.usefixtures("registry")
def test_features_are_the_input_of_the_layer_that_runs_last(cli):
    relgraph.register_model("head_first", HeadFirst)
    (result,) = relgraph.train(tiny_config({"MODEL.TYPE": "head_first", "RGRAPH.ENABLED": False}))
    assert cli("eval", result.folder, "--features", "f.npz").status == 0
    arrays, head = np.load("f.npz"), relgraph.load_run(result.folder).network.head
    torch.testing.assert_close(
        head(torch.tensor(arrays["features"])), torch.tensor(arrays["logits"])
    )


def test_frozen_weights_do_not_move():
    model = mlp([32])
    relgraph.wire(model, "set:0.25")
    before, optimizer = model[2].weight.clone(), torch.optim.SGD(model.parameters())
    with relgraph.regrowing(model.requires_grad_(False), optimizer, 100, 1000):
        pass
    assert model[2].weight.equal(before)
