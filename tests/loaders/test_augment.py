import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from relgraph.datasets.dataset import Normalization
from relgraph.datasets.sources import CIFAR_NORMALIZATION
from relgraph.loaders.batches import Augmentation, EvalBatches, Normalize, TrainBatches
from relgraph.loaders.pixels import Resident, View
from relgraph.models.plans import ImageShape

CPU = torch.device("cpu")
UNCHANGED = Normalize(Normalization((0.0,), (1.0,)))


def test_a_batch_is_augmented_as_the_paper_augments_each_image():
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(200, 3, 32, 32), dtype=np.uint8)
    augmentation = Augmentation.named("flip_crop", ImageShape(3, 32, 32))
    draws = augmentation.draw(rng, 200)
    tensors = {name: torch.from_numpy(values) for name, values in draws.items()}
    batch = augmentation.apply(torch.from_numpy(pixels), Normalize(CIFAR_NORMALIZATION), **tensors)

    mean, std = np.reshape([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]], (2, 3, 1, 1))
    for image, actual, flip, (y, x) in zip(pixels, batch, *draws.values(), strict=True):
        image = (image - mean) / std
        padded = np.pad(image[:, :, ::-1] if flip else image, [(0, 0), (4, 4), (4, 4)])
        np.testing.assert_allclose(actual, padded[:, y : y + 32, x : x + 32], atol=1e-5)
    assert set(draws["corners"].ravel()) == set(range(9))
    assert 80 < draws["flips"].sum() < 120


def test_lighting_varies_along_imagenets_principal_colours():
    tints = Augmentation(lighting=True).draw(np.random.default_rng(0), 20_000)["tints"] / 255
    deviations = np.sqrt(np.linalg.eigvalsh(np.cov(tints.T)))
    assert deviations == pytest.approx([0.00045, 0.00188, 0.02175], rel=0.03)


@pytest.mark.parametrize("size", [(500, 375), (333, 501), (100, 90), (256, 256)])
def test_the_evaluation_crop_is_torchvisions(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    picture = Image.fromarray(pixels)
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(picture))
    ours = View(ImageShape(3, 224, 224), zoomed=True).of(picture)
    assert np.array_equal(ours.transpose(1, 2, 0), expected)


def test_random_crops_are_distributed_as_torchvisions():
    ramps = np.stack([*np.indices((150, 200)), np.zeros((150, 200))], axis=-1)
    picture, seeds = Image.fromarray(ramps.astype(np.uint8)), iter(range(2000))
    view = View(ImageShape(3, 16, 16), zoomed=True)
    torch.manual_seed(0)

    def boxes(crop):
        corners = [np.asarray(crop())[[0, -1], [0, -1], :2].ravel() for _ in range(2000)]
        return np.percentile(corners, [10, 50, 90], axis=0)

    ours = boxes(lambda: view.of(picture, next(seeds)).transpose(1, 2, 0))
    np.testing.assert_allclose(
        ours, boxes(lambda: transforms.RandomResizedCrop(16)(picture)), atol=7
    )


class TestStreams:
    """Image i is filled with the value i and has the label i."""

    labels = np.arange(11)

    @pytest.fixture
    def pixels(self):
        return Resident(self.labels.astype(np.float32).reshape(11, 1, 1, 1), CPU)

    @pytest.fixture
    def stream(self, pixels):
        return TrainBatches(pixels, self.labels, 3, Augmentation(), UNCHANGED, CPU)

    @staticmethod
    def seen(batches):
        batches = list(batches)
        assert all(batch.inputs.flatten().tolist() == batch.targets.tolist() for batch in batches)
        return [label for batch in batches for label in batch.targets.tolist()]

    def test_an_epoch_repeats_no_image_and_drops_the_partial_batch(self, stream):
        assert len(set(self.seen(stream.epoch(1, 0)))) == 9

    def test_every_seed_and_epoch_has_an_order_of_its_own(self, stream):
        orders = {tuple(self.seen(stream.epoch(s, e))) for s in range(3) for e in range(3)}
        assert len(orders) == 9

    def test_an_epoch_can_start_at_any_step(self, stream):
        assert self.seen(stream.epoch(1, 4, first_step=1)) == self.seen(stream.epoch(1, 4))[3:]

    @pytest.mark.parametrize(("wanted", "given"), [(1, 3), (4, 6), (1024, 9)])
    def test_a_sample_is_whole_batches_and_at_most_an_epoch(self, stream, wanted, given):
        assert len(self.seen(stream.sample(1, 0, wanted))) == given

    def test_evaluation_sees_each_image_once_and_never_alters_it(self, pixels):
        batches = EvalBatches(pixels, self.labels, 4, Normalize(Normalization((1.0,), (2.0,))), CPU)
        for _ in range(2):
            images = torch.cat([batch.inputs for batch in batches])
            assert images.flatten().tolist() == ((self.labels - 1) / 2).tolist()
