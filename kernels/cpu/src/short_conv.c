/* LFM2's gated short convolution. Its inputs are cached by position, in blocks. */
#include "parallel.h"

INLINE float *cached_input(const sf_short_conv *layer, const sf_batch *batch, int64_t token, int64_t position) {
    const int64_t block = blocks_of(batch, token, layer->uses_window_table)[position / BLOCK];
    return layer->inputs + (block * BLOCK + position % BLOCK) * layer->channels;
}

void parallel_short_conv(float *out, const float *x, const sf_short_conv *layer, const sf_batch *batch) {
    const int64_t channels = layer->channels;
#pragma omp for
    for (int64_t token = 0; token < batch->tokens; token++) {
        const float *input_gates = x + token * 3 * channels;
        const float *values = input_gates + 2 * channels;
        float *input = cached_input(layer, batch, token, batch->positions[token]);
        for (int64_t i = 0; i < channels; i++) input[i] = input_gates[i] * values[i];
    }
#pragma omp for
    for (int64_t token = 0; token < batch->tokens; token++) {
        const float *output_gates = x + (token * 3 + 1) * channels;
        const int64_t oldest = batch->positions[token] - layer->taps + 1;
        float *sums = out + token * channels;
        for (int64_t i = 0; i < channels; i++) sums[i] = layer->bias ? layer->bias[i] : 0;
        for (int64_t tap = max64(0, -oldest); tap < layer->taps; tap++) {
            const float *input = cached_input(layer, batch, token, oldest + tap);
            for (int64_t i = 0; i < channels; i++) sums[i] += layer->weight[tap * channels + i] * input[i];
        }
        for (int64_t i = 0; i < channels; i++) sums[i] *= output_gates[i];
    }
}
