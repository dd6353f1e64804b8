/* Temperature, min-p, top-k and top-p. Each cut is a threshold on the score, found by radix selection: nothing is
 * sorted, and probability mass is summed in integers, so no order of summation can move a cut. */
#include "simd.h"

enum { DIGIT_BITS = 11, BUCKETS = 1 << DIGIT_BITS, SHORTLIST = 1024 };

/* Scores are at most zero here, so the bits of the magnitude order them: the smaller the key, the likelier. */
INLINE uint32_t key_of(float score) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits & 0x7fffffff;
}

/* Copies the finite scores that reach `floor` into `kept`, which may be `scores` itself. */
static int64_t keep_from(float *kept, const float *scores, int64_t count, float floor) {
    int64_t size = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        vec v = load_some(scores + i, count - i, -INFINITY);
        unsigned lanes = true_lanes((v >= splat(floor)) & (v > splat(-INFINITY)));
        if (lanes == 0xff) store_vec(kept + size, v), size += LANES;
        else
            for (; lanes; lanes &= lanes - 1) kept[size++] = v[__builtin_ctz(lanes)];
    }
    return size;
}

/* The highest score such that those at or above it weigh at least `amount`: by count, that many scores;
 * by mass, that share of the probability. `scratch` has room for `count` floats. */
static float select_score(const float *scores, float *scratch, int64_t count, int by_mass, double amount) {
    int64_t wanted = amount;
    for (int shift = 31 - DIGIT_BITS;; shift = max64(0, shift - DIGIT_BITS)) {
        int64_t weights[BUCKETS] = {0};
        for (int64_t i = 0; i < count; i += LANES) {
            vec weight = by_mass ? exp_vec(load_some(scores + i, count - i, 0)) * 0x1p40f : splat(1);
            for (int64_t lane = 0; lane < min64(LANES, count - i); lane++)
                weights[key_of(scores[i + lane]) >> shift & (BUCKETS - 1)] += (int64_t)weight[lane];
        }
        if (by_mass && shift == 31 - DIGIT_BITS) {
            int64_t total = 0;
            for (int digit = 0; digit < BUCKETS; digit++) total += weights[digit];
            wanted = max64(1, min64(total, ceil(amount * total)));
        }
        uint32_t digit = 0;
        while (weights[digit] < wanted) wanted -= weights[digit++];
        int64_t size = 0;
        for (int64_t i = 0; i < count; i++)
            if ((key_of(scores[i]) >> shift & (BUCKETS - 1)) == digit) scratch[size++] = scores[i];
        if (size == 1 || shift == 0) return scratch[0];
        scores = scratch, count = size;
    }
}

/* A quick floor under the k-th highest score: the k-th highest among the maxima of SHORTLIST disjoint groups. */
static float top_k_floor(const float *scores, float *scratch, int64_t vocab, int64_t k) {
    if (k > SHORTLIST || vocab < 2 * SHORTLIST) return -INFINITY;
    float maxima[SHORTLIST];
    for (int64_t i = 0; i < SHORTLIST; i++) maxima[i] = -INFINITY;
    for (int64_t i = 0; i + LANES <= vocab; i += LANES)
        store_vec(maxima + i % SHORTLIST, larger(load_vec(maxima + i % SHORTLIST), load_vec(scores + i)));
    return select_score(maxima, scratch, SHORTLIST, 0, k);
}

static void truncate_row(float *x, int64_t vocab, const float *shaping, float *kept, float *scratch) {
    const float temperature = shaping[0], min_p = shaping[1], top_p = shaping[3];
    const int64_t top_k = shaping[2];
    if (temperature == 0) return;
    const float top = max_of(x, vocab);
    if (!isfinite(top)) return;
    for (int64_t i = 0; i < vocab; i++) x[i] = (x[i] - top) / temperature;

    float floor = logf(min_p);
    if (top_k > 0 || top_p < 1) {
        if (top_k > 0) floor = fmaxf(floor, top_k_floor(x, scratch, vocab, top_k));
        int64_t count = keep_from(kept, x, vocab, floor);
        if (top_k > 0 && top_k < count) {
            floor = select_score(kept, scratch, count, 0, top_k);
            count = keep_from(kept, kept, count, floor);
        }
        if (top_p < 1 && count > 0) floor = select_score(kept, scratch, count, 1, top_p);
    }
    if (floor > -INFINITY)
        for (int64_t i = 0; i < vocab; i += LANES) {
            vec v = load_some(x + i, vocab - i, 0);
            store_some(x + i, choose(v < splat(floor), splat(-INFINITY), v), vocab - i);
        }
}

int sf_truncate(float *logits, int64_t rows, int64_t vocab, const float *shaping, int threads) {
    float *scratch = allocate_floats(threads * 2 * vocab);
    if (!scratch) return 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        float *own = scratch + omp_get_thread_num() * 2 * vocab;
        truncate_row(logits + row * vocab, vocab, shaping + row * 4, own, own + vocab);
    }
    free(scratch);
    return 0;
}
