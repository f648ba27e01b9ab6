/* Max pooling without branches, for which torch has only a scalar loop. */

/* As in torch, the first of equal values wins, and NaN beats everything. */
INLINE void NAMED(pool_row)(const Size stride, Axis down, Axis across, Size y,
                            const REAL *restrict map, REAL *restrict best,
                            int32_t *restrict places) {
    Size top = y * down.stride - down.padding;
    for (Size x = 0; x < across.output; x++) {
        best[x] = -__builtin_inf();
        places[x] = MAX(top, 0) * across.input + MAX((int32_t)(x * stride - across.padding), 0);
    }
    for (Size row = MAX(top, 0); row < MIN(top + down.kernel, down.input); row++)
        for (Size left = -across.padding; left < across.kernel - across.padding; left++) {
            int32_t first = (MAX(-left, 0) + stride - 1) / stride,
                    start = row * across.input + left;
            int32_t end = MIN(across.output, (across.input - left + stride - 1) / stride);
            for (int32_t x = first; x < end; x++) {
                REAL value = map[(Size)start + x * stride], before = best[x];
                int32_t place = places[x];
                bool wins = (value > before) | (value != value);
                best[x] = wins ? value : before;
                places[x] = wins ? start + x * (int32_t)stride : place;
            }
        }
}

static void NAMED(pool)(Axis down, Axis across, const void *map, void *pooled, int64_t *places) {
    int32_t row_places[across.output];
    for (Size y = 0; y < down.output; y++) {
        REAL *best = (REAL *)pooled + y * across.output;
        if (across.stride == 2) NAMED(pool_row)(2, down, across, y, map, best, row_places);
        else NAMED(pool_row)(across.stride, down, across, y, map, best, row_places);
        for (Size x = 0; x < across.output; x++) places[y * across.output + x] = row_places[x];
    }
}
