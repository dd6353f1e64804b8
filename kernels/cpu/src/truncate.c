/* Temperature, min-p, top-k and top-p.
 *
 * Each filter is a threshold on the score. Those of top-k and top-p are found by radix selection, with no sorting.
 * Probability mass is summed in integers, so the order of summation cannot move a threshold. */
#include "simd.h"

enum {
    DIGIT_BITS = 11,
    BUCKETS = 1 << DIGIT_BITS,
    FIRST_SHIFT = 31 - DIGIT_BITS, /* of a key's most significant digit */
    TOP_K_GROUPS = 1024,
};

/* The columns of a row's parameters. */
enum { TEMPERATURE, MIN_P, TOP_K, TOP_P, NUM_PARAMS };

/* The integer mass of a score of zero, which is the highest. */
#define MASS_UNIT 0x1p40f

/* No score is above zero here, so the bits of the magnitude order them: the smaller the key, the likelier the token. */
INLINE uint32_t radix_key(float score) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits & 0x7fffffff;
}

/* Copies the finite scores that reach `threshold` into `kept`, and returns their number. `kept` may be `scores`. */
static int64_t filter_scores(float *kept, const float *scores, int64_t count, float threshold) {
    int64_t num_kept = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        vec v = load_partial(scores + i, count - i, -INFINITY);
        unsigned lanes = movemask((v >= splat(threshold)) & (v > splat(-INFINITY)));
        if (lanes == ALL_LANES) {
            store_vec(kept + num_kept, v);
            num_kept += LANES;
        } else {
            for (; lanes; lanes &= lanes - 1) kept[num_kept++] = v[__builtin_ctz(lanes)];
        }
    }
    return num_kept;
}

/* Returns the highest threshold that keeps at least `amount`: that many scores, or with `by_mass` that share of the
 * probability. `scratch` has room for `count` floats.
 *
 * Each round makes a histogram of one digit of the keys, and goes on with the bucket in which `amount` is reached. */
static float radix_select(const float *scores, float *scratch, int64_t count, int by_mass, double amount) {
    int64_t remaining = amount;
    for (int shift = FIRST_SHIFT;; shift = max64(0, shift - DIGIT_BITS)) {
        int64_t histogram[BUCKETS] = {0};
        for (int64_t i = 0; i < count; i += LANES) {
            vec weight = by_mass ? exp_vec(load_partial(scores + i, count - i, 0)) * MASS_UNIT : splat(1);
            for (int64_t lane = 0; lane < min64(LANES, count - i); lane++)
                histogram[radix_key(scores[i + lane]) >> shift & (BUCKETS - 1)] += (int64_t)weight[lane];
        }
        if (by_mass && shift == FIRST_SHIFT) {
            int64_t total = 0;
            for (int digit = 0; digit < BUCKETS; digit++) total += histogram[digit];
            remaining = max64(1, min64(total, ceil(amount * total)));
        }
        uint32_t digit = 0;
        while (histogram[digit] < remaining) remaining -= histogram[digit++];
        int64_t bucket_size = 0;
        for (int64_t i = 0; i < count; i++)
            if ((radix_key(scores[i]) >> shift & (BUCKETS - 1)) == digit) scratch[bucket_size++] = scores[i];
        if (bucket_size == 1 || shift == 0) return scratch[0];
        scores = scratch;
        count = bucket_size;
    }
}

/* A cheap lower bound on the k-th highest score: the k-th highest among the maxima of TOP_K_GROUPS disjoint groups. */
static float top_k_lower_bound(const float *scores, float *scratch, int64_t vocab, int64_t k) {
    if (k > TOP_K_GROUPS || vocab < 2 * TOP_K_GROUPS) return -INFINITY;
    float maxima[TOP_K_GROUPS];
    for (int64_t i = 0; i < TOP_K_GROUPS; i++) maxima[i] = -INFINITY;
    for (int64_t i = 0; i + LANES <= vocab; i += LANES)
        store_vec(maxima + i % TOP_K_GROUPS, max_vec(load_vec(maxima + i % TOP_K_GROUPS), load_vec(scores + i)));
    return radix_select(maxima, scratch, TOP_K_GROUPS, /*by_mass=*/0, k);
}

/* `kept` and `scratch` each have room for `vocab` floats. */
static void truncate_row(float *x, int64_t vocab, const float *params, float *kept, float *scratch) {
    const float temperature = params[TEMPERATURE];
    const float min_p = params[MIN_P];
    const float top_p = params[TOP_P];
    const int64_t top_k = params[TOP_K];
    if (temperature == 0) return;
    const float max_score = array_max(x, vocab);
    if (!isfinite(max_score)) return;
    for (int64_t i = 0; i < vocab; i++) x[i] = (x[i] - max_score) / temperature;

    float threshold = logf(min_p);
    if (top_k > 0 || top_p < 1) {
        if (top_k > 0) threshold = fmaxf(threshold, top_k_lower_bound(x, scratch, vocab, top_k));
        int64_t count = filter_scores(kept, x, vocab, threshold);
        if (top_k > 0 && top_k < count) {
            threshold = radix_select(kept, scratch, count, /*by_mass=*/0, top_k);
            count = filter_scores(kept, kept, count, threshold);
        }
        if (top_p < 1 && count > 0) threshold = radix_select(kept, scratch, count, /*by_mass=*/1, top_p);
    }
    if (threshold > -INFINITY)
        for (int64_t i = 0; i < vocab; i += LANES) {
            vec v = load_partial(x + i, vocab - i, 0);
            store_partial(x + i, blend(v < splat(threshold), splat(-INFINITY), v), vocab - i);
        }
}

int sf_truncate(float *logits, int64_t rows, int64_t vocab, const float *truncation_params, int threads) {
    float *scratch = allocate_floats(threads * 2 * vocab);
    if (!scratch) return 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        float *thread_scratch = scratch + omp_get_thread_num() * 2 * vocab;
        truncate_row(logits + row * vocab, vocab, truncation_params + row * NUM_PARAMS, thread_scratch,
                     thread_scratch + vocab);
    }
    free(scratch);
    return 0;
}
