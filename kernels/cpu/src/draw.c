/* Stateless noise and the Gumbel draw. kernels/noise.py defines the hash; these are the same integers. */
#include "simd.h"

INLINE uint64_t mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

INLINE uint64_t noise_key(uint64_t seed, uint64_t counter) { return mix64(seed + mix64(counter + 0x9e3779b97f4a7c15)); }

INLINE uvec mix32(uvec x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

void sf_uniform(float *out, const int64_t *seeds, const int64_t *counters, int64_t count) {
    for (int64_t i = 0; i < count; i++) out[i] = (noise_key(seeds[i], counters[i]) >> 40) * 0x1p-24f;
}

static int64_t first_index_of(const float *scores, int64_t vocab, float wanted) {
    for (int64_t i = 0;; i += LANES) {
        unsigned lanes = true_lanes(load_some(scores + i, vocab - i, -INFINITY) == splat(wanted));
        if (lanes) return i + __builtin_ctz(lanes);
    }
}

/* The argmax of score - log(-log(1 - u)). That noise is below -log(u), so a token can only beat the best so far
 * if u < exp(score - best). Few pass this test, and only they pay for logarithms. */
static int64_t gumbel_argmax(const float *scores, int64_t vocab, float top, uint64_t key) {
    const float most_noise = 23, least_noise = -3, slack = 0.01f;
    float best = least_noise;
    int64_t winner = 0;
    for (int64_t i = 0; i < vocab; i += LANES) {
        vec score = load_some(scores + i, vocab - i, -INFINITY) - top;
        if (!true_lanes(score > splat(best - most_noise))) continue;
        uvec bits = mix32(mix32(((uvec)LANE_INDEX + (uint32_t)i) ^ (uint32_t)key) + (uint32_t)(key >> 32));
        vec u = (__builtin_convertvector((ivec)(bits >> 1), vec) + 0.5f) * 0x1p-31f;
        for (unsigned lanes = true_lanes(u < exp_vec(score - (best - slack))); lanes; lanes &= lanes - 1) {
            int lane = __builtin_ctz(lanes);
            float noisy = score[lane] - logf(-log1pf(-fminf(u[lane], 1 - 0x1p-24f)));
            if (noisy > best) best = noisy, winner = i + lane;
        }
    }
    return winner;
}

void sf_draw(int64_t *tokens, uint8_t *faults, const float *scores, int64_t rows, int64_t vocab, const int64_t *seeds,
             const int64_t *counters, const uint8_t *greedy, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const float *x = scores + row * vocab;
        vec tops = splat(-INFINITY);
        ivec not_a_number = {0};
        for (int64_t i = 0; i < vocab; i += LANES) {
            vec v = load_some(x + i, vocab - i, -INFINITY);
            tops = larger(tops, v);
            not_a_number |= v != v;
        }
        const float top = max_lanes(tops);
        faults[row] = true_lanes(not_a_number) || top == INFINITY ? SF_NOT_FINITE
                      : top == -INFINITY                          ? SF_EMPTY
                                                                  : SF_NO_FAULT;
        if (faults[row]) tokens[row] = 0;
        else if (greedy[row]) tokens[row] = first_index_of(x, vocab, top);
        else tokens[row] = gumbel_argmax(x, vocab, top, noise_key(seeds[row], counters[row]));
    }
}
