/* Vectors of floats, in the compiler's generic form, with intrinsics where a build gains by them. They have 8 lanes, or
 * 16 in a file that defines WIDEST_VECTORS and is built for AVX-512. The build turns contraction off, so a multiply
 * and an add are fused exactly where `fused` says. */
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#else
static inline int omp_get_thread_num(void) { return 0; }
static inline int omp_get_num_threads(void) { return 1; }
#endif

#define INLINE static inline __attribute__((always_inline))

#if defined(WIDEST_VECTORS) && defined(__AVX512BW__)
#define LANES 16
#else
#define LANES 8
#define LANE_INDEX ((ivec){0, 1, 2, 3, 4, 5, 6, 7})
#endif

enum { CACHE_LINE = 64 };
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE float *allocate_floats(int64_t count) {
    return aligned_alloc(CACHE_LINE, (ceil_div(count * sizeof(float), CACHE_LINE) + 1) * CACHE_LINE);
}

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec load_vec(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store_vec(float *to, vec v) { memcpy(to, &v, sizeof v); }

/* The next min(count, LANES) floats; lanes past them hold `fill`. */
INLINE vec load_some(const float *from, int64_t count, float fill) {
    if (__builtin_expect(count >= LANES, 1)) return load_vec(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
    return load_vec(lanes);
}

INLINE void store_some(float *to, vec v, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store_vec(to, v);
    float lanes[LANES];
    store_vec(lanes, v);
    for (int i = 0; i < count; i++) to[i] = lanes[i];
}

INLINE vec choose(ivec where, vec yes, vec no) { return (vec)((where & (ivec)yes) | (~where & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return choose(b > a, b, a); }

#if LANES == 8
/* Bit i is set where lane i of a comparison is true. */
INLINE unsigned true_lanes(ivec where) {
#ifdef __AVX2__
    return _mm256_movemask_ps((__m256)where);
#else
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= where[i] & (1u << i);
    return bits;
#endif
}

INLINE float sum_lanes(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }
#endif

INLINE vec fused(vec a, vec b, vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__FP_FAST_FMAF)
    for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

/* sum += a * b, in place. Left to choose among the three forms of FMA, GCC moves the sums between registers and
 * spills some, which costs a full tile a quarter of its speed. */
INLINE void accumulate(vec *sum, vec a, vec b) {
#ifdef __AVX2__
    vec held = *sum;
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
    *sum = held;
#else
    *sum = fused(a, b, *sum);
#endif
}

INLINE float max_lanes(vec v) {
    float best = v[0];
    for (int i = 1; i < LANES; i++) best = v[i] > best ? v[i] : best;
    return best;
}

/* e^x to about one ulp. Exactly 0 below -87, so -inf gives 0; saturates above 88; NaN stays NaN. */
INLINE vec exp_vec(vec x) {
    const vec rounder = splat(0x1.8p23f); /* adding it leaves the nearest integer in the low mantissa bits */
    ivec vanishes = x < splat(-87.0f);
    x = choose(x > splat(88.0f), splat(88.0f), x);
    vec shifted = fused(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x)); /* x - n ln 2, with ln 2 in two parts */
    vec series = splat(1.0f / 5040);
    series = fused(series, r, splat(1.0f / 720));
    series = fused(series, r, splat(1.0f / 120));
    series = fused(series, r, splat(1.0f / 24));
    series = fused(series, r, splat(1.0f / 6));
    series = fused(series, r, splat(0.5f));
    series = fused(series, r, splat(1.0f));
    series = fused(series, r, splat(1.0f));
    vec two_to_n = (vec)(((uvec)shifted + 127) << 23);
    return choose(vanishes, splat(0), series * two_to_n);
}

INLINE float max_of(const float *x, int64_t count) {
    vec best = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) best = larger(best, load_some(x + i, count - i, -INFINITY));
    return max_lanes(best);
}
