"""The 8 × 8 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, 1998)."""

import numpy as np

from relgraph.datasets.dataset import Dataset, Request, Split, from_arrays

HELD_OUT_EVERY = 5


def read_digits(request: Request) -> Dataset:
    """Every fifth image of each class is held out, so the split depends on no generator."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * 255 / 16).astype(np.uint8)[:, None]
    labels = digits.target.astype(np.int64)
    held_out = np.zeros(len(labels), dtype=bool)
    for digit in digits.target_names:
        held_out[np.flatnonzero(labels == digit)[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]] = True
    train, test = (Split(images[chosen], labels[chosen]) for chosen in (~held_out, held_out))
    return from_arrays(train, test, tuple(map(str, digits.target_names)), "scikit-learn")
