/* The inner loops for AVX-512. */

#include "kernel.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,fma")
#endif

#define SET avx512
#define REGISTERS 32

#define REAL float
#define LANES 16
#include "loops.h"

#define REAL double
#define LANES 8
#include "loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
