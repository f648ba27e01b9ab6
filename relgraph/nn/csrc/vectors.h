/* The vector type, and operations across its lanes. */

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
    TOTALS_STEP(v, 1) TOTALS_STEP(v, 2) TOTALS_STEP(v, 4) TOTALS_STEP(v, 8) return v[0];
}
