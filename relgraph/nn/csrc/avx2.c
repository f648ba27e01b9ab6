/* The inner loops for AVX2. */

#include "kernel.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define SET avx2
#define REGISTERS 16

#define REAL float
#define LANES 8
#include "loops.h"

#define REAL double
#define LANES 4
#include "loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
