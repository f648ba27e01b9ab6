"""Decoded images on disk: never stale, and never the cause of a failed run."""

import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relgraph import train
from relgraph.datasets import images as decoding
from relgraph.datasets.images import DiskCache
from tests.datasets.test_own_data import config_for, fill
from tests.helpers import assert_same_weights

CACHE = DiskCache(Path("cache"), 10_000)


def as_pixels(*names):
    """A decoder of files that are their own pixels."""
    return [np.fromfile(name, np.uint8).reshape(1, 1, -1) for name in names]


def load(*names, cache=CACHE, how="plain"):
    """The contents, and whether they were decoded."""
    calls = []
    images = cache.images(names, how, lambda: calls.append(1) or as_pixels(*names))
    return [image.tobytes() for image in images], bool(calls)


@given(st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=1, max_size=4))
def test_images_of_any_shapes_come_back(write, shapes):
    images = [np.random.default_rng(0).integers(256, size=s, dtype=np.uint8) for s in shapes]
    paths = [write("a", "a")] * len(shapes)
    CACHE.images(paths, shapes, lambda: images)
    assert [x.tolist() for x in CACHE.images(paths, shapes, None)] == [x.tolist() for x in images]


def test_the_content_is_the_key_and_not_the_name_size_or_time(write):
    write("a", "12"), write("b", "3")
    assert [load("a", "b"), load("a", "b")] == [([b"12", b"3"], True), ([b"12", b"3"], False)]
    assert load(shutil.copy("a", "moved"), "b") == ([b"12", b"3"], False)
    assert load("a", "b", how="zoomed")[1]
    assert load("b", "a")[0] == [b"3", b"12"]
    assert load(write("c", "1"), write("d", "23"))[0] == [b"1", b"23"]
    before = Path("a").stat()
    os.utime(write("a", "99"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load("a", "b")[0] == [b"99", b"3"]


def test_a_file_that_changes_while_it_is_decoded_is_not_cached(write):
    CACHE.images([write("a", "old")], "plain", lambda: as_pixels(write("a", "new")))
    assert load(write("a", "old"))[0] == [b"old"]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-5], lambda b: b"x" + b[1:]])
def test_a_damaged_entry_is_made_again(write, damage):
    load(write("a", "123"))
    (entry,) = CACHE.sizes()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [load("a"), load("a")] == [([b"123"], True), ([b"123"], False)]


def test_two_writers_leave_one_whole_entry(write):
    both, cache = Barrier(2), DiskCache(Path("cache"), 10**8)
    content = write("a", np.random.default_rng(0).bytes(10**7)).read_bytes()

    def decode():
        both.wait()
        return as_pixels("a")

    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda _: cache.images(["a"], "plain", decode)[0].tobytes(), "12"))
    assert found == [content] * 2
    assert (load("a", cache=cache), len(cache.sizes())) == (([content], False), 1)


def test_a_write_that_fails_leaves_nothing_and_the_run_goes_on(write, caplog):
    write("a", "1" * 5000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        assert load("a") == ([b"1" * 5000], True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(CACHE.folder.iterdir()) == []
    assert "DATA.DISK_CACHE" in caplog.text
    assert load("a", cache=DiskCache(Path("a/below"), 10_000))[0] == [b"1" * 5000]


def test_the_cap_drops_what_was_used_longest_ago(write):
    for age, name in enumerate("ab"):
        load(write(name, name * 4000))
        os.utime(list(CACHE.sizes())[-1], (age, age))
    load("a"), load(write("c", "c" * 4000)), load(write("huge", "h" * 10_000))
    assert sum(CACHE.sizes().values()) == 2 * 4016
    assert [load(name)[1] for name in "acb"] == [False, False, True]


def test_clearing_removes_only_its_own_files(cli, write):
    load(write("a", "1"))
    write(f"cache/.{'0' * 32}.pixels.1234abcd.partial", "")
    mine = write("cache/mine.pixels", "mine")
    assert cli("cache", "DATA.DISK_CACHE", "cache").status == 0
    assert len(CACHE.sizes()) == 2
    assert cli("cache", "--clear", "DATA.DISK_CACHE", "cache").status == 0
    assert list(CACHE.folder.iterdir()) == [mine]


@pytest.mark.parametrize("augment", ["imagenet", "flip_crop"])
def test_a_second_run_decodes_nothing_and_has_the_same_weights(augment, monkeypatch):
    fill("photos/train", 4)
    fill("photos/val", 2)

    def run(out_dir, **more):
        own = {"MODEL__NUM_CLASSES": 3, "DATA__AUGMENT": augment, "OPTIM__MAX_EPOCH": 1}
        return train(config_for("imagenet", OUT_DIR=out_dir, **own, **more))[0]

    uncached = run("uncached", DATA__DISK_CACHE_MB=0)
    assert not Path("home").exists()
    run("first")
    # Only a sample is still opened, to estimate whether whole images fit in memory.
    monkeypatch.setattr("relgraph.loaders.loader.open_image", lambda *_: np.zeros((8, 8, 3), "u1"))
    monkeypatch.setattr(decoding.Image, "open", None)
    second = run("second")
    assert_same_weights(second.folder, uncached.folder)
    assert second.record["test_loss"] == uncached.record["test_loss"]
