/* Masks, penalties and log-probabilities of [rows, vocab] logits. One thread takes a whole row. */
#include "simd.h"

void sf_mask(float *logits, int64_t rows, int64_t vocab, const uint32_t *masks, const int64_t *mask_rows, int threads) {
    const int64_t words = ceil_div(vocab, 32);
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const uint32_t *mask = masks + mask_rows[row] * words;
        float *x = logits + row * vocab;
        for (int64_t i = 0; i < vocab; i += LANES) {
            uint32_t bits = mask[i / 32] >> i % 32 & 0xff;
            if (bits == 0xff) continue;
            ivec allowed = (bits & (uvec){1, 2, 4, 8, 16, 32, 64, 128}) != 0;
            store_some(x + i, choose(allowed, load_some(x + i, vocab - i, 0), splat(-INFINITY)), vocab - i);
        }
    }
}

/* `count` is twice the token's occurrences in the output, plus one if the prompt has it. */
INLINE float penalized(float logit, int32_t count, const float *penalties) {
    const float repetition = penalties[0], frequency = penalties[1], presence = penalties[2];
    logit = logit > 0 ? logit / repetition : logit * repetition;
    return logit - frequency * (count >> 1) - presence * (count > 1);
}

INLINE int is_subject(const uint32_t *mask, int64_t token) { return !mask || mask[token / 32] >> token % 32 & 1; }

void sf_penalize(float *logits, int64_t rows, int64_t vocab, const int64_t *slots, const float *penalties,
                 const int32_t *counts, const int64_t *drafts, const uint8_t *counted, int64_t draft_width,
                 const uint32_t *subjects, const int64_t *subject_rows, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const float *own = penalties + slots[row] * 3;
        if (own[0] == 1 && own[1] == 0 && own[2] == 0) continue;
        float *x = logits + row * vocab;
        const int32_t *count = counts + slots[row] * vocab;
        const int64_t *draft = drafts + row * draft_width;
        const uint8_t *weight = counted + row * draft_width;
        const uint32_t *subject = subjects ? subjects + subject_rows[row] * ceil_div(vocab, 32) : NULL;

        /* Drafted tokens are worked out first, from their untouched logits, and written last. */
        float drafted[draft_width + 1];
        for (int64_t j = 0; j < draft_width; j++) {
            if (!weight[j]) continue;
            int32_t total = count[draft[j]];
            for (int64_t other = 0; other < draft_width; other++)
                total += 2 * (weight[other] && draft[other] == draft[j]);
            drafted[j] = penalized(x[draft[j]], total, own);
        }
        for (int64_t i = 0; i < vocab; i += LANES) {
            if (i + LANES <= vocab && !true_lanes((ivec)load_vec(count + i) > 0)) continue;
            for (int64_t token = i; token < min64(i + LANES, vocab); token++)
                if (count[token] && is_subject(subject, token)) x[token] = penalized(x[token], count[token], own);
        }
        for (int64_t j = 0; j < draft_width; j++)
            if (weight[j] && is_subject(subject, draft[j])) x[draft[j]] = drafted[j];
    }
}

void sf_log_softmax(float *out, const float *scores, int64_t rows, int64_t vocab, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const float *x = scores + row * vocab, top = max_of(x, vocab);
        double total = 0;
        for (int64_t i = 0; i < vocab; i += LANES)
            total += sum_lanes(exp_vec(load_some(x + i, vocab - i, -INFINITY) - top));
        const float log_total = log(total);
        for (int64_t i = 0; i < vocab; i++) out[row * vocab + i] = x[i] - top - log_total;
    }
}
