/* Bitmasks, penalties and log-softmax over [rows, vocab] logits. Each row is handled by a single thread. */
#include "simd.h"

/* The columns of a slot's penalties. */
enum { REPETITION, FREQUENCY, PRESENCE, NUM_PENALTIES };

void sf_mask(float *logits, int64_t rows, int64_t vocab, const uint32_t *masks, const int64_t *mask_rows, int threads) {
    const int64_t mask_words = ceil_div(vocab, 32);
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const uint32_t *mask = masks + mask_rows[row] * mask_words;
        float *x = logits + row * vocab;
        for (int64_t i = 0; i < vocab; i += LANES) {
            uint32_t bits = mask[i / 32] >> i % 32 & ALL_LANES;
            if (bits == ALL_LANES) continue;
            ivec allowed = (bits & (uvec){1, 2, 4, 8, 16, 32, 64, 128}) != 0;
            store_partial(x + i, blend(allowed, load_partial(x + i, vocab - i, 0), splat(-INFINITY)), vocab - i);
        }
    }
}

/* The logit of a token that has occurred. `count` is twice the token's occurrences in the output, plus one if the
 * prompt has it. */
INLINE float apply_penalties(float logit, int32_t count, const float *penalties) {
    const float repetition = penalties[REPETITION];
    const float frequency = penalties[FREQUENCY];
    const float presence = penalties[PRESENCE];
    logit = logit > 0 ? logit / repetition : logit * repetition;
    return logit - frequency * (count >> 1) - presence * (count > 1);
}

/* A NULL mask has every token. */
INLINE int mask_has(const uint32_t *mask, int64_t token) { return !mask || mask[token / 32] >> token % 32 & 1; }

void sf_penalize(float *logits, int64_t rows, int64_t vocab, const int64_t *slots, const float *penalties,
                 const int32_t *counts, const int64_t *drafts, const uint8_t *counted, int64_t draft_width,
                 const uint32_t *penalty_masks, const int64_t *penalty_mask_rows, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const float *strengths = penalties + slots[row] * NUM_PENALTIES;
        if (strengths[REPETITION] == 1 && strengths[FREQUENCY] == 0 && strengths[PRESENCE] == 0) continue;
        float *x = logits + row * vocab;
        const int32_t *count = counts + slots[row] * vocab;
        const int64_t *draft = drafts + row * draft_width;
        const uint8_t *is_counted = counted + row * draft_width;
        /* The tokens that penalties apply to. */
        const uint32_t *mask = penalty_masks ? penalty_masks + penalty_mask_rows[row] * ceil_div(vocab, 32) : NULL;

        /* `count` leaves out the draft. So the draft tokens' results are computed first, from their untouched logits,
         * and written last. */
        float draft_logits[draft_width + 1];
        for (int64_t j = 0; j < draft_width; j++) {
            if (!is_counted[j]) continue;
            int32_t total = count[draft[j]];
            for (int64_t other = 0; other < draft_width; other++)
                total += 2 * (is_counted[other] && draft[other] == draft[j]);
            draft_logits[j] = apply_penalties(x[draft[j]], total, strengths);
        }
        for (int64_t i = 0; i < vocab; i += LANES) {
            if (i + LANES <= vocab && !movemask((ivec)load_vec(count + i) > 0)) continue; /* none has occurred */
            for (int64_t token = i; token < min64(i + LANES, vocab); token++)
                if (count[token] && mask_has(mask, token))
                    x[token] = apply_penalties(x[token], count[token], strengths);
        }
        for (int64_t j = 0; j < draft_width; j++)
            if (is_counted[j] && mask_has(mask, draft[j])) x[draft[j]] = draft_logits[j];
    }
}

void sf_log_softmax(float *out, const float *scores, int64_t rows, int64_t vocab, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const float *x = scores + row * vocab;
        const float max_score = array_max(x, vocab);
        double sum_exp = 0;
        for (int64_t i = 0; i < vocab; i += LANES)
            sum_exp += reduce_sum(exp_vec(load_partial(x + i, vocab - i, -INFINITY) - max_score));
        const float log_sum_exp = log(sum_exp);
        for (int64_t i = 0; i < vocab; i++) out[row * vocab + i] = x[i] - max_score - log_sum_exp;
    }
}
