/* The entry points for the model's layers. Each allocates its memory and opens its OpenMP region once. */
#include "activations.h"
#include "parallel.h"

int sf_linear(float *out, const float *x, int64_t rows, const sf_matrix *matrix, const float *norm, float norm_eps,
              const float *residual, const uint32_t *masks, const int64_t *mask_rows, int threads) {
    float *scratch = allocate_floats(linear_scratch_floats(matrix, rows, threads));
    if (!scratch) return 1;
    work_counter counters[threads];
    memset(counters, 0, sizeof counters);
    const linear_args args = {out, x, rows, matrix, norm, norm_eps, residual, matrix->outputs, {masks, mask_rows}};
#pragma omp parallel num_threads(threads)
    parallel_linear(&(thread_ctx){scratch, counters}, args);
    free(scratch);
    return 0;
}

void sf_soft_cap(float *logits, int64_t count, float cap, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t i = 0; i < count; i += LANES)
        store_partial(logits + i, soft_cap_vec(load_partial(logits + i, count - i, 0), cap), count - i);
}

static int64_t scratch_floats(const sf_op *op, const sf_batch *batch, int threads) {
    if (op->kind == SF_ATTENTION_OP) return attention_scratch_floats(op->layer, batch, threads);
    if (op->kind == SF_DELTA_RULE_OP) return delta_rule_scratch_floats(op->layer, threads);
    if (op->kind == SF_EXPERTS_OP) return experts_scratch_floats(op->layer, batch->tokens, threads);
    const sf_matrix *matrices = op->layer;
    int64_t floats = 0;
    for (int64_t i = 0; i < op->num_matrices; i++)
        floats = max64(floats, linear_scratch_floats(matrices + i, batch->tokens, threads));
    return floats;
}

static void run_linear_op(thread_ctx *ctx, float *out, const float *x, int64_t rows, const sf_op *op) {
    const sf_matrix *matrices = op->layer;
    for (const sf_matrix *matrix = matrices; matrix < matrices + op->num_matrices; matrix++) {
        const float *residual = op->adds_residual ? out : NULL;
        parallel_linear(ctx, (linear_args){out, x, rows, matrix, op->norm, op->norm_eps, residual, op->width});
        out += matrix->outputs;
    }
}

static void run_norm_op(float *out, const float *x, int64_t rows, const sf_op *op) {
#pragma omp for
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * op->width;
        float *to = out + row * op->width;
        const float scale = rms_scale(from, op->width, op->norm_eps);
        for (int64_t i = 0; i < op->width; i++)
            to[i] = ((op->adds_residual ? to[i] : 0) + from[i] * scale * op->norm[i]) * op->scale;
    }
}

static void run_layer_input_op(float *out, const float *x, const sf_op *op, const sf_batch *batch) {
    const int64_t count = batch->tokens * op->width;
    const float *inputs = batch->layer_inputs + op->layer_index * count;
#pragma omp for
    for (int64_t i = 0; i < count; i += LANES) {
        const vec gates = load_partial(x + i, count - i, 0);
        store_partial(out + i, apply_gate(gates, load_partial(inputs + i, count - i, 0), &op->activation), count - i);
    }
}

/* Any op but a fork or a join. Every thread of the parallel region calls this, with the same arguments. */
static void run_op(thread_ctx *ctx, float *out, const float *x, const sf_op *op, const sf_batch *batch) {
    switch (op->kind) {
        case SF_LINEAR_OP:
            return run_linear_op(ctx, out, x, batch->tokens, op);
        case SF_ATTENTION_OP:
            return parallel_attention(out, x, op->layer, batch, ctx->scratch);
        case SF_SHORT_CONV_OP:
            return parallel_short_conv(out, x, op->layer, batch);
        case SF_DELTA_RULE_OP:
            return parallel_delta_rule(out, x, op->layer, batch, ctx->scratch);
        case SF_EXPERTS_OP:
            return parallel_experts(ctx, out, x, op->adds_residual ? out : NULL, batch->tokens, op->layer);
        case SF_NORM_OP:
            return run_norm_op(out, x, batch->tokens, op);
        case SF_LAYER_INPUT_OP:
            return run_layer_input_op(out, x, op, batch);
    }
}

int sf_run_op(float *out, const float *x, const sf_op *op, const sf_batch *batch, int threads) {
    float *scratch = allocate_floats(scratch_floats(op, batch, threads));
    if (!scratch) return 1;
    work_counter counters[threads];
    memset(counters, 0, sizeof counters);
#pragma omp parallel num_threads(threads)
    run_op(&(thread_ctx){scratch, counters}, out, x, op, batch);
    free(scratch);
    return 0;
}

/* A result that is not the residual stream goes to a temporary that holds neither the input nor a fork's result. */
enum { TEMPORARIES = 3 };

static float *free_temporary(float *const *temporaries, const float *x, const float *aside) {
    while (*temporaries == x || *temporaries == aside) temporaries++;
    return *temporaries;
}

static void run_ops(thread_ctx *ctx, float *residual, float *const *temporaries, const float *x, const sf_op *ops,
                    int64_t count, const sf_batch *batch) {
    const float *aside = NULL;
    for (const sf_op *op = ops; op < ops + count; op++) {
        float *out = op->adds_residual ? residual : free_temporary(temporaries, x, aside);
        if (op->kind == SF_FORK_OP) {
            aside = x;
            out = residual;
        } else if (op->kind == SF_JOIN_OP) {
#pragma omp for
            for (int64_t i = 0; i < batch->tokens * op->width; i++) out[i] = aside[i] + x[i];
            aside = NULL;
        } else run_op(ctx, out, x, op, batch);
        x = out;
    }
}

int sf_run_ops(float *residual, const float *x, const sf_op *ops, int64_t count, const sf_batch *batch, int threads) {
    int64_t max_width = 0;
    int64_t max_scratch = 0;
    for (const sf_op *op = ops; op < ops + count; op++) {
        max_width = max64(max_width, op->width);
        max_scratch = max64(max_scratch, scratch_floats(op, batch, threads));
    }
    float *scratch = allocate_floats(max_scratch);
    float *temporaries[TEMPORARIES];
    int out_of_memory = !scratch;
    for (int i = 0; i < TEMPORARIES; i++) {
        temporaries[i] = allocate_floats(batch->tokens * max_width);
        out_of_memory |= !temporaries[i];
    }
    if (!out_of_memory) {
        work_counter counters[threads];
        memset(counters, 0, sizeof counters);
#pragma omp parallel num_threads(threads)
        run_ops(&(thread_ctx){scratch, counters}, residual, temporaries, x, ops, count, batch);
    }
    for (int i = 0; i < TEMPORARIES; i++) free(temporaries[i]);
    free(scratch);
    return out_of_memory;
}
