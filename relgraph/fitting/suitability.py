"""Refuses, before any training, what makes no sense for a problem."""

from relgraph.common.errors import InputError
from relgraph.common.forms import CLASSIFICATION, NEXT_TOKEN, SEGMENTATION, Form
from relgraph.config.schema import Config
from relgraph.config.tree import KEYS, flatten
from relgraph.datasets.dataset import DataShape
from relgraph.datasets.sources import OF_TABLES, OF_TEXT, SOURCES
from relgraph.models.families import FAMILIES, plan_of
from relgraph.models.families.factory import Factory
from relgraph.models.spec import ModelSpec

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
    assert shape.form
    are_files, name = shape.form.examples == "images", config.train.dataset
    fixed = (
        [] if are_files and not SOURCES[name].is_built_in else ["TRAIN.IM_SIZE", "DATA.CHANNELS"]
    )
    if config.data.augment not in ("none", *(("crop", "flip_crop") if are_files else ())):
        fixed.append("DATA.AUGMENT")
    _refuse(config, [*fixed, "DATA_LOADER.BACKEND"], f"the {shape.form.examples} of {name}")


def check_recipe(config: Config, form: Form | None) -> None:
    if form is None:
        return
    can_mix = form.problem == CLASSIFICATION and form.dtype == "float32"
    suits = {
        "TRAIN.MIXUP_ALPHA": can_mix,
        "TRAIN.CUTMIX_ALPHA": can_mix and len(form.shape) == 3,
        "TRAIN.LABEL_SMOOTHING": form.problem in (CLASSIFICATION, NEXT_TOKEN, SEGMENTATION),
        "DISTILL.TEACHER": False,
    }
    _refuse(config, [n for n in suits if not suits[n]], f"{form.problem} on {form.examples}")


def check_family(spec: ModelSpec) -> None:
    """A factory's model is tried on an example when it is counted."""
    form = spec.form
    if form is None or isinstance(plan_of(spec), Factory):
        return
    takes_any_shape = spec.family == "mlpnet" or FAMILIES[spec.family].is_users
    takes_it = form.dtype == "float32" and (takes_any_shape or len(form.shape) == 3)
    if not takes_it or form.output_shape(spec.classes) not in (None, (spec.classes,)):
        usual = _FAMILIES.get(form.problem, "mlpnet" if form.dtype == "float32" else "")
        raise InputError(
            f"MODEL.TYPE {spec.family} does not suit {form.problem} on {form.dtype} inputs of "
            f"shape {form.shape}; use {usual and f'{usual}, or '}a model of your own"
        )
