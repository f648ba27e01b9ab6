/* One set of inner loops. The includer defines SET, REGISTERS, and each time REAL and LANES. */

#include "macros.h"
#include "vectors.h"

#include "packing.h"
#include "pooling.h"
#include "tiles.h"

const Loops NAMED(SET) = {
    LANES, sizeof(REAL), NAMED(pack), NAMED(unpack), NAMED(combine), NAMED(correlate), NAMED(pool),
};

#undef REAL
#undef LANES
