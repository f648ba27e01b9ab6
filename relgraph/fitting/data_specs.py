"""Settles what a config leaves to the data set."""

from dataclasses import dataclass
from pathlib import Path

from relgraph.common.errors import InputError
from relgraph.common.files import MEGABYTE
from relgraph.common.forms import BUILT_IN, CLASSIFICATION, Form
from relgraph.config.schema import Config
from relgraph.datasets.class_folders import has_splits
from relgraph.datasets.dataset import DataNotFound, DataShape, Request
from relgraph.datasets.disk_cache import DEFAULT_FOLDER, DiskCache
from relgraph.datasets.sources import SOURCES
from relgraph.fitting.suitability import check_data_keys, check_inputs_stay
from relgraph.models.nodes import ImageShape

MAX_SMALL_SIZE = 64
DEFAULT_DATA_ROOT = "~/.cache/relgraph"


@dataclass(frozen=True)
class DataSpec:
    """The data as the model sees it."""

    name: str
    image: ImageShape
    classes: int
    augment: str
    form: Form | None = None
    """None for plain image classification."""

    @property
    def is_plain(self) -> bool:
        """Whether its examples are images that each have a class, whatever the problem."""
        return self.form is None or (self.form.examples == "images" and not self.form.has_masks)


def validates(config: Config) -> bool:
    return config.train.validate or config.tuned.holdout > 0


def data_request(config: Config) -> Request:
    root = Path(config.data.root or DEFAULT_DATA_ROOT).expanduser()
    data, size = config.data, config.train.im_size
    return Request(
        *(root, config.test.split, data.holdout, data.split_seed, validates(config)),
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


def data_spec(config: Config) -> DataSpec:
    name, size = config.train.dataset, config.train.im_size
    check_data_keys(config)
    shape = _data_shape(config)
    if shape.form:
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
    return DataSpec(name, image, classes, augment, _form(config, shape.form, image))


def _form(config: Config, own: Form | None, image: ImageShape) -> Form | None:
    """A user's problem goes on any data."""
    asked, problem = config.data.problem, own.problem if own else CLASSIFICATION
    if asked in ("auto", problem):
        return own
    if asked in BUILT_IN:
        raise InputError(f"DATA.PROBLEM is {asked}, but {config.train.dataset} is for {problem}")
    return (own or Form(asked, "images", tuple(image)))._replace(problem=asked)


def check_classes(configured: int, found: int, data: str) -> None:
    if configured != found:
        raise InputError(
            f"MODEL.NUM_CLASSES is {configured}, but {data} has {found} classes; set it to {found}"
        )


def is_large(image: ImageShape) -> bool:
    return max(image.height, image.width) > MAX_SMALL_SIZE


def _data_shape(config: Config) -> DataShape:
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
        return source.inspect(data_request(config))
    except DataNotFound as error:
        raise missing_data(config, error) from None
