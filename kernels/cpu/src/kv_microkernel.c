/* The micro-kernels that multiply a few rows by KV tiles. kv_microkernel.h defines the terms.
 *
 * The macros at the end make a copy for each storage type and number of rows. Both are constants in a copy, so the
 * loops unroll and the accumulators live in registers. */
#include "kv_microkernel.h"

/* The vector registers that accumulators may take. */
enum { MAX_ACCUMULATORS = VECTOR_REGISTERS * 3 / 4 };

/* Loads one row of a KV tile, which has 16 elements, into VECS_PER_16 vectors of floats. */
INLINE void load_tile_row(vec *out, const void *row, sf_dtype dtype) {
#if LANES == 16
    if (dtype != SF_BFLOAT16) {
        *out = dtype == SF_FLOAT32 ? load_vec(row) : load_float16(row);
        return;
    }
    /* Both halves of the register get the row. One shuffle then undoes the interleaving: it keeps the even elements in
     * the first half and the odd ones in the second, each as the high 16 bits of a float. */
    const __m512i even = _mm512_set4_epi32(0x0d0cffff, 0x0908ffff, 0x0504ffff, 0x0100ffff);
    const __m512i shuffle = _mm512_mask_add_epi32(even, 0xff00, even, _mm512_set1_epi32(0x02020000));
    *out = (vec)_mm512_shuffle_epi8(_mm512_broadcast_i64x4(_mm256_loadu_si256(row)), shuffle);
#else
    for (int i = 0; i < VECS_PER_16 / 2; i++) {
        const vec_pair pair = load_vec_pair((const char *)row + 2 * i * LANES * element_size(dtype), dtype);
        /* A bfloat16 row interleaves its two halves. */
        out[dtype == SF_BFLOAT16 ? i : 2 * i] = pair.low;
        out[dtype == SF_BFLOAT16 ? i + VECS_PER_16 / 2 : 2 * i + 1] = pair.high;
    }
#endif
}

/* Multiplies the rows by `num_tiles` of the KV tiles at once, starting at `first_tile`. `num_tiles` is a constant. */
INLINE void multiply_tiles(int rows, int num_tiles, sf_dtype dtype, float *sums, const float *x,
                           const kv_tile_args *args, int64_t first_tile) {
    const int64_t row_bytes = BLOCK * element_size(dtype);
    const int64_t x_stride = args->x_stride;
    const int64_t sums_stride = args->sums_stride;
    const int width = num_tiles * VECS_PER_16;
    vec acc[MAX_ACCUMULATORS]; /* [rows, width] */
    sums += first_tile * BLOCK;
    if (args->overwrite)
#pragma GCC unroll 24
        for (int i = 0; i < rows * width; i++) acc[i] = splat(0);
    else
#pragma GCC unroll 24
        for (int i = 0; i < rows * width; i++) acc[i] = load_vec(sums + i / width * sums_stride + i % width * LANES);
    for (int64_t block = 0; block < args->num_blocks; block++, x += args->depth) {
        const int64_t offset = args->offsets[block];
        const int64_t prefetch_offset = args->prefetch_offsets[block];
        for (int64_t k = 0; k < args->depth; k++) {
            vec kv[MAX_KV_TILES * VECS_PER_16]; /* row k of each tile */
#pragma GCC unroll 4
            for (int t = 0; t < num_tiles; t++) {
                prefetch_to_l2(args->prefetch[first_tile + t] + prefetch_offset + k * row_bytes);
                load_tile_row(kv + t * VECS_PER_16, args->tiles[first_tile + t] + offset + k * row_bytes, dtype);
            }
#pragma GCC unroll 24
            for (int i = 0; i < rows * width; i++)
                fmadd_in_place(&acc[i], splat(x[i / width * x_stride + k]), kv[i % width]);
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < rows * width; i++) store_vec(sums + i / width * sums_stride + i % width * LANES, acc[i]);
}

/* Takes 4, 2 or 1 tiles at a time: as many as the registers have room for. */
INLINE void microkernel(int rows, sf_dtype dtype, float *sums, const float *x, const kv_tile_args *args) {
    const int acc_per_tile = rows * VECS_PER_16;
    const int at_once = acc_per_tile * 4 <= MAX_ACCUMULATORS ? 4 : acc_per_tile * 2 <= MAX_ACCUMULATORS - 4 ? 2 : 1;
    int64_t tile = 0;
    for (; at_once > 1 && tile + at_once <= args->num_tiles; tile += at_once)
        multiply_tiles(rows, at_once, dtype, sums, x, args, tile);
    for (; tile < args->num_tiles; tile++) multiply_tiles(rows, 1, dtype, sums, x, args, tile);
}

#define DEFINE_KERNEL(dtype, rows)                                                      \
    static void dtype##_##rows(float *sums, const float *x, const kv_tile_args *args) { \
        microkernel(rows, dtype, sums, x, args);                                        \
    }
#define TABLE_ENTRY(dtype, rows) [dtype][rows] = dtype##_##rows,
#define FOR_EACH_ROW_COUNT(DO, dtype) DO(dtype, 1) DO(dtype, 2) DO(dtype, 3) DO(dtype, 4) DO(dtype, 5) DO(dtype, 6)
#define FOR_EACH_KERNEL(DO) \
    FOR_EACH_ROW_COUNT(DO, SF_FLOAT32) FOR_EACH_ROW_COUNT(DO, SF_BFLOAT16) FOR_EACH_ROW_COUNT(DO, SF_FLOAT16)

FOR_EACH_KERNEL(DEFINE_KERNEL)

kv_microkernel *const KV_MICROKERNELS[SF_FLOAT16 + 1][KV_KERNEL_ROWS + 1] = {FOR_EACH_KERNEL(TABLE_ENTRY)};
