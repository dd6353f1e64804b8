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
    BLOCK = 16,       /* tokens in a KV block */
    GROUP = 64,       /* inputs that share a scale, in int8 */
    STATE_STRIP = 32, /* value dimensions of a recurrent state that are stepped together */
    NO_SNAPSHOT = -1,
};

typedef enum { SF_NO_OFFSET, SF_FLOAT_OFFSET, SF_ZERO_POINT } sf_offset;

/* QuantSpec of kernels/quantization.py. The fields from `is_wide` on say how an integer is unpacked to a byte. */
typedef struct {
    int64_t bits, min_integer, group_size, groups_per_block, scale_dtype, offset, is_float8;
    int64_t is_wide;    /* the byte has a sign; otherwise it is below 64 */
    int64_t zero;       /* the byte that stands for the value 0 */
    int64_t center;     /* is subtracted from each byte in integers, which keeps a group's sum within 16 bits */
    int64_t has_levels; /* the byte is levels[integer] */
    int8_t levels[16];
} sf_quant;

/* The tensors of a QuantizedMatrix. A part that the format lacks is NULL. */
typedef enum { SF_SCALES, SF_OFFSETS, SF_SUB_SCALES, SF_SUB_OFFSETS, SF_QUANT_PARTS } sf_quant_part;
typedef struct {
    const int8_t *integers;
    const char *parts[SF_QUANT_PARTS];
} sf_quant_source;

/* Activation of kernels/types.py. */
typedef struct {
    float slope, cubic, limit, offset;
} sf_activation;

/* The weights of a linear layer. A gated one has two parts of `outputs` rows each. */
typedef struct {
    void *panels;      /* sf_packed_bytes long; gemm.h and quant.h have the layouts */
    const float *bias; /* [1 + gated, outputs], or NULL */
    int64_t inputs, outputs, dtype;
    int64_t gated;  /* the first part gates the second */
    sf_quant quant; /* for SF_QUANTIZED */
    sf_activation activation;
} sf_matrix;

/* One layer's attention and its KV cache. AttentionSpec of kernels/types.py explains the fields. */
typedef struct {
    void *keys;                         /* [blocks, kv_heads, head_dim, BLOCK tokens] */
    void *values;                       /* [blocks, kv_heads, ceil(head_dim / BLOCK), BLOCK tokens, BLOCK dims] */
    const float *rope;                  /* [positions, 2 rope_pairs]: cosines, then sines */
    const float *query_norm, *key_norm; /* [head_dim], or NULL */
    int64_t heads, kv_heads, head_dim, window, dtype;
    float norm_eps;
    int64_t rope_pairs;
    float scale;
    float soft_cap;            /* or 0 */
    const float *sinks;        /* [heads], or NULL */
    const float *query_scales; /* [positions], or NULL */
    int64_t norms_values, has_output_gate, reuses_kv, uses_window_table, is_causal;
} sf_attention;

/* ShortConv of kernels/recurrent.py. */
typedef struct {
    float *inputs;       /* [blocks, BLOCK, channels] */
    const float *weight; /* [taps, channels] */
    const float *bias;   /* [channels], or NULL */
    int64_t taps, channels, uses_window_table;
} sf_short_conv;

/* DeltaRule of kernels/recurrent.py, and its spec. A state is [value_heads, strips, key_dim, STATE_STRIP]. */
typedef struct {
    float *states;
    int64_t *saved_positions;
    float *ring, *snapshot_states, *snapshot_inputs;
    const float *conv, *decay_rates, *decay_biases, *norm;
    int64_t num_states, key_heads, value_heads, key_dim, value_dim, taps, ring_length, tiles_key_heads;
    float norm_eps;
} sf_delta_rule;

/* Routing of kernels/experts.py. */
typedef struct {
    int64_t num_experts, top_k, uses_sigmoid, normalizes, has_shared_expert;
    const float *selection_bias, *expert_scales; /* [num_experts], or NULL */
} sf_routing;

/* An expert that this rank does not hold has no panels. */
typedef struct {
    sf_matrix gate_up, down;
} sf_expert;

/* One layer's mixture of experts. */
typedef struct {
    sf_routing routing;
    sf_matrix router;
    const sf_expert *experts;        /* [num_experts + has_shared_expert] */
    const float *router_norm, *norm; /* [hidden] */
    float norm_eps;
} sf_experts;

/* PagedBatch of kernels/types.py. */
typedef struct {
    const int64_t *positions;   /* [tokens], consecutive within a sequence */
    const int64_t *slots;       /* [tokens] */
    const int64_t *query_start; /* [sequences + 1] */
    const int64_t *block_table; /* [slots, table_width] */
    int64_t tokens, sequences, table_width;
    const int64_t *window_table;      /* [slots, table_width] */
    const int64_t *confirmed_lengths; /* [sequences], or NULL */
    const int64_t *snapshot_table;    /* [slots, table_width], or NULL */
    const float *layer_inputs;        /* [layers, tokens, width], or NULL */
} sf_batch;

typedef enum {
    SF_LINEAR_OP,
    SF_ATTENTION_OP,
    SF_SHORT_CONV_OP,
    SF_DELTA_RULE_OP,
    SF_EXPERTS_OP,
    SF_NORM_OP,
    SF_LAYER_INPUT_OP,
    SF_FORK_OP,
    SF_JOIN_OP,
} sf_op_kind;

/* An op of kernels/op_types.py. Each kind uses only some of the fields. */
typedef struct {
    int64_t kind;
    int64_t width; /* the floats in a row of its result */
    /* An sf_attention, sf_short_conv, sf_delta_rule or sf_experts. For a linear op, it is matrices that read the same
     * inputs, and whose outputs lie end to end. */
    const void *layer;
    int64_t num_matrices;
    const float *norm; /* the weight of an RMS norm on the input, or NULL */
    float norm_eps;
    int64_t adds_residual;    /* the output is added to the residual stream, and the sum is the op's result */
    float scale;              /* of a norm op's result */
    int64_t layer_index;      /* of the layer input */
    sf_activation activation; /* with which that is gated */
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
/* Runs one op by itself. If it adds the residual, `out` holds that on entry. */
SF_API int sf_run_op(float *out, const float *x, const sf_op *op, const sf_batch *batch, int threads);
/* Runs a chain of ops, and updates the residual stream in place. The first op reads x, and each later one reads the
 * result of the one before. A linear op that adds the residual must not have the residual stream as its input. */
SF_API int sf_run_ops(float *residual, const float *x, const sf_op *ops, int64_t count, const sf_batch *batch,
                      int threads);
/* logits [rows, num_experts + has_shared_expert] -> ids and weights [rows, top_k + has_shared_expert] */
SF_API void sf_route(int64_t *ids, float *weights, const float *logits, int64_t rows, const sf_routing *routing);
SF_API void sf_soft_cap(float *logits, int64_t count, float cap, int threads);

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
