"""Which images validate, and which are reported on."""

from pathlib import Path

import numpy as np
import pytest

from relgraph import InputError, train
from tests.datasets.test_own_data import fill
from tests.helpers import tiny_config
from tests.sweeping import sweep_words

SIZES = {"train": 30, "val": 6, "test": 9}
SMALL = {"RGRAPH.ENABLED": False, "TRAIN.BATCH_SIZE": 3, "OPTIM.MAX_EPOCH": 1, "DATA.ROOT": "own"}
VALIDATE = {"TRAIN.VALIDATE": True}


def save(kind, sizes):
    if kind == "folder":
        for split, size in sizes.items():
            fill(f"own/{split}", size // 3)
        return SMALL | {"TRAIN.DATASET": kind, "TRAIN.IM_SIZE": 8}
    Path("own").mkdir(exist_ok=True)
    images = {f"x_{split}": np.random.default_rng(n).random((n, 4)) for split, n in sizes.items()}
    np.savez(
        "own/d.npz", **images, **{f"y_{split}": np.arange(n) % 3 for split, n in sizes.items()}
    )
    return SMALL | {"TRAIN.DATASET": kind}


def splits_of(folder):
    return next(
        line for line in (folder / "log.txt").read_text().splitlines() if " images from" in line
    ).partition(" images")[0]


@pytest.mark.parametrize("kind", ["folder", "npz"])
class TestOwnSplits:
    def test_val_validates_and_test_is_reported(self, kind, cli):
        values = save(kind, SIZES)
        assert splits_of(train(tiny_config(values))[0].folder) == "30 training and 6 held-out"
        (result,) = train(config := tiny_config(values | VALIDATE))
        assert splits_of(result.folder) == "30 training, 6 validation and 9 held-out"
        assert cli("eval", result.folder, "--json").json_lines()[0]["images"] == 9
        save(kind, SIZES | {"val": 12})
        assert train(config)[0].folder != result.folder

    def test_a_lone_val_is_test_data(self, kind):
        values = save(kind, {"train": 30, "val": 6}) | VALIDATE
        with pytest.raises(InputError, match=r"TRAIN\.PORTION"):
            train(tiny_config(values))
        (result,) = train(tiny_config(values | {"TRAIN.PORTION": 0.9}))
        assert splits_of(result.folder) == "27 training, 3 validation and 6 held-out"

    def test_tuning_takes_them_too(self, kind, cli, in_process):
        assert cli(*sweep_words("--tune", 1, **save(kind, SIZES))).status == 0
        assert {splits_of(log.parent) for log in Path("runs").rglob("log.txt")} == {
            "30 training and 6 validation",
            "30 training and 9 held-out",
        }


def test_a_test_folder_without_labels_is_no_split(write):
    values = save("folder", {"train": 30, "val": 6}) | VALIDATE | {"TRAIN.PORTION": 0.9}
    write("own/test/1.jpg", "")
    assert train(tiny_config(values))[0].record["test_images"] == 6
