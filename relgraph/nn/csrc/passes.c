/* Runs a pass chunk by chunk: packs the source, multiplies, and unpacks the results. */

#include <stdlib.h>
#include <string.h>

#include "pass.h"

enum {
    PACKED_AT_ONCE = 8, /* Channels. */
    SHORT_RUN_BYTES = 512,
};

static void prefetch(const char *start, Size bytes) {
    for (Size at = 0; at < bytes + CACHE_LINE - 1; at += CACHE_LINE) __builtin_prefetch(start + at);
}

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
    };
    lay_out(&pass);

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
