/* Ops that run inside an OpenMP parallel region, so that one region can hold a whole forward pass. Every thread calls
 * an op with the same arguments, and the op returns once all the threads are done. */
#pragma once
#include "dtypes.h"

/* Counts the blocks that have been claimed from one thread's share of a GEMM. Successive GEMMs alternate between the
 * two counts, so that one can be reset while the other is in use. The alignment prevents false sharing. */
typedef struct {
    int64_t claimed[2];
} __attribute__((aligned(2 * CACHE_LINE))) work_counter;

/* Each thread has its own copy, and the copies point to the same memory. */
typedef struct {
    float *scratch;         /* as many floats as the `*_scratch_floats` functions ask for */
    work_counter *counters; /* [threads], zero at first */
    int parity;             /* which of the two counts the latest GEMM used */
} thread_ctx;

/* An output is needed if any row's bitmask has its bit set. The other outputs may be left unwritten. */
typedef struct {
    const uint32_t *words; /* [masks, ceil(outputs / 32)], or NULL if every output is needed */
    const int64_t *rows;   /* [rows] the index of each row's mask */
} output_masks;

/* out = residual + matrix(rms_norm(x)) */
typedef struct {
    float *out;     /* [rows, outputs]; may be `residual`, but not `x` */
    const float *x; /* [rows, inputs] */
    int64_t rows;
    const sf_matrix *matrix;
    const float *norm; /* [inputs] the RMS norm's weight, or NULL for no norm */
    float norm_eps;
    const float *residual; /* [rows, outputs], or NULL */
    int64_t out_stride;    /* floats from one row to the next, in `out` and `residual` */
    output_masks masks;
    const int64_t *x_rows; /* [rows] the row of `x` that each row reads, or NULL for the same row */
} linear_args;

int64_t linear_scratch_floats(const sf_matrix *matrix, int64_t rows, int threads);
void parallel_linear(thread_ctx *ctx, linear_args args);
int64_t serial_linear_scratch_floats(const sf_matrix *matrix, int64_t rows);
/* Computes one of `parts` equal ranges of the outputs, on the calling thread alone and with no barrier. */
void serial_linear(float *scratch, linear_args args, int64_t part, int64_t parts);

INLINE const int64_t *blocks_of(const sf_batch *batch, int64_t token, int uses_window_table) {
    return (uses_window_table ? batch->window_table : batch->block_table) + batch->slots[token] * batch->table_width;
}

int64_t attention_scratch_floats(const sf_attention *layer, const sf_batch *batch, int threads);
/* qkv [tokens, input heads, head_dim] -> out [tokens, heads, head_dim] */
void parallel_attention(float *out, const float *qkv, const sf_attention *layer, const sf_batch *batch, float *scratch);

void parallel_short_conv(float *out, const float *x, const sf_short_conv *layer, const sf_batch *batch);

int64_t delta_rule_scratch_floats(const sf_delta_rule *layer, int threads);
void parallel_delta_rule(float *out, const float *x, const sf_delta_rule *layer, const sf_batch *batch, float *scratch);

int64_t experts_scratch_floats(const sf_experts *layer, int64_t rows, int threads);
/* out = residual + experts(x), where `residual` may be NULL, and all three may be one buffer. */
void parallel_experts(thread_ctx *ctx, float *out, const float *x, const float *residual, int64_t rows,
                      const sf_experts *layer);
