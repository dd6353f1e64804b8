/* The micro-kernels for quantized weights: one tile of rows times one chunk of a panel. quant.h defines the terms.
 *
 * The macros at the end make a copy for each kind of weights and number of rows. Both are constants in a copy, so the
 * loops unroll and the accumulators live in registers. */
#include "dot.h"
#include "quant.h"

/* What a copy is made for. */
typedef struct {
    int rows;
    int bits;        /* of an unpacked weight: at most 4, 5 or 6 without a sign, or 8 with one */
    int group_steps; /* the k-steps that share a scale: 8 or 4 */
    int is_nibbles;  /* a byte has the weights of both vectors of a k-step */
    int use_vnni;
} variant;

INLINE void load_k_step(uvec *weights, const uvec *strip, int k_step, variant v) {
    const uint32_t low_nibbles = 0x0f0f0f0f;
    weights[0] = v.is_nibbles ? strip[k_step] & low_nibbles : strip[2 * k_step];
    weights[1] = v.is_nibbles ? strip[k_step] >> 4 & low_nibbles : strip[2 * k_step + 1];
}

INLINE ivec broadcast(int32_t word) { return word + (ivec){0}; }

/* dots [rows, 2] = the integer products over the group that starts at k-step `first`. */
INLINE void multiply_group(ivec (*dots)[2], const uvec *strip, const activation_strip *x, int first, variant v) {
    uvec weights[2];
#ifdef __AVX2__
    if (!v.use_vnni && v.bits < 8) {
        /* A run of k-steps is summed in 16 bits. With 4-bit weights 8 fit, as 8 * 2 * 15 * 127 < 2^15. */
        const int run = min64(v.group_steps, 8 >> (v.bits - 4));
        ivec pairs[TILE_ROWS][2];
#pragma GCC unroll 8
        for (int step = 0; step < v.group_steps; step++) {
            load_k_step(weights, strip, first + step, v);
#pragma GCC unroll 24
            for (int i = 0; i < 2 * v.rows; i++) {
                const ivec activations = broadcast(x[i / 2].k_steps[first + step]);
                ivec *pair = &pairs[i / 2][i % 2];
                *pair = step % run ? add_pair_products(*pair, weights[i % 2], activations)
                                   : pair_products(weights[i % 2], activations);
                if (step % run == run - 1)
                    dots[i / 2][i % 2] = widen_pairs(*pair) + (step < run ? (ivec){0} : dots[i / 2][i % 2]);
            }
        }
        return;
    }
#endif
#pragma GCC unroll 24
    for (int i = 0; i < 2 * v.rows; i++) dots[i / 2][i % 2] = (ivec){0};
#if defined(__AVX2__) || defined(HAS_NEON_DOT)
#pragma GCC unroll 8
#else
#pragma GCC unroll 1 /* a dot product is a dozen instructions here */
#endif
    for (int step = 0; step < v.group_steps; step++) {
        load_k_step(weights, strip, first + step, v);
#pragma GCC unroll 24
        for (int i = 0; i < 2 * v.rows; i++)
            dots[i / 2][i % 2] = add_dot(dots[i / 2][i % 2], weights[i % 2], broadcast(x[i / 2].k_steps[first + step]),
                                         v.bits == 8, v.use_vnni);
    }
}

/* sums += each group's offset times the sum of its activations. */
INLINE void add_offsets(float *sums, const quant_tile_args *args, variant v) {
    const int groups_per_strip = 8 / v.group_steps;
    const vec(*offsets)[2] = args->chunk->offsets;
    const activation_strip *x = args->x;
    vec acc[TILE_ROWS][2];
#pragma GCC unroll 24
    for (int i = 0; i < 2 * v.rows; i++) acc[i / 2][i % 2] = load_vec(sums + i * LANES);
    for (int64_t strip = 0; strip < args->chunk->num_strips; strip++, x += v.rows)
        for (int group = 0; group < groups_per_strip; group++, offsets++)
#pragma GCC unroll 24
            for (int i = 0; i < 2 * v.rows; i++)
                fmadd_in_place(&acc[i / 2][i % 2], splat(x[i / 2].sums[groups_per_strip == 1 ? 2 : group]),
                               (*offsets)[i % 2]);
#pragma GCC unroll 24
    for (int i = 0; i < 2 * v.rows; i++) store_vec(sums + i * LANES, acc[i / 2][i % 2]);
}

INLINE void multiply_chunk(float *sums, const quant_tile_args *args, variant v) {
    const weight_chunk *chunk = args->chunk;
    const vec(*scales)[2] = chunk->scales;
    const activation_strip *x = args->x;
    for (int64_t strip = 0; strip < chunk->num_strips; strip++, x += v.rows) {
        for (int64_t ahead = args->prefetch_start; ahead < args->prefetch_end; ahead += CACHE_LINE)
            prefetch_to_l2(chunk->packed[strip] + ahead);
#pragma GCC unroll 1
        for (int first = 0; first < 8; first += v.group_steps, scales++) {
            ivec dots[TILE_ROWS][2];
            multiply_group(dots, chunk->strips[strip], x, first, v);
#pragma GCC unroll 24
            for (int i = 0; i < 2 * v.rows; i++) {
                const vec product = __builtin_convertvector(dots[i / 2][i % 2], vec) * x[i / 2].scale;
                store_vec(sums + i * LANES, fmadd(product, (*scales)[i % 2], load_vec(sums + i * LANES)));
            }
        }
    }
    if (args->has_offsets) add_offsets(sums, args, v);
}

INLINE void microkernel(float *sums, const quant_tile_args *args, int rows, int bits, int group_steps, int is_nibbles) {
#if LANES == 16
    if (__builtin_cpu_supports("avx512vnni"))
        return multiply_chunk(sums, args, (variant){rows, bits, group_steps, is_nibbles, 1});
#endif
    multiply_chunk(sums, args, (variant){rows, bits, group_steps, is_nibbles, 0});
}

/* The name, the bits, the k-steps of a group, and whether the weights are nibbles. */
#define FOR_EACH_KIND(DO)    \
    DO(NIBBLES, 4, 8, 1)     \
    DO(BITS_4, 4, 8, 0)      \
    DO(BITS_5, 5, 8, 0)      \
    DO(BITS_6, 6, 8, 0)      \
    DO(BITS_8, 8, 8, 0)      \
    DO(HALF_BITS_5, 5, 4, 0) \
    DO(HALF_BITS_6, 6, 4, 0) \
    DO(HALF_BITS_8, 8, 4, 0)
#define DEFINE_KERNEL(rows, kind, ...) \
    static void kind##_##rows(float *sums, const quant_tile_args *args) { microkernel(sums, args, rows, __VA_ARGS__); }
#define TABLE_ENTRY(rows, kind) [rows] = kind##_##rows,
#define DEFINE_KIND(kind, ...)                           \
    FOR_EACH_ROW_COUNT(DEFINE_KERNEL, kind, __VA_ARGS__) \
    static quant_microkernel *const kind[TILE_ROWS + 1] = {FOR_EACH_ROW_COUNT(TABLE_ENTRY, kind)};

FOR_EACH_KIND(DEFINE_KIND)

quant_microkernel *const *quant_microkernels(const sf_quant *quant, int keeps_nibbles) {
    const int64_t bits = quant->unpacked_bits;
    if (keeps_nibbles) return NIBBLES;
    if (kernel_group_size(quant) < STRIP_INPUTS) return bits <= 5 ? HALF_BITS_5 : bits == 6 ? HALF_BITS_6 : HALF_BITS_8;
    return bits <= 4 ? BITS_4 : bits == 5 ? BITS_5 : bits == 6 ? BITS_6 : BITS_8;
}
