"""The classifiers of timm and torchvision, at other widths where their constructors take some."""

import copy
import importlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from relgraph.common.errors import InputError, nearest
from relgraph.models.families import SIZE_HINT, keyword_arguments
from relgraph.models.spec import ModelSpec

Arguments = dict[str, Any]
"""Of a constructor, by name."""


class Scaling(NamedTuple):
    kind: str
    """The name of the class."""
    widths: Callable[[Arguments], Sequence[int]]
    """Empty for a variant that cannot be scaled."""
    resized: Callable[[Arguments, Sequence[int]], Arguments]
    heads: str = ""
    """The argument of which the first width is a multiple."""


def _ratios(widths: Sequence[int]) -> list[float]:
    """timm rounds the product down."""
    return [(hidden + 0.5) / widths[0] for hidden in widths[1:]]


def _by_ratios(given: Arguments, count: int) -> list[int]:
    ratios, width = torch.tensor(given["mlp_ratio"]).double().flatten(), given["embed_dim"]
    return [width, *(int(width * r) for r in ratios.tolist())] if len(ratios) == count else []


def _stages(configs: Sequence[Any], widths: Sequence[int | None]) -> list[Any]:
    """torchvision describes a stage by its inputs and outputs."""
    stages = copy.deepcopy(list(configs))
    for stage, inputs, outputs in zip(stages, widths, widths[1:], strict=False):
        stage.input_channels, stage.out_channels = inputs, outputs
    return stages


def _timm_resnet(given: Arguments) -> list[int]:
    """Only a deep stem has a width of its own."""
    stem = [given["stem_width"]] if "deep" in given["stem_type"] else []
    return [*stem, *given["channels"]] if given["cardinality"] == 1 else []


def _timm_efficientnet(given: Arguments) -> list[int]:
    rounded, stem = given["round_chs_fn"], given["stem_size"]
    stages = [{block["out_chs"] for block in stage} for stage in given["block_args"]]
    if max(map(len, stages)) > 1 or not given["num_features"]:
        return []
    widths = [rounded(width) for (width,) in stages]
    return [stem if given["fix_stem"] else rounded(stem), *widths, given["num_features"]]


def _timm_efficientnet_at(given: Arguments, widths: Sequence[int]) -> Arguments:
    stages = zip(given["block_args"], widths[1:-1], strict=True)
    return {
        "block_args": [[block | {"out_chs": w} for block in stage] for stage, w in stages],
        "round_chs_fn": lambda channels: max(1, round(channels)),
        "stem_size": widths[0],
        "num_features": widths[-1],
    }


def _efficientnet(given: Arguments) -> list[int]:
    stages = given["inverted_residual_setting"]
    widths = [stages[0].input_channels, *(stage.out_channels for stage in stages)]
    return [*widths, given["last_channel"] or 4 * widths[-1]]


SCALINGS: dict[str, Scaling] = {
    "timm.models.vision_transformer": Scaling(
        "VisionTransformer",
        partial(_by_ratios, count=1),
        lambda _, w: {"embed_dim": w[0], "mlp_ratio": _ratios(w)[0]},
        "num_heads",
    ),
    "timm.models.mlp_mixer": Scaling(
        "MlpMixer",
        lambda given: _by_ratios(given, 2) or _by_ratios(given, 1),
        lambda _, w: {"embed_dim": w[0], "mlp_ratio": _ratios(w) if w[2:] else _ratios(w)[0]},
    ),
    "timm.models.convnext": Scaling(
        "ConvNeXt", lambda given: given["dims"], lambda _, w: {"dims": w}
    ),
    "timm.models.resnet": Scaling(
        "ResNet",
        _timm_resnet,
        lambda _, w: {"channels": w[-4:]} | ({"stem_width": w[0]} if w[4:] else {}),
    ),
    "timm.models.efficientnet": Scaling("EfficientNet", _timm_efficientnet, _timm_efficientnet_at),
    "torchvision.models.vision_transformer": Scaling(
        "VisionTransformer",
        lambda given: (given["hidden_dim"], given["mlp_dim"]),
        lambda _, w: {"hidden_dim": w[0], "mlp_dim": w[1]},
        "num_heads",
    ),
    "torchvision.models.convnext": Scaling(
        "ConvNeXt",
        lambda given: [stage.input_channels for stage in given["block_setting"]],
        lambda given, w: {"block_setting": _stages(given["block_setting"], [*w, None])},
    ),
    "torchvision.models.resnet": Scaling(
        "ResNet",
        lambda given: (64, 128, 256, 512) if given["groups"] == 1 else (),
        lambda _, w: {"planes": w},
    ),
    "torchvision.models.efficientnet": Scaling(
        "EfficientNet",
        _efficientnet,
        lambda given, w: {
            "inverted_residual_setting": _stages(given["inverted_residual_setting"], w),
            "last_channel": w[-1],
        },
    ),
}
"""By the module of the functions that call the class."""
SCALINGS["timm.models.deit"] = SCALINGS["timm.models.vision_transformer"]


class _Seen(Exception):
    """Ends a constructor whose arguments were all that was wanted."""


@cache
def own_widths(spec: ModelSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The published widths, and of what each must be a multiple. Empty if it has none to scale."""
    widths: list[int] = []
    multiples: list[int] = []

    def look(scaling: Scaling, given: Arguments) -> Arguments:
        widths.extend(scaling.widths(given))
        multiples.extend([given.get(scaling.heads, 1), *[1] * len(widths)][: len(widths)])
        if multiples and re.search("Gated|Glu", repr(given.get("mlp_layer"))):
            multiples[1:] = [2] * len(multiples[1:])  # One half gates the other.
        raise _Seen

    if _builder(spec)[1] in SCALINGS:
        with suppress(_Seen), torch.random.fork_rng(devices=[]):
            _create(spec, look)
    return tuple(widths), tuple(multiples)


def zoo_model(widths: Sequence[int], spec: ModelSpec) -> nn.Module:
    def resized(scaling: Scaling, given: Arguments) -> Arguments:
        is_own = list(widths) in ([], list(scaling.widths(given)))
        return {} if is_own else scaling.resized(given, widths)

    try:
        return _create(spec, resized)
    except InputError:
        raise
    except (AssertionError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise InputError(f"{spec.family} cannot be built: {error!r}; {SIZE_HINT}") from error


def _create(spec: ModelSpec, change: Callable[[Scaling, Arguments], Arguments]) -> nn.Module:
    """A library's function fixes the widths, so they are changed on their way to the class."""
    build, home = _builder(spec)
    options = keyword_arguments(spec.args)
    if (scaling := SCALINGS.get(home)) is None:
        return build(**options)
    kind = getattr(importlib.import_module(home), scaling.kind)
    init = kind.__init__

    def changed(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(init).bind(model, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        given |= {name: options.pop(name) for name in options.keys() & given.keys()}
        given |= change(scaling, given)
        with _planes(model, given.pop("planes", None)):
            init(*bound.args, **bound.kwargs)

    with mock.patch.object(kind, "__init__", changed):
        model = build()
    for name in options:
        raise InputError(f"MODEL.ARGS: the constructor of {spec.family} takes no {name}")
    return model


@contextmanager
def _planes(resnet: Any, planes: Sequence[int] | None) -> Iterator[None]:
    """torchvision's ResNet takes its widths only as arguments of `_make_layer`."""
    if planes is None:
        yield
        return
    widths, make = iter(planes), resnet._make_layer
    vars(resnet)["_make_layer"] = lambda block, _, *args, **kwargs: make(
        block, next(widths), *args, **kwargs
    )
    yield
    del resnet._make_layer
    resnet.fc = nn.Linear(resnet.inplanes, resnet.fc.out_features)


def _builder(spec: ModelSpec) -> tuple[Callable[..., nn.Module], str]:
    """For these images and classes; and the module that defines it."""
    library, _, name = spec.family.partition(":")
    try:
        models = importlib.import_module(f"{library}.models")
    except ModuleNotFoundError:
        raise InputError(f"{spec.family} needs the timm extra: pip install timm") from None
    known = models.list_models() if library == "timm" else models.list_models(models)
    if name not in known:
        hint = f"did you mean {guess}?" if (guess := nearest(name, known)) else "try resnet50"
        raise InputError(f"{library} has no classifier named {name!r}; {hint}")
    channels, *size = spec.image
    given: Arguments = {"num_classes": spec.classes}
    if library == "timm":
        if getattr(models.get_pretrained_cfg(name), "fixed_input_size", False):
            given["img_size"] = tuple(size)
        build = partial(models.create_model, name, in_chans=channels, **given)
        return build, models.model_entrypoint(name).__module__
    if name in ("googlenet", "inception_v3"):  # Their auxiliary heads serve training only.
        given |= {"aux_logits": False, "init_weights": False}
    if name.startswith("vit_"):
        given["image_size"] = size[0]
    function = models.get_model_builder(name)
    return lambda **more: _for_channels(function(**given | more), channels), function.__module__


def _for_channels(model: nn.Module, channels: int) -> nn.Module:
    """torchvision's stems take colour. Its three channels are repeated or cut, as timm does it."""
    stem = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    if channels != stem.in_channels:
        weight = stem.weight.detach()[:, torch.arange(channels) % stem.in_channels]
        stem.weight = nn.Parameter(weight * math.sqrt(stem.in_channels / channels))
        stem.in_channels = channels
    return model
