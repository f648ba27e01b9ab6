/* Moves numbers between images and vectors whose lanes are images. */

INLINE void NAMED(transfer)(const Run *given, REAL *images, REAL *packed, bool packs) {
    const Run run = *given;
    REAL *plane = packed;
    Size count = run.channels * run.pixels, at = 0, pixel = 0;
#define NEXT_PLACE(place)                                  \
    Stored *place = (Stored *)(plane + run.places[pixel]); \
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
            EACH(i, LANES) {
                NEXT_PLACE(place);
                *place = v[i];
            }
        } else {
            EACH(i, LANES) {
                NEXT_PLACE(place);
                v[i] = *place;
            }
            NAMED(transpose)(v);
            EACH(i, LANES)
                if (i < run.images) *(Stored *)(images + i * run.image_stride + at) = v[i];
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
