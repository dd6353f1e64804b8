/* Bare loops that measure this machine's read bandwidth and arithmetic rate, which no kernel can beat. */
#include <stdint.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef uint64_t half_line __attribute__((vector_size(32))); /* half a cache line */

/* Reads the buffer once. Each thread reads `streams` regions side by side, and prefetches `ahead` bytes on.
 * The checksum is returned only so that the compiler keeps the reads. */
uint64_t read_memory(const half_line *buffer, int64_t bytes, int streams, int ahead, int threads) {
    const int64_t stream_length = bytes / sizeof(half_line) / threads / streams & ~1; /* in whole cache lines */
    uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
    for (int thread = 0; thread < threads; thread++) {
        const half_line *thread_start = buffer + thread * streams * stream_length;
        half_line checksum = {0};
        for (int64_t i = 0; i < stream_length; i += 2)
            for (int stream = 0; stream < streams; stream++) {
                const half_line *at = thread_start + stream * stream_length + i;
                if (ahead) __builtin_prefetch((const char *)at + ahead, 0, 2);
                checksum ^= at[0] ^ at[1];
            }
        result ^= checksum[0] ^ checksum[1] ^ checksum[2] ^ checksum[3];
    }
    return result;
}

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef float vector __attribute__((vector_size(VECTOR_BYTES)));
enum { ACCUMULATORS = 12 }; /* independent sums, to hide the latency of a multiply-add */
volatile float sink = 1; /* keeps the compiler from folding or dropping the loop */

/* Multiplies and adds floats in registers, and returns the number of operations. */
int64_t multiply_add(int64_t rounds, int threads) {
#pragma omp parallel num_threads(threads)
    {
        const vector factor = sink / 2 - (vector){0};
        vector sums[ACCUMULATORS];
        for (int i = 0; i < ACCUMULATORS; i++) sums[i] = factor + (float)i;
        for (int64_t round = 0; round < rounds; round++)
#pragma GCC unroll 12
            for (int i = 0; i < ACCUMULATORS; i++) sums[i] = sums[i] * factor + factor;
        for (int i = 1; i < ACCUMULATORS; i++) sums[0] += sums[i];
        float total = 0;
        for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) total += sums[0][lane];
        sink = total > 0;
    }
    return 2 * rounds * threads * ACCUMULATORS * VECTOR_BYTES / 4;
}

/* DOT_BYTES multiplies two vectors of 8-bit integers, and adds the products into a vector of sums. */
#if defined(__AVX512VNNI__)
typedef __m512i integers;
#define DOT_BYTES(sums, a, b) _mm512_dpbusd_epi32(sums, a, b)
#elif defined(__AVX512BW__)
typedef __m512i integers;
#define DOT_BYTES(sums, a, b) _mm512_add_epi16(sums, _mm512_maddubs_epi16(a, b))
#elif defined(__AVXVNNI__)
typedef __m256i integers;
#define DOT_BYTES(sums, a, b) _mm256_dpbusd_avx_epi32(sums, a, b)
#elif defined(__AVX2__)
typedef __m256i integers; /* a kernel must also widen these 16-bit sums, so it cannot reach this rate */
#define DOT_BYTES(sums, a, b) _mm256_add_epi16(sums, _mm256_maddubs_epi16(a, b))
#endif

/* Multiplies and adds 8-bit integers in registers, and returns the number of operations: 0 if there is no loop for
 * this processor. */
int64_t multiply_add_integers(int64_t rounds, int threads) {
#ifdef DOT_BYTES
#pragma omp parallel num_threads(threads)
    {
        integers factor = (integers){0} + (long long)sink;
        integers sums[ACCUMULATORS];
#pragma GCC unroll 12
        for (int i = 0; i < ACCUMULATORS; i++) sums[i] = factor + i;
        for (int64_t round = 0; round < rounds; round++)
#pragma GCC unroll 12
            for (int i = 0; i < ACCUMULATORS; i++) {
                __asm__ volatile("" : "+v"(factor)); /* so that the product is not computed once for all */
                sums[i] = DOT_BYTES(sums[i], factor, factor);
                __asm__ volatile("" : : "v"(sums[i]));
            }
    }
    return 2 * rounds * threads * ACCUMULATORS * sizeof(integers);
#else
    return 0;
#endif
}
