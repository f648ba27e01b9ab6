/* The inner loops for the 128-bit vectors that every processor has: NEON on Arm, SSE2 on x86. */

#include "kernel.h"

#define SET baseline
#ifdef __aarch64__
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define REAL float
#define LANES 4
#include "loops.h"

#define REAL double
#define LANES 2
#include "loops.h"
