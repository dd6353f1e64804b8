/* Dot products of bytes, four to a 32-bit lane, for each instruction set. All of them are exact.
 *
 * x86 is written as assembly, because GCC would otherwise reorder the sums and spill the accumulators. */
#pragma once
#include "dtypes.h"

typedef uint8_t u8vec __attribute__((vector_size(sizeof(uvec))));

/* table[index] for each byte. The indices are below 16. */
INLINE uvec lookup_bytes(const int8_t *table, uvec indices) {
#if LANES == 16
    return (uvec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (__m512i)indices);
#elif defined(__AVX2__)
    return (uvec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)),
                                     (__m256i)indices);
#elif defined(HAS_NEON_DOT)
    return (uvec)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
#else
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return (uvec)load_vec(bytes);
#endif
}

/* Loads LANES int8 as floats. */
INLINE vec load_int8(const char *from) {
#if LANES == 16
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
#else
    int8_t __attribute__((vector_size(LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(__builtin_convertvector(bytes, ivec), vec);
#endif
}

#ifdef __AVX2__
/* x86 multiplies unsigned bytes by signed ones. Without VNNI it sums the products in pairs, in 16-bit lanes. */

INLINE ivec pair_products(uvec weights, ivec x) {
    ivec pairs;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(weights), "v"(x));
    return pairs;
}

INLINE ivec add_pair_products(ivec pairs, uvec weights, ivec x) {
    ivec products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(pairs), "=&v"(products) : "v"(weights), "v"(x));
    return pairs;
}

/* Adds the two 16-bit halves of each 32-bit lane. */
INLINE ivec widen_pairs(ivec pairs) {
    const ivec ones = (ivec){0} + 0x10001;
    __asm__("vpmaddwd %1, %0, %0" : "+v"(pairs) : "vm"(ones));
    return pairs;
}

INLINE uvec abs_bytes(uvec weights) {
#if LANES == 16
    return (uvec)_mm512_abs_epi8((__m512i)weights);
#else
    return (uvec)_mm256_abs_epi8((__m256i)weights);
#endif
}

/* Negates x where the weight is negative, so that the weight's magnitude can be the unsigned factor. */
INLINE ivec move_signs(ivec x, uvec weights) {
#if LANES == 16
    return (ivec)_mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)weights), _mm512_setzero_si512(),
                                      (__m512i)x);
#else
    return (ivec)_mm256_sign_epi8((__m256i)x, (__m256i)weights);
#endif
}
#endif

/* sum + the dot product in each lane. The weights may be negative only if `is_signed`, and x is never -128. */
INLINE ivec add_dot(ivec sum, uvec weights, ivec x, int is_signed, int use_vnni) {
#ifdef __AVX2__
    if (is_signed) {
        x = move_signs(x, weights);
        weights = abs_bytes(weights);
    }
    if (use_vnni) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    else __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(widen_pairs(pair_products(weights, x))));
    return sum;
#elif defined(HAS_NEON_DOT)
    return (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
#else
    typedef int16_t i16vec __attribute__((vector_size(sizeof(ivec))));
    typedef uint16_t u16vec __attribute__((vector_size(sizeof(ivec))));
    const i16vec even = ((i16vec)((u16vec)weights << 8) >> 8) * ((i16vec)((u16vec)x << 8) >> 8);
    const ivec pairs = (ivec)(even + ((i16vec)weights >> 8) * ((i16vec)x >> 8));
    return sum + ((ivec)((uvec)pairs << 16) >> 16) + (pairs >> 16);
#endif
}
