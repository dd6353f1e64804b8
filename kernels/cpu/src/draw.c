/* Samples tokens by the Gumbel-max trick, with hashed noise. kernels/noise.py defines the hash, and this file computes
 * the same integers. */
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

/* `value` must be among the scores. */
static int64_t first_index_of(const float *scores, int64_t vocab, float value) {
    for (int64_t i = 0;; i += LANES) {
        unsigned lanes = movemask(load_partial(scores + i, vocab - i, -INFINITY) == splat(value));
        if (lanes) return i + __builtin_ctz(lanes);
    }
}

/* The argmax of score - log(-log(1 - u)), where u is each token's uniform noise.
 *
 * The Gumbel term is below -log(u), so a token can beat the best so far only if u < exp(score - best). Few tokens pass
 * this test, and only those pay for the logarithms. */
static int64_t gumbel_argmax(const float *scores, int64_t vocab, float max_score, uint64_t key) {
    const float min_noise = -3, max_noise = 23; /* bounds on the Gumbel term, as u is in [2^-32, 1 - 2^-24] */
    const float slack = 0.01f;                  /* so that rounding cannot make a winner fail the test */
    float best = min_noise;
    int64_t best_token = 0;
    for (int64_t i = 0; i < vocab; i += LANES) {
        vec score = load_partial(scores + i, vocab - i, -INFINITY) - max_score;
        if (!movemask(score > splat(best - max_noise))) continue;
        uvec bits = mix32(mix32(((uvec)LANE_INDEX + (uint32_t)i) ^ (uint32_t)key) + (uint32_t)(key >> 32));
        vec u = (__builtin_convertvector((ivec)(bits >> 1), vec) + 0.5f) * 0x1p-31f;
        for (unsigned lanes = movemask(u < exp_vec(score - (best - slack))); lanes; lanes &= lanes - 1) {
            int lane = __builtin_ctz(lanes);
            float noisy = score[lane] - logf(-log1pf(-fminf(u[lane], 1 - 0x1p-24f)));
            if (noisy > best) {
                best = noisy;
                best_token = i + lane;
            }
        }
    }
    return best_token;
}

void sf_draw(int64_t *tokens, uint8_t *faults, const float *scores, int64_t rows, int64_t vocab, const int64_t *seeds,
             const int64_t *counters, const uint8_t *greedy, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const float *x = scores + row * vocab;
        vec maxima = splat(-INFINITY);
        ivec has_nan = {0};
        for (int64_t i = 0; i < vocab; i += LANES) {
            vec v = load_partial(x + i, vocab - i, -INFINITY);
            maxima = max_vec(maxima, v);
            has_nan |= v != v;
        }
        const float max_score = reduce_max(maxima);
        faults[row] = movemask(has_nan) || max_score == INFINITY ? SF_NOT_FINITE
                      : max_score == -INFINITY                   ? SF_EMPTY
                                                                 : SF_NO_FAULT;
        if (faults[row]) tokens[row] = 0;
        else if (greedy[row]) tokens[row] = first_index_of(x, vocab, max_score);
        else tokens[row] = gumbel_argmax(x, vocab, max_score, noise_key(seeds[row], counters[row]));
    }
}
