"""Every random draw is keyed by seed, purpose and position.

Nothing is drawn from a global generator, so resuming, evaluating more often or adding workers
changes no result.
"""

import zlib

import numpy as np


def keyed_generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose, position))


def keyed_seed(seed: int, purpose: str, *position: int) -> int:
    """Return a seed for a library that makes its own generator."""
    return int(_sequence(seed, purpose, position).generate_state(1)[0])


def _sequence(seed: int, purpose: str, position: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *position))
