/* The entry points of the model's layers. Each takes its memory and its team of threads once. */
#include "team.h"

int sf_linear(float *out, const float *x, int64_t rows, const sf_matrix *matrix, const float *norm, float norm_eps,
              const float *residual, const uint32_t *masks, const int64_t *mask_rows, int threads) {
    float *scratch = allocate_floats(linear_scratch(matrix, rows, threads));
    if (!scratch) return 1;
    share shares[threads];
    memset(shares, 0, sizeof shares);
    const product job = {out, x, rows, matrix, norm, norm_eps, residual, {masks, mask_rows}};
#pragma omp parallel num_threads(threads)
    team_linear(&(team){scratch, shares}, job);
    free(scratch);
    return 0;
}

int sf_attend(float *out, const float *qkv, const sf_attention *layer, const sf_batch *batch, int threads) {
    float *scratch = allocate_floats(attention_scratch(layer, batch, threads));
    if (!scratch) return 1;
#pragma omp parallel num_threads(threads)
    team_attend(out, qkv, layer, batch, scratch);
    free(scratch);
    return 0;
}

int sf_run_layers(float *x, const sf_layer *layers, int64_t count, const sf_batch *batch, int threads) {
    const int64_t rows = batch->tokens;
    int64_t widest = 0, widest_mixed = 0, most_scratch = 0;
    for (const sf_layer *layer = layers; layer < layers + count; layer++) {
        const sf_matrix *matrices[] = {layer->qkv, layer->attention_out, layer->gated_up, layer->down};
        for (int i = 0; i < 4; i++) most_scratch = max64(most_scratch, linear_scratch(matrices[i], rows, threads));
        most_scratch = max64(most_scratch, attention_scratch(layer->attention, batch, threads));
        widest = max64(widest, max64(layer->qkv->outputs, layer->gated_up->outputs));
        widest_mixed = max64(widest_mixed, layer->attention_out->inputs);
    }
    float *inner = allocate_floats(rows * widest), *mixed = allocate_floats(rows * widest_mixed),
          *scratch = allocate_floats(most_scratch);
    const int out_of_memory = !inner || !mixed || !scratch;
    share shares[threads];
    memset(shares, 0, sizeof shares);
    team all = {scratch, shares};
    if (!out_of_memory)
#pragma omp parallel num_threads(threads) firstprivate(all)
        for (const sf_layer *layer = layers; layer < layers + count; layer++) {
            team_linear(&all, (product){inner, x, rows, layer->qkv, layer->attention_norm, layer->attention_eps});
            team_attend(mixed, inner, layer->attention, batch, scratch);
            team_linear(&all, (product){x, mixed, rows, layer->attention_out, .residual = x});
            team_linear(&all, (product){inner, x, rows, layer->gated_up, layer->mlp_norm, layer->mlp_eps});
            team_linear(&all, (product){x, inner, rows, layer->down, .residual = x});
        }
    free(inner);
    free(mixed);
    free(scratch);
    return out_of_memory;
}
