"""Settles what a config leaves to the family."""

import logging
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from relgraph.common.errors import InputError
from relgraph.common.files import MEGABYTE
from relgraph.common.problems import (
    BUILT_IN,
    CLASSIFICATION,
    IMAGE_CLASSIFICATION,
    NEXT_TOKEN,
    SEGMENTATION,
    Problem,
)
from relgraph.config.schema import KEYS, Config, flatten
from relgraph.datasets.dataset import DataNotFound, DataShape, Request
from relgraph.datasets.folders import has_splits
from relgraph.datasets.images import DEFAULT_FOLDER, DiskCache
from relgraph.datasets.sources import OF_TABLES, OF_TEXT, SOURCES
from relgraph.models.cost import list_layers
from relgraph.models.families import ATTENTION, FAMILIES, ZOO, is_zoo, plan_of
from relgraph.models.plans import EfficientNetSpec, Factory, ImageShape, ModelSpec
from relgraph.models.structures import Layer

_FAMILIES = {NEXT_TOKEN: "gpt", SEGMENTATION: "unet"}


def _refuse(config: Config, names: list[str], what: str) -> None:
    values = flatten(config)
    for name in (name for name in names if values[name] != KEYS[name].default):
        raise InputError(f"{name} makes no sense for {what}; unset it")


def check_data_keys(config: Config) -> None:
    name = config.train.dataset
    foreign = [key for key in (*OF_TEXT, *OF_TABLES) if key not in SOURCES[name].keys]
    _refuse(config, foreign, f"TRAIN.DATASET {name}")


def check_inputs_stay(config: Config, shape: DataShape) -> None:
    """Of data with a form, only image files beside their masks are resized or augmented."""
    are_files, name = shape.problem.examples == "images", config.train.dataset
    fixed = (
        [] if are_files and not SOURCES[name].is_built_in else ["TRAIN.IM_SIZE", "DATA.CHANNELS"]
    )
    if config.data.augment not in ("none", *(("crop", "flip_crop") if are_files else ())):
        fixed.append("DATA.AUGMENT")
    _refuse(config, [*fixed, "DATA_LOADER.BACKEND"], f"the {shape.problem.examples} of {name}")


def check_recipe(config: Config, problem: Problem) -> None:
    can_mix = problem.name == CLASSIFICATION and problem.dtype == "float32"
    suits = {
        "TRAIN.MIXUP_ALPHA": can_mix,
        "TRAIN.CUTMIX_ALPHA": problem == IMAGE_CLASSIFICATION
        or (can_mix and len(problem.shape) == 3),
        "TRAIN.LABEL_SMOOTHING": problem.name in (CLASSIFICATION, NEXT_TOKEN, SEGMENTATION),
        "DISTILL.TEACHER": problem == IMAGE_CLASSIFICATION,
    }
    _refuse(config, [n for n in suits if not suits[n]], f"{problem.name} on {problem.examples}")


def check_family(spec: ModelSpec) -> None:
    """A factory's model is tried on an example when it is counted."""
    problem = spec.problem
    if problem == IMAGE_CLASSIFICATION or isinstance(plan_of(spec), Factory):
        return
    takes_any_shape = spec.family == "mlpnet" or FAMILIES[spec.family].is_users
    takes_it = problem.dtype == "float32" and (takes_any_shape or len(problem.shape) == 3)
    if not takes_it or problem.output_shape(spec.classes) not in (None, (spec.classes,)):
        usual = _FAMILIES.get(problem.name, "mlpnet" if problem.dtype == "float32" else "")
        raise InputError(
            f"MODEL.TYPE {spec.family} does not suit {problem.name} on {problem.dtype} inputs of "
            f"shape {problem.shape}; use {usual and f'{usual}, or '}a model of your own"
        )


MAX_SMALL_SIZE = 64
DEFAULT_DATA_ROOT = "~/.cache/relgraph"


@dataclass(frozen=True)
class DataSpec:
    """The data as the model sees it."""

    name: str
    image: ImageShape
    classes: int
    augment: str
    problem: Problem = IMAGE_CLASSIFICATION

    trial_share: float = 0.0
    """For a tuning trial, the share of training data to validate on if the data has none."""


def data_request(config: Config, trial_share: float = 0) -> Request:
    root = Path(config.data.root or DEFAULT_DATA_ROOT).expanduser()
    data, size = config.data, config.train.im_size
    return Request(
        *(
            root,
            config.test.split,
            data.holdout,
            data.split_seed,
            config.train.validate or trial_share > 0,
        ),
        problem=data.problem,
        target=data.target,
        decimal=data.decimal,
        ignored=data.ignore,
        categorical=data.categorical,
        context=data.context,
        num_classes=config.model.num_classes,
        size=(size, size) if size else (),
        channels=data.channels,
    )


def disk_cache(config: Config) -> DiskCache:
    folder = Path(config.data.disk_cache or DEFAULT_FOLDER).expanduser()
    return DiskCache(folder, config.data.disk_cache_mb * MEGABYTE)


def missing_data(config: Config, looked_for: DataNotFound, detail: str = "") -> InputError:
    root = data_request(config).root
    is_archive = (".tar", ".tgz", ".gz", ".xz", ".zip")
    archives = [p for p in (root, *root.glob("*")) if p.suffix in is_archive and p.is_file()]
    if archives:
        detail += f" If {archives[0]} holds the data, unpack it first."
    return InputError(
        f"found no {config.train.dataset} data in {root}. "
        f"Set DATA.ROOT to a folder that holds {looked_for}.{detail}"
    )


def data_spec(config: Config, trial_share: float = 0.0) -> DataSpec:
    name, size = config.train.dataset, config.train.im_size
    check_data_keys(config)
    shape = _data_shape(config, trial_share)
    if not shape.problem.has_labelled_images:
        check_inputs_stay(config, shape)
    classes = config.model.num_classes or shape.classes
    # Subsets of ImageNet are common, so its classes are checked when it is read.
    if name != "imagenet":
        check_classes(classes, shape.classes or classes, name)
    channels = config.data.channels or shape.channels
    if shape.channels not in (0, channels) and not {channels, shape.channels} <= {1, 3, 4}:
        raise InputError(
            f"DATA.CHANNELS is {channels}, but {name} has {shape.channels}; "
            "only grey (1) and colour (3) convert into each other"
        )
    image = ImageShape(channels, size or shape.height, size or shape.width)
    augment = SOURCES[name].augment if config.data.augment == "auto" else config.data.augment
    if augment == "auto":
        augment = "imagenet" if is_large(image) else "flip_crop"
    if augment != "none" and min(image.height, image.width) == 1:
        raise InputError(f"DATA.AUGMENT {augment} is for pictures, but {name} has plain features")
    problem = _problem(config, shape.problem, image)
    return DataSpec(name, image, classes, augment, problem, trial_share)


def _problem(config: Config, own: Problem, image: ImageShape) -> Problem:
    """Return the data's own problem, or the user's, which can be set on any data."""
    asked = config.data.problem
    if asked in ("auto", own.name):
        return own
    if asked in BUILT_IN:
        raise InputError(f"DATA.PROBLEM is {asked}, but {config.train.dataset} is for {own.name}")
    return own._replace(name=asked, shape=own.shape or tuple(image))


def check_classes(configured: int, found: int, data: str) -> None:
    if configured != found:
        raise InputError(
            f"MODEL.NUM_CLASSES is {configured}, but {data} has {found} classes; set it to {found}"
        )


def is_large(image: ImageShape) -> bool:
    return max(image.height, image.width) > MAX_SMALL_SIZE


def _data_shape(config: Config, trial_share: float) -> DataShape:
    source = SOURCES[config.train.dataset]
    if source.inspect is None:
        return source.shape
    root = data_request(config).root.resolve()
    is_inside = Path(config.out_dir).resolve().is_relative_to(root)
    if config.train.dataset == "folder" and is_inside and not has_splits(root):
        raise InputError(f"OUT_DIR would become a class of DATA.ROOT; set one outside {root}")
    channels = config.data.channels or source.shape.channels
    is_plain = not source.problem and config.data.problem in ("auto", CLASSIFICATION)
    if is_plain and channels and config.train.im_size and config.model.num_classes:
        # The config says it all, so a model can be counted without data.
        return DataShape(0, 0, 0, 0)
    try:
        return source.inspect(data_request(config, trial_share))
    except DataNotFound as error:
        raise missing_data(config, error) from None


log = logging.getLogger(__name__)


def model_spec(config: Config, data: DataSpec) -> ModelSpec:
    """The model at the widths in `RGRAPH.DIM_LIST` and `RGRAPH.DIM_FIRST`."""
    model, rgraph, family = config.model, config.rgraph, FAMILIES[config.model.type]
    large = is_large(data.image) if model.form == "auto" else model.form == "large"
    usual_block = "bottleneck" if large and model.depth >= 50 else "basic"
    spec = ModelSpec(
        family=model.type,
        image=data.image,
        classes=data.classes,
        widths=rgraph.dim_list,
        stem=rgraph.dim_first or (family.large_stem if large else family.small_stem),
        wired=bool(rgraph.enabled or model.structure),
        large=large,
        layers=model.layers,
        depth=model.depth,
        block=usual_block if model.block == "auto" else model.block,
        pool_stem=rgraph.stem_mode == "downsample",
        efficient_net=EfficientNetSpec(
            **{name: value for name, value in vars(config.efficient_net).items() if value != ()}
        ),
        wire_attention=model.wire_attention and ATTENTION in family.keys,
        args=model.args,
        heads=model.heads,
        problem=data.problem,
    )
    spec = spec if family.small_stem or family.is_users else replace(spec, stem=0)
    return _of_the_zoo(spec) if is_zoo(model.type) else spec


def _of_the_zoo(spec: ModelSpec) -> ModelSpec:
    """Its widths are the published ones, unless others are given."""
    from relgraph.nn.zoo import published_widths

    own, _ = published_widths(replace(spec, widths=(), wired=False))
    if spec.widths and len(spec.widths) != len(own):
        takes = f"{len(own)}, such as its own {list(own)}" if own else "none that can be scaled"
        raise InputError(
            f"RGRAPH.DIM_LIST has {len(spec.widths)} widths; {spec.family} has {takes}"
        )
    return replace(spec, widths=spec.widths or own, stem=0)


def starting_spec(config: Config, data: DataSpec) -> ModelSpec:
    """The model before fitting. A run's config remembers this beside its fitted widths."""
    spec, fitted = model_spec(config, data), config.fitted
    if config.train.auto_match and fitted.from_dim_list:
        if spec.widths == fitted.to_dim_list:
            spec = replace(spec, widths=fitted.from_dim_list)
        if spec.stem == fitted.to_dim_first:
            spec = replace(spec, stem=fitted.from_dim_first or spec.stem)
    return spec


def base_spec(config: Config, start: ModelSpec) -> ModelSpec | None:
    """Under `mup`, the dense model that the recipe is for."""
    model = config.model
    if model.parameterization != "mup":
        return None
    widths, stem = model.base_dim_list or start.widths, model.base_dim_first or start.stem
    if len(widths) != len(start.widths):
        raise InputError(f"MODEL.BASE_DIM_LIST needs {len(start.widths)} widths, as DIM_LIST has")
    return replace(start, widths=widths, stem=stem, wired=False)


def warn_of_idle_keys(config: Config) -> None:
    """Name the keys that are set for another family than this one."""
    own = FAMILIES[config.model.type].keys
    families = (*FAMILIES.values(), ZOO)
    foreign = tuple(key for family in families for key in family.keys if key not in own)
    for name, value in flatten(config).items():
        if name.startswith(foreign) and value not in (KEYS[name].default, "basic"):
            log.warning("%s has no effect on MODEL.TYPE %s", name, config.model.type)


@lru_cache(maxsize=2048)
def layers_of(spec: ModelSpec) -> tuple[Layer, ...]:
    """Cached, because fitting many graphs counts the same widths again and again."""
    if isinstance(plan := plan_of(spec), Factory):
        from relgraph.nn.build import spec_layers

        return spec_layers(plan, spec)
    return tuple(list_layers(plan, spec.image))


def forget_users_layers(family: str) -> None:
    """A notebook's cell can redefine a class that a registered factory uses."""
    if FAMILIES[family].is_users:
        layers_of.cache_clear()


def block_count(spec: ModelSpec) -> int:
    """How many graphs the model has room for."""
    return 1 + max((-1 if layer.block is None else layer.block) for layer in layers_of(spec))


def width_multiples(spec: ModelSpec) -> tuple[int, ...]:
    """Return the number that each width, and then the stem, must be a multiple of."""
    plan, stages = plan_of(spec), len(spec.widths)
    if not isinstance(plan, Factory):
        return (1,) * (stages + 1)
    multiples = plan.multiples
    if is_zoo(spec.family):
        from relgraph.nn.zoo import published_widths

        _, multiples = published_widths(replace(spec, widths=(), wired=False))
    if len(multiples) not in (0, stages):
        raise InputError(f"RGRAPH.DIM_LIST needs {len(multiples)} widths for this model")
    return *(multiples or [1] * stages), plan.stem_multiple
