/* The micro-kernels for quantized weights: one tile of rows times one chunk of a panel. quant.h defines the terms.
 *
 * The macros at the end make a copy for each kind of weights and number of rows. Both are constants in a copy, so the
 * loops unroll and the accumulators live in registers. */
#include "dot.h"
#include "quant.h"

/* What a copy is made for. */
typedef struct {
    int rows;
    int group_steps; /* the k-steps that share a scale: 8 or 4 */
    int is_wide;     /* the bytes have a sign */
    int is_centered; /* a dot product starts from the activations' `starts`, and not from 0 */
    int is_nibbles;  /* a byte has the weights of both vectors of a k-step */
    int use_vnni;
} variant;

INLINE void load_k_step(uvec *weights, const uvec *strip, int k_step, variant v) {
    const uint32_t low_nibbles = 0x0f0f0f0f;
    weights[0] = v.is_nibbles ? strip[k_step] & low_nibbles : strip[2 * k_step];
    weights[1] = v.is_nibbles ? strip[k_step] >> 4 & low_nibbles : strip[2 * k_step + 1];
}

INLINE vec to_float(ivec v) { return __builtin_convertvector(v, vec); }
INLINE ivec broadcast(int32_t word) { return word + (ivec){0}; }

#ifdef __AVX2__
/* `multiply_group` without VNNI, for bytes without a sign. The whole group is summed in 16 bits. That may wrap on the
 * way, but the result fits: 16 products of 127 and 16 at most, or 8 of 127 and 32. */
INLINE void multiply_group_in_pairs(ivec (*pairs)[2], const uvec *strip, const activation_strip *x, int group,
                                    variant v) {
#pragma GCC unroll 8
    for (int step = 0; step < v.group_steps; step++) {
        const int k_step = group * v.group_steps + step;
        uvec weights[2];
        load_k_step(weights, strip, k_step, v);
#pragma GCC unroll 24
        for (int i = 0; i < 2 * v.rows; i++) {
            const ivec activations = broadcast(x[i / 2].k_steps[k_step]);
            ivec *pair = &pairs[i / 2][i % 2];
            if (step) *pair = add_pair_products(*pair, weights[i % 2], activations);
            else *pair = pair_products(weights[i % 2], activations);
            if (!step && v.is_centered) *pair = add_pairs(*pair, broadcast(x[i / 2].start_pairs[group]));
        }
    }
}
#endif

/* dots [rows, 2] = the integer products over one of a strip's groups. */
INLINE void multiply_group(ivec (*dots)[2], const uvec *strip, const activation_strip *x, int group, variant v) {
#pragma GCC unroll 24
    for (int i = 0; i < 2 * v.rows; i++) dots[i / 2][i % 2] = broadcast(v.is_centered ? x[i / 2].starts[group] : 0);
#pragma GCC unroll 1
    for (int k_step = group * v.group_steps; k_step < (group + 1) * v.group_steps; k_step++) {
        uvec weights[2];
        load_k_step(weights, strip, k_step, v);
#pragma GCC unroll 24
        for (int i = 0; i < 2 * v.rows; i++)
            dots[i / 2][i % 2] =
                add_dot(dots[i / 2][i % 2], weights[i % 2], broadcast(x[i / 2].k_steps[k_step]), v.is_wide, v.use_vnni);
    }
}

/* sums += one group's products, times its scales. */
INLINE void add_group(float *sums, const uvec *strip, const vec *scales, const activation_strip *x, int group,
                      variant v) {
    ivec dots[TILE_ROWS][2];
    __asm__("" : "+r"(sums)); /* or GCC keeps a second copy of the sums on the stack */
#ifdef __AVX2__
    const int is_in_pairs = !v.use_vnni && !v.is_wide;
    if (is_in_pairs) multiply_group_in_pairs(dots, strip, x, group, v);
    else
#endif
        multiply_group(dots, strip, x, group, v);
    const vec group_scales[2] = {scales[0], scales[1]};
#pragma GCC unroll 12
    for (int r = 0; r < v.rows; r++) {
        vec products[2];
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            /* A dot product is exact as a float, so both lines round the same number. */
#ifdef __AVX2__
            if (is_in_pairs) products[half] = to_float(widen_pairs(dots[r][half], broadcast(x[r].multiplier_pair)));
            else
#endif
                products[half] = to_float(dots[r][half]) * x[r].multiplier;
        }
        float *row = sums + r * PANEL_WIDTH;
        store_vec(row, fmadd(products[0], group_scales[0], load_vec(row)));
        store_vec(row + LANES, fmadd(products[1], group_scales[1], load_vec(row + LANES)));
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
    if (args->chunk->num_strips < 1) __builtin_unreachable(); /* spares GCC a copy of the accumulators */
    for (int64_t strip = 0; strip < args->chunk->num_strips; strip++, x += v.rows)
        for (int group = 0; group < groups_per_strip; group++, offsets++)
#pragma GCC unroll 24
            for (int i = 0; i < 2 * v.rows; i++)
                fmadd_in_place(&acc[i / 2][i % 2], splat(x[i / 2].sums[group]), (*offsets)[i % 2]);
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
        for (int group = 0; group < 8 / v.group_steps; group++)
            add_group(sums, chunk->strips[strip], *scales++, x, group, v);
    }
    if (args->has_offsets) add_offsets(sums, args, v);
}

INLINE void microkernel(float *sums, const quant_tile_args *args, variant v) {
#if LANES == 16
    variant with_vnni = v;
    with_vnni.use_vnni = 1;
    if (__builtin_cpu_supports("avx512vnni")) return multiply_chunk(sums, args, with_vnni);
#endif
    multiply_chunk(sums, args, v);
}

#define FOR_EACH_KIND(DO)                                                     \
    DO(PLAIN, .group_steps = 8)                                               \
    DO(CENTERED, .group_steps = 8, .is_centered = 1)                          \
    DO(NIBBLES, .group_steps = 8, .is_nibbles = 1)                            \
    DO(CENTERED_NIBBLES, .group_steps = 8, .is_centered = 1, .is_nibbles = 1) \
    DO(WIDE, .group_steps = 8, .is_wide = 1)                                  \
    DO(CENTERED_HALVES, .group_steps = 4, .is_centered = 1)                   \
    DO(WIDE_HALVES, .group_steps = 4, .is_wide = 1)
#define DEFINE_KERNEL(rows, kind, ...)                                    \
    static void kind##_##rows(float *sums, const quant_tile_args *args) { \
        microkernel(sums, args, (variant){rows, __VA_ARGS__});            \
    }
#define TABLE_ENTRY(rows, kind) [rows] = kind##_##rows,
#define DEFINE_KIND(kind, ...)                           \
    FOR_EACH_ROW_COUNT(DEFINE_KERNEL, kind, __VA_ARGS__) \
    static quant_microkernel *const kind[TILE_ROWS + 1] = {FOR_EACH_ROW_COUNT(TABLE_ENTRY, kind)};

FOR_EACH_KIND(DEFINE_KIND)

quant_microkernel *const *quant_microkernels(const sf_quant *quant, int keeps_nibbles) {
    if (kernel_group_size(quant) < STRIP_INPUTS) return quant->is_wide ? WIDE_HALVES : CENTERED_HALVES;
    if (keeps_nibbles) return quant->center ? CENTERED_NIBBLES : NIBBLES;
    return quant->is_wide ? WIDE : quant->center ? CENTERED : PLAIN;
}
