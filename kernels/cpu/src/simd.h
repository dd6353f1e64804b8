/* SIMD vectors of floats, written with the compiler's vector extensions, and with intrinsics where those are faster.
 *
 * A vector has 8 lanes. In a file that defines NATIVE_VECTORS it has 16 for AVX-512, and 4 for NEON. The build turns
 * floating-point contraction off, so a multiply and an add are fused only by `fmadd` and `fmadd_in_place`. */
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define HAS_NEON_DOT
#endif
#ifdef _OPENMP
#include <omp.h>
#else
static inline int omp_get_thread_num(void) { return 0; }
static inline int omp_get_num_threads(void) { return 1; }
#endif

#define INLINE static inline __attribute__((always_inline))

#if defined(NATIVE_VECTORS) && defined(__AVX512BW__)
#define LANES 16
#elif defined(NATIVE_VECTORS) && defined(HAS_NEON_DOT)
#define LANES 4
#else
#define LANES 8
#define LANE_INDEX ((ivec){0, 1, 2, 3, 4, 5, 6, 7})
#endif

/* Adding this to a small float leaves the nearest integer in the low bits of the mantissa. */
#define ROUNDING_BIAS 0x1.8p23f

enum { CACHE_LINE = 64 };
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* Aligned to a cache line. The size is never zero, so NULL always means that memory ran out. */
INLINE float *allocate_floats(int64_t count) {
    return aligned_alloc(CACHE_LINE, (ceil_div(count * sizeof(float), CACHE_LINE) + 1) * CACHE_LINE);
}

INLINE void prefetch_to_l2(const void *address) { __builtin_prefetch(address, 0, 2); }

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec load_vec(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store_vec(float *to, vec v) { memcpy(to, &v, sizeof v); }

/* Loads min(count, LANES) floats, and sets the remaining lanes to `fill`. */
INLINE vec load_partial(const float *from, int64_t count, float fill) {
    if (__builtin_expect(count >= LANES, 1)) return load_vec(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
    return load_vec(lanes);
}

/* Stores the first min(count, LANES) lanes. */
INLINE void store_partial(float *to, vec v, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store_vec(to, v);
    float lanes[LANES];
    store_vec(lanes, v);
    for (int i = 0; i < count; i++) to[i] = lanes[i];
}

/* mask ? yes : no, lane by lane. `mask` is the result of a comparison. */
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec max_vec(vec a, vec b) { return blend(b > a, b, a); }

#if LANES == 8
enum { ALL_LANES = 0xff };

/* Packs a comparison into an integer: bit i is set where lane i is true. */
INLINE unsigned movemask(ivec mask) {
#ifdef __AVX2__
    return _mm256_movemask_ps((__m256)mask);
#else
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= mask[i] & (1u << i);
    return bits;
#endif
}

INLINE float reduce_sum(vec v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }
#endif

/* a * b + c, rounded once if the build has an FMA instruction. */
INLINE vec fmadd(vec a, vec b, vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif LANES == 4
    return vfmaq_f32(c, a, b);
#elif defined(__FP_FAST_FMAF)
    for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

/* *sum += a * b, with the sum kept in its register. Left to choose among the three forms of FMA, GCC moves the
 * accumulators between registers and spills some, which costs a full tile a quarter of its speed. */
INLINE void fmadd_in_place(vec *sum, vec a, vec b) {
#ifdef __AVX2__
    vec acc = *sum;
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
    *sum = acc;
#else
    *sum = fmadd(a, b, *sum);
#endif
}

INLINE float reduce_max(vec v) {
    float max = v[0];
    for (int i = 1; i < LANES; i++) max = v[i] > max ? v[i] : max;
    return max;
}

/* e^x to about one ulp. It is exactly 0 below -87, so -inf gives 0. It saturates above 88, and NaN stays NaN.
 *
 * With n = round(x / ln 2) and r = x - n ln 2, e^x is 2^n times the Taylor series of e^r. */
INLINE vec exp_vec(vec x) {
    const float log2_e = 1.44269504f;
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f; /* ln 2 in two parts, for precision */
    const vec bias = splat(ROUNDING_BIAS);
    ivec underflows = x < splat(-87.0f);
    x = blend(x > splat(88.0f), splat(88.0f), x);
    vec biased_n = fmadd(x, splat(log2_e), bias);
    vec n = biased_n - bias;
    vec r = fmadd(n, splat(-ln2_low), fmadd(n, splat(-ln2_high), x));
    vec series = splat(1.0f / 5040);
    series = fmadd(series, r, splat(1.0f / 720));
    series = fmadd(series, r, splat(1.0f / 120));
    series = fmadd(series, r, splat(1.0f / 24));
    series = fmadd(series, r, splat(1.0f / 6));
    series = fmadd(series, r, splat(0.5f));
    series = fmadd(series, r, splat(1.0f));
    series = fmadd(series, r, splat(1.0f));
    vec two_to_n = (vec)(((uvec)biased_n + 127) << 23); /* n, written into the exponent field */
    return blend(underflows, splat(0), series * two_to_n);
}

INLINE float array_max(const float *x, int64_t count) {
    vec maxima = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) maxima = max_vec(maxima, load_partial(x + i, count - i, -INFINITY));
    return reduce_max(maxima);
}
