/* The inner loops. The includer defines SET, REGISTERS, REAL and LANES; the last two are undone. */

#ifndef NAMED
#define JOIN_EXPANDED(a, b) a##_##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define NAMED(name) JOIN(name, REAL)
#define INLINE static inline __attribute__((always_inline))
/* Loops over a tile must unroll, or its sums would not stay in registers. */
#ifdef __clang__
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define EACH(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); i++)
#endif
#define WITH_CONSTANT(rows, most, function, ...)                                              \
    switch (rows) {                                                                           \
    case 1: function(1, __VA_ARGS__); break;                                                  \
    case 2: function(2, __VA_ARGS__); break;                                                  \
    case 3: function(3, __VA_ARGS__); break;                                                  \
    case 4: if (most >= 4) function(4, __VA_ARGS__); break;                                   \
    case 5: if (most >= 5) function(5, __VA_ARGS__); break;                                   \
    case 6: if (most >= 6) function(6, __VA_ARGS__); break;                                   \
    }

#define MAX_SUMS (REGISTERS * 3 / 4)
#define MAX_ROWS 6
#define MAX_COLUMNS 6
#define MAX_CORRELATED_ROWS (MAX_SUMS / 4)
#define COLUMNS_IN_L1 (5120 / sizeof(Vector))

#define LIST_2(f, d, at) f(at, d), f((at + 1), d)
#define LIST_4(f, d, at) LIST_2(f, d, at), LIST_2(f, d, (at + 2))
#define LIST_8(f, d, at) LIST_4(f, d, at), LIST_4(f, d, (at + 4))
#define LIST_16(f, d, at) LIST_8(f, d, at), LIST_8(f, d, (at + 8))
#ifdef __clang__
#define SHUFFLE(a, b, f, d) __builtin_shufflevector(a, b, JOIN(LIST, LANES)(f, d, 0))
#else
#define SHUFFLE(a, b, f, d) __builtin_shuffle(a, b, (NAMED(Lanes)){JOIN(LIST, LANES)(f, d, 0)})
#endif
#define FIRST(lane, d) (lane & (d) ? LANES + (lane ^ (d)) : lane)
#define SECOND(lane, d) (lane & (d) ? LANES + lane : lane ^ (d))
/* Swaps the blocks of d lanes that lie off the diagonal of two vectors. */
#define SWAP_BLOCKS(a, b, d)                                                                  \
    do {                                                                                      \
        Vector first = SHUFFLE(a, b, FIRST, (d) % LANES);                                     \
        b = SHUFFLE(a, b, SECOND, (d) % LANES);                                               \
        a = first;                                                                            \
    } while (0)
#define TRANSPOSE_STEP(v, d) \
    if (d < LANES) EACH(i, LANES) if (!(i & d)) SWAP_BLOCKS(v[i], v[(i + d) % LANES], d)
#define TOTALS_STEP(v, d)                                                                     \
    if (d < LANES) EACH(i, LANES) if (i % (2 * d) == 0) {                                     \
        SWAP_BLOCKS(v[i], v[(i + d) % LANES], d);                                             \
        v[i] += v[(i + d) % LANES];                                                           \
    }

#define Vector NAMED(Vector)
#define Stored NAMED(Stored)

/* These hide a value's origin, so that the compiler keeps it rather than deriving it again. */
#define HIDDEN(type, constraint, value) ({ type kept = (value); __asm__("" : constraint(kept)); kept; })
#define OPAQUE(pointer) HIDDEN(const REAL *, "+r", pointer)
#if defined(__x86_64__)
#define IN_REGISTER(vector) HIDDEN(Vector, "+v", vector)
#elif defined(__aarch64__)
#define IN_REGISTER(vector) HIDDEN(Vector, "+w", vector)
#else
#define IN_REGISTER(vector) (vector)
#endif
#define LOAD(pointer) IN_REGISTER(*(const Stored *)(pointer))
#endif

typedef REAL Vector __attribute__((vector_size(LANES * sizeof(REAL))));
typedef Vector Stored __attribute__((aligned(sizeof(REAL)), may_alias));

typedef __typeof__(_Generic((REAL)0, float: (int32_t)0, double: (int64_t)0)) NAMED(Lanes)
    __attribute__((vector_size(sizeof(Vector))));

INLINE void NAMED(transpose)(Vector v[LANES]) {
    TRANSPOSE_STEP(v, 8);
    TRANSPOSE_STEP(v, 4);
    TRANSPOSE_STEP(v, 2);
    TRANSPOSE_STEP(v, 1);
}

/* Lane i gets the sum of the lanes of v[i]. */
INLINE Vector NAMED(totals)(Vector v[LANES]) {
    TOTALS_STEP(v, 1) TOTALS_STEP(v, 2) TOTALS_STEP(v, 4) TOTALS_STEP(v, 8)
    return v[0];
}

INLINE void NAMED(transfer)(const Run *given, REAL *images, REAL *packed, bool packs) {
    const Run run = *given;
    REAL *plane = packed;
    Size count = run.channels * run.pixels, at = 0, pixel = 0;
#define NEXT_PLACE(place)                                                                     \
    Stored *place = (Stored *)(plane + run.places[pixel]);                                    \
    if (++pixel == run.pixels) pixel = 0, plane += run.plane
    for (; at < count && count >= LANES; at += LANES) {
        if (at + LANES > count) { /* The last vectors overlap those before them. */
            at = count - LANES;
            pixel = at % run.pixels, plane = packed + at / run.pixels * run.plane;
        }
        Vector v[LANES];
        if (packs) {
            EACH(i, LANES) {
                v[i] = i < run.images ? LOAD(images + i * run.image_stride + at) : (Vector){0};
            }
            NAMED(transpose)(v);
            EACH(i, LANES) { NEXT_PLACE(place); *place = v[i]; }
        } else {
            EACH(i, LANES) { NEXT_PLACE(place); v[i] = *place; }
            NAMED(transpose)(v);
            EACH(i, LANES) if (i < run.images) *(Stored *)(images + i * run.image_stride + at) = v[i];
        }
    }
    for (; at < count; at++) {
        NEXT_PLACE(place);
        if (packs) *place = (Vector){0};
        for (Size i = 0; i < run.images; i++) {
            if (packs) ((REAL *)place)[i] = images[i * run.image_stride + at];
            else images[i * run.image_stride + at] = ((REAL *)place)[i];
        }
    }
#undef NEXT_PLACE
}

static void NAMED(pack)(const Run *run, const void *images, void *packed) {
    NAMED(transfer)(run, (REAL *)images, packed, true);
}

static void NAMED(unpack)(const Run *run, void *images, const void *packed) {
    NAMED(transfer)(run, images, (REAL *)packed, false);
}

/* A last tile with too few columns repeats its last one. */
INLINE void NAMED(combine_tiles)(const int rows, const Rows *node, const Column *columns, Size count,
                                 const REAL *weights, const REAL *source, REAL *results, Size plane) {
    const int width = MIN(MAX_COLUMNS, MAX_SUMS / rows);
    const Term *end = node->terms + node->term_count;
    const bool is_short = node->rows <= MAX_ROWS;
    const Size last = count - 1;
    const REAL *own[MAX_ROWS], *starts[MAX_COLUMNS];
    EACH(r, rows) own[r] = OPAQUE(weights + r * node->weights_per_row);
    for (Size first = 0; first < count; first += width) {
        Vector sums[MAX_ROWS][MAX_COLUMNS];
        EACH(c, width) starts[c] = OPAQUE(source + columns[MIN(first + c, count - 1)].source);
        EACH(r, rows) EACH(c, width) sums[r][c] = (Vector){0};
        /* The hardware cannot follow this many streams. Taller nodes have time to wait. */
        const REAL *ahead = OPAQUE(source + columns[MIN(first + 2 * width - 1, last)].source);
        for (const Term *term = node->terms; term < end; term++) {
            if (is_short) __builtin_prefetch(ahead + term->source);
            /* The shorter side of the tile waits in the registers that the sums leave free. */
            Vector held[MAX_COLUMNS];
            if (rows >= width) {
                EACH(c, width) held[c] = LOAD(starts[c] + term->source);
                EACH(r, rows) EACH(c, width) sums[r][c] += own[r][term->weight] * held[c];
            } else {
                EACH(r, rows) held[r] = own[r][term->weight] - (Vector){0};
                EACH(c, width) {
                    Vector value = LOAD(starts[c] + term->source);
                    EACH(r, rows) sums[r][c] += held[r] * value;
                }
            }
        }
        EACH(c, width) EACH(r, rows) {
            Size place = columns[MIN(first + c, count - 1)].result;
            *(Stored *)(results + r * plane + place) = IN_REGISTER(sums[r][c]);
        }
    }
}

/* Here a row's terms are consecutive in the weights. A last tile repeats its last term. */
INLINE void NAMED(correlate_tiles)(const int rows, const Rows *node, const Column *columns, Size count,
                                   REAL *weights, const REAL *source, const REAL *results, Size plane) {
    const int width = rows * 8 <= MAX_SUMS ? 8 : 4;
    const Size terms = node->term_count, per_row = node->weights_per_row;
    const REAL *own[MAX_ROWS], *starts[8];
    EACH(r, rows) own[r] = OPAQUE(results + r * plane);
    for (Size first = 0; first < terms; first += width) {
        Vector sums[32];
        EACH(t, width) starts[t] = OPAQUE(source + node->terms[MIN(first + t, terms - 1)].source);
        EACH(i, 32) sums[i] = (Vector){0};
        for (const Column *column = columns; column < columns + count; column++) {
            Vector held[MAX_ROWS];
            EACH(r, rows) held[r] = LOAD(own[r] + column->result);
            EACH(t, width) {
                Vector value = LOAD(starts[t] + column->source);
                EACH(r, rows) sums[r * width + t] += held[r] * value;
            }
        }
        EACH(i, rows * width) sums[i] = IN_REGISTER(sums[i]);
        REAL totals[32];
        EACH(i, (rows * width + LANES - 1) / LANES) {
            *(Stored *)(totals + i * LANES) = NAMED(totals)(sums + i * LANES);
        }
        EACH(r, rows) {
            REAL *weight = weights + r * per_row + first;
            if (first + width <= terms) EACH(t, width) weight[t] += totals[r * width + t];
            else EACH(t, width) if (first + t < terms) weight[t] += totals[r * width + t];
        }
    }
}

static void NAMED(combine)(const Rows *node, const Column *columns, Size count, const void *weights,
                           const void *source, void *results, Size plane) {
    /* Columns whose sources all rows use before they leave the cache. */
    const Size span = node->rows <= MAX_ROWS ? count : 12;
    for (Size first = 0; first < count; first += span) {
        Size tiles = (node->rows + MAX_ROWS - 1) / MAX_ROWS;
        for (Size row = 0, rows; row < node->rows; row += rows, tiles--) {
            rows = (node->rows - row + tiles - 1) / tiles;
            const REAL *own = (const REAL *)weights + node->first_weight + row * node->weights_per_row;
            WITH_CONSTANT(rows, MAX_ROWS, NAMED(combine_tiles), node, columns + first,
                          MIN(span, count - first), own, source, (REAL *)results + row * plane, plane);
        }
    }
}

static void NAMED(correlate)(const Rows *node, const Column *columns, Size count, void *weights,
                             const void *source, const void *results, Size plane) {
    Size parts = (count + COLUMNS_IN_L1 - 1) / COLUMNS_IN_L1;
    for (Size first = 0, span; first < count; first += span, parts--) {
        span = (count - first) / parts;
        Size tiles = (node->rows + MAX_CORRELATED_ROWS - 1) / MAX_CORRELATED_ROWS;
        for (Size row = 0, rows; row < node->rows; row += rows, tiles--) {
            rows = (node->rows - row + tiles - 1) / tiles;
            REAL *own = (REAL *)weights + node->first_weight + row * node->weights_per_row;
            WITH_CONSTANT(rows, MAX_CORRELATED_ROWS, NAMED(correlate_tiles), node, columns + first,
                          span, own, source, (const REAL *)results + row * plane, plane);
        }
    }
}

const Loops NAMED(SET) = {
    LANES, sizeof(REAL), NAMED(pack), NAMED(unpack), NAMED(combine), NAMED(correlate),
};

#undef REAL
#undef LANES
