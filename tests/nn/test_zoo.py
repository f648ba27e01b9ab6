"""timm's and torchvision's classifiers, and widths that move in coarse steps."""

import sys

import pytest
import torch
import torchvision
from fvcore.nn import parameter_count
from torch import nn

import relgraph
from relgraph import InputError, build_model, count, load_config, load_run, train
from relgraph.nn.architectures import Transformer
from relgraph.nn.wired import WiredLayer
from tests.helpers import assert_same_weights, fit

SMALL_VIT = {"MODEL.TYPE": "timm:vit_tiny_patch16_224", "MODEL.ARGS": "patch_size=2, depth=2"}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "giga_flops", "params"),
    [
        ("torchvision:resnet18", 1.814, 11_689_512),
        pytest.param("torchvision:efficientnet_b0", 0.386, 5_288_548, marks=slow),
        pytest.param("torchvision:convnext_tiny", 4.456, 28_589_128, marks=slow),
        pytest.param("torchvision:vit_b_32", 4.409, 88_224_232, marks=slow),
        pytest.param("timm:deit_tiny_patch16_224", 1.254, 5_717_416, marks=slow),
    ],
)
def test_at_its_own_widths_a_model_is_the_published_one(name, giga_flops, params):
    fitted = fit("imagenet/resnet34_dense", {"MODEL.TYPE": name})
    assert (round(fitted.flops / 1e9, 3), fitted.params, fitted.gap) == (giga_flops, params, 0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "timm:resnet10t" else slow)
        for name in (
            *("timm:vit_tiny_patch16_224", "timm:mixer_s16_224", "timm:convnext_atto"),
            *("timm:gmlp_ti16_224", "timm:gmixer_12_224"),
            *("timm:resnet10t", "timm:resnet50", "timm:efficientnet_b0", "torchvision:vit_b_16"),
            *("torchvision:convnext_tiny", "torchvision:resnet18", "torchvision:efficientnet_b0"),
        )
    ],
)
@pytest.mark.parametrize("structure", ["", "low_rank:0.5"])
def test_a_family_scales_to_a_budget_in_proportion(name, structure):
    values = {"MODEL.TYPE": name, "MATCH.TARGET": "6M", "MODEL.STRUCTURE": structure}
    fitted = fit("cifar10/mlp_dense", values)
    model = build_model(fitted)
    assert 6e6 <= count(model, (3, 32, 32)).flops == fitted.flops <= 1.02 * 6e6
    assert parameter_count(model)[""] == fitted.params
    factors = torch.tensor(fitted.dim_list) / torch.tensor(fitted.start.widths)
    assert factors.max() < 1.35 * factors.min()


def test_a_resnet_at_other_widths_is_torchvisions_at_twice_its_own():
    widths = {"RGRAPH.DIM_LIST": [128, 256, 512, 1024], "TRAIN.AUTO_MATCH": False}
    model = build_model(fit("cifar10/mlp_dense", {"MODEL.TYPE": "torchvision:resnet18"} | widths))
    theirs = torchvision.models.resnet18(num_classes=10)
    assert model.layer3[1].conv2.weight.shape == theirs.layer4[1].conv2.weight.shape
    assert (type(model), model.fc.in_features) == (type(theirs), 1024)


def test_any_other_model_enters_at_its_own_cost():
    values = {"MODEL.TYPE": "torchvision:shufflenet_v2_x0_5", "MATCH.TARGET": "1M"}
    fitted = fit("cifar10/mlp_dense", values)
    own = count(torchvision.models.shufflenet_v2_x0_5(num_classes=10), (3, 32, 32))
    assert (fitted.flops, fitted.target, fitted.dim_list) == (own.flops, own.flops, ())


@pytest.mark.parametrize(
    "values",
    [
        {"MODEL.TYPE": "transformer", "MATCH.SCALE_STEM": True},
        pytest.param(SMALL_VIT, marks=slow),
    ],
    ids=["transformer", "timm"],
)
def test_the_hidden_width_closes_the_gap_that_the_heads_leave(values):
    for budget in (100_000, 150_000, 200_000, 300_000, 400_000, 600_000):
        fitted = fit(
            "digits/transformer", values | {"MATCH.TARGET": budget, "RGRAPH.ENABLED": False}
        )
        assert 0 <= count(build_model(fitted), (1, 8, 8)).flops / budget - 1 <= 0.02


@pytest.mark.usefixtures("registry")
def test_a_users_model_has_a_multiple_for_each_width():
    def vit(widths):
        return Transformer(widths[1:], (1, 8, 8), 10, widths[0], 1)

    options = {"start": [16, 64], "example": (1, 8, 8)}
    with pytest.raises(InputError, match="nearest"):
        relgraph.match(vit, None, "29k", multiple=16, **options)
    found = relgraph.match(vit, None, "29k", multiple=[16, 1], **options)
    relgraph.register_model("vit", vit, multiples=[16, 1])
    values = {"MODEL.TYPE": "vit", "RGRAPH.DIM_LIST": [16, 64], "MATCH.TARGET": "29k"}
    assert fit("digits/mlp", values | {"RGRAPH.ENABLED": False}).dim_list == found.widths
    assert found.widths[0] == 16
    assert count(found.model, (1, 8, 8)).flops == pytest.approx(29_000, rel=0.02)


def test_where_no_width_is_fine_enough_the_nearest_is_offered():
    values = {"RGRAPH.ENABLED": False, "MATCH.MULTIPLE": 32, "MATCH.TARGET": "42k"}
    with pytest.raises(InputError, match=r"MATCH\.NEAREST"):
        fit("digits/mlp", values)
    fitted = fit("digits/mlp", values | {"MATCH.NEAREST": True})
    assert (fitted.dim_list, fitted.flops) == ((96,), 64 * 128 + 128 * 96 + 2 * 96 * 96 + 960)


@pytest.mark.parametrize("values", [{}, pytest.param(SMALL_VIT, marks=slow)], ids=["torch", "timm"])
def test_attention_is_wired_on_request(values):
    def wired(on):
        model = build_model(fit("digits/transformer", values | {"MODEL.WIRE_ATTENTION": on}))
        return [name for name, layer in model.named_modules() if isinstance(layer, WiredLayer)]

    plain, with_attention = wired(False), wired(True)
    assert len(plain) == 4
    assert [name for name in with_attention if "attn" not in name] == plain
    assert len(with_attention) == 4 + 2 * (2 if values else 4)


@slow
def test_a_model_of_the_zoo_trains_resumes_and_exports_under_mup(cli):
    values = SMALL_VIT | {"MATCH.TARGET": "300k", "MODEL.PARAMETERIZATION": "mup"}
    values |= {"MODEL.BASE_DIM_LIST": [24, 96], "MODEL.STRUCTURE": "low_rank:0.5"}
    config = load_config(
        "digits/transformer", values | {"OPTIM.MAX_EPOCH": 20, "OPTIM.BASE_LR": 0.002}
    )
    (whole,) = train(config)
    assert whole.top1_err < 50
    paused = load_config(whole.folder, "OUT_DIR parts TRAIN.STOP_AFTER_EPOCHS 10")
    train(paused)
    assert_same_weights(whole.folder, train(paused)[0].folder)
    assert cli("export", whole.folder, "--out", "vit.pt2").status == 0
    images, model = torch.randn(3, 1, 8, 8), load_run(whole.folder)
    torch.testing.assert_close(torch.export.load("vit.pt2").module()(images), model(images))
    keys = model.network.blocks[0].attn.k_norm(torch.ones(1))
    assert keys.item() == pytest.approx((24 / whole.record["dim_list"][0]) ** 0.5)
    assert isinstance(model.network.head, nn.Linear)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["MODEL.TYPE", "torchvision:resnet5"], "resnet50"),
        (["MODEL.TYPE", "keras:resnet50"], "timm:NAME"),
        (["MODEL.TYPE", "torchvision:resnet18", "RGRAPH.DIM_LIST", "8"], "[64, 128, 256, 512]"),
        (["MODEL.TYPE", "torchvision:resnet18", "MODEL.ARGS", "deep=1"], "deep"),
        (["MODEL.TYPE", "torchvision:vit_b_16"], "patch_size"),
        (["MODEL.ARGS", "depth=print(1)"], "MODEL.ARGS"),
        (["MODEL.ARGS", "a=1)(b=2"], "MODEL.ARGS"),
        (["MODEL.ARGS", "pretrained=True"], "TRAIN.WEIGHTS"),
        (["MODEL.TYPE", "timm:resnet26"], "pip install timm"),
    ],
)
def test_what_cannot_be_built_gets_one_message(cli, monkeypatch, words, named):
    monkeypatch.setitem(sys.modules, "timm.models", None)
    assert named in cli("fit", "--cfg", "digits/mlp", *words).refusal()


def test_a_baseline_of_the_zoo_is_the_published_model_also_for_its_own_family():
    values = {"MATCH.BASELINE": "torchvision:resnet18", "TRAIN.AUTO_MATCH": False}
    narrow = {"MODEL.TYPE": "torchvision:resnet18", "RGRAPH.DIM_LIST": [32, 64, 128, 256]}
    published = count(torchvision.models.resnet18(num_classes=10), (3, 32, 32)).flops
    assert fit("cifar10/mlp_dense", values | narrow).target == published
