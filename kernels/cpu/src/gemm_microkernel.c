/* The GEMM micro-kernels: one tile of rows times one panel of weights. gemm.h defines the terms.
 *
 * The macros at the end make a copy for each storage type and number of rows. Both are constants in a copy, so the
 * loops unroll and the accumulators live in registers. */
#include "gemm.h"

enum { SCALE_PREFETCH_GROUPS = 8 }; /* how far ahead int8 scales are prefetched */

INLINE void prefetch_k_block(const char *weights, sf_dtype dtype) {
    for (int64_t line = 0; line < k_block_bytes(dtype); line += CACHE_LINE) prefetch_to_l2(weights + line);
}

/* *sum += activation * weights for one k-step. For SF_BFLOAT16_PAIRS that is a dot product of two in each lane. */
INLINE void accumulate_float(vec *sum, vec activation, vec weights, sf_dtype dtype) {
#if LANES == 16
    if (dtype == SF_BFLOAT16_PAIRS) {
        vec acc = *sum;
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(activation), "v"(weights));
        *sum = acc;
        return;
    }
#endif
    fmadd_in_place(sum, activation, weights);
}

INLINE void float_microkernel(int rows, sf_dtype dtype, float *sums, const gemm_tile_args *args) {
    vec acc[TILE_ROWS][2];
#pragma GCC unroll 24
    for (int i = 0; i < 2 * rows; i++) acc[i / 2][i % 2] = load_vec(sums + i * LANES);
    const char *k_block = args->weights;
    const char *prefetch = args->prefetch;
    const word32 *x = args->x;
    for (int64_t blocks_left = args->k_blocks; blocks_left;
         blocks_left--, k_block += k_block_bytes(dtype), prefetch += args->prefetch_stride, x += rows * K_BLOCK)
#pragma GCC unroll 8
        for (int k_step = 0; k_step < K_BLOCK; k_step++) {
            const int64_t stream_offset = k_step / 2 * args->stream_stride;
            if (k_step % 2 == 0) prefetch_k_block(prefetch + stream_offset, dtype);
            /* Pairs of bfloat16 are loaded as they are, 32 bits a lane. */
            const vec_pair weights = load_vec_pair(k_block + stream_offset + k_step % 2 * k_block_bytes(dtype) / 2,
                                                   dtype == SF_BFLOAT16_PAIRS ? SF_FLOAT32 : dtype);
#pragma GCC unroll 12
            for (int r = 0; r < rows; r++) {
                const vec activation = (vec)(x[r * K_BLOCK + k_step].bits + (ivec){0}); /* broadcast */
                accumulate_float(&acc[r][0], activation, weights.low, dtype);
                accumulate_float(&acc[r][1], activation, weights.high, dtype);
            }
        }
#pragma GCC unroll 24
    for (int i = 0; i < 2 * rows; i++) store_vec(sums + i * LANES, acc[i / 2][i % 2]);
}

/* Loads 2 * LANES int8 weights as int16, so that each lane holds one column's two weights. */
INLINE ivec load_int8_pairs(const char *from) {
#if LANES == 16
    return (ivec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__)
    return (ivec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#elif LANES == 4
    return (ivec)vmovl_s8(vld1_s8((const int8_t *)from));
#else
    int16_t wide[2 * LANES];
    for (int i = 0; i < 2 * LANES; i++) wide[i] = (int8_t)from[i];
    return (ivec)load_vec(wide);
#endif
}

/* In each lane, *sum += the dot product of two int16 from `a` with two from `b`. Integers add exactly, so all the
 * forms agree to the bit. A group's sum is under 2^28, so it cannot overflow. */
INLINE void accumulate_int16_pairs(ivec *sum, ivec a, ivec b, int use_vnni) {
    ivec acc = *sum;
#ifdef __AVX2__
    ivec products;
    if (use_vnni) __asm__("vpdpwssd %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
    else __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(acc), "=&v"(products) : "v"(a), "v"(b));
#elif LANES == 4
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    acc += vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
    ivec products;
    typedef int16_t i16vec __attribute__((vector_size(sizeof(ivec))));
    const i16vec left = (i16vec)a, right = (i16vec)b;
    for (int i = 0; i < LANES; i++) products[i] = left[2 * i] * right[2 * i] + left[2 * i + 1] * right[2 * i + 1];
    acc += products;
#endif
    *sum = acc;
}

/* Sums each group in integers, then scales that sum and adds it to the float sums. */
INLINE void int8_microkernel(int rows, int use_vnni, float *sums, const gemm_tile_args *args) {
    const char *k_block = args->weights;
    const char *prefetch = args->prefetch;
    const word32 *x = args->x;
    for (int64_t group = 0; group < args->k_blocks / K_BLOCKS_PER_GROUP; group++) {
        ivec acc[TILE_ROWS][2];
#pragma GCC unroll 24
        for (int i = 0; i < 2 * rows; i++) acc[i / 2][i % 2] = (ivec){0};
        prefetch_to_l2(args->scales + (group + SCALE_PREFETCH_GROUPS) * PANEL_WIDTH);
#pragma GCC unroll 1
        for (int blocks_left = K_BLOCKS_PER_GROUP; blocks_left;
             blocks_left--, k_block += k_block_bytes(SF_INT8), prefetch += args->prefetch_stride, x += rows * K_BLOCK)
#pragma GCC unroll 8
            for (int k_step = 0; k_step < K_BLOCK; k_step++) {
                const int64_t stream_offset = k_step / 2 * args->stream_stride;
                if (k_step % 2 == 0) prefetch_k_block(prefetch + stream_offset, SF_INT8);
                const char *weights = k_block + stream_offset + k_step % 2 * 2 * PANEL_WIDTH;
                const ivec low = load_int8_pairs(weights);
                const ivec high = load_int8_pairs(weights + PANEL_WIDTH);
#pragma GCC unroll 12
                for (int r = 0; r < rows; r++) {
                    const ivec activations = x[r * K_BLOCK + k_step].bits + (ivec){0}; /* broadcast */
                    accumulate_int16_pairs(&acc[r][0], activations, low, use_vnni);
                    accumulate_int16_pairs(&acc[r][1], activations, high, use_vnni);
                }
            }
        const vec_pair scales = load_vec_pair(args->scales + group * PANEL_WIDTH, SF_BFLOAT16);
#pragma GCC unroll 24
        for (int i = 0; i < 2 * rows; i++) {
            const vec product = __builtin_convertvector(acc[i / 2][i % 2], vec) * args->x_scales[group * rows + i / 2];
            store_vec(sums + i * LANES, fmadd(product, i % 2 ? scales.high : scales.low, load_vec(sums + i * LANES)));
        }
    }
}

INLINE void microkernel(int rows, sf_dtype dtype, float *sums, const gemm_tile_args *args) {
    if (dtype != SF_INT8) float_microkernel(rows, dtype, sums, args);
#if LANES == 16
    else if (rows > 1 && __builtin_cpu_supports("avx512vnni")) int8_microkernel(rows, 1, sums, args);
#endif
    else int8_microkernel(rows, 0, sums, args);
}

#define DEFINE_KERNEL(rows, dtype) \
    static void dtype##_##rows(float *sums, const gemm_tile_args *args) { microkernel(rows, dtype, sums, args); }
#define TABLE_ENTRY(rows, dtype) [dtype][rows] = dtype##_##rows,
#if LANES == 16
#define FOR_EACH_PAIRS_KERNEL(DO) FOR_EACH_ROW_COUNT(DO, SF_BFLOAT16_PAIRS)
#else
#define FOR_EACH_PAIRS_KERNEL(DO)
#endif
#define FOR_EACH_KERNEL(DO)             \
    FOR_EACH_ROW_COUNT(DO, SF_FLOAT32)  \
    FOR_EACH_ROW_COUNT(DO, SF_BFLOAT16) \
    FOR_EACH_ROW_COUNT(DO, SF_FLOAT16) FOR_EACH_ROW_COUNT(DO, SF_INT8) FOR_EACH_PAIRS_KERNEL(DO)

FOR_EACH_KERNEL(DEFINE_KERNEL)

gemm_microkernel *const GEMM_MICROKERNELS[SF_QUANTIZED][TILE_ROWS + 1] = {FOR_EACH_KERNEL(TABLE_ENTRY)};
