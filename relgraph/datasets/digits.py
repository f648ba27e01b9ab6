"""The 8 × 8 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, 1998)."""

from importlib.metadata import distribution

import numpy as np

from relgraph.datasets.dataset import Dataset, Request, Split, from_arrays

HELD_OUT_EVERY = 5


def read_digits(request: Request) -> Dataset:
    """Every fifth image of each class is held out, so the split depends on no generator."""
    # Importing scikit-learn takes as long as importing torch.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), np.int64, delimiter=",")
    images = np.round(table[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 1, 8, 8)
    labels = table[:, -1]
    held_out = np.zeros(len(labels), dtype=bool)
    for digit in range(10):
        held_out[np.flatnonzero(labels == digit)[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]] = True
    train, test = (Split(images[chosen], labels[chosen]) for chosen in (~held_out, held_out))
    return from_arrays(train, test, tuple("0123456789"), "scikit-learn")
