/* What the model's layers share: stored numbers to and from floats, and sums that have one order in every build. */
#pragma once
#define WIDEST_VECTORS
#include "simd.h"

typedef struct {
    vec low, high;
} vec_pair;

INLINE int64_t element_size(sf_dtype dtype) { return dtype == SF_FLOAT32 || dtype == SF_BFLOAT16_PAIRS ? 4 : 2; }

/* Where a row of `width` stored numbers keeps a column. bfloat16 interleaves the two halves, so that one shift widens
 * the low half and one mask the high half. */
INLINE int64_t stored_column(int64_t column, int64_t width, sf_dtype dtype) {
    return dtype == SF_BFLOAT16 ? column % (width / 2) * 2 + column / (width / 2) : column;
}

INLINE vec widen_halves(const uint16_t *from) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#else
    uvec bits = {from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]};
    vec magnitude = (vec)((bits & 0x7fff) << 13) * splat(0x1p112f); /* rebias the exponent; subnormals too */
    uvec not_finite = (uvec)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
    return (vec)((uvec)magnitude | not_finite | (bits & 0x8000) << 16);
#endif
}

INLINE vec_pair read_pair(const void *row, sf_dtype dtype) {
    if (dtype == SF_FLOAT32) return (vec_pair){load_vec(row), load_vec((const float *)row + LANES)};
    if (dtype == SF_FLOAT16) return (vec_pair){widen_halves(row), widen_halves((const uint16_t *)row + LANES)};
    uvec pairs = (uvec)load_vec(row);
    return (vec_pair){(vec)(pairs << 16), (vec)(pairs & 0xffff0000)};
}

INLINE uint16_t round_to_half(float x) {
#ifdef __AVX2__
    return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
    uint16_t sign = signbit(x) ? 0x8000 : 0;
    if (isnan(x)) return 0x7e00;
    if (fabsf(x) >= 65520.0f) return sign | 0x7c00;
    int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
    return sign | (uint16_t)(((exponent + 14) << 10) + lrintf(ldexpf(fabsf(x), 10 - exponent)));
#endif
}

INLINE uint16_t round_to_bfloat(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Sixteen running sums, however wide the vectors are. Number i goes to sum i % 16. */
enum { PARTS = 16 / LANES };

INLINE float sum_parts(const vec *parts) {
    float sums[16];
    memcpy(sums, parts, sizeof sums);
    for (int width = 8; width; width /= 2)
        for (int i = 0; i < width; i++) sums[i] += sums[i + width];
    return sums[0];
}

/* What an RMS norm multiplies by, before its weights. */
INLINE float rms_scale(const float *x, int64_t count, float eps) {
    vec squares[PARTS] = {0};
    for (int64_t first = 0; first < count; first += 16)
        for (int64_t part = 0, i = first; part < PARTS; part++, i += LANES) {
            vec v = load_some(x + i, count - i, 0);
            squares[part] = fused(v, v, squares[part]);
        }
    return 1.0f / sqrtf(sum_parts(squares) / count + eps);
}
