"""The region of clustering and path length where the best graphs lie."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from relgraph.common.problems import TIE_DECIMALS
from relgraph.report.stats.noise import ALPHA
from relgraph.report.stats.selection import Floats

MAX_BINS = 9


class Box(NamedTuple):
    clustering: tuple[float, float]
    path_length: tuple[float, float]

    @classmethod
    def around(cls, points: Floats) -> "Box":
        return cls(*((float(values.min()), float(values.max())) for values in points.T))

    def holds(self, points: Floats) -> NDArray[np.bool_]:
        low, high = np.array(self).T
        return np.asarray(((low <= points) & (points <= high)).all(axis=1))


def as_good_as_best(errors: Floats) -> NDArray[np.bool_]:
    """The rows of graphs × seeds that a one-sided, pooled t-test does not find worse than row 0."""
    seeds, means = np.sum(~np.isnan(errors), axis=1), np.nanmean(errors, axis=1)
    squares, dof = seeds * np.nanvar(errors, axis=1), seeds + seeds[0] - 2
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = (squares + squares[0]) / dof * (1 / seeds + 1 / seeds[0])
        p_values = special.stdtr(dof, -np.round(means - means[0], TIE_DECIMALS) / np.sqrt(variance))
    return np.asarray(~(p_values < ALPHA))


def bin_edges(points: Floats) -> list[Floats]:
    """Equal bins over each measure's range, fewer where there are few graphs."""
    count = int(np.clip(np.sqrt(len(points)), 2, MAX_BINS))
    return [np.histogram_bin_edges(values, count) for values in points.T]


def binned_means(points: Floats, errors: Floats, edges: list[Floats]) -> Floats:
    """NaN in a bin without a graph."""
    columns, rows = (np.digitize(v, e[1:-1]) for v, e in zip(points.T, edges, strict=True))
    side = len(edges[0]) - 1
    sums, counts = (
        np.bincount(columns * side + rows, weights, side**2).reshape(side, side)
        for weights in (errors, None)
    )
    return np.asarray(sums / np.where(counts, counts, np.nan))
