"""Settles what a config leaves to the family."""

import logging
from dataclasses import replace

from relgraph.common.errors import InputError
from relgraph.common.torch_hooks import TORCH_HOOKS
from relgraph.config.schema import Config
from relgraph.config.tree import KEYS, flatten
from relgraph.fitting.data_specs import DataSpec, is_large
from relgraph.models.families import ATTENTION, FAMILIES, ZOO
from relgraph.models.families.zoo import is_zoo
from relgraph.models.spec import EfficientNetSpec, ModelSpec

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
        form=data.form,
    )
    spec = spec if family.small_stem or family.is_users else replace(spec, stem=0)
    return _of_the_zoo(spec) if is_zoo(model.type) else spec


def _of_the_zoo(spec: ModelSpec) -> ModelSpec:
    """Its widths are the published ones, unless others are given."""
    own, _ = TORCH_HOOKS["own_widths"](replace(spec, widths=(), wired=False))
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
