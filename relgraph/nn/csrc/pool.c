/* Shares out the maps of a max pool. */

#include <stdatomic.h>

#include "kernel.h"

enum { PIXELS_PER_TASK = 1 << 14 };

typedef struct {
    const Loops *loops;
    Size maps;
    Axis down, across;
    const char *inputs;
    char *outputs;
    int64_t *places;
    atomic_ptrdiff_t next_map;
} Pool;

static void pool_maps(void *data) {
    Pool *pool = data;
    Size before = pool->down.input * pool->across.input,
         after = pool->down.output * pool->across.output;
    Size at_once = 1 + PIXELS_PER_TASK / before, size = pool->loops->item_size;
    for (Size first; (first = atomic_fetch_add(&pool->next_map, at_once)) < pool->maps;)
        for (Size map = first; map < MIN(first + at_once, pool->maps); map++)
            pool->loops->pool(pool->down, pool->across, pool->inputs + map * before * size,
                              pool->outputs + map * after * size, pool->places + map * after);
}

void run_pool(const Machine *machine, Size maps, Axis down, Axis across, const void *inputs,
              void *outputs, int64_t *places) {
    Pool pool = {machine->loops, maps, down, across, inputs, outputs, places, 0};
    if (machine->parallel) machine->parallel(pool_maps, &pool, machine->threads, 0);
    else pool_maps(&pool);
}
