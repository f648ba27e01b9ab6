/* Cuts a pass into chunks and tasks.
 *
 * All three passes relate a source to results. For the outputs and the weights' gradient, these
 * are the layer's inputs and outputs. For the inputs' gradient they swap, and the graph is
 * reversed. A stride then parts the results into phases, each of which sees only some of the
 * kernel's taps.
 */

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum {
    CACHE_LINE = 64,
    CHUNK_BYTES = 4 << 20,
    MIN_COLUMNS = 48, /* Of a chunk, so that weights are not fetched for too little work. */
    MAX_COLUMNS = 448,
    TASK_CHANNELS = 48,
    PACKED_AT_ONCE = 8, /* Channels. */
    SHORT_RUN_BYTES = 512,
    PRODUCTS_PER_THREAD = 1 << 14,
};

/* One axis as a pass sees it. Result r reads the source at r / phases * step + a tap's shift. */
typedef struct {
    Axis axis;
    bool reversed;
    Size sources, results, phases, step, min_shift, max_shift;
} View;

typedef struct {
    Size node, first, count;
} Task;

typedef struct {
    const Machine *machine;
    const Layer *layer;
    Wanted wanted;
    char *source, *results, *weights;
    const int64_t *source_starts, *result_starts;
    View down, across;
    Size phases, threads;

    /* A chunk is some blocks of images, each as many as there are lanes, and a band of rows. */
    Size max_blocks, max_rows, packed_rows, packed_width, source_plane, result_plane;
    Size first_block, blocks, first_row, rows;

    Size *first_weights, *weights_per_row; /* By node. */
    Size *term_starts;                     /* By phase, then node. */
    Size *column_starts;                   /* By phase. */
    Term *terms;
    Column *columns;
    Task *tasks;
    Size task_count, max_task_channels;
    uint32_t *source_places, *result_places;
    char *packed_source, *packed_results; /* The latter has room for one task of each thread. */

    atomic_ptrdiff_t next_task, next_thread;
    void *allocations[16];
    int allocation_count;
    bool out_of_memory;
} Pass;

static Size divide_up(Size a, Size b) { return (a + b - 1) / b; }

static void prefetch(const char *start, Size bytes) {
    for (Size at = 0; at < bytes + CACHE_LINE - 1; at += CACHE_LINE) __builtin_prefetch(start + at);
}

static void *allocate(Pass *pass, Size count, Size size) {
    void *memory = aligned_alloc(CACHE_LINE, (count * size / CACHE_LINE + 1) * CACHE_LINE);
    pass->out_of_memory |= !memory;
    return pass->allocations[pass->allocation_count++] = memory;
}

/* ---- Geometry ---- */

static bool find_shift(const View *view, Size phase, Size tap, Size *shift) {
    Size offset = tap * view->axis.dilation - view->axis.padding;
    *shift = view->reversed ? (phase - offset) / view->phases : offset;
    return (phase - offset) % view->phases == 0;
}

static View view_of(Axis axis, bool reversed) {
    View view = reversed ? (View){axis, true, axis.output, axis.input, axis.stride, 1, 0, 0}
                         : (View){axis, false, axis.input, axis.output, 1, axis.stride, 0, 0};
    for (Size phase = 0, shift; phase < view.phases; phase++)
        for (Size tap = 0; tap < axis.kernel; tap++)
            if (find_shift(&view, phase, tap, &shift)) {
                view.min_shift = MIN(view.min_shift, shift);
                view.max_shift = MAX(view.max_shift, shift);
            }
    return view;
}

/* How much of the source, padding included, so many results read. */
static Size reach(const View *view, Size results) {
    return (results - 1) / view->phases * view->step + view->max_shift - view->min_shift + 1;
}

/* In numbers. An odd count of cache lines spreads the channels over all of the cache's sets. */
static Size plane_size(const Loops *loops, Size vectors) {
    Size lines = divide_up(vectors * loops->lanes * loops->item_size, CACHE_LINE) | 1;
    return lines * CACHE_LINE / loops->item_size;
}

static void size_chunks(Pass *pass) {
    const Loops *loops = pass->machine->loops;
    const View *down = &pass->down, *across = &pass->across;
    Size column_bytes = pass->source_starts[pass->layer->nodes] * loops->lanes * loops->item_size;
    Size columns = CHUNK_BYTES / (column_bytes * down->step * across->step);
    columns = pass->phases * MIN(MAX(columns, MIN_COLUMNS), MAX_COLUMNS);

    Size blocks = divide_up(pass->layer->batch, loops->lanes);
    Size pixels = down->results * across->results;
    Size rows = divide_up(down->results, divide_up(pixels, columns));
    pass->max_blocks = divide_up(blocks, divide_up(blocks, MAX(1, columns / pixels)));
    pass->max_rows = MIN(divide_up(rows, down->phases) * down->phases, down->results);
    pass->packed_rows = reach(down, pass->max_rows);
    pass->packed_width = MAX(reach(across, across->results), across->sources - across->min_shift);
    pass->source_plane =
        plane_size(loops, pass->max_blocks * pass->packed_rows * pass->packed_width);
    pass->result_plane = plane_size(loops, pass->max_blocks * pass->max_rows * across->results);
}

/* ---- Lists that serve the whole pass ---- */

static Size channels(const int64_t *starts, Size node) { return starts[node + 1] - starts[node]; }

/* The weights are ordered by output, input and tap. Returns how many there are. */
static Size locate_weights(Pass *pass) {
    const Layer *layer = pass->layer;
    Size taps = layer->height.kernel * layer->width.kernel, total = 0;
    memset(pass->weights_per_row, 0, layer->nodes * sizeof(Size));
    for (Size e = 0; e < layer->edge_count; e++)
        pass->weights_per_row[layer->edges[e][0]] +=
            channels(layer->input_starts, layer->edges[e][1]) * taps;
    for (Size node = 0; node < layer->nodes; node++) {
        pass->first_weights[node] = total;
        total += channels(layer->output_starts, node) * pass->weights_per_row[node];
    }
    return total;
}

/* The terms that a single channel adds in one phase. Returns their number. */
static Size list_taps(const Pass *pass, Size phase, Term *taps) {
    const View *down = &pass->down, *across = &pass->across;
    Size count = 0, dy, dx;
    for (Size y = 0; y < down->axis.kernel; y++)
        for (Size x = 0; x < across->axis.kernel; x++)
            if (find_shift(down, phase / across->phases, y, &dy) &&
                find_shift(across, phase % across->phases, x, &dx)) {
                Size place = (dy - down->min_shift) * pass->packed_width + dx - across->min_shift;
                taps[count++] =
                    (Term){place * pass->machine->loops->lanes, y * across->axis.kernel + x};
            }
    return count;
}

static void list_terms(Pass *pass) {
    const Layer *layer = pass->layer;
    const bool reversed = pass->wanted == INPUTS;
    Size nodes = layer->nodes, all_taps = layer->height.kernel * layer->width.kernel, total = 0;
    Size *sources = allocate(pass, nodes, sizeof(Size));
    Term *taps = allocate(pass, all_taps, sizeof(Term));
    if (pass->out_of_memory) return;
    memset(sources, 0, nodes * sizeof(Size));
    for (Size e = 0; e < layer->edge_count; e++) {
        Size count = channels(pass->source_starts, layer->edges[e][!reversed]);
        sources[layer->edges[e][reversed]] += count;
        total += count * all_taps;
    }
    pass->terms = allocate(pass, total, sizeof(Term));
    if (pass->out_of_memory) return;

    pass->term_starts[0] = total = 0;
    for (Size phase = 0; phase < pass->phases; phase++) {
        Size tap_count = list_taps(pass, phase, taps);
        /* Each node's end begins at its start, and moves up as its terms are listed. */
        Size *ends = pass->term_starts + phase * nodes + 1;
        for (Size node = 0; node < nodes; total += sources[node++] * tap_count) ends[node] = total;
        for (Size e = 0, in_row = 0; e < layer->edge_count; e++) {
            Size target = layer->edges[e][0], from = layer->edges[e][!reversed];
            if (e && target != layer->edges[e - 1][0]) in_row = 0;
            Size weight = pass->first_weights[target] + in_row;
            Size weights_apart = reversed ? pass->weights_per_row[target] : all_taps;
            Size first = pass->source_starts[from], count = channels(pass->source_starts, from);
            Size *end = &ends[layer->edges[e][reversed]];
            for (Size t = 0; t < tap_count; t++)
                for (Size c = 0; c < count; c++)
                    pass->terms[*end + c * tap_count + t] =
                        (Term){(first + c) * pass->source_plane + taps[t].source,
                               weight + c * weights_apart + taps[t].weight};
            *end += count * tap_count;
            in_row += channels(layer->input_starts, layer->edges[e][1]) * all_taps;
        }
    }
}

static void list_tasks(Pass *pass) {
    for (Size node = 0; node < pass->layer->nodes; node++) {
        Size count = channels(pass->result_starts, node);
        for (Size first = 0; first < count; first += TASK_CHANNELS)
            pass->tasks[pass->task_count++] =
                (Task){node, first, MIN(TASK_CHANNELS, count - first)};
        pass->max_task_channels = MAX(pass->max_task_channels, MIN(TASK_CHANNELS, count));
    }
}

/* ---- One chunk ---- */

static bool is_first_chunk(const Pass *pass) { return !pass->first_block && !pass->first_row; }

static void list_columns(Pass *pass) {
    const View *down = &pass->down, *across = &pass->across;
    Size lanes = pass->machine->loops->lanes, count = 0;
    for (Size phase = 0; phase < pass->phases; phase++) {
        pass->column_starts[phase] = count;
        for (Size block = 0; block < pass->blocks; block++)
            for (Size y = phase / across->phases; y < pass->rows; y += down->phases)
                for (Size x = phase % across->phases; x < across->results; x += across->phases) {
                    Size row = block * pass->packed_rows + y / down->phases * down->step;
                    Size source = row * pass->packed_width + x / across->phases * across->step;
                    Size result = (block * pass->rows + y) * across->results + x;
                    pass->columns[count++] = (Column){source * lanes, result * lanes};
                }
    }
    pass->column_starts[pass->phases] = count;
}

/* A rectangle of the chunk's images, and how it lies when packed. */
typedef struct {
    char *images;
    Size all_channels, all_pixels, first_pixel, pixels;
    const uint32_t *places;
    Size plane, block_vectors;
} Band;

static void transfer(const Pass *pass, const Band *band, Size first, Size count, char *packed,
                     bool packs) {
    const Loops *loops = pass->machine->loops;
    /* Whole channels follow each other in memory, and so make one run. */
    Size at_once = band->pixels == band->all_pixels ? count : 1;
    for (Size c = 0; c < count; c += at_once)
        for (Size block = 0; block < pass->blocks; block++) {
            Size image = (pass->first_block + block) * loops->lanes;
            Run run = {MIN(loops->lanes, pass->layer->batch - image),
                       band->all_channels * band->all_pixels,
                       at_once,
                       band->pixels,
                       band->places,
                       band->plane};
            Size start =
                image * run.image_stride + (first + c) * band->all_pixels + band->first_pixel;
            Size place = c * band->plane + block * band->block_vectors * loops->lanes;
            char *images = band->images + start * loops->item_size;
            /* Short runs end before the hardware notices them, so the next block's are fetched. */
            Size bytes = at_once * band->pixels * loops->item_size;
            Size following = MIN(2 * loops->lanes, pass->layer->batch - image);
            for (Size i = loops->lanes; bytes <= SHORT_RUN_BYTES && i < following; i++)
                prefetch(images + i * run.image_stride * loops->item_size, bytes);
            if (packs) loops->pack(&run, images, packed + place * loops->item_size);
            else loops->unpack(&run, images, packed + place * loops->item_size);
        }
}

static void pack_source(void *data) {
    Pass *pass = data;
    const View *down = &pass->down, *across = &pass->across;
    Size top = pass->first_row / down->phases * down->step + down->min_shift;
    Size first = MAX(top, 0), last = MIN(top + pass->packed_rows, down->sources);
    Size count = pass->source_starts[pass->layer->nodes];
    Band band = {pass->source,
                 count,
                 down->sources * across->sources,
                 first * across->sources,
                 MAX(0, last - first) * across->sources,
                 pass->source_places + MIN(first - top, pass->packed_rows) * across->sources,
                 pass->source_plane,
                 pass->packed_rows * pass->packed_width};
    Size plane_bytes = band.plane * pass->machine->loops->item_size;
    Size at_once = PACKED_AT_ONCE * divide_up(pass->machine->loops->lanes, band.all_pixels);
    /* The padding stays zero, unless another band had pixels there. */
    bool is_stale = pass->max_rows < down->results && last - first < pass->packed_rows;
    bool must_clear = is_stale || (is_first_chunk(pass) && band.pixels < band.block_vectors);
    for (Size c; (c = at_once * pass->next_task++) < count;) {
        char *packed = pass->packed_source + c * plane_bytes;
        if (must_clear) memset(packed, 0, MIN(at_once, count - c) * plane_bytes);
        transfer(pass, &band, c, MIN(at_once, count - c), packed, true);
    }
}

static Rows rows_of(const Pass *pass, const Task *task, Size phase) {
    const Size *start = pass->term_starts + phase * pass->layer->nodes + task->node;
    Size per_row = pass->wanted == INPUTS ? pass->down.axis.kernel * pass->across.axis.kernel
                                          : pass->weights_per_row[task->node];
    Size first = pass->wanted == WEIGHTS ? pass->first_weights[task->node] : 0;
    return (Rows){pass->terms + start[0], start[1] - start[0], task->count,
                  first + task->first * per_row, per_row};
}

static void multiply(void *data) {
    Pass *pass = data;
    const Loops *loops = pass->machine->loops;
    Size width = pass->across.results, plane = pass->result_plane;
    Band band = {pass->results,
                 pass->result_starts[pass->layer->nodes],
                 pass->down.results * width,
                 pass->first_row * width,
                 pass->rows * width,
                 pass->result_places,
                 plane,
                 pass->rows * width};
    char *packed = pass->packed_results +
                   pass->next_thread++ * pass->max_task_channels * plane * loops->item_size;
    for (Size next; (next = pass->next_task++) < pass->task_count;) {
        const Task *task = &pass->tasks[next];
        Size first = pass->result_starts[task->node] + task->first;
        if (pass->wanted == WEIGHTS) {
            Rows rows = rows_of(pass, task, 0);
            if (is_first_chunk(pass))
                memset(pass->weights + rows.first_weight * loops->item_size, 0,
                       rows.rows * rows.weights_per_row * loops->item_size);
            transfer(pass, &band, first, task->count, packed, true);
            loops->correlate(&rows, pass->columns, pass->column_starts[1], pass->weights,
                             pass->packed_source, packed, plane);
            continue;
        }
        for (Size phase = 0; phase < pass->phases; phase++) {
            Rows rows = rows_of(pass, task, phase);
            const Size *start = pass->column_starts + phase;
            loops->combine(&rows, pass->columns + start[0], start[1] - start[0], pass->weights,
                           pass->packed_source, packed, plane);
        }
        transfer(pass, &band, first, task->count, packed, false);
    }
}

static void on_all_threads(Pass *pass, void (*work)(void *)) {
    pass->next_task = pass->next_thread = 0;
    if (pass->threads > 1) pass->machine->parallel(work, pass, pass->threads, 0);
    else work(pass);
}

/* ---- The pass ---- */

static void prepare(Pass *pass) {
    const Loops *loops = pass->machine->loops;
    const View *across = &pass->across;
    Size nodes = pass->layer->nodes, pixels = pass->max_rows * across->results;
    Size packed = pass->source_starts[nodes] * pass->source_plane;
    pass->out_of_memory = MAX(packed, pass->result_plane) > UINT32_MAX; /* Offsets have 32 bits. */
    if (pass->out_of_memory) return;
    pass->first_weights = allocate(pass, nodes, sizeof(Size));
    pass->weights_per_row = allocate(pass, nodes, sizeof(Size));
    pass->term_starts = allocate(pass, pass->phases * nodes + 1, sizeof(Size));
    pass->column_starts = allocate(pass, pass->phases + 1, sizeof(Size));
    pass->columns = allocate(pass, pass->max_blocks * pixels, sizeof(Column));
    pass->tasks = allocate(pass, nodes + pass->result_starts[nodes] / TASK_CHANNELS, sizeof(Task));
    pass->source_places = allocate(pass, pass->packed_rows * across->sources, sizeof(uint32_t));
    pass->result_places = allocate(pass, pixels, sizeof(uint32_t));
    pass->packed_source = allocate(pass, packed, loops->item_size);
    if (pass->out_of_memory) return;

    Size products = locate_weights(pass) * pass->max_blocks * pixels / pass->phases;
    bool is_shared = pass->machine->parallel && products > PRODUCTS_PER_THREAD;
    pass->threads = is_shared ? pass->machine->threads : 1;
    list_tasks(pass);
    list_terms(pass);
    Size result_planes = pass->threads * pass->max_task_channels;
    pass->packed_results = allocate(pass, result_planes * pass->result_plane, loops->item_size);
    for (Size y = 0; y < pass->packed_rows; y++)
        for (Size x = 0; x < across->sources; x++)
            pass->source_places[y * across->sources + x] =
                (y * pass->packed_width + x - across->min_shift) * loops->lanes;
    for (Size pixel = 0; pixel < pixels; pixel++) pass->result_places[pixel] = pixel * loops->lanes;
}

bool run_pass(const Machine *machine, const Layer *layer, Wanted wanted, void *outputs,
              void *inputs, void *weights) {
    bool reversed = wanted == INPUTS;
    Pass pass = {
        .machine = machine,
        .layer = layer,
        .wanted = wanted,
        .source = reversed ? outputs : inputs,
        .results = reversed ? inputs : outputs,
        .weights = weights,
        .source_starts = reversed ? layer->output_starts : layer->input_starts,
        .result_starts = reversed ? layer->input_starts : layer->output_starts,
        .down = view_of(layer->height, reversed),
        .across = view_of(layer->width, reversed),
    };
    pass.phases = pass.down.phases * pass.across.phases;
    size_chunks(&pass);
    prepare(&pass);

    Size blocks = pass.out_of_memory ? 0 : divide_up(layer->batch, machine->loops->lanes);
    for (pass.first_block = 0; pass.first_block < blocks; pass.first_block += pass.max_blocks)
        for (pass.first_row = 0; pass.first_row < pass.down.results;
             pass.first_row += pass.max_rows) {
            pass.blocks = MIN(pass.max_blocks, blocks - pass.first_block);
            pass.rows = MIN(pass.max_rows, pass.down.results - pass.first_row);
            list_columns(&pass);
            on_all_threads(&pass, pack_source);
            on_all_threads(&pass, multiply);
        }
    while (pass.allocation_count) free(pass.allocations[--pass.allocation_count]);
    return !pass.out_of_memory;
}
