import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score

import relgraph
from relgraph import InputError
from relgraph.loaders.loader import Loader
from relgraph.loaders.reading import read_dataset
from tests.problems.small import small, trained

ON_MASKS = {"TRAIN.DATASET": "masks", "DATA.ROOT": "d", "TRAIN.BATCH_SIZE": 4, "TRAIN.PORTION": 1}


@pytest.fixture
def folders():
    """A pixel's red gives its class away. Some are unlabelled."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 12), ("test", 5)):
        for number in range(count):
            mask = rng.integers(3, size=(13, 18), dtype=np.uint8)
            image = np.dstack(
                [40 + 80 * mask, *rng.integers(256, size=(2, 13, 18), dtype=np.uint8)]
            )
            mask[0, :5] = 255
            for kind, pixels in (("images", image), ("masks", mask)):
                Path("d", split, kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(f"d/{split}/{kind}/{number}.png")


def dataset_and_batches():
    config = small("digit_scenes/unet", ON_MASKS)
    spec = relgraph.fit(config).data
    dataset = read_dataset(config, spec)
    return dataset, Loader(config, spec, torch.device("cpu")).data(dataset)


def scores_of_the_files(predicted, truth):
    pairs = [
        [np.asarray(Image.open(folder / file.name)).ravel() for folder in (truth, predicted)]
        for file in truth.iterdir()
    ]
    true, taken = np.concatenate(pairs, axis=1)
    pair = true[true != 255], taken[true != 255]
    return 100 * jaccard_score(*pair, average=None), 100 * accuracy_score(*pair)


def test_predicted_masks_give_scikit_learns_ious(folders, cli):
    result = trained("digit_scenes/unet", ON_MASKS)
    assert cli("predict", result.folder, "d/test/images", "--out", "p").status == 0
    ious, accuracy = scores_of_the_files(Path("p"), Path("d/test/masks"))
    assert result.scores == pytest.approx({"miou": ious.mean(), "pixel_acc": accuracy})
    assert [own["iou"] for own in result.record["per_class"].values()] == pytest.approx(ious)
    into_the_truth = cli("predict", result.folder, "d/test/images", "--out", "d/test/masks")
    assert "replace" in into_the_truth.refusal()


def test_images_and_masks_are_augmented_together(folders):
    dataset, data = dataset_and_batches()
    inputs, masks = map(torch.cat, zip(*data.train.epoch(1, 0), strict=True))
    red = inputs[:, 0] * data.normalization.std[0] + data.normalization.mean[0]
    is_labelled = masks != 255
    assert ((red - 40) / 80).round()[is_labelled].equal(masks[is_labelled].float())
    assert is_labelled.sum() < (dataset.train.labels != 255).sum()
    assert not (inputs == 0).all(dim=1)[is_labelled].any()


@pytest.mark.parametrize("mode", ["P", "RGB", "I;16"])
def test_a_mask_is_the_same_in_any_mode(folders, mode):
    before = dataset_and_batches()[0].digest
    for file in Path("d").glob("*/masks/*"):
        mask = Image.open(file).convert(mode)
        if mode == "P":
            mask.putpalette(np.random.default_rng(0).bytes(768))
        mask.save(file)
    assert dataset_and_batches()[0].digest == before


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (Image.new("L", (9, 9)), "3.png .*9, 9.*18, 13"),
        (Image.new("L", (18, 13), 7), "3.png .* 7"),
        (Image.new("RGB", (18, 13), "red"), "3.png .*colour"),
        (None, "images/3.png .*mask"),
    ],
)
def test_a_bad_mask_is_named(folders, mask, cause):
    file = Path("d/test/masks/3.png")
    mask.save(file) if mask else file.unlink()
    with pytest.raises(InputError, match=cause):
        dataset_and_batches()


@pytest.mark.slow
def test_camvid_reaches_its_figure_by_scikit_learns_count(shared, cli):
    shutil.unpack_archive(shared / "data/camvid-small.tar.xz", filter="data")
    (result,) = relgraph.train(relgraph.load_config("camvid/unet", "DATA.ROOT camvid-small"))
    cli("predict", result.folder, "camvid-small/test/images", "--out", "p")
    ious, _ = scores_of_the_files(Path("p"), Path("camvid-small/test/masks"))
    recorded = json.loads((result.folder / "result.json").read_text())["miou"]
    assert 35 < recorded == pytest.approx(ious.mean(), abs=1e-3)


@pytest.mark.parametrize("split", ["train", "test"])
def test_black_and_white_masks_are_refused_even_with_names(folders, split):
    Path("d/classes.txt").write_text("background\nroad\nsky\n")
    for file in Path("d", split, "masks").iterdir():
        Image.open(file).point(lambda value: 255 * (value > 0)).save(file)
    with pytest.raises(InputError, match=f"d/{split} .*255"):
        dataset_and_batches()


def test_masks_whose_classes_are_in_another_order_are_not_scored(folders, cli, write):
    write("d/classes.txt", "sky\nroad\ncar\n")
    result = trained("digit_scenes/unet", ON_MASKS)
    shutil.copytree("d/test", "other")
    for names, status in (("sky\nroad\ncar\n", 0), ("road\nsky\ncar\n", 2)):
        write("other/classes.txt", names)
        assert cli("eval", result.folder, "DATA.ROOT", "other").status == status
