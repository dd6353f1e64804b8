/* What the GEMM and attention share: conversions between storage types and float, and sums whose order is the same in
 * every build. Include this before simd.h, as it selects the processor's own width of vector. */
#pragma once
#define NATIVE_VECTORS
#include "simd.h"

enum { VECTOR_REGISTERS = LANES == 8 ? 16 : 32 };

typedef struct {
    vec low, high;
} vec_pair;

/* Bytes in one stored element. An element of SF_INT8 or SF_BFLOAT16_PAIRS holds the weights of two inputs. */
INLINE int64_t element_size(sf_dtype dtype) { return dtype == SF_FLOAT32 || dtype == SF_BFLOAT16_PAIRS ? 4 : 2; }

/* The index at which a row of `width` elements stores `column`. A bfloat16 row interleaves its two halves, so that one
 * shift converts the low half to float and one mask converts the high half. */
INLINE int64_t stored_column(int64_t column, int64_t width, sf_dtype dtype) {
    return dtype == SF_BFLOAT16 ? column % (width / 2) * 2 + column / (width / 2) : column;
}

INLINE vec load_float16(const uint16_t *from) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif LANES == 4
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    uvec bits = {from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]};
    vec magnitude = (vec)((bits & 0x7fff) << 13) * splat(0x1p112f); /* rebiases the exponent, of subnormals too */
    uvec not_finite = (uvec)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
    return (vec)((uvec)magnitude | not_finite | (bits & 0x8000) << 16);
#endif
}

/* Loads a stored row of 2 * LANES elements as floats. */
INLINE vec_pair load_vec_pair(const void *row, sf_dtype dtype) {
    if (dtype == SF_FLOAT32) return (vec_pair){load_vec(row), load_vec((const float *)row + LANES)};
    if (dtype == SF_FLOAT16) return (vec_pair){load_float16(row), load_float16((const uint16_t *)row + LANES)};
    uvec interleaved = (uvec)load_vec(row);
    return (vec_pair){(vec)(interleaved << 16), (vec)(interleaved & 0xffff0000)};
}

/* Rounds to nearest, ties to even. */
INLINE uint16_t to_float16(float x) {
#ifdef __AVX2__
    return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
    uint16_t sign = signbit(x) ? 0x8000 : 0;
    if (isnan(x)) return 0x7e00;
    if (fabsf(x) >= 65520.0f) return sign | 0x7c00;       /* overflows to infinity */
    int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x); /* subnormals share the lowest exponent */
    return sign | (uint16_t)(((exponent + 14) << 10) + lrintf(ldexpf(fabsf(x), 10 - exponent)));
#endif
}

/* Rounds to nearest, ties to even. */
INLINE uint16_t to_bfloat16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* A reduction keeps 16 partial sums whatever the vector width, so that every build adds in the same order. Element i
 * goes to partial sum i % 16. */
enum { VECS_PER_16 = 16 / LANES };

INLINE float reduce_sum16(const vec *partial_sums) {
    float sums[16];
    memcpy(sums, partial_sums, sizeof sums);
    for (int width = 8; width; width /= 2)
        for (int i = 0; i < width; i++) sums[i] += sums[i + width];
    return sums[0];
}

/* 1 / sqrt(mean(x^2) + eps): the factor that an RMS norm applies before its weight. */
INLINE float rms_scale(const float *x, int64_t count, float eps) {
    vec squares[VECS_PER_16] = {0};
    for (int64_t first = 0; first < count; first += 16)
        for (int64_t part = 0, i = first; part < VECS_PER_16; part++, i += LANES) {
            vec v = load_partial(x + i, count - i, 0);
            squares[part] = fmadd(v, v, squares[part]);
        }
    return 1.0f / sqrtf(reduce_sum16(squares) / count + eps);
}
