/* The entry points for the model's layers. Each allocates its memory and opens its OpenMP region once. */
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

int sf_attend(float *out, const float *qkv, const sf_attention *layer, const sf_batch *batch, int threads) {
    float *scratch = allocate_floats(attention_scratch_floats(layer, batch, threads));
    if (!scratch) return 1;
#pragma omp parallel num_threads(threads)
    parallel_attention(out, qkv, layer, batch, scratch);
    free(scratch);
    return 0;
}

/* The floats in one row of an op's result. */
static int64_t result_width(const sf_op *op) {
    if (op->kind == SF_ATTENTION_OP) return op->attention->heads * op->attention->head_dim;
    int64_t width = 0;
    for (int64_t i = 0; i < op->num_matrices; i++) width += op->matrices[i].outputs;
    return width;
}

static int64_t scratch_floats(const sf_op *op, const sf_batch *batch, int threads) {
    if (op->kind == SF_ATTENTION_OP) return attention_scratch_floats(op->attention, batch, threads);
    int64_t floats = 0;
    for (int64_t i = 0; i < op->num_matrices; i++)
        floats = max64(floats, linear_scratch_floats(op->matrices + i, batch->tokens, threads));
    return floats;
}

static void run_linear_op(thread_ctx *ctx, float *out, const float *x, int64_t rows, const sf_op *op) {
    const int64_t width = result_width(op);
    for (const sf_matrix *matrix = op->matrices; matrix < op->matrices + op->num_matrices; matrix++) {
        const float *residual = op->adds_residual ? out : NULL;
        parallel_linear(ctx, (linear_args){out, x, rows, matrix, op->norm, op->norm_eps, residual, width});
        out += matrix->outputs;
    }
}

/* An op's result goes to the residual stream, or to whichever of two temporary buffers does not hold its input. */
enum { RESIDUAL, FIRST_TEMPORARY, SECOND_TEMPORARY, BUFFERS };

static int result_buffer(const sf_op *op, int input_buffer) {
    if (op->adds_residual) return RESIDUAL;
    return input_buffer == FIRST_TEMPORARY ? SECOND_TEMPORARY : FIRST_TEMPORARY;
}

/* Every thread of the parallel region calls this, with the same arguments. */
static void run_ops(thread_ctx *ctx, float *const *buffers, const float *x, const sf_op *ops, int64_t count,
                    const sf_batch *batch) {
    int buffer = RESIDUAL;
    for (const sf_op *op = ops; op < ops + count; op++) {
        buffer = result_buffer(op, buffer);
        float *out = buffers[buffer];
        if (op->kind == SF_ATTENTION_OP) parallel_attention(out, x, op->attention, batch, ctx->scratch);
        else run_linear_op(ctx, out, x, batch->tokens, op);
        x = out;
    }
}

int sf_run_ops(float *residual, const float *x, const sf_op *ops, int64_t count, const sf_batch *batch, int threads) {
    int64_t widths[BUFFERS] = {0};
    int64_t max_scratch = 0;
    int buffer = RESIDUAL;
    for (const sf_op *op = ops; op < ops + count; op++) {
        buffer = result_buffer(op, buffer);
        widths[buffer] = max64(widths[buffer], result_width(op));
        max_scratch = max64(max_scratch, scratch_floats(op, batch, threads));
    }
    float *const buffers[BUFFERS] = {
        [RESIDUAL] = residual,
        [FIRST_TEMPORARY] = allocate_floats(batch->tokens * widths[FIRST_TEMPORARY]),
        [SECOND_TEMPORARY] = allocate_floats(batch->tokens * widths[SECOND_TEMPORARY]),
    };
    float *scratch = allocate_floats(max_scratch);
    const int out_of_memory = !buffers[FIRST_TEMPORARY] || !buffers[SECOND_TEMPORARY] || !scratch;
    if (!out_of_memory) {
        work_counter counters[threads];
        memset(counters, 0, sizeof counters);
#pragma omp parallel num_threads(threads)
        run_ops(&(thread_ctx){scratch, counters}, buffers, x, ops, count, batch);
    }
    free(buffers[FIRST_TEMPORARY]);
    free(buffers[SECOND_TEMPORARY]);
    free(scratch);
    return out_of_memory;
}
