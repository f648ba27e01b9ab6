"""Cuts a wired layer into tiles for a GPU's matrix units, which take no single small node."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relgraph.nn.layout import Blocks

SOURCE_MULTIPLE = 128
"""Tables are padded to this, so that a kernel may read them in whole blocks."""


class Tiles(NamedTuple):
    """A tile is a run of target channels, with the source channels that any of them reads."""

    starts: Tensor
    """Each tile's first channel, then the number of channels."""
    counts: Tensor
    """Of each tile's sources."""
    sources: Tensor
    """Tiles × sources, padded with -1."""
    places: Tensor
    """Tiles × rows × sources: the connection's place among the live ones, or -1."""


def tiles_of(blocks: Blocks, inputs: int, outputs: int, rows: int) -> tuple[Tiles, Tiles]:
    """Of the layer, and of its transpose."""
    mask = blocks.mask(inputs, outputs).numpy()
    places = np.full(mask.shape, -1, dtype=np.int32)
    places[mask] = np.arange(np.count_nonzero(mask), dtype=np.int32)
    return _cut(places, blocks.output_starts, rows), _cut(places.T, blocks.input_starts, rows)


def tile_starts(node_starts: list[int], rows: int) -> list[int]:
    """As many whole nodes as fit, since a part of a node reads all that the whole does."""
    starts = [0]
    for first, end in pairwise(node_starts):
        if end - starts[-1] > rows:
            starts += [start for start in range(first, end, rows) if start > starts[-1]]
    return [*starts, node_starts[-1]]


def _cut(places: NDArray[np.int32], node_starts: Tensor, rows: int) -> Tiles:
    starts = tile_starts(node_starts.tolist(), rows)
    parts = np.split(places, starts[1:-1])
    reads = [np.flatnonzero(part.max(axis=0) >= 0) for part in parts]
    counts = [len(read) for read in reads]
    width = max(1, -(-max(counts) // SOURCE_MULTIPLE)) * SOURCE_MULTIPLE
    sources, kept = (np.full((len(parts), *shape, width), -1, np.int32) for shape in ((), (rows,)))
    for tile, (part, read) in enumerate(zip(parts, reads, strict=True)):
        sources[tile, : len(read)], kept[tile, : len(part), : len(read)] = read, part[:, read]
    tables = (starts, counts, sources, kept)
    return Tiles(*(torch.from_numpy(np.asarray(table, np.int32)) for table in tables))
