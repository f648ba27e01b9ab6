"""These are the GPU programs that `triton.py` launches. Importing them needs Triton.

A *column* is one pixel of one image, with the image counting fastest. Where the batch also lies
innermost in memory, every tap of a convolution reads whole, aligned runs.
"""

import triton
import triton.language as tl


@triton.jit
def _slid(position, tap, AXIS: tl.constexpr):
    """Return where a tap reads along one `triton._axis`, and whether anything is there."""
    reached = position * AXIS[3] + AXIS[4] + tap * AXIS[5]
    source = reached // AXIS[6]
    return source, (reached >= 0) & (reached % AXIS[6] == 0) & (source < AXIS[1])


@triton.jit
def _source_pixel(pixel, tap, DOWN: tl.constexpr, ACROSS: tl.constexpr):
    y, has_row = _slid(pixel // ACROSS[0], tap // ACROSS[2], DOWN)
    x, has_column = _slid(pixel % ACROSS[0], tap % ACROSS[2], ACROSS)
    return y * ACROSS[1] + x, has_row & has_column


@triton.jit
def _address(base, strides, channel, pixel, image):
    """Return channels × columns of addresses, in 64 bits, as maps may pass 2**31 elements."""
    column = pixel.to(tl.int64) * strides[2] + image.to(tl.int64) * strides[0]
    return base + (channel.to(tl.int64) * strides[1])[:, None] + column[None, :]


@triton.jit
def pack(live, places, packed, size, TAPS: tl.constexpr, BLOCK: tl.constexpr):
    """Lay the weights out as taps × tiles × rows × sources, with zeros for the dead ones."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + at).to(tl.int64)
    for tap in range(TAPS):
        tl.store(packed + at, tl.load(live + place * TAPS + tap, place >= 0, 0))
        packed += size


@triton.jit
def multiply(
    maps,
    map_strides,
    results,
    result_strides,
    packed,
    starts,
    counts,
    sources,
    tiles,
    width,
    batch,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    SOURCES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Compute the outputs, or the inputs' gradient, for one tile and one block of columns."""
    TAPS: tl.constexpr = DOWN[2] * ACROSS[2]
    tile = tl.program_id(0) % tiles
    column = tl.program_id(0) // tiles * COLUMNS + tl.arange(0, COLUMNS)
    pixel, image = column // batch, column % batch
    is_column = pixel < DOWN[0] * ACROSS[0]
    row = tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(tl.load(counts + tile), SOURCES) * TAPS):
        tap, slot = step % TAPS, step // TAPS * SOURCES + tl.arange(0, SOURCES)
        channel = tl.load(sources + tile * width + slot)
        source, is_there = _source_pixel(pixel, tap, DOWN, ACROSS)
        is_read = (channel >= 0)[:, None] & (is_column & is_there)[None, :]
        values = tl.load(_address(maps, map_strides, channel, source, image), is_read, 0)
        first = (tap * tiles + tile).to(tl.int64) * ROWS * width
        weights = tl.load(packed + first + row[:, None] * width + slot[None, :])
        total = tl.dot(weights, values, total, input_precision=PRECISION)
    target = tl.load(starts + tile) + row
    is_written = (target < tl.load(starts + tile + 1))[:, None] & is_column[None, :]
    tl.store(_address(results, result_strides, target, pixel, image), total, is_written)


@triton.jit
def correlate(
    maps,
    map_strides,
    gradients,
    gradient_strides,
    sums,
    starts,
    counts,
    sources,
    places,
    tiles,
    width,
    batch,
    live,
    steps,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    SOURCES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWAP: tl.constexpr,
):
    """Compute the gradient of one block of a tile's weights, at one tap, over some columns.

    Each share of the columns has a row of `sums` to itself, so that no order of adding is left
    to chance.
    """
    TAPS: tl.constexpr = DOWN[2] * ACROSS[2]
    tap, tile = tl.program_id(0) % TAPS, tl.program_id(0) // TAPS % tiles
    first, share = tl.program_id(0) // TAPS // tiles * SOURCES, tl.program_id(1)
    if first < tl.load(counts + tile):
        row, slot = tl.arange(0, ROWS), first + tl.arange(0, SOURCES)
        channel, target = tl.load(sources + tile * width + slot), tl.load(starts + tile) + row
        is_target = target < tl.load(starts + tile + 1)
        total = tl.zeros((ROWS, SOURCES), tl.float32)
        if SWAP:
            total = tl.trans(total)
        for step in range(steps):
            column = (share * steps + step) * COLUMNS + tl.arange(0, COLUMNS)
            pixel, image = column // batch, column % batch
            is_column = pixel < DOWN[0] * ACROSS[0]
            source, is_there = _source_pixel(pixel, tap, DOWN, ACROSS)
            is_read = (channel >= 0)[:, None] & (is_column & is_there)[None, :]
            values = tl.load(_address(maps, map_strides, channel, source, image), is_read, 0)
            given = _address(gradients, gradient_strides, target, pixel, image)
            slopes = tl.load(given, is_target[:, None] & is_column[None, :], 0)
            if SWAP:
                total = tl.dot(values, tl.trans(slopes), total, input_precision=PRECISION)
            else:
                total = tl.dot(slopes, tl.trans(values), total, input_precision=PRECISION)
        if SWAP:
            total = tl.trans(total)
        place = tl.load(places + (tile * ROWS + row).to(tl.int64)[:, None] * width + slot[None, :])
        tl.store(sums + (share.to(tl.int64) * live + place) * TAPS + tap, total, place >= 0)


@triton.jit
def transpose(matrix, result, rows, columns, BLOCK: tl.constexpr):
    blocks = tl.cdiv(rows, BLOCK)
    row = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = (tl.program_id(0) // blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_inside = (row < rows) & (column < columns)
    values = tl.load(matrix + row.to(tl.int64) * columns + column, is_inside)
    tl.store(result + column.to(tl.int64) * rows + row, values, is_inside)
