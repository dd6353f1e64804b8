#include "gemm.h"

INLINE void prefetch_pair(const char *ahead, sf_dtype dtype) {
    for (int64_t line = 0; line < pair_bytes(dtype); line += CACHE_LINE) __builtin_prefetch(ahead + line, 0, 2);
}

INLINE void add_step(vec *sum, vec activation, vec weights, sf_dtype dtype) {
#if LANES == 16
    if (dtype == SF_BFLOAT16_PAIRS) {
        vec held = *sum;
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(held) : "v"(activation), "v"(weights));
        *sum = held;
        return;
    }
#endif
    accumulate(sum, activation, weights);
}

/* `rows` and `dtype` are constants in each copy below, so the sums live in registers. */
INLINE void multiply_floats(int rows, sf_dtype dtype, float *sums, const tile_task *task) {
    vec held[TILE_ROWS][2];
#pragma GCC unroll 24
    for (int i = 0; i < 2 * rows; i++) held[i / 2][i % 2] = load_vec(sums + i * LANES);
    const char *lap = task->weights, *ahead = task->ahead;
    const word *x = task->x;
    for (int64_t laps = task->laps; laps;
         laps--, lap += pair_bytes(dtype), ahead += task->ahead_stride, x += rows * LAP)
#pragma GCC unroll 8
        for (int step = 0; step < LAP; step++) {
            const int64_t strand = step / 2 * task->strand_stride;
            if (step % 2 == 0) prefetch_pair(ahead + strand, dtype);
            const vec_pair weights = read_pair(lap + strand + step % 2 * pair_bytes(dtype) / 2,
                                               dtype == SF_BFLOAT16_PAIRS ? SF_FLOAT32 : dtype);
#pragma GCC unroll 12
            for (int r = 0; r < rows; r++) {
                const vec activation = (vec)(x[r * LAP + step].bits + (ivec){0});
                add_step(&held[r][0], activation, weights.low, dtype);
                add_step(&held[r][1], activation, weights.high, dtype);
            }
        }
#pragma GCC unroll 24
    for (int i = 0; i < 2 * rows; i++) store_vec(sums + i * LANES, held[i / 2][i % 2]);
}

/* Each lane gets a column's two weights, as 16-bit integers. */
INLINE ivec widen_bytes(const char *from) {
#if LANES == 16
    return (ivec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__)
    return (ivec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#else
    int16_t wide[2 * LANES];
    for (int i = 0; i < 2 * LANES; i++) wide[i] = (int8_t)from[i];
    return (ivec)load_vec(wide);
#endif
}

/* Integers add exactly, so the forms agree to the bit. A group's sum is under 2^28. */
INLINE void add_pairs(ivec *sum, ivec a, ivec b, int is_fused) {
    ivec held = *sum, products;
#ifdef __AVX2__
    if (is_fused) __asm__("vpdpwssd %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
    else __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(held), "=&v"(products) : "v"(a), "v"(b));
#else
    typedef int16_t halves __attribute__((vector_size(sizeof(ivec))));
    const halves left = (halves)a, right = (halves)b;
    for (int i = 0; i < LANES; i++) products[i] = left[2 * i] * right[2 * i] + left[2 * i + 1] * right[2 * i + 1];
    held += products;
#endif
    *sum = held;
}

INLINE void multiply_integers(int rows, int is_fused, float *sums, const tile_task *task) {
    const char *lap = task->weights, *ahead = task->ahead;
    const word *x = task->x;
    for (int64_t group = 0; group < task->laps / GROUP_LAPS; group++) {
        ivec held[TILE_ROWS][2];
#pragma GCC unroll 24
        for (int i = 0; i < 2 * rows; i++) held[i / 2][i % 2] = (ivec){0};
        __builtin_prefetch(task->scales + (group + 8) * COLUMNS, 0, 2);
#pragma GCC unroll 1
        for (int laps = GROUP_LAPS; laps;
             laps--, lap += pair_bytes(SF_INT8), ahead += task->ahead_stride, x += rows * LAP)
#pragma GCC unroll 8
            for (int step = 0; step < LAP; step++) {
                const int64_t strand = step / 2 * task->strand_stride;
                if (step % 2 == 0) prefetch_pair(ahead + strand, SF_INT8);
                const char *at = lap + strand + step % 2 * 2 * COLUMNS;
                const ivec low = widen_bytes(at), high = widen_bytes(at + COLUMNS);
#pragma GCC unroll 12
                for (int r = 0; r < rows; r++) {
                    const ivec activations = x[r * LAP + step].bits + (ivec){0};
                    add_pairs(&held[r][0], activations, low, is_fused);
                    add_pairs(&held[r][1], activations, high, is_fused);
                }
            }
        const vec_pair scales = read_pair(task->scales + group * COLUMNS, SF_BFLOAT16);
#pragma GCC unroll 24
        for (int i = 0; i < 2 * rows; i++) {
            const vec product = __builtin_convertvector(held[i / 2][i % 2], vec) * task->x_scales[group * rows + i / 2];
            store_vec(sums + i * LANES, fused(product, i % 2 ? scales.high : scales.low, load_vec(sums + i * LANES)));
        }
    }
}

INLINE void multiply_tile(int rows, sf_dtype dtype, float *sums, const tile_task *task) {
    if (dtype != SF_INT8) multiply_floats(rows, dtype, sums, task);
#if LANES == 16
    else if (rows > 1 && __builtin_cpu_supports("avx512vnni")) multiply_integers(rows, 1, sums, task);
#endif
    else multiply_integers(rows, 0, sums, task);
}

#define DEFINE_TILE(dtype, rows) \
    static void dtype##_##rows(float *sums, const tile_task *task) { multiply_tile(rows, dtype, sums, task); }
#define NAME_TILE(dtype, rows) [dtype][rows] = dtype##_##rows,
#define UP_TO_6(DO, dtype) DO(dtype, 1) DO(dtype, 2) DO(dtype, 3) DO(dtype, 4) DO(dtype, 5) DO(dtype, 6)
#if LANES == 16
#define EACH_HEIGHT(DO, dtype) \
    UP_TO_6(DO, dtype) DO(dtype, 7) DO(dtype, 8) DO(dtype, 9) DO(dtype, 10) DO(dtype, 11) DO(dtype, 12)
#define EACH_OF_PAIRS(DO) EACH_HEIGHT(DO, SF_BFLOAT16_PAIRS)
#else
#define EACH_HEIGHT UP_TO_6
#define EACH_OF_PAIRS(DO)
#endif
#define EACH_TILE(DO)           \
    EACH_HEIGHT(DO, SF_FLOAT32) \
    EACH_HEIGHT(DO, SF_BFLOAT16) EACH_HEIGHT(DO, SF_FLOAT16) EACH_HEIGHT(DO, SF_INT8) EACH_OF_PAIRS(DO)

EACH_TILE(DEFINE_TILE)

tile_product *const TILE_PRODUCTS[SF_DTYPES][TILE_ROWS + 1] = {EACH_TILE(NAME_TILE)};
