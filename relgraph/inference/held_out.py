"""Which images a saved run is scored on, and whether it has trained on any of them."""

import logging
from contextlib import suppress
from typing import Any

import numpy as np

from relgraph.common.errors import InputError
from relgraph.common.forms import examples_of
from relgraph.common.notes import muted
from relgraph.config.schema import Config
from relgraph.config.tree import updated
from relgraph.datasets.dataset import SAMPLED_IMAGES, Dataset, Split, image_hashes
from relgraph.datasets.overlap import MAX_COMPARED, note_overlap
from relgraph.fitting.data_specs import DataSpec
from relgraph.loaders.reading import read_dataset
from relgraph.runs.stored import StoredRun

log = logging.getLogger(__name__)


def find_test_set(run: StoredRun, config: Config, spec: DataSpec) -> Split:
    """The run's own held-out split, wherever it lies; or all of another test set."""
    own = own_data(run, config, spec)
    known: dict[str, Any] = {"classes": run.classes, "encoding": run.encoding}
    dataset = own or read_dataset(config, spec, for_training=False, **known)
    if dataset.classes != run.classes:
        raise InputError(f"{dataset.origin} has other classes than the run")
    test = dataset.test
    if config.tuned.trial:
        log.warning("this is a trial; choose nothing by its test score")
    if not run.had_images(dataset):
        noun = examples_of(spec.form)
        log.warning("scoring %d %s in %s, not the run's own", len(test), noun, dataset.origin)
        if run.trained_on_bytes and test.images.dtype.kind == "f":
            log.warning("they are floats, and are taken in the run's units, 0 to 255")
    _name_overlap(run, test, own or own_data(run, run.fit.given, run.fit.data))
    return test


def own_data(run: StoredRun, config: Config, spec: DataSpec) -> Dataset | None:
    """Version 1 tested on `val/` under validation too, where there was a `test/` beside it."""
    for validate in dict.fromkeys([config.train.validate, False]):
        with suppress(InputError), muted():
            offline = updated(config, {"DATA.DOWNLOAD": False, "TRAIN.VALIDATE": validate})
            dataset = read_dataset(offline, spec, for_training=False)
            if run.had_images(dataset) and dataset.classes == run.classes:
                return dataset
    return None


def _name_overlap(run: StoredRun, test: Split, own: Dataset | None) -> None:
    if own:
        known = image_hashes(own.train.sample(MAX_COMPARED))
        is_whole = len(known) == len(own.train)
    else:
        try:
            known = np.load(run.folder.training_sample)
        except (OSError, ValueError, EOFError):
            log.warning("the run's training images are not at hand, so overlap is not checked")
            return
        is_whole = 2 * len(known) <= SAMPLED_IMAGES  # A sample has over half as many.
    note_overlap(known, test, run.fit.data.form, is_whole=is_whole)
