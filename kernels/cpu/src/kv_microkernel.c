#include "kv_microkernel.h"

/* The registers that sums may take. */
enum { MOST_SUMS = LANES == 16 ? 24 : 12 };

INLINE void read_sheet_row(vec *parts, const void *row, sf_dtype dtype) {
#if LANES == 16
    if (dtype != SF_BFLOAT16) {
        *parts = dtype == SF_FLOAT32 ? load_vec(row) : widen_halves(row);
        return;
    }
    /* Both halves of the register get the row. One shuffle then keeps the even numbers in the first and the odd ones in
     * the second, each as the high half of a float. */
    const __m512i even = _mm512_set4_epi32(0x0d0cffff, 0x0908ffff, 0x0504ffff, 0x0100ffff);
    const __m512i picks = _mm512_mask_add_epi32(even, 0xff00, even, _mm512_set1_epi32(0x02020000));
    *parts = (vec)_mm512_shuffle_epi8(_mm512_broadcast_i64x4(_mm256_loadu_si256(row)), picks);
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
    if (task->starts_sums)
#pragma GCC unroll 24
        for (int i = 0; i < rows * width; i++) held[i] = splat(0);
    else
#pragma GCC unroll 24
        for (int i = 0; i < rows * width; i++) held[i] = load_vec(sums + i / width * sums_stride + i % width * LANES);
    for (int64_t block = 0; block < task->blocks; block++, x += task->depth) {
        const int64_t offset = task->offsets[block], offset_ahead = task->offsets_ahead[block];
        for (int64_t k = 0; k < task->depth; k++) {
            vec parts[MOST_SHEETS * PARTS];
#pragma GCC unroll 4
            for (int s = 0; s < count; s++) {
                __builtin_prefetch(task->ahead[first + s] + offset_ahead + k * row_bytes, 0, 2);
                read_sheet_row(parts + s * PARTS, task->sheets[first + s] + offset + k * row_bytes, dtype);
            }
#pragma GCC unroll 24
            for (int i = 0; i < rows * width; i++)
                accumulate(&held[i], splat(x[i / width * x_stride + k]), parts[i % width]);
        }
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
