#include "cache.h"

/* The registers that sums may take. */
enum { MOST_SUMS = LANES == 16 ? 24 : 12 };

INLINE void read_sheet_row(vec *parts, const void *row, sf_dtype dtype) {
#if LANES == 16
    if (dtype != SF_BFLOAT16) {
        *parts = dtype == SF_FLOAT32 ? load_vec(row) : widen_halves(row);
        return;
    }
    /* One shuffle undoes the interleaving and puts each bfloat16 in the high half of a float. */
    const __m512i stored = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    *parts = (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, _mm512_slli_epi32(stored, 16),
                                                 _mm512_castsi256_si512(_mm256_loadu_si256(row)));
#else
    const vec_pair pair = read_pair(row, dtype);
    parts[0] = pair.low, parts[1] = pair.high;
#endif
}

/* `rows`, `count` and `dtype` are constants in each copy below, so the sums live in registers. */
INLINE void multiply_together(int rows, int count, sf_dtype dtype, float *sums, const float *x, const sheet_task *task,
                              int64_t first) {
    const int64_t row_bytes = BLOCK * element_size(dtype), x_stride = task->x_stride, sums_stride = task->sums_stride;
    const int width = count * PARTS;
    vec held[MOST_SUMS];
    sums += first * BLOCK;
#pragma GCC unroll 24
    for (int i = 0; i < rows * width; i++) held[i] = load_vec(sums + i / width * sums_stride + i % width * LANES);
    for (int64_t k = 0; k < task->depth; k++) {
        vec parts[MOST_SHEETS * PARTS];
#pragma GCC unroll 4
        for (int s = 0; s < count; s++) {
            __builtin_prefetch(task->ahead[first + s] + k * row_bytes, 0, 2);
            read_sheet_row(parts + s * PARTS, task->sheets[first + s] + k * row_bytes, dtype);
        }
#pragma GCC unroll 24
        for (int i = 0; i < rows * width; i++)
            accumulate(&held[i], splat(x[i / width * x_stride + k]), parts[i % width]);
    }
#pragma GCC unroll 24
    for (int i = 0; i < rows * width; i++) store_vec(sums + i / width * sums_stride + i % width * LANES, held[i]);
}

INLINE void multiply_sheets(int rows, sf_dtype dtype, float *sums, const float *x, const sheet_task *task) {
    const int together = rows * PARTS * 4 <= MOST_SUMS ? 4 : rows * PARTS * 2 <= MOST_SUMS - 4 ? 2 : 1;
    int64_t first = 0;
    for (; together > 1 && first + together <= task->count; first += together)
        multiply_together(rows, together, dtype, sums, x, task, first);
    for (; first < task->count; first++) multiply_together(rows, 1, dtype, sums, x, task, first);
}

#define DEFINE_PRODUCT(dtype, rows)                                                   \
    static void dtype##_##rows(float *sums, const float *x, const sheet_task *task) { \
        multiply_sheets(rows, dtype, sums, x, task);                                  \
    }
#define NAME_PRODUCT(dtype, rows) [dtype][rows] = dtype##_##rows,
#define EACH_HEIGHT(DO, dtype) DO(dtype, 1) DO(dtype, 2) DO(dtype, 3) DO(dtype, 4) DO(dtype, 5) DO(dtype, 6)
#define EACH_PRODUCT(DO) EACH_HEIGHT(DO, SF_FLOAT32) EACH_HEIGHT(DO, SF_BFLOAT16) EACH_HEIGHT(DO, SF_FLOAT16)

EACH_PRODUCT(DEFINE_PRODUCT)

sheet_product *const SHEET_PRODUCTS[SF_FLOAT16 + 1][SHEET_ROWS + 1] = {EACH_PRODUCT(NAME_PRODUCT)};
