/* Loops that no kernel can beat. */
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(32)));

/* Does nothing with what it reads. Each thread reads `streams` places at once, and prefetches `ahead` bytes on. */
uint64_t read_memory(const line *buffer, int64_t bytes, int streams, int ahead, int threads) {
    const int64_t count = bytes / sizeof(line) / threads / streams & ~1;
    uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
    for (int thread = 0; thread < threads; thread++) {
        const line *own = buffer + thread * streams * count;
        line seen = {0};
        for (int64_t i = 0; i < count; i += 2)
            for (int stream = 0; stream < streams; stream++) {
                const line *at = own + stream * count + i;
                if (ahead) __builtin_prefetch((const char *)at + ahead, 0, 2);
                seen ^= at[0] ^ at[1];
            }
        result ^= seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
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
enum { CHAINS = 12 };
volatile float kept = 1;

/* Multiplies and adds floats in registers, and returns the number of operations. */
int64_t multiply_add(int64_t rounds, int threads) {
#pragma omp parallel num_threads(threads)
    {
        const vector factor = kept / 2 - (vector){0};
        vector sums[CHAINS];
        for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i;
        for (int64_t round = 0; round < rounds; round++)
#pragma GCC unroll 12
            for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
        for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
        float total = 0;
        for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) total += sums[0][lane];
        kept = total > 0;
    }
    return 2 * rounds * threads * CHAINS * VECTOR_BYTES / 4;
}
