"""The Triton back end computes a wired layer on a GPU, with one matrix product for each tile.

This module makes the tiles' index tables, and launches the programs in `triton_kernels.py`.
"""

import importlib.util
import math
import os
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relgraph.nn.backends import base
from relgraph.nn.backends.base import INPUTS, OUTPUTS, WEIGHTS, Blocks, Operands, Shape, Window
from relgraph.nn.modes import has_tf32, is_batched, run_while_compiling, uses_tf32

IS_INSTALLED = importlib.util.find_spec("triton") is not None
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PROGRAMS = 1024  # A weight gradient's columns are shared out among about so many programs.
MIN_STEPS = 8
TRANSPOSED_BLOCK = 64
SOURCE_MULTIPLE = 128  # Tables are padded to this, so that a kernel may read them in whole blocks.


class Tiles(NamedTuple):
    """A tile is a run of target channels, with the source channels that any of them reads."""

    starts: Tensor  # Each tile's first channel, and then the number of channels.
    counts: Tensor  # The number of each tile's sources.
    sources: Tensor  # Tiles × sources, padded with -1.
    places: Tensor  # Tiles × rows × sources: the index into the live weights, or -1.


def tiles_of(blocks: Blocks, inputs: int, outputs: int, rows: int) -> tuple[Tiles, Tiles]:
    """Return the tiles of the layer, and those of its transpose for the backward pass."""
    mask = blocks.mask(inputs, outputs).numpy()
    places = np.full(mask.shape, -1, dtype=np.int32)
    places[mask] = np.arange(np.count_nonzero(mask), dtype=np.int32)
    return _cut(places, blocks.output_starts, rows), _cut(places.T, blocks.input_starts, rows)


def tile_starts(node_starts: list[int], rows: int) -> list[int]:
    """Give each tile as many whole nodes as fit, as part of a node reads all the node's inputs."""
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
    sources = np.full((len(parts), width), -1, np.int32)
    kept = np.full((len(parts), rows, width), -1, np.int32)
    for tile, (part, read) in enumerate(zip(parts, reads, strict=True)):
        sources[tile, : len(read)], kept[tile, : len(part), : len(read)] = read, part[:, read]
    tables = (starts, counts, sources, kept)
    return Tiles(*(torch.from_numpy(np.asarray(table, np.int32)) for table in tables))


class Launch(NamedTuple):
    SOURCES: int
    COLUMNS: int
    num_warps: int
    num_stages: int
    SWAP: bool = False


def _launch(wanted: int, dtype: torch.dtype, columns: int) -> Launch:
    """Choose block sizes by a rule and not by autotuning, as they decide a result's last bits."""
    if dtype == torch.float32:
        return Launch(64, 32, 4, 3) if wanted == WEIGHTS else Launch(32, 64, 4, 3)
    if wanted == WEIGHTS:
        return Launch(128, 64, 8, 3, True) if columns > 1024 else Launch(64, 64, 4, 3)
    return Launch(32, 128, 4, 5) if columns > 1024 else Launch(64, 64, 4, 3)


class Triton(base.Backend):
    def why_unavailable(self, device: str) -> str | None:
        return None if _runs_on(device) else "Triton needs its package, and a GPU from Ampere on"

    def indices(self, blocks: Blocks, shape: Shape) -> tuple[Tensor, ...]:
        forth, back = tiles_of(blocks, shape.inputs, shape.outputs, 64 if shape.taps > 1 else 32)
        return *forth, *back

    def _linear(self, layer: Operands, rows: Tensor) -> Tensor:
        given = rows.to(base.product_type(rows))[:, :, None, None]
        tiles = *layer.indices("triton"), Window().numbers(), "nchw", uses_tf32("matmul")
        shape = len(rows), layer.shape.outputs, 1, 1
        return cast(Tensor, _Product.apply(OUTPUTS, given, layer.live, shape, *tiles))

    def _conv2d(self, layer: Operands, maps: Tensor, window: Window) -> Tensor:
        """The result is channels-last if the maps are."""
        is_last = not maps.is_contiguous() and maps.stride(1) == 1
        size, batch, outputs = window.output_size(*maps.shape[2:]), len(maps), layer.shape.outputs
        order, shape = ("hwcn", (*size, outputs)) if is_last else ("chwn", (outputs, *size))
        maps = (maps.permute(0, 2, 3, 1) if is_last else maps).to(base.product_type(maps))
        given = _transposed(maps.flatten(1)).view(*maps.shape[1:], batch)
        tiles = *layer.indices("triton"), window.numbers(), order, uses_tf32("conv")
        result = _Product.apply(OUTPUTS, given, layer.live, (*shape, batch), *tiles)
        result = _transposed(result.view(-1, batch)).view(batch, *shape)
        return result.permute(0, 3, 1, 2) if is_last else result


@run_while_compiling
def _runs_on(device: str) -> bool:
    return IS_INSTALLED and (has_tf32() if device == "cuda" else IS_INTERPRETED and device == "cpu")


def _run(wanted: int, tensors: list[Tensor], *layer: Any) -> None:
    from relgraph.nn.backends import triton_kernels as kernels

    *tables, window, order, tf32 = layer
    outputs, inputs = (maps.permute(*map(order.index, "nchw")) for maps in tensors[:WEIGHTS])
    is_back, live = wanted == INPUTS, tensors[WEIGHTS]
    read, written = (outputs, inputs) if is_back else (inputs, outputs)
    tiles = Tiles(*(tables[4:] if is_back else tables[:4]))
    (count, rows, width), taps = tiles.places.shape, window[0] * window[1]
    columns = written.numel() // written.shape[1]
    launch = _launch(wanted, outputs.dtype, columns)
    down, across = (
        _axis(written.shape[2 + axis], read.shape[2 + axis], *window[axis::2], is_back=is_back)
        for axis in range(2)
    )
    # The kernels take the strides between images, between channels and between pixels.
    strides = [(*maps.stride()[:2], maps.stride(3)) for maps in (read, written)]
    maps = read, strides[0], written, strides[1]
    options = {"DOWN": down, "ACROSS": across, "ROWS": rows, **launch._asdict()}
    options["PRECISION"] = "tf32" if tf32 else "ieee"
    blocks, sizes = math.ceil(columns / launch.COLUMNS), (count, width, len(read))
    with torch.cuda.device_of(read):
        if wanted != WEIGHTS:
            size, block = tiles.places.numel(), 4 * SOURCE_MULTIPLE
            packed = read.new_empty(taps, size)
            kernels.pack[size // block,](live, tiles.places, packed, size, taps, block)
            del options["SWAP"]
            kernels.multiply[count * blocks,](*maps, packed, *tiles[:3], *sizes, **options)
            return
        programs = count * taps * width // launch.SOURCES
        steps = min(blocks, max(MIN_STEPS, math.ceil(blocks * programs / PROGRAMS)))
        shares = math.ceil(blocks / steps)
        sums = live if shares == 1 else live.new_empty(shares, *live.shape)
        kernels.correlate[programs, shares](
            *maps, sums, *tiles, *sizes, len(live), steps, **options
        )
    if shares > 1:
        torch.sum(sums, dim=0, out=live)


def _axis(
    targets: int, sources: int, taps: int, stride: int, padding: int, step: int, *, is_back: bool
) -> tuple[int, ...]:
    """Return an axis as the kernels take it: targets, sources, taps, stride, offset, step, divisor.

    At tap `k`, target `t` reads the source `(t * stride + offset + k * step) / divisor`.
    """
    slide = (1, padding, -step, stride) if is_back else (stride, -padding, step, 1)
    return targets, sources, taps, *slide


_TABLES = ", ".join(f"Tensor {way}_{name}" for way in ("forth", "back") for name in Tiles._fields)
_Product = base.differentiable("tiled", f"{_TABLES}, int[] window, str order, bool tf32", _run)


def _transposed(matrix: Tensor) -> Tensor:
    """Transpose by a kernel, as torch is slow at it, unless a compiler can fuse the plain form."""
    is_plain = torch.compiler.is_compiling() or is_batched(matrix)
    return matrix.t().contiguous() if is_plain else _Transpose.apply(matrix)


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        from relgraph.nn.backends import triton_kernels as kernels

        result = matrix.new_empty(matrix.shape[::-1])
        blocks = math.prod(math.ceil(size / TRANSPOSED_BLOCK) for size in matrix.shape)
        with torch.cuda.device_of(matrix):
            kernels.transpose[blocks,](matrix.contiguous(), result, *matrix.shape, TRANSPOSED_BLOCK)
        return result

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Tensor:
        return _transposed(given[0])
