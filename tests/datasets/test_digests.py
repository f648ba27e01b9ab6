"""A data set is identified by all of its content, and by the layout of its examples."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import relgraph
from relgraph import InputError
from relgraph.datasets import examples
from relgraph.fitting.specs import data_spec
from relgraph.loaders.reading import read_dataset
from tests.helpers import tiny_config

pytestmark = pytest.mark.usefixtures("registry")


def read(name="mine", values=None):
    keys = {"TRAIN.DATASET": name, "TRAIN.BATCH_SIZE": 2, "DATA.AUGMENT": "none"}
    config = tiny_config(keys | (values or {}))
    return read_dataset(config, data_spec(config))


class Counted(list):
    def __init__(self, first):
        super().__init__((np.array([first + n, 0]), n % 2) for n in range(30))
        self.reads = Counter()

    def __getitem__(self, index):
        self.reads[index] += 1
        return super().__getitem__(index)


@pytest.fixture
def splits(monkeypatch):
    """Of each split, the sample has every third example."""
    monkeypatch.setattr(examples, "SAMPLED_EXAMPLES", 10)
    monkeypatch.setattr(examples, "SAMPLED_IMAGES", 10)
    splits = {"train": Counted(0), "val": Counted(100), "test": Counted(200)}
    relgraph.register_dataset("mine", lambda root: splits)
    return splits


@pytest.mark.parametrize("name", ["train", "val", "test"])
def test_an_example_outside_the_sample_counts(splits, name):
    before, again = (read(values={"TRAIN.VALIDATE": True}) for _ in range(2))
    splits[name][1] = np.array([999, 0]), 4
    after = read(values={"TRAIN.VALIDATE": True})
    assert (after.digest, after.validation_digest) == (before.digest, before.validation_digest)
    assert before.full_digest == again.full_digest != after.full_digest
    assert (len(after.classes), after.problem.vocabulary) == (5, 1000)


def test_a_row_of_arrays_outside_the_sample_counts(splits):
    x, keys = np.arange(60.0).reshape(30, 2), {"DATA.ROOT": "d.npz", "DATA.PROBLEM": "regression"}
    np.savez("d.npz", x=x, y=x[:, 0])
    before = read("npz", keys)
    x[1, 1] = -1
    np.savez("d.npz", x=x, y=x[:, 0])
    assert read("npz", keys).full_digest != before.full_digest


def test_one_command_reads_everything_once_and_the_next_reads_it_again(splits):
    with examples.scanning_once():
        first = read()
        with examples.scanning_once():
            assert read().full_digest == first.full_digest
    assert splits["train"].reads[1] == 1
    splits["train"][1] = np.array([7, 7]), 0
    with examples.scanning_once():
        assert read().full_digest != first.full_digest


def test_a_version_stands_for_all_but_the_sample(splits):
    found = []
    for version in ("1", "1", "2"):
        relgraph.register_dataset("mine", lambda root: splits, version=version)
        found.append(read())
    assert found[0].full_digest == found[1].full_digest != found[2].full_digest
    assert set(splits["train"].reads) == set(range(0, 30, 3))
    for version in ("", 2):
        with pytest.raises(InputError, match="version"):
            relgraph.register_dataset("mine", lambda root: splits, version=version)


def test_a_small_set_needs_no_second_digest():
    relgraph.register_dataset("mine", lambda root: Counted(0))
    assert read().full_digest == ""


@pytest.mark.parametrize("name", ["train", "val", "test"])
def test_every_file_of_a_huge_folder_counts(monkeypatch, name):
    monkeypatch.setattr("relgraph.datasets.dataset.MAX_DIGESTED_BYTES", 1)
    for split in ("train", "val", "test"):
        for number in range(4):
            folder = Path("photos", split, "ab"[number % 2])
            folder.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), (number, len(split), 0)).save(folder / f"{number}.png")
    keys = {"DATA.ROOT": "photos", "TRAIN.VALIDATE": True}
    before = read("folder", keys)
    Image.new("RGB", (4, 4), "blue").save(f"photos/{name}/b/3.png")
    after = read("folder", keys)
    assert after.digest == before.digest
    assert (after.full_digest != before.full_digest) == (name != "val")
    assert (after.validation_digest != before.validation_digest) == (name == "val")
    assert (after.layout["shape"], after.layout["dtype"]) == ([], "uint8")


def test_the_layout_tells_the_same_bytes_apart():
    pixels, found = np.arange(30 * 8, dtype=np.uint8), []
    for shape in ((30, 2, 4), (30, 4, 2)):
        np.savez("d.npz", x=pixels.reshape(shape), y=np.arange(30) % 2)
        found.append(read("npz", {"DATA.ROOT": "d.npz"}))
    assert found[0].digest == found[1].digest
    assert [each.layout["shape"] for each in found] == [[1, 2, 4], [1, 4, 2]]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("digits", ([1, 8, 8], "uint8", [], "int64")),
        ("sums", ([64], "int64", [64], "int64")),
        ("digit_scenes", ([1, 16, 16], "uint8", [16, 16], "int64")),
    ],
)
def test_the_layout_of_built_in_data(name, layout):
    keys = "shape", "dtype", "target_shape", "target_dtype"
    assert read(name).layout == dict(zip(keys, layout, strict=True))
