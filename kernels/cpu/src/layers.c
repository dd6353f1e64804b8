/* The entry points for the model's layers. Each allocates its memory and opens its OpenMP region once. */
#include "parallel.h"

int sf_linear(float *out, const float *x, int64_t rows, const sf_matrix *matrix, const float *norm, float norm_eps,
              const float *residual, const uint32_t *masks, const int64_t *mask_rows, int threads) {
    float *scratch = allocate_floats(linear_scratch_floats(matrix, rows, threads));
    if (!scratch) return 1;
    work_counter counters[threads];
    memset(counters, 0, sizeof counters);
    const linear_args args = {out, x, rows, matrix, norm, norm_eps, residual, {masks, mask_rows}};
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
    return op->kind == SF_ATTENTION_OP ? op->attention->heads * op->attention->head_dim : op->matrix->outputs;
}

static int64_t scratch_floats(const sf_op *op, const sf_batch *batch, int threads) {
    if (op->kind == SF_ATTENTION_OP) return attention_scratch_floats(op->attention, batch, threads);
    return linear_scratch_floats(op->matrix, batch->tokens, threads);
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
        if (op->kind == SF_ATTENTION_OP) {
            parallel_attention(out, x, op->attention, batch, ctx->scratch);
        } else {
            const float *residual = op->adds_residual ? out : NULL;
            parallel_linear(ctx, (linear_args){out, x, batch->tokens, op->matrix, op->norm, op->norm_eps, residual});
        }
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
