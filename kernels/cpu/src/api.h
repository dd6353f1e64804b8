/* The whole C interface. kernels/cpu/bindings.py mirrors it for ctypes; kernels/base.py says what each op means.
 *
 * Arrays are dense and row-major. Activations are float and indices are int64_t. Every result for a row is
 * independent of the other rows and of `threads`. Functions that return int return 1 when out of memory, else 0. */
#pragma once
#include <stdint.h>

#define SF_API __attribute__((visibility("default")))

/* How weights or a KV cache are stored. SF_BFLOAT16_PAIRS are bfloat16 weights whose activations are rounded to
 * bfloat16 too, which needs AVX512-BF16. SF_INT8 takes 16-bit activations. SF_QUANTIZED is any other quantized format,
 * and takes 8-bit ones. */
typedef enum { SF_FLOAT32, SF_BFLOAT16, SF_FLOAT16, SF_INT8, SF_BFLOAT16_PAIRS, SF_QUANTIZED } sf_dtype;

typedef enum { SF_NO_FAULT, SF_EMPTY, SF_NOT_FINITE } sf_fault;

enum {
    BLOCK = 16, /* tokens in a KV block */
    GROUP = 64, /* inputs that share a scale, in int8 */
};

typedef enum { SF_NO_OFFSET, SF_FLOAT_OFFSET, SF_ZERO_POINT } sf_offset;

/* QuantSpec of kernels/quantization.py. The last four fields say how an integer is unpacked to a byte. */
typedef struct {
    int64_t bits, min_integer, group_size, groups_per_block, scale_dtype, offset, is_float8;
    int64_t unpacked_bits; /* a byte has a sign only if this is 8 */
    int64_t zero;          /* the byte that stands for the value 0 */
    int64_t has_levels;    /* the byte is levels[integer] */
    int8_t levels[16];
} sf_quant;

/* The tensors of a QuantizedMatrix. A part that the format lacks is NULL. */
typedef enum { SF_SCALES, SF_OFFSETS, SF_SUB_SCALES, SF_SUB_OFFSETS, SF_QUANT_PARTS } sf_quant_part;
typedef struct {
    const int8_t *integers;
    const char *parts[SF_QUANT_PARTS];
} sf_quant_source;

/* The weights of a linear layer. A gated one has two parts of `outputs` rows each. */
typedef struct {
    void *panels;      /* sf_packed_bytes long; gemm.h and quant.h have the layouts */
    const float *bias; /* [1 + gated, outputs], or NULL */
    int64_t inputs, outputs, dtype;
    int64_t gated; /* the result is silu(first part) * second part */
    sf_quant quant; /* for SF_QUANTIZED */
} sf_matrix;

/* One layer's attention and its KV cache. */
typedef struct {
    void *keys;                         /* [blocks, kv_heads, head_dim, BLOCK tokens] */
    void *values;                       /* [blocks, kv_heads, ceil(head_dim / BLOCK), BLOCK tokens, BLOCK dims] */
    const float *rope;                  /* [positions, head_dim]: cosines, then sines */
    const float *query_norm, *key_norm; /* [head_dim], or both NULL */
    int64_t heads, kv_heads, head_dim, window, dtype;
    float norm_eps;
} sf_attention;

/* PagedBatch of kernels/types.py. */
typedef struct {
    const int64_t *positions;   /* [tokens], consecutive within a sequence */
    const int64_t *slots;       /* [tokens] */
    const int64_t *query_start; /* [sequences + 1] */
    const int64_t *block_table; /* [slots, table_width] */
    int64_t tokens, sequences, table_width;
} sf_batch;

typedef enum { SF_LINEAR_OP, SF_ATTENTION_OP } sf_op_kind;

/* One op of sf_run_ops. Attention uses `attention`, and a linear op uses the fields after it. */
typedef struct {
    int64_t kind;
    const sf_attention *attention;
    const sf_matrix *matrices; /* which read the same inputs, and whose outputs lie end to end */
    int64_t num_matrices;
    const float *norm; /* [inputs] the weight of an RMS norm on the input, or NULL */
    float norm_eps;
    int64_t adds_residual; /* the output is added to the residual stream, and the sum is the op's result */
} sf_op;

SF_API int sf_cpu_has_avx2(void);
SF_API int sf_cpu_has_avx512(void);
SF_API int sf_cpu_has_bf16(void);
SF_API int sf_cpu_has_neon_dot(void);
SF_API int sf_is_threaded(void);

SF_API int64_t sf_packed_bytes(const sf_matrix *matrix);
/* Fills matrix->panels, which must be zeros, from a [outputs, inputs] weight for each part. The inputs are padded to
 * whole pairs for pairs, and to whole groups for int8, where each part also has bfloat16 scales of [outputs, groups].
 */
SF_API void sf_pack(const sf_matrix *matrix, const void *const *weights, const void *const *scales, int threads);
/* The same for SF_QUANTIZED, with a source for each part. */
SF_API void sf_pack_quantized(const sf_matrix *matrix, const sf_quant_source *sources, int threads);
/* Copies the rows `ids` of a matrix to out [rows, inputs]. */
SF_API void sf_embed(float *out, const sf_matrix *matrix, const int64_t *ids, int64_t rows);
/* out = residual + matrix(norm(x)), where `norm` and `residual` may be NULL. With masks, as sf_mask takes them, an
 * output that no row's mask allows may be left unwritten. */
SF_API int sf_linear(float *out, const float *x, int64_t rows, const sf_matrix *matrix, const float *norm,
                     float norm_eps, const float *residual, const uint32_t *masks, const int64_t *mask_rows,
                     int threads);
SF_API int sf_attend(float *out, const float *qkv, const sf_attention *layer, const sf_batch *batch, int threads);
/* Runs a chain of ops, and updates the residual stream in place. The first op reads x, and each later one reads the
 * result of the one before. An op that adds the residual must not have the residual stream as its input. */
SF_API int sf_run_ops(float *residual, const float *x, const sf_op *ops, int64_t count, const sf_batch *batch,
                      int threads);

SF_API void sf_mask(float *logits, int64_t rows, int64_t vocab, const uint32_t *masks, const int64_t *mask_rows,
                    int threads);
SF_API void sf_penalize(float *logits, int64_t rows, int64_t vocab, const int64_t *slots, const float *penalties,
                        const int32_t *counts, const int64_t *drafts, const uint8_t *counted, int64_t draft_width,
                        const uint32_t *subjects, const int64_t *subject_rows, int threads);
SF_API int sf_truncate(float *logits, int64_t rows, int64_t vocab, const float *truncation_params, int threads);
SF_API void sf_log_softmax(float *out, const float *scores, int64_t rows, int64_t vocab, int threads);
SF_API void sf_uniform(float *out, const int64_t *seeds, const int64_t *counters, int64_t count);
SF_API void sf_draw(int64_t *tokens, uint8_t *faults, const float *scores, int64_t rows, int64_t vocab,
                    const int64_t *seeds, const int64_t *counters, const uint8_t *greedy, int threads);
SF_API void sf_find_ngram(int64_t *starts, const int64_t *tokens, int64_t table_width, const int64_t *slots,
                          const int64_t *lengths, int64_t rows, int64_t shortest, int64_t longest);
